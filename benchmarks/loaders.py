"""Prepared loaders and a prepared step, beside plain torch, Accelerate and torchdata."""

import contextlib
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import accelerate
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import paceline

ROUNDS = 5
Work = dict[str, Callable[[], object]]


class Tokens(Dataset[dict[str, Any]]):
    def __init__(self) -> None:
        self.rows = torch.randint(30_000, (16_000, 128))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {"input_ids": row, "attention_mask": row, "labels": row, "id": index}


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self) -> None:
        self.images = torch.rand(64, 3, 224, 224)

    def __len__(self) -> int:
        return 4800

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index % 64], index


def epochs(dataset: Any, **options: Any) -> Work:
    loaders = {
        "Paceline": paceline.Accelerator(cpu=True).prepare(DataLoader(dataset, shuffle=True, **options)),
        "torch": DataLoader(dataset, shuffle=True, **options),
        "Accelerate": accelerate.Accelerator(cpu=True).prepare(DataLoader(dataset, shuffle=True, **options)),
        "torchdata": StatefulDataLoader(dataset, shuffle=True, **options),
    }
    return {name: lambda loader=loader: sum(1 for _ in loader) for name, loader in loaders.items()}


def seeking() -> Work:
    def first_batch(library: Any) -> Callable[[], object]:
        loader = library.Accelerator(cpu=True).prepare(DataLoader(range(10**7), 100, shuffle=True))
        return lambda: next(iter(library.skip_first_batches(loader, 90_000)))

    return {"Paceline": first_batch(paceline), "Accelerate": first_batch(accelerate)}


def steps() -> Work:
    def trainer(library: Any) -> Callable[[], object]:
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 64)
        accumulate, backward = contextlib.nullcontext, torch.Tensor.backward
        if library:
            accelerator = library.Accelerator(cpu=True)
            model, optimizer = accelerator.prepare(model, optimizer)
            accumulate, backward = accelerator.accumulate, accelerator.backward

        def train() -> None:
            for _ in range(200):
                with accumulate(model):
                    backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()

        return train

    return {"Paceline": trainer(paceline), "torch": trainer(None), "Accelerate": trainer(accelerate)}


ROWS: dict[str, Callable[[], Work]] = {
    "tensors": lambda: epochs(TensorDataset(torch.randn(100_000, 64), torch.randn(100_000)), batch_size=256),
    "tokens": lambda: epochs(Tokens(), batch_size=32, num_workers=2),
    "tokens, no workers": lambda: epochs(Tokens(), batch_size=32),
    "images": lambda: epochs(Images(), batch_size=32, num_workers=2),
    "seeking": seeking,
    "step": steps,
}


def measure(name: str) -> None:
    work = ROWS[name]()
    times: dict[str, list[float]] = {who: [] for who in work}
    for _ in range(ROUNDS * (20 if name == "step" else 1)):  # Its differences are small, so its rounds are many.
        for who, action in work.items():
            start = time.perf_counter()
            action()
            times[who].append(time.perf_counter() - start)
    ours = times.pop("Paceline")
    fastest = min(times, key=lambda who: statistics.median(times[who]))
    ratios = [theirs / own for theirs, own in zip(times[fastest], ours, strict=True)]
    print(
        f"{name:<20}{statistics.median(ours):8.4f} s  {statistics.median(ratios):7.2f} times as fast as {fastest} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torchdata")
    warnings.filterwarnings("ignore", "next.iter.loader")
    torch.set_num_threads(1)
    for row in sys.argv[1:] or ROWS:
        measure(row)
