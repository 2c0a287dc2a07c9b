"""Reading a whole batch at once, where that provably gives what the dataset itself would, and draws nothing.

The loop or a `worker_init_fn` may change the dataset at any time, so `holds` is asked before each `read`. That gives
None for indices that are unusual or wrong, and the dataset then gives their result or error.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import raw_memory, torch_private
from paceline.data import huggingface

_UNUSUAL = (IndexError, OverflowError, RuntimeError, TypeError, ValueError)


class TensorRows:
    """A plain `TensorDataset`, perhaps inside plain `Subset`s, under torch's own collation."""

    def __init__(self, dataset: Any) -> None:
        self._outer, self._inner = dataset, _inside(dataset)
        self._tensors = self._inner.tensors

    @staticmethod
    def of(dataset: Any, collate: Any) -> "TensorRows | None":
        inner = _inside(dataset)
        if type(inner) is not TensorDataset or not inner.tensors or not torch_private.is_stock_collation(collate):
            return None
        return TensorRows(dataset) if all(map(raw_memory.is_plain, inner.tensors)) else None

    def holds(self) -> bool:
        return _inside(self._outer) is self._inner and self._inner.tensors is self._tensors

    def read(self, indices: Sequence[Any]) -> list[torch.Tensor] | None:
        try:
            rows = torch.frombuffer(_numbers(self._outer, indices), dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in self._tensors]
        except _UNUSUAL:
            return None


class TableRows:
    """A plain `datasets.Dataset`, perhaps inside plain `Subset`s. It gives samples, for any collation."""

    def __init__(self, dataset: Any) -> None:
        self._outer, self._inner = dataset, _inside(dataset)

    @staticmethod
    def of(dataset: Any) -> "TableRows | None":
        inner = _inside(dataset)
        return TableRows(dataset) if huggingface.is_plain_table(inner) and huggingface.is_unformatted(inner) else None

    def holds(self) -> bool:
        return _inside(self._outer) is self._inner and huggingface.is_unformatted(self._inner)

    def read(self, indices: Sequence[Any]) -> list[dict[str, Any]] | None:
        try:
            return huggingface.stored_rows(self._inner, _numbers(self._outer, indices))
        except _UNUSUAL:
            return None


def _inside(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _numbers(dataset: Any, indices: Sequence[Any]) -> "array[int]":
    """The rows of the innermost dataset."""
    while type(dataset) is Subset:
        subset: Any = dataset.indices
        dataset = dataset.dataset
        if type(subset) in (np.ndarray, torch.Tensor) and all(type(index) is int for index in indices):
            indices = subset[list(indices)].tolist()
        else:
            indices = [subset[index] for index in indices]
    if type(indices) is array and indices.typecode == "q":
        return indices
    if not all(type(index) is int for index in indices):
        raise TypeError("An index is not a plain integer.")
    return array("q", indices)
