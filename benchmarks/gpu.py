"""Copies that overlap the computing, the cost of a step and the stall of a save, on a CUDA device."""

from collections.abc import Callable
from functools import partial

import torch
from checkpoint import stall
from harness import compare, main
from loaders import Images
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


if __name__ == "__main__":
    if torch.cuda.is_available():
        main({name: partial(row, "cuda") for name, row in {"overlap": overlap, "step": steps, "stall": stall}.items()})
    else:
        print("There is no CUDA device, so its rows are left out.")
