"""Whether a batch's cost and the memory stay flat at 10 times the data, and over 100 epochs."""

import statistics
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import psutil
import torch
from harness import added_memory, main, seconds, spread
from loaders import Tokens
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator

KINDS: dict[str, Callable[[int], DataLoader[Any]]] = {
    "`TensorDataset`": lambda times: DataLoader(TensorDataset(torch.randn(100_000 * times, 64)), 256, shuffle=True),
    "Tokens, 2 workers": lambda times: DataLoader(Tokens(12_800 * times), 32, shuffle=True, num_workers=2),
}
BATCHES = 390


def first_batches(loader: DataLoader[Any]) -> None:
    deque(islice(loader, BATCHES), 1)


def data_size() -> None:
    for name, kind in KINDS.items():
        actions = [partial(first_batches, Accelerator(cpu=True).prepare(kind(times))) for times in (1, 10)]
        rounds = [[seconds(action) for action in actions] for _ in range(10)][1:]
        memory = []
        for action in actions:
            with added_memory() as added:
                action()
            memory += added
        ratio = spread([large / small for small, large in rounds])
        print(f"| {name}, 10 times the data | {ratio} | {memory[0]:.0f} to {memory[1]:.0f} added |", flush=True)


def many_epochs() -> None:
    yardstick = DataLoader(Tokens(3200), 32)
    for name, kind in KINDS.items():
        accelerator = Accelerator(cpu=True)
        loader, times, memory = accelerator.prepare(kind(1)), [], []
        for _ in accelerator.epochs(101):
            # The machine's own speed drifts over minutes, so each epoch is timed against a fixed job beside it.
            times.append(seconds(partial(deque, loader, 1)) / seconds(partial(deque, yardstick, 1)))
            memory.append(psutil.Process().memory_info().rss / 1e6)
        ratio = spread([late / statistics.median(times[1:21]) for late in times[-20:]])
        print(
            f"| {name}, epochs 81-100 against 1-20 | {ratio} | {memory[1]:.1f} to {memory[-1]:.1f} in all |", flush=True
        )


if __name__ == "__main__":
    main({"size": data_size, "epochs": many_epochs})
