"""Saves and loads of 1 GB beside Accelerate's, and how a save grows with the number of tensors."""

import functools
import os
import shutil
import statistics
import tempfile
import threading
import tracemalloc
from pathlib import Path
from typing import Any

import accelerate
import torch
from harness import compare, main, seconds, spread

import paceline

ROUNDS = 5
TENSORS = 300


def prepared(library: Any, tensors: int, size: int, device: str = "cpu", **settings: Any) -> Any:
    """A model and Adam's two moments: `tensors` large tensors of `size` bytes in all, after one update."""
    model = torch.nn.ParameterList(torch.randn(size // 4 // tensors, device=device) for _ in range(tensors // 3))
    accelerator = library.Accelerator(cpu=device == "cpu", **settings)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.backward(sum(parameter.sum() for parameter in model))
    optimizer.step()
    optimizer.zero_grad()
    return accelerator


def settle() -> None:
    """As in a real job, a save comes long after the one before, and after the first call of `checkpoint()`."""
    for thread in threading.enumerate():
        if thread.name.startswith("paceline-") and not thread.daemon:
            thread.join()
    os.sync()


def stall(device: str = "cpu") -> None:
    peer = prepared(accelerate, TENSORS, 10**9, device)
    with tempfile.TemporaryDirectory() as folder:
        theirs = functools.partial(peer.save_state, f"{folder}/peer")
        ratios = []
        for number in range(ROUNDS):
            ours = prepared(paceline, TENSORS, 10**9, device, project_dir=f"{folder}/{number}")
            ours.checkpoint(every=1000)
            settle()
            first = seconds(ours.checkpoint)
            ours.end_training()
            shutil.rmtree(f"{folder}/{number}")
            settle()
            ratios.append(seconds(theirs) / first)
        print(f"| The stall of a run's first background save of 1 GB, {device} | {spread(ratios)} |")
        work = {"Paceline": lambda: ours.save_state(f"{folder}/ours", blocking=False), "Accelerate": theirs}
        compare(f"The stall of a later one, {device}", work, ROUNDS, settle)


def blocking() -> None:
    """Each save goes over the one before, as it does under a fixed name."""
    ours, peer = (prepared(library, TENSORS, 10**9) for library in (paceline, accelerate))
    data = torch.rand(10**9 // 4).numpy()

    def synced(folder: str) -> None:
        peer.save_state(folder)
        for name in os.listdir(folder):
            with open(f"{folder}/{name}", "rb") as file:
                os.fsync(file.fileno())

    def bare(path: str) -> None:
        with open(path, "wb") as file:
            file.write(data.data)
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory() as folder:
        save = {"Paceline": lambda: ours.save_state(f"{folder}/ours")}
        work = save | {"Accelerate": lambda: synced(f"{folder}/peer")}
        compare("A blocking save of 1 GB, beside Accelerate's with its files synced", work, 7, settle)
        compare("The same, beside a bare write and sync", save | {"bare": lambda: bare(f"{folder}/bare")}, 7, settle)
        work = {"Paceline": lambda: ours.load_state(f"{folder}/ours")}
        compare("A verified load_state", work | {"Accelerate": lambda: peer.load_state(f"{folder}/peer")}, 7)


def frozen() -> None:
    """1 GB of frozen weights in 100 tensors, with 1% as many in adapters, which Adam trains."""
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for once in (False, True):
            base = [torch.nn.Parameter(torch.randn(2_500_000), requires_grad=False) for _ in range(100)]
            model = torch.nn.ParameterList([*base, *(torch.randn(25_000) for _ in range(100))])
            config = paceline.ProjectConfiguration(f"{folder}/{once}", save_frozen_once=once)
            accelerator = paceline.Accelerator(cpu=True, project_config=config)
            model, optimizer = accelerator.prepare(model, torch.optim.Adam(list(model)[100:]))
            stalls = []
            for _ in range(ROUNDS + 1):
                accelerator.backward(sum(parameter.sum() for parameter in list(model)[100:]))
                optimizer.step()
                optimizer.zero_grad()
                stalls.append(seconds(accelerator.checkpoint))
                settle()
            size = sum(path.stat().st_size for path in Path(accelerator.resume()).iterdir())
            results[once] = statistics.median(stalls[1:]), size
    (stall_all, size_all), (stall_once, size_once) = results.values()
    print(f"With save_frozen_once, a later save has 1/{size_all / size_once:.0f} of the bytes, and stalls", end=" ")
    print(f"1/{stall_all / stall_once:.0f} as long: {stall_once * 1000:.1f} ms against {stall_all * 1000:.0f}.")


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
        main({"stall": stall, "blocking": blocking, "frozen": frozen, "growth": lambda: growth(scratch)})
