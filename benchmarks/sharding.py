"""Each process's peak memory as a sharded model is built, trained, saved and loaded, on 1, 2 and 4 processes."""

import os
import re
import sys
import tempfile
import threading
from pathlib import Path

import torch

from paceline import Accelerator, FullyShardedDataParallelPlugin
from paceline.cli import jobs

LAYERS, WIDTH = 24, 1024


def own_memory() -> int:
    """In MB, without mapped files, which the system can drop at any time."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


def measure(folder: str) -> None:
    plugin = FullyShardedDataParallelPlugin(transformer_cls_names_to_wrap=["Linear"], cpu_ram_efficient_loading=True)
    accelerator = Accelerator(cpu=True, fsdp_plugin=plugin)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # Its imports are no part of the model.
    seen, done, peaks = [own_memory()], threading.Event(), []
    first = seen[0]

    def watch() -> None:
        while not done.wait(0.005):
            seen.append(own_memory())

    def note_peak() -> None:
        peaks.append(max(own_memory(), *seen) - first)
        seen[:] = [0]

    threading.Thread(target=watch).start()
    with torch.device("cpu" if accelerator.is_main_process else "meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(2):
        accelerator.backward(model(torch.randn(4, WIDTH)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    note_peak()
    accelerator.save_state(folder)
    note_peak()
    accelerator.load_state(folder)
    note_peak()
    done.set()
    largest = accelerator.reduce(torch.tensor(peaks), "max").tolist()
    accelerator.print(f"| {accelerator.num_processes} | {' | '.join(map(str, largest))} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print(f"MB added by {LAYERS * WIDTH**2 * 4 / 1e6:.0f} MB of weights under AdamW: training, saving, loading")
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # glibc then gives freed tensors back to the system.
        for processes in (1, 2, 4):
            with (
                tempfile.TemporaryDirectory() as scratch,
                jobs.launched(processes, [__file__, scratch], ["--cpu"]) as job,
            ):
                if job.wait():
                    raise SystemExit(job.returncode)
