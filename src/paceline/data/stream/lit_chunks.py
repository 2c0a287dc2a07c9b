"""What Paceline knows of litdata's streams. It does not import the package."""

import sys
from typing import Any

from torch.utils.data import DataLoader


def is_stream(dataset: Any) -> bool:
    """Whether this is one of litdata's datasets. They count their epochs from 1."""
    return any(kind.__module__.startswith("litdata.") for kind in type(dataset).__mro__)


def split_by_node(dataset: Any, rank: int) -> tuple[int, int] | None:
    """The rank and the number of ranks among which a dataset divides its chunks.

    One that was built before the process group has read the number from the environment, and takes itself for rank 0.
    This gives it the `rank`.
    """
    parts = [part for part in _plain_parts(dataset) if part.distributed_env.world_size > 1]
    for part in parts:
        if part.distributed_env.global_rank == 0 and rank:
            part.distributed_env.global_rank = rank
            part.shuffler = None
    return (parts[0].distributed_env.global_rank, parts[0].distributed_env.world_size) if parts else None


def as_stock_loader(loader: Any) -> Any:
    """For a `StreamingDataLoader`, torch's loader of the same batches. That class adds only a position of its own."""
    if type(loader) is not getattr(sys.modules.get("litdata"), "StreamingDataLoader", None):
        return loader
    if getattr(loader.dataset, "is_cycling", bool)() and loader.dataset.resume:
        return loader  # Each epoch goes on where the last has ended, and only that class knows where.
    same = ("batch_size", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
    options = {name: getattr(loader, name) for name in (*same, "generator", "prefetch_factor", "persistent_workers")}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn.collate_fn, drop_last=loader.drop_last, **options)


def _plain_parts(dataset: Any) -> list[Any]:
    if not is_stream(dataset):
        return []
    if hasattr(dataset, "distributed_env"):
        return [dataset]
    return [part for inner in getattr(dataset, "_datasets", ()) for part in _plain_parts(inner)]
