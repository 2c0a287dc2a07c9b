"""Reading a whole batch at once, where that provably gives what reading sample by sample would."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import memory, torch_private
from paceline.data import hf

_UNUSUAL = (IndexError, OverflowError, RuntimeError, TypeError, ValueError)


class TensorRows:
    """A plain `TensorDataset`, perhaps inside plain `Subset`s, under torch's own collation."""

    def __init__(self, dataset: TensorDataset, subsets: Sequence[Any]) -> None:
        self._dataset, self._subsets = dataset, subsets

    @staticmethod
    def of(dataset: Any, collate: Any) -> "TensorRows | None":
        dataset, subsets = _inside(dataset)
        if type(dataset) is not TensorDataset or not dataset.tensors or not torch_private.is_stock_collation(collate):
            return None
        return TensorRows(dataset, subsets) if all(map(memory.is_plain, dataset.tensors)) else None

    def read(self, indices: Sequence[Any]) -> list[torch.Tensor] | None:
        """None for indices that are unusual or wrong. Reading them one by one then gives their result or error."""
        try:
            rows = torch.frombuffer(_numbers(self._subsets, indices), dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in self._dataset.tensors]
        except _UNUSUAL:
            return None


class TableRows:
    """A plain `datasets.Dataset`, perhaps inside plain `Subset`s. It gives samples, for any collation."""

    def __init__(self, dataset: Any, subsets: Sequence[Any]) -> None:
        self._dataset, self._subsets = dataset, subsets

    @staticmethod
    def of(dataset: Any) -> "TableRows | None":
        dataset, subsets = _inside(dataset)
        return TableRows(dataset, subsets) if hf.is_plain_table(dataset) and hf.is_unformatted(dataset) else None

    def holds(self) -> bool:
        """Whether the rows are still as stored, so that reading them draws nothing."""
        return hf.is_unformatted(self._dataset)

    def read(self, indices: Sequence[Any]) -> list[dict[str, Any]] | None:
        """None if the dataset has to be asked after all."""
        try:
            return hf.stored_rows(self._dataset, _numbers(self._subsets, indices))
        except _UNUSUAL:
            return None


def _inside(dataset: Any) -> tuple[Any, list[Any]]:
    """The dataset under plain `Subset`s, and their indices from the outermost on."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, subsets


def _numbers(subsets: Sequence[Any], indices: Sequence[Any]) -> "array[int]":
    for subset in subsets:
        if type(subset) in (np.ndarray, torch.Tensor) and all(type(index) is int for index in indices):
            indices = subset[list(indices)].tolist()
        else:
            indices = [subset[index] for index in indices]
    if type(indices) is array and indices.typecode == "q":
        return indices
    if not all(type(index) is int for index in indices):
        raise TypeError("An index is not a plain integer.")
    return array("q", indices)
