"""Proving that reading a dataset draws no random number, so that its samples need not be seeded one by one.

Inside any number of plain `Subset`s, there is a proof for a list, tuple, range, tensor or array, for a `TensorDataset`,
and for a class whose `__getitem__` meets all of these:

1. `bytecode` understands it, and it has no closure or default argument.
2. The attributes of `self` that it reads are plain data (`is_data`).
3. The globals that it reads are in `_SAFE_GLOBALS`, or are plain data without items.
4. Any other attribute that it reads is in `_SAFE_ATTRIBUTES`.

Without a proof the dataset is seeded, which gives the same batches and only takes longer. A wrong proof would break
exact resuming in silence, so in doubt there is none. The script may change what a proof rests on, so `holds` is asked
before each batch.
"""

import builtins
import inspect
from collections.abc import Collection
from itertools import chain
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import nested, torch_private
from paceline.data.map_style import bytecode

_ARRAYS = {np.ndarray, np.memmap}
_CONTAINERS = {list, tuple, dict}
_SEQUENCES = {list, tuple, range, torch.Tensor, *_ARRAYS}
_ALWAYS_DATA = {torch.Tensor, *nested.SCALAR_TYPES}
_MAYBE_DATA = _CONTAINERS | _ARRAYS
_MOST_OBJECTS = 200_000
"""Looking through more would delay the first batch."""

_FEW = 32
"""A container of no more is looked through again for each batch."""

_SAFE_GLOBALS = (torch, np, bool, dict, enumerate, float, int, len, list, max, min, range, slice, str, tuple, zip)
# Attributes of torch, numpy, tensors, arrays and dicts that draw nothing.
_SAFE_ATTRIBUTES = {
    *("FloatTensor", "LongTensor", "arange", "array", "as_tensor", "asarray", "from_numpy", "tensor"),
    *("cat", "concatenate", "ones", "ones_like", "stack", "zeros", "zeros_like"),
    *("bfloat16", "bool", "float", "float16", "float32", "float64", "int", "int32", "int64", "long", "uint8"),
    *("astype", "clone", "contiguous", "copy", "detach", "item", "to", "tolist"),
    *("T", "permute", "reshape", "shape", "size", "squeeze", "transpose", "unsqueeze", "view"),
    *("get", "items", "keys", "values"),
}


Premise = tuple[Any, str, Any]
"""An object or a module's globals, a name in it, and the value that a proof found there."""


class Proof:
    """That a dataset only indexes, and converts, the plain data that it holds."""

    def __init__(self, dataset: Any, premises: list[Premise], holds_anything: bool = False) -> None:
        self._dataset = dataset
        self._premises = premises
        self.holds_anything = holds_anything
        """The dataset is a sequence of any objects, which it gives out untouched."""
        containers = [] if holds_anything else [value for *_, value in premises if type(value) in _CONTAINERS]
        self._small_containers = [container for container in containers if is_data([container], _FEW)]
        self._lengths = [(container, len(container)) for container in containers]

    @staticmethod
    def of(dataset: Any) -> "Proof | None":
        """The proof for a dataset, if there is one."""
        inner = dataset
        premises: list[Premise] = []
        while type(inner) is Subset:
            premises.append((inner, "dataset", inner.dataset))
            inner = inner.dataset
        if type(inner) in _SEQUENCES:
            return Proof(dataset, premises, holds_anything=not is_data([inner], 0))
        reads = (["tensors"], []) if type(inner) is TensorDataset else _getitem_reads(type(inner))
        if reads is None or hasattr(inner, "__getitems__"):
            return None
        names, code_premises = reads
        attributes = {name: inspect.getattr_static(inner, name, NotImplemented) for name in names}
        premises += code_premises
        premises += [(inner, name, value) for name, value in attributes.items()]
        return Proof(dataset, premises) if is_data(list(attributes.values())) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Proof.of, (self._dataset,)  # A spawned worker has globals of its own.

    def holds(self) -> bool:
        """Whether the premises are still true. The loop may give its dataset a transform in mid-epoch."""
        for owner, name, value in self._premises:
            now = owner.get(name, NotImplemented) if type(owner) is dict else getattr(owner, name, NotImplemented)
            if now is not value:
                return False
        return not self._lengths or (
            all(len(container) == length for container, length in self._lengths)
            and is_data(self._small_containers, _FEW * len(self._small_containers))
        )


def is_altered(dataset: Any) -> bool:
    """Whether one of torch's own datasets runs the script's code: in a patched method, or in a subset's indices."""
    if type(dataset) not in (Subset, TensorDataset):
        return False
    if type(dataset) is Subset and type(dataset.indices) not in _SEQUENCES:
        return True
    methods = [type(dataset).__getitem__, getattr(dataset, "__getitems__", type(dataset).__getitem__)]
    return not all(map(torch_private.is_torchs, methods)) or is_altered(getattr(dataset, "dataset", None))


def is_data(values: list[Any], most: int = _MOST_OBJECTS) -> bool:
    """Whether these are numbers, text, tensors and arrays, in lists, tuples and dicts of at most `most` items."""
    # One level of nesting at a time and by type, so that a long list of scalars takes no loop in Python.
    while values:
        kinds = {kind for kind in set(map(type, values)) - _ALWAYS_DATA if not issubclass(kind, np.number)}
        if not kinds:
            return True
        if not kinds <= _MAYBE_DATA:
            return False
        if kinds & _ARRAYS and any(type(value) in _ARRAYS and value.dtype.hasobject for value in values):
            return False
        containers = [value for value in values if type(value) in _CONTAINERS]
        containers += [container.values() for container in containers if type(container) is dict]
        most -= sum(map(len, containers))
        if most < 0:
            return False
        values = list(chain.from_iterable(containers))
    return True


def _getitem_reads(kind: Any) -> tuple[Collection[str], list[Premise]] | None:
    """The dataset's attributes that its `__getitem__` reads, and what else has to stay as it is."""
    function = inspect.getattr_static(kind, "__getitem__", None)
    if not _is_plain_method(function) or kind.__getattribute__ is not object.__getattribute__:
        return None
    assert function is not None
    names = bytecode.names_read(function.__code__)
    if names is None or not names.other_attributes <= _SAFE_ATTRIBUTES:
        return None
    visible = {**vars(builtins), **function.__globals__}
    premises: list[Premise] = [(kind, "__getitem__", function)]
    for name in names.global_names:
        value = visible.get(name, NotImplemented)
        if any(value is safe for safe in _SAFE_GLOBALS):
            continue
        if not is_data([value], 0):
            return None
        premises.append((function.__globals__, name, value))
    return names.own_attributes, premises


def _is_plain_method(function: Any) -> bool:
    """A Python function of `self` and an index, whose variables get their values from nowhere else."""
    if type(function) is not FunctionType:
        return False
    brings_values = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    return not brings_values and function.__code__.co_argcount == 2
