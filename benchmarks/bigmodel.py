"""Generating with every weight on disk, beside Accelerate and the model in memory; and the peaks of memory (Linux)."""

import contextlib
import io
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import accelerate
import huggingface_hub
import safetensors.torch
import torch
import transformers

import paceline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
WIDTH = 1024
BLOCKS = 32
BUDGET = 256 * 2**20


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def ratio(times: list[float], others: list[float]) -> str:
    values = [a / b for a, b in zip(times, others, strict=True)]
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def generation(scratch: str, dtype: torch.dtype, length: int, rounds: int, budgets: dict[str, Any]) -> None:
    source = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    inputs = transformers.AutoTokenizer.from_pretrained(source)(PROMPT, return_tensors="pt")
    kind = transformers.AutoModelForCausalLM
    on_disk = {"model": "disk", "lm_head": "disk"}
    models = {
        "memory": kind.from_pretrained(source, dtype=dtype),
        # Accelerate's load_checkpoint_and_dispatch loses this model's tied weight. These are its two other ways.
        "in place": kind.from_pretrained(source, dtype=dtype, device_map=on_disk, offload_folder=scratch),
        "copied": accelerate.disk_offload(kind.from_pretrained(source, dtype=dtype), f"{scratch}/{dtype}"),
    }
    for label, max_memory in budgets.items():
        with paceline.init_empty_weights():
            empty = kind.from_config(transformers.AutoConfig.from_pretrained(source), dtype=dtype)
        models[label] = paceline.load_checkpoint_and_dispatch(empty, source, on_disk, max_memory).eval()
    os.sync()
    tokens = {}
    times = {name: [] for name in models}
    for count in (2, *[length] * rounds):  # The first round only warms up.
        for name, model in models.items():
            start = time.perf_counter()
            tokens[name] = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)
            if count == length:
                times[name].append(time.perf_counter() - start)
    peer = list(map(min, times["in place"], times["copied"]))
    for label in budgets:
        ours = times[label]
        same = "yes" if torch.equal(tokens[label], tokens["memory"]) else "NO"
        cells = [f"{statistics.median(ours) / length * 1000:.0f}", ratio(ours, times["memory"]), ratio(ours, peer)]
        print(f"| {label} | {' | '.join(cells)} | {same} |", flush=True)


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = torch.nn.Linear(WIDTH, 4 * WIDTH)
        self.down = torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu())


def large(library: Any, file: str, folder: str) -> Any:
    with library.init_empty_weights():
        model = torch.nn.Sequential(*(Block() for _ in range(BLOCKS)))
    with contextlib.redirect_stderr(io.StringIO()):  # Accelerate's progress bar.
        return library.load_checkpoint_and_dispatch(model, file, "auto", {"cpu": BUDGET}, ["Block"], folder)


def uncache(scratch: str) -> None:
    os.sync()
    for path in Path(scratch).rglob("*.*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def status(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@torch.no_grad()
def peaks(name: str, scratch: str) -> tuple[float, float, float]:
    """In a fresh process: the resident weights, and the peaks above the start, mapped pages of files included."""
    library = {"Paceline": paceline, "Accelerate": accelerate}[name]
    inputs = torch.randn(8, WIDTH)
    library.disk_offload(Block(), f"{scratch}/warm-{name}")(inputs)  # So that code which loads on first use has loaded.
    start = status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    model = large(library, f"{scratch}/large.safetensors", f"{scratch}/{name}")
    loading = status("VmHWM") - start
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(3):
        model(inputs)
    return (
        sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta) / 2**20,
        loading,
        status("VmHWM") - start,
    )


def memory(scratch: str) -> None:
    block = sum(parameter.nbytes for parameter in Block().parameters()) / 2**20
    largest = 16 * WIDTH**2 / 2**20
    print(f"| {BLOCKS * block:,.0f} MiB in a budget of {BUDGET >> 20} | Resident | Peak, loading | Peak, running |")
    print("|---|---|---|---|")
    for name in ("Paceline", "Accelerate"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            resident, loading, running = pool.submit(peaks, name, scratch).result()
        if name == "Paceline":
            print(f"| The bound | | {resident + largest:.0f} | {BUDGET / 2**20 + 2 * block:.0f} |")
        print(f"| {name} | {resident:.0f} | {loading:.0f} | {running:.0f} |", flush=True)


@torch.no_grad()
def uncached(scratch: str) -> None:
    ours, peer = (
        large(library, f"{scratch}/large.safetensors", f"{scratch}/{library.__name__}")
        for library in (paceline, accelerate)
    )
    inputs = torch.randn(256, WIDTH)
    times: list[list[float]] = [[], []]
    for _ in range(5):
        for values, model in zip(times, (ours, peer), strict=True):
            uncache(scratch)
            values.append(seconds(lambda model=model: model(inputs)))
    print("| Files not cached | Seconds | Time against Accelerate |\n|---|---|---|")
    print(f"| One pass of {len(inputs)} rows | {statistics.median(times[0]):.2f} | {ratio(times[0], times[1])} |")


def speed(scratch: str) -> None:
    print("| Everything on disk | ms a token | Time against in memory | Time against Accelerate | Same tokens |")
    print("|---|---|---|---|---|")
    generation(
        scratch, torch.bfloat16, 12, 7, {"bfloat16, as stored": None, "The same in a budget of 64 MB": {"cpu": "64MB"}}
    )
    generation(scratch, torch.float32, 4, 5, {"float32, converted at each use": None})


def write_large(scratch: str) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(Block() for _ in range(BLOCKS)))
    safetensors.torch.save_file(model.state_dict(), f"{scratch}/large.safetensors")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as directory:
        speed(directory)
    with tempfile.TemporaryDirectory() as directory:
        write_large(directory)
        for measure in (memory, uncached):
            print()
            measure(directory)
