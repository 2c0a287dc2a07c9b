"""Reading a whole batch at once, where that provably gives what reading sample by sample would."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import memory, torch_private


class TensorRows:
    """A plain `TensorDataset`, perhaps inside plain `Subset`s, under torch's own collation."""

    def __init__(self, dataset: TensorDataset, subsets: Sequence[Any]) -> None:
        self._dataset, self._subsets = dataset, subsets

    @staticmethod
    def of(dataset: Any, collate: Any) -> "TensorRows | None":
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or not dataset.tensors or not torch_private.is_stock_collation(collate):
            return None
        return TensorRows(dataset, subsets) if all(map(memory.is_plain, dataset.tensors)) else None

    def read(self, indices: Sequence[Any]) -> list[torch.Tensor] | None:
        """None for indices that are unusual or wrong. Reading them one by one then gives their result or error."""
        try:
            for subset in self._subsets:
                if type(subset) in (np.ndarray, torch.Tensor) and all(type(index) is int for index in indices):
                    indices = subset[list(indices)].tolist()
                else:
                    indices = [subset[index] for index in indices]
            if type(indices) is not array:
                if not all(type(index) is int for index in indices):
                    return None
                indices = array("q", indices)
            rows = torch.frombuffer(indices, dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in self._dataset.tensors]
        except (IndexError, RuntimeError, TypeError, ValueError):
            return None
