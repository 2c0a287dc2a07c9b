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

_ERRORS_OF_UNUSUAL_INDICES = (IndexError, OverflowError, RuntimeError, TypeError, ValueError)


class TensorRows:
    """A plain `TensorDataset`, perhaps inside plain `Subset`s, under torch's own collation."""

    def __init__(self, dataset: Any) -> None:
        self._outer = dataset
        self._inner = _inside_subsets(dataset)
        self._tensors = self._inner.tensors

    @staticmethod
    def of(dataset: Any, collate: Any) -> "TensorRows | None":
        """A reader, if the dataset and its collation are such."""
        inner = _inside_subsets(dataset)
        if type(inner) is not TensorDataset or not inner.tensors or not torch_private.is_stock_collation(collate):
            return None
        return TensorRows(dataset) if all(map(raw_memory.is_plain, inner.tensors)) else None

    def holds(self) -> bool:
        """Whether the dataset still has the tensors that it had."""
        return _inside_subsets(self._outer) is self._inner and self._inner.tensors is self._tensors

    def read(self, indices: Sequence[Any]) -> list[torch.Tensor] | None:
        """The collated batch, or None if the dataset has to be asked."""
        try:
            rows = torch.frombuffer(_inner_indices(self._outer, indices), dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in self._tensors]
        except _ERRORS_OF_UNUSUAL_INDICES:
            return None


class TableRows:
    """A plain `datasets.Dataset`, perhaps inside plain `Subset`s. It gives samples, for any collation."""

    def __init__(self, dataset: Any) -> None:
        self._outer = dataset
        self._inner = _inside_subsets(dataset)

    @staticmethod
    def of(dataset: Any) -> "TableRows | None":
        """A reader, if the dataset is such a table and has no format."""
        inner = _inside_subsets(dataset)
        return TableRows(dataset) if huggingface.is_plain_table(inner) and huggingface.is_unformatted(inner) else None

    def holds(self) -> bool:
        """Whether it is still the same table, and has no format."""
        return _inside_subsets(self._outer) is self._inner and huggingface.is_unformatted(self._inner)

    def read(self, indices: Sequence[Any]) -> list[dict[str, Any]] | None:
        """The samples, or None if the dataset has to be asked."""
        try:
            return huggingface.stored_rows(self._inner, _inner_indices(self._outer, indices))
        except _ERRORS_OF_UNUSUAL_INDICES:
            return None


def _inside_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def _inner_indices(dataset: Any, indices: Sequence[Any]) -> "array[int]":
    """The indices into the innermost dataset that these stand for."""
    while type(dataset) is Subset:
        chosen: Any = dataset.indices
        dataset = dataset.dataset
        if type(chosen) in (np.ndarray, torch.Tensor) and all(type(index) is int for index in indices):
            indices = chosen[list(indices)].tolist()
        else:
            indices = [chosen[index] for index in indices]
    if type(indices) is array and indices.typecode == "q":
        return indices
    if not all(type(index) is int for index in indices):
        raise TypeError("An index is not a plain integer.")
    return array("q", indices)
