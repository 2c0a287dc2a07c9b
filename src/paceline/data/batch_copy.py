"""A batch with memory of its own.

It runs none of a container's code: a constructor may transform its items, and `copy.deepcopy` would copy the whole
corpus behind a slice, and any tokenizer or file that a batch refers to.
"""

from collections import OrderedDict
from contextlib import suppress
from types import MappingProxyType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

from paceline.core import nested, raw_memory
from paceline.core.nested import SCALAR_TYPES

_BUILT_IN_BASES = (list, tuple, OrderedDict, dict)


def with_own_memory(batch: Any) -> Any:
    """Copy tensors, arrays and containers, with their attributes. Other objects are shared."""
    return _Copies().of(batch)


class _Copies:
    """The copies of one batch's parts. What the batch holds twice is copied once, so it may refer to itself."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}
        self._storages: dict[tuple[int, int], torch.UntypedStorage] = {}

    def of(self, value: Any) -> Any:
        if type(value) in SCALAR_TYPES:
            return value
        if id(value) not in self._made:
            if isinstance(value, torch.Tensor):
                self._made[id(value)] = self._tensor(value)
            elif isinstance(value, np.ndarray):
                self._made[id(value)] = value.copy("K")
            elif type(value) is MappingProxyType:
                self._made[id(value)] = MappingProxyType({key: self.of(item) for key, item in value.items()})
            elif nested.is_container(value) and not hasattr(type(value), "__del__"):  # That might close a file.
                self._container(value)
        return self._made.get(id(value), value)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
            return tensor  # Its gradient has to reach it.
        storage = self._storage(tensor) if raw_memory.is_dense(tensor) else None
        if storage is None:
            clone = tensor.clone()
        else:
            clone = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        vars(clone).update(vars(tensor) | vars(clone))
        return clone

    def _storage(self, tensor: torch.Tensor) -> torch.UntypedStorage | None:
        """Views of one tensor stay views of one. A small part of a large storage is copied alone."""
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes()
        if key not in self._storages and 0 < storage.nbytes() <= 2 * tensor.nbytes:
            self._storages[key] = storage.clone()
        return self._storages.get(key)

    def _container(self, value: Any) -> None:
        kind = type(value)
        base: Any = next((base for base in _BUILT_IN_BASES if isinstance(value, base)), object)
        items = ([self.of(item) for item in tuple.__iter__(value)],) if base is tuple else ()
        try:
            clone = base.__new__(kind, *items)
        except TypeError:  # A type written in C, such as the result of `max(0)`.
            self._made[id(value)] = kind(*items) if items else value
            return
        self._made[id(value)] = clone  # Before it is filled, for the items that refer to it.
        if base is list:
            elements = list.copy(value)
            list.extend(clone, elements if set(map(type, elements)) <= SCALAR_TYPES else map(self.of, elements))
        elif isinstance(value, dict):
            for key, item in base.items(value):
                base.__setitem__(clone, key, self.of(item))
        if kind not in (list, tuple, dict):
            self._attributes(value, clone)

    def _attributes(self, value: Any, clone: Any) -> None:
        if type(value).__dictoffset__:
            object.__setattr__(clone, "__dict__", self.of(vars(value)))
        for kind in type(value).__mro__:
            for member in vars(kind).values():
                if type(member) is MemberDescriptorType:  # One of its `__slots__`.
                    with suppress(AttributeError):  # It is not set.
                        member.__set__(clone, self.of(member.__get__(value)))
