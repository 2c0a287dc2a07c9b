"""Proving that reading a dataset draws no random number, so that its samples need not be seeded one by one."""

import builtins
import dis
import inspect
from collections.abc import Collection
from functools import lru_cache
from itertools import chain, pairwise
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from paceline.core import torch_private

_SCALARS = {type(None), bool, int, float, str, bytes, range, torch.dtype}
_ARRAYS = {np.ndarray, np.memmap}
_SEQUENCES = {list, tuple, range, torch.Tensor, *_ARRAYS}
_MOST_OBJECTS = 200_000
"""Looking through more would delay the first batch."""

_FEW = 32
"""A container of no more is looked through again for each batch."""

_GLOBALS = (torch, np, bool, dict, enumerate, float, int, len, list, max, min, range, slice, str, tuple, zip)
# Attributes of torch, numpy, tensors, arrays and dicts that draw nothing.
_ATTRIBUTES = {
    *("FloatTensor", "LongTensor", "arange", "array", "as_tensor", "asarray", "from_numpy", "tensor"),
    *("cat", "concatenate", "ones", "ones_like", "stack", "zeros", "zeros_like"),
    *("bfloat16", "bool", "float", "float16", "float32", "float64", "int", "int32", "int64", "long", "uint8"),
    *("astype", "clone", "contiguous", "copy", "detach", "item", "to", "tolist"),
    *("T", "permute", "reshape", "shape", "size", "squeeze", "transpose", "unsqueeze", "view"),
    *("get", "items", "keys", "values"),
}


Held = tuple[Any, str, Any]
"""An object or a module's globals, a name in it, and the value that a proof found there."""


class Proof:
    """That a dataset only indexes, and converts, the plain data that it holds."""

    def __init__(self, dataset: Any, held: list[Held], holds_anything: bool = False) -> None:
        self._dataset, self._held = dataset, held
        self.holds_anything = holds_anything
        """The dataset is a sequence of any objects, which it gives out untouched."""
        containers = [] if holds_anything else [it for *_, it in held if type(it) in (list, tuple, dict)]
        self._small = [it for it in containers if is_data([it], _FEW)]
        self._lengths = [(it, len(it)) for it in containers]

    @staticmethod
    def of(dataset: Any) -> "Proof | None":
        outer = dataset
        held: list[Held] = []
        while type(dataset) is Subset:
            held.append((dataset, "dataset", dataset.dataset))
            dataset = dataset.dataset
        if type(dataset) in _SEQUENCES:
            return Proof(outer, held, holds_anything=not is_data([dataset], 0))
        read = (["tensors"], []) if type(dataset) is TensorDataset else _read_by(type(dataset))
        if read is None or hasattr(dataset, "__getitems__"):
            return None
        names, held = read[0], held + read[1]
        values = [inspect.getattr_static(dataset, name, NotImplemented) for name in names]
        held += [(dataset, *it) for it in zip(names, values, strict=True)]
        return Proof(outer, held) if is_data(values) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Proof.of, (self._dataset,)  # A spawned worker has globals of its own.

    def holds(self) -> bool:
        """The loop may give its dataset a transform in mid-epoch."""
        for owner, name, value in self._held:
            now = owner.get(name, NotImplemented) if type(owner) is dict else getattr(owner, name, NotImplemented)
            if now is not value:
                return False
        return not self._lengths or (
            all(len(container) == length for container, length in self._lengths)
            and is_data(self._small, _FEW * len(self._small))
        )


def is_altered(dataset: Any) -> bool:
    """Whether one of torch's own datasets runs the script's code: in a patched method, or in a subset's indices."""
    if type(dataset) not in (Subset, TensorDataset):
        return False
    if type(dataset) is Subset and type(dataset.indices) not in _SEQUENCES:
        return True
    methods = [type(dataset).__getitem__, getattr(dataset, "__getitems__", type(dataset).__getitem__)]
    return not all(map(torch_private.is_torchs, methods)) or is_altered(getattr(dataset, "dataset", None))


def _read_by(kind: Any) -> tuple[Collection[str], list[Held]] | None:
    """The dataset's attributes that its `__getitem__` reads, and what else has to stay as it is."""
    function = inspect.getattr_static(kind, "__getitem__", None)
    if type(function) is not FunctionType or kind.__getattribute__ is not object.__getattribute__:
        return None
    code = function.__code__
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or code.co_argcount != 2:
        return None
    if (used := _names(code, code.co_varnames[0])) is None:
        return None
    visible = {**vars(builtins), **function.__globals__}
    meanings = {name: visible.get(name, NotImplemented) for name in used[1]}
    data = {name: it for name, it in meanings.items() if not any(it is safe for safe in _GLOBALS)}
    held: list[Held] = [(kind, "__getitem__", function), *((function.__globals__, *it) for it in data.items())]
    return (used[0], held) if is_data([*data.values()], 0) else None


@lru_cache(256)
def _names(code: CodeType, itself: str) -> tuple[frozenset[str], frozenset[str]] | None:
    """The dataset's attributes and the globals that `code` reads. None if it reaches anything else."""
    own, outer = set(), set()
    for before, instruction in pairwise(it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"):
        loaded = before.argval if isinstance(before.argval, tuple) else (before.argval,)
        is_variable = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST", "STORE_DEREF"))
        reads_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_variable and itself in loaded:
            if not reads_attribute or instruction.is_jump_target or loaded.index(itself) != len(loaded) - 1:
                return None
            own.add(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            outer.add(instruction.argval)
        elif instruction.opcode in dis.hasname and not (reads_attribute and instruction.argval in _ATTRIBUTES):
            return None
    for inner in (_names(it, itself) for it in code.co_consts if isinstance(it, CodeType)):
        if inner is None:
            return None
        own, outer = own | inner[0], outer | inner[1]
    return frozenset(own), frozenset(outer)


def is_data(values: list[Any], most: int = _MOST_OBJECTS) -> bool:
    """Whether these are numbers, text, tensors and arrays, in lists, tuples and dicts of at most `most` items."""
    while values:
        kinds = {kind for kind in set(map(type, values)) - _SCALARS - {torch.Tensor} if not issubclass(kind, np.number)}
        rest = [it for it in values if type(it) in kinds] if kinds else []
        if not kinds <= {list, tuple, dict, *_ARRAYS} or any(type(it) in _ARRAYS and it.dtype.hasobject for it in rest):
            return False
        containers = [it for it in rest if type(it) not in _ARRAYS] + [it.values() for it in rest if type(it) is dict]
        if (most := most - sum(map(len, containers))) < 0:
            return False
        values = list(chain.from_iterable(containers))
    return True
