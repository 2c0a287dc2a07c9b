"""How long a save stalls training, beside Accelerate's, and how a save grows with the number of tensors."""

import functools
import os
import statistics
import tempfile
import tracemalloc
from typing import Any

import accelerate
import torch
from harness import added_memory, compare, main, seconds

import paceline

ROUNDS = 5
TENSORS = 300


def prepared(library: Any, tensors: int, size: int, device: str = "cpu") -> Any:
    """A model and Adam's two moments: `tensors` large tensors of `size` bytes in all."""
    model = torch.nn.ParameterList(torch.randn(size // 4 // tensors, device=device) for _ in range(tensors // 3))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model).backward()
    optimizer.step()
    optimizer.zero_grad()
    accelerator = library.Accelerator(cpu=device == "cpu")
    accelerator.prepare(model, optimizer)
    return accelerator


def stall(device: str = "cpu") -> None:
    ours, peer = (prepared(library, TENSORS, 10**9, device) for library in (paceline, accelerate))

    def settle() -> None:
        ours.wait_for_checkpoint()
        os.sync()

    with tempfile.TemporaryDirectory() as folder:
        save, theirs = functools.partial(ours.save_state, f"{folder}/ours"), lambda: peer.save_state(f"{folder}/peer")
        with added_memory() as added:
            first = seconds(lambda: save(blocking=False))
            settle()
        work = {"Paceline": lambda: save(blocking=False), "Accelerate": theirs}
        compare(f"The stall of a background save of 1 GB, {device}", work, 5, settle)
        compare(f"A blocking save of 1 GB, {device}", {"Paceline": save, "Accelerate": theirs}, 5, settle)
    print(f"The first background save stalls {first:.2f} s, and keeps {added[0]:.0f} MB of buffers.")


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
        main({"stall": stall, "growth": lambda: growth(scratch)})
