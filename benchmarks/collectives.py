"""What the ranks send each other, on 2 processes, beside Accelerate and Lightning Fabric."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import accelerate
import torch
from harness import compare, main
from lightning_fabric import Fabric
from torch.utils.data import DataLoader, IterableDataset

import paceline


class Stream(IterableDataset[dict[str, torch.Tensor]]):
    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        rows = torch.randint(30_000, (3, 512)).unbind()
        for _ in range(16 * 200):
            yield {"input_ids": rows[0], "attention_mask": rows[1], "labels": rows[2]}


def accelerators() -> dict[str, Any]:
    return {"Paceline": paceline.Accelerator(cpu=True), "Accelerate": accelerate.Accelerator(cpu=True)}


def metrics() -> None:
    values = {f"metric {number}": torch.rand(8) for number in range(16)}
    gathers = {name: accelerator.gather_for_metrics for name, accelerator in accelerators().items()}
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    gathers["Fabric"] = fabric.all_gather

    def repeated(gather: Callable[[Any], Any]) -> Callable[[], object]:
        return lambda: deque((gather(values) for _ in range(20)), 1)

    compare("`gather_for_metrics` of 16 small tensors, 20 times", {k: repeated(it) for k, it in gathers.items()}, 21)


def dispatch() -> None:
    loaders = {name: accelerator.prepare(DataLoader(Stream(), 16)) for name, accelerator in accelerators().items()}
    work = {name: lambda loader=loader: deque(loader, 1) for name, loader in loaders.items()}
    compare("A dispatched stream, three 16x512 tensors a batch, 100 steps", work, 21)


if __name__ == "__main__":
    main({"metrics": metrics, "dispatch": dispatch}, processes=2)
