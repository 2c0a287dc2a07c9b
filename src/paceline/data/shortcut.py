"""Reading a whole batch at once, where that provably gives what reading sample by sample would."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import torch_private


class TensorRows:
    """A plain `TensorDataset`, perhaps inside plain `Subset`s, under torch's own collation."""

    def __init__(self, dataset: TensorDataset, subsets: Sequence[Sequence[int]]) -> None:
        self._dataset, self._subsets = dataset, subsets

    @staticmethod
    def of(dataset: Any, collate: Any) -> "TensorRows | None":
        subsets = []
        while type(dataset) is Subset:
            subsets.append(dataset.indices)
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or not dataset.tensors or not torch_private.is_stock_collation(collate):
            return None
        return TensorRows(dataset, subsets) if all(map(is_plain, dataset.tensors)) else None

    def read(self, indices: Sequence[Any]) -> list[torch.Tensor] | None:
        """None for indices that are unusual or wrong. Reading them one by one then gives their result or error."""
        try:
            for subset in self._subsets:
                indices = [subset[index] for index in indices]
            if type(indices) is not array:
                if not all(type(index) is int for index in indices):
                    return None
                indices = array("q", indices)
            rows = torch.frombuffer(indices, dtype=torch.int64)
            return [tensor.index_select(0, rows) for tensor in self._dataset.tensors]
        except (IndexError, RuntimeError, TypeError, ValueError):
            return None


def is_storage(dataset: Any) -> bool:
    """Whether reading a sample runs none of the user's code, and so draws no random number."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    parts = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(part) in (list, tuple, range, np.ndarray, torch.Tensor) for part in parts)


def is_plain(value: Any) -> bool:
    """A dense tensor on the CPU, in the usual layout, that nothing else is attached to."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
        and value.is_contiguous()
    )
