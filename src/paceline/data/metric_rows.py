"""Gathering a step's results so that each sample counts once.

A value is taken apart into columns, which have one row for each sample. The ranks exchange their columns, drop the rows
that only filled up a batch, and put the joined columns back into the value's structure.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from paceline.core import nested
from paceline.core.errors import DataError, DataWarning, warn
from paceline.distributed import collectives
from paceline.distributed.process import Runtime
from paceline.loop.batch_info import BatchInfo, RowCounts, require_one_start


def gather_for_metrics(runtime: Runtime, value: Any, batch_info: BatchInfo | None, as_objects: bool, start: str) -> Any:
    """Join the ranks' values, without the rows that `batch_info` marks as repeats.

    `start` is where this rank's iteration began. It travels with the values, to find ranks that began elsewhere.
    """
    if runtime.size == 1:
        return value
    ranks = batch_info.ranks if batch_info else None
    if batch_info and batch_info.uneven:
        warn(
            "With even_batches=False some processes have no batch in a loader's last steps, so gather_for_metrics "
            "gives those steps' samples only to the processes that have one. Use even_batches=True if every process "
            "needs the whole result.",
            DataWarning,
        )
    if as_objects and isinstance(value, torch.Tensor) and value.ndim:
        value = list(value)
    counts = batch_info.row_counts[runtime.rank] if batch_info else None
    samples = counts.rows if counts else None
    starts, *collected = collectives.collect(runtime, [start, *columns(value, as_objects, samples)], ranks)
    require_one_start([start for start in starts if start])
    joined = iter([_join(parts, batch_info) for parts in collected])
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
    if not value:
        return True
    if as_objects:
        # As in `(masks, classes)`. Samples come in a list, or in a tuple that is as long as the batch.
        has_fields = samples is not None and all(type(item) is list and len(item) == samples for item in value)
        return not (has_fields and (isinstance(value, tuple) or len(value) != samples))
    if _plainly_holds_fields(value):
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


def _plainly_holds_fields(value: list[Any] | tuple[Any, ...]) -> bool:
    """As in `[logits, texts]`, `(labels, texts)` or `[{"logits": logits}]`."""
    if any(isinstance(item, torch.Tensor) for item in value):
        return True
    if isinstance(value, tuple) and all(isinstance(item, list | np.ndarray | Mapping) for item in value):
        return True
    leaves = [leaf for leaf in nested.leaves(value) if leaf is not None]
    return bool(leaves) and all(isinstance(leaf, torch.Tensor) for leaf in leaves)


def _join(parts: list[Any], batch_info: BatchInfo | None) -> Any:
    """One column, from its part on each rank that has a batch."""
    if all(part is None for part in parts):
        return None
    if batch_info is None:
        return _concatenate([_real_rows(part, None) for part in parts], None)
    row_counts = [counts for counts in batch_info.row_counts if counts is not None]
    order = _strided_order(parts, row_counts) if batch_info.strided else None
    real_parts = [_real_rows(part, counts) for part, counts in zip(parts, row_counts, strict=True)]
    return _concatenate(real_parts, order)


def _concatenate(parts: list[Any], order: list[int] | None) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor | np.ndarray):
        joined = collectives.concatenate(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)
        return joined if order is None else joined[order]
    items = [item for part in parts for item in part]
    return items if order is None else [items[index] for index in order]


def _real_rows(part: Any, counts: RowCounts | None) -> Any:
    """A rank's column without its repeats. A single value becomes one row."""
    count = rows(part)
    if count is None:
        part = part[None] if isinstance(part, torch.Tensor | np.ndarray) else [part]
    if counts is None or counts.real == counts.rows:
        return part
    if counts.real == 0 or count == counts.rows:
        return part[: counts.real]
    if count is None:
        warn(
            "gather_for_metrics got one value for a whole batch, and this batch is filled up with repeated samples, "
            "which that value includes. Pass one row for each sample to count each once.",
            DataWarning,
        )
        return part
    raise DataError(
        f"gather_for_metrics must drop {counts.rows - counts.real} repeated samples from a batch of {counts.rows}, but "
        f"got {count} rows for it. Pass one row for each sample, or use gather() for values that are not per sample."
    )


def _strided_order(parts: list[Any], row_counts: list[RowCounts]) -> list[int] | None:
    """Where each sample lies in the joined parts, if they were dealt to the ranks one at a time."""
    if any(rows(part) != counts.rows for part, counts in zip(parts, row_counts, strict=True)):
        return None
    turns = [(row, rank) for rank, counts in enumerate(row_counts) for row in range(counts.real)]
    return sorted(range(len(turns)), key=turns.__getitem__)
