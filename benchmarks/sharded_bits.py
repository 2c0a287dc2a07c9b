"""The step time and the peak memory of a sharded model with `reproducible=True`, beside plain FSDP's.

Name rows to run only those, as in `fp32:2:8:128`: precision, processes, an update's micro-batches, and their tokens.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from harness import spread
from memory import peak_memory
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, FullyShardedDataParallelPlugin, PartialState
from paceline.cli import jobs

LAYERS, WIDTH = 12, 384
ROUNDS = 5
# A CPU without instructions for bf16 emulates it, and would spend all its time on many tokens.
ROWS = ("fp32:2:2:128", "fp32:2:8:128", "fp32:4:8:128", "fp32:2:32:16", "bf16:2:8:16", "bf16:2:8:4")


def trainer(precision: str, micro_batches: int, tokens: int, reproducible: bool) -> Callable[[], float]:
    """A function that makes one update, with AdamW and clipping, and returns its seconds."""
    accelerator = Accelerator(
        fsdp_plugin=FullyShardedDataParallelPlugin(transformer_cls_names_to_wrap=["TransformerEncoderLayer"]),
        mixed_precision="no" if precision == "fp32" else precision,
        global_batch_size=micro_batches,
        reproducible=reproducible,
    )
    layers = [nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(*layers)
    loader = DataLoader(torch.randn(micro_batches, tokens, WIDTH))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

    def update() -> float:
        torch.use_deterministic_algorithms(reproducible)
        accelerator.wait_for_everyone()
        start = time.perf_counter()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.wait_for_everyone()
        return time.perf_counter() - start

    return update


def measure(what: str, precision: str, micro_batches: int, tokens: int) -> None:
    state = PartialState()
    if what == "time":
        modes = [trainer(precision, micro_batches, tokens, reproducible) for reproducible in (False, True)]
        rounds = [[mode() for mode in modes] for _ in range(ROUNDS + 1)][1:]
        plain = statistics.median(seconds for seconds, _ in rounds)
        state.print(f"{spread([exact / plain for plain, exact in rounds])} of {plain:.2f} s | ", end="", flush=True)
        return
    trainer(precision, state.num_processes, tokens, True)()  # Its imports and caches are no part of the model.
    peaks = []
    for reproducible in (False, True):
        with peak_memory() as peak:
            update = trainer(precision, micro_batches, tokens, reproducible)
            update()
            peak.restart()  # Building holds the whole model.
            update()
        del update
        peaks.append(max(Accelerator().gather_object([peak.megabytes])))
    state.print(f"{peaks[1] / peaks[0]:.2f} of {peaks[0]:.0f} MB |", flush=True)


def main(rows: list[str]) -> None:
    print("| Precision | Processes | Micro-batches | Tokens | Time | Memory |")
    for row in rows or ROWS:
        precision, processes, *sizes = row.split(":")
        print(f"| {precision} | {processes} | {' | '.join(sizes)} | ", end="", flush=True)
        for what in ("time", "memory"):
            if what == "memory":  # glibc then gives freed tensors back to the system, which takes time.
                os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
            with jobs.launched(int(processes), [__file__, what, precision, *sizes], ["--cpu"]) as job:
                if job.wait():
                    raise SystemExit(job.returncode)
            os.environ.pop("MALLOC_MMAP_THRESHOLD_", None)


if __name__ == "__main__":
    if sys.argv[1:2] in (["time"], ["memory"]):
        measure(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
    else:
        main(sys.argv[1:])
