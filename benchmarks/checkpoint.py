"""How long a save stalls training, beside Accelerate's, and how a save grows with the number of tensors."""

import functools
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import accelerate
import psutil
import torch

import paceline

ROUNDS = 5
TENSORS = 300


def prepared(library: Any, tensors: int, size: int) -> Any:
    """A model and Adam's two moments: `tensors` large tensors of `size` bytes in all."""
    model = torch.nn.ParameterList(torch.randn(size // 4 // tensors) for _ in range(tensors // 3))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    optimizer.zero_grad()
    accelerator = library.Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    return accelerator


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def stall(folder: str) -> None:
    ours, peer = (prepared(library, TENSORS, 10**9) for library in (paceline, accelerate))
    before = psutil.Process().memory_info().rss
    first = seconds(lambda: ours.save_state(f"{folder}/ours", blocking=False))
    ours.wait_for_checkpoint()
    extra = psutil.Process().memory_info().rss - before
    times: dict[str, list[float]] = {"Accelerate": [], "background": [], "until on disk": [], "blocking": []}
    for _ in range(ROUNDS):
        times["Accelerate"].append(seconds(lambda: peer.save_state(f"{folder}/peer")))
        os.sync()
        times["background"].append(seconds(lambda: ours.save_state(f"{folder}/ours", blocking=False)))
        times["until on disk"].append(seconds(ours.wait_for_checkpoint))
        times["blocking"].append(seconds(lambda: ours.save_state(f"{folder}/ours")))
    print(
        f"Saving 1 GB in {TENSORS} tensors, seconds; the first background save stalls {first:.3f} and adds "
        f"{extra / 1e9:.2f} GB"
    )
    for name, values in times.items():
        print(f"  {name:<15}{spread(values)}")
    ratios = [a / b for a, b in zip(times["Accelerate"], times["background"], strict=True)]
    print(f"  Accelerate's stall / Paceline's: {spread(ratios)}")


def growth(folder: str) -> None:
    print("Tensors of 33 kB: seconds to stall, to write and to load, and the peak of Python's memory")
    for tensors in (TENSORS, 10 * TENSORS):
        accelerator = prepared(paceline, tensors, tensors * 33_000)
        steps = [
            functools.partial(accelerator.save_state, f"{folder}/{tensors}", blocking=False),
            accelerator.wait_for_checkpoint,
            functools.partial(accelerator.load_state, f"{folder}/{tensors}"),
        ]
        medians = map(statistics.median, zip(*([seconds(step) for step in steps] for _ in range(ROUNDS)), strict=True))
        tracemalloc.start()
        for step in steps:
            step()
        print(
            f"  {tensors:>6,}",
            *(f"{it:.3f}" for it in medians),
            f"{tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB",
            sep="  ",
        )
        tracemalloc.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        stall(scratch)
        growth(scratch)
