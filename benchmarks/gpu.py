"""Copies that overlap the computing, the cost of a step and the stall of a save, on a CUDA device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from checkpoint import stall
from harness import compare, main
from loaders import Images, Tokens, tensors
from torch.utils.data import DataLoader
from training import LIBRARIES, Loop, steps


def overlap(device: str) -> None:
    """The loop reads its loss in each step, as most do, so only a copy that began earlier can overlap."""

    def trainer(library: str) -> Callable[[], None]:
        network = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 7, 2), torch.nn.ReLU(), torch.nn.Conv2d(64, 64, 3))
        loader = DataLoader(Images(), 32, shuffle=True, num_workers=4, pin_memory=True, persistent_workers=True)
        loop = Loop(library, network.to(device), torch.optim.SGD(network.parameters(), 0.01), loader, device)

        def train() -> None:
            for images, _ in loop.loader:
                loss = loop.model(images.to(device, non_blocking=True)).mean()
                loop.backward(loss)
                loss.item()

        return train

    compare(f"An epoch of images through two convolutions, {device}", {it: trainer(it) for it in LIBRARIES})


def delivery(title: str, dataset: Callable[[], Any], device: str, **options: Any) -> None:
    """The peers run with and without `pin_memory`, since either can be the faster."""

    def epoch(library: str, pinned: bool) -> Callable[[], None]:
        network = torch.nn.Linear(1, 1)
        loader = DataLoader(data, shuffle=True, pin_memory=pinned, **options)
        loader = Loop(library, network, torch.optim.SGD(network.parameters(), 0.01), loader, device).loader

        def deliver() -> None:
            for batch in loader:
                if library == "torch":
                    for tensor in batch.values() if isinstance(batch, dict) else batch:
                        tensor.to(device, non_blocking=True)

        return deliver

    data = dataset()
    work = {it: epoch(it, False) for it in LIBRARIES} | {f"{it} pinned": epoch(it, True) for it in LIBRARIES[1:]}
    compare(f"{title}, onto {device}", work, 3)


ROWS: dict[str, Callable[[str], None]] = {
    "overlap": overlap,
    "step": partial(steps, rounds=60),
    "stall": stall,
    "tensors": partial(delivery, "`TensorDataset`, batch 256, no workers", tensors, batch_size=256),
    "tokens": partial(
        delivery, "Dicts of tokens, batch 32, 2 workers", Tokens, batch_size=32, num_workers=2, persistent_workers=True
    ),
}

if __name__ == "__main__":
    if torch.cuda.is_available():
        main({name: partial(row, "cuda") for name, row in ROWS.items()})
    else:
        print("There is no CUDA device, so its rows are left out.")
