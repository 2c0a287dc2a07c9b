"""A batch sampler's batch as a list, which remembers if it was a tensor, an array or a tuple.

A dataset's `__getitems__` must get it as it was: a matrix takes a tensor for some rows, and a list of tensors for one
index along each dimension.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch


class IndexBatch(list[Any]):
    """`form` makes the original kind of container out of a list."""

    form: Callable[[list[Any]], Any]

    def as_given(self) -> Any:
        """The indices in their original form."""
        return self.form(list(self))

    def __getitem__(self, place: Any) -> Any:
        found = super().__getitem__(place)
        return like(self, found) if isinstance(place, slice) else found


def of(batch: Iterable[Any]) -> list[Any]:
    """A copy of a sampler's batch."""
    if isinstance(batch, torch.Tensor):
        are_numbers = batch.ndim == 1 and not batch.is_floating_point()
        return (
            _with(batch.tolist(), partial(torch.tensor, dtype=batch.dtype))
            if are_numbers
            else _with(batch, torch.stack)
        )
    if isinstance(batch, np.ndarray):
        return _with(batch, partial(np.array, dtype=batch.dtype))
    return _with(batch, tuple) if type(batch) is tuple else list(batch)


def like(batch: Sequence[Any], indices: Sequence[Any]) -> Sequence[Any]:
    """Other indices, in the form of this batch."""
    return _with(indices, batch.form) if isinstance(batch, IndexBatch) else indices


def _with(indices: Iterable[Any], form: Callable[[list[Any]], Any]) -> IndexBatch:
    batch = IndexBatch(indices)
    batch.form = form
    return batch
