"""Gathering a step's results so that each sample counts once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from paceline.core import nested
from paceline.core.errors import DataError, DataWarning, warn
from paceline.distributed import collectives
from paceline.distributed.process import Runtime
from paceline.loop.batch_info import BatchInfo, RowCounts, require_one_start


def gather_for_metrics(runtime: Runtime, value: Any, receipt: BatchInfo | None, as_objects: bool, start: str) -> Any:
    """Join the ranks' values, without the rows that `receipt` marks as repeats."""
    if runtime.size == 1:
        return value
    ranks = receipt.ranks if receipt else None
    if receipt and receipt.uneven:
        warn(
            "With even_batches=False some processes have no batch in a loader's last steps, so gather_for_metrics "
            "gives those steps' samples only to the processes that have one. Use even_batches=True if every process "
            "needs the whole result.",
            DataWarning,
        )
    if as_objects and isinstance(value, torch.Tensor) and value.ndim:
        value = list(value)
    share = receipt.row_counts[runtime.rank] if receipt else None
    samples = share.rows if share else None
    starts, *collected = collectives.collect(runtime, [start, *columns(value, as_objects, samples)], ranks)
    require_one_start([it for it in starts if it])
    joined = iter([_join(parts, receipt) for parts in collected])
    return _map_columns(lambda _: next(joined), value, as_objects, samples)


def columns(value: Any, as_objects: bool, samples: int | None) -> list[Any]:
    """The parts of `value` that hold one row for each sample."""
    found: list[Any] = []

    def note(column: Any) -> Any:
        found.append(column)
        return column

    _map_columns(note, value, as_objects, samples)
    return found


def rows(column: Any) -> int | None:
    """How many rows a column has; None for a single value."""
    if isinstance(column, torch.Tensor | np.ndarray):
        return column.shape[0] if column.ndim else None
    return len(column) if isinstance(column, list | tuple) else None


def _map_columns(function: Callable[[Any], Any], value: Any, as_objects: bool, samples: int | None) -> Any:
    if not nested.is_container(value) or _holds_samples(value, as_objects, samples):
        return function(value)
    return nested.map_children(lambda item: _map_columns(function, item, as_objects, samples), value)


def _holds_samples(value: Any, as_objects: bool, samples: int | None) -> bool:
    """Whether a sequence has one item for each sample, as opposed to one for each field."""
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return False
    if as_objects or not value:
        return True
    if any(isinstance(item, torch.Tensor) for item in value):
        return False
    if isinstance(value, tuple) and all(isinstance(item, list | np.ndarray | Mapping) for item in value):
        return False
    found = [leaf for leaf in nested.leaves(value) if leaf is not None]
    if found and all(isinstance(leaf, torch.Tensor) for leaf in found):
        return False
    # torch's collation gives a list of fields, such as [texts, labels]. A list of samples may look just the same.
    if samples is None or any(rows(item) != samples for item in value):
        return True
    if len(value) == samples > 1:
        raise DataError(
            f"gather_for_metrics cannot tell whether {samples} sequences of {samples} items are this batch's samples "
            "or its fields. Pass use_gather_object=True for samples, or a dict for fields."
        )
    return len(value) == samples


def _join(parts: list[Any], receipt: BatchInfo | None) -> Any:
    first = parts[0]
    if all(part is None for part in parts):
        return None
    shares: list[RowCounts | None] = (
        [s for s in receipt.row_counts if s is not None] if receipt else [None] * len(parts)
    )
    order = _dealt_order(parts, shares) if receipt and receipt.strided else None
    parts = [_real_rows(part, share) for part, share in zip(parts, shares, strict=True)]
    if isinstance(first, torch.Tensor | np.ndarray):
        joined = collectives.concatenate(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
        return joined if order is None else joined[order]
    items = [item for part in parts for item in part]
    return items if order is None else [items[index] for index in order]


def _real_rows(part: Any, share: RowCounts | None) -> Any:
    count = rows(part)
    if count is None:
        part = part[None] if isinstance(part, torch.Tensor | np.ndarray) else [part]
    if share is None or share.real == share.rows:
        return part
    if share.real == 0 or count == share.rows:
        return part[: share.real]
    if count is None:
        warn(
            "gather_for_metrics got one value for a whole batch, and this batch is filled up with repeated samples, "
            "which that value includes. Pass one row for each sample to count each once.",
            DataWarning,
        )
        return part
    raise DataError(
        f"gather_for_metrics must drop {share.rows - share.real} repeated samples from a batch of {share.rows}, but "
        f"got {count} rows for it. Pass one row for each sample, or use gather() for values that are not per sample."
    )


def _dealt_order(parts: list[Any], shares: list[Any]) -> list[int] | None:
    """Where each sample lies in the joined parts, if they were dealt to the ranks one at a time."""
    if any(rows(part) != share.rows for part, share in zip(parts, shares, strict=True)):
        return None
    turns = [(row, rank) for rank, share in enumerate(shares) for row in range(share.real)]
    return sorted(range(len(turns)), key=turns.__getitem__)
