"""Looking at the script's objects without running any of their code.

`isinstance`, `getattr`, `len`, `==` and iteration can each call into an object or its metaclass. A lazy mapping then
imports what it lists, and an iterator loses an item. So classes are compared by identity, attributes come straight from
the instance's `__dict__`, and only the built-in containers themselves are opened, not their subclasses.
"""

from collections import OrderedDict, defaultdict, deque
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np
import torch

_LARGEST = 10_000
"""A container with more items is taken for data."""


def is_exactly(value: object, *classes: type) -> bool:
    """Whether its own class is one of these."""
    return any(type(value) is wanted for wanted in classes)


def is_a(value: object, *classes: type) -> bool:
    """Whether its class is, or inherits from, one of these."""
    return any(base is wanted for base in _bases(value) for wanted in classes)


def is_number(value: object) -> bool:
    """Whether it is one of Python's numbers, or one of numpy's."""
    return is_exactly(value, int, float, bool) or (is_a(value, np.number) and package_of(value) == "numpy")


def is_tensor(value: object) -> bool:
    """Whether it is a tensor of one of torch's own classes, with values to read."""
    if not (is_a(value, torch.Tensor) and package_of(value) == "torch"):
        return False
    assert isinstance(value, torch.Tensor)
    return not (torch.nn.parameter.is_lazy(value) or value.is_meta or value.is_nested)


def package_of(value: object) -> str:
    """The top-level package in which its class is defined."""
    module = _namespace(type(value)).get("__module__")
    return module.partition(".")[0] if type(module) is str else "builtins"


def defines(value: object, name: str) -> bool:
    """Whether its class has this attribute."""
    return any(name in _namespace(base) for base in _bases(value))


def attributes(value: object) -> dict[str, Any]:
    """What its `__dict__` holds. Empty if it has none, or if its class computes that."""
    descriptor = next((_namespace(base)["__dict__"] for base in _bases(value) if "__dict__" in _namespace(base)), None)
    if descriptor is None or not is_exactly(descriptor, GetSetDescriptorType, MemberDescriptorType):
        return {}
    return named(descriptor.__get__(value))


def named(value: Any) -> dict[str, Any]:
    """The items of a built-in dictionary whose keys are texts. Empty for anything else."""
    if not is_exactly(value, dict, OrderedDict, defaultdict):
        return {}
    return {key: item for key, item in list(dict.items(value)) if type(key) is str}


def items(value: Any) -> list[Any] | None:
    """The values in a small built-in container. None for anything else."""
    if is_exactly(value, dict, OrderedDict, defaultdict) and len(value) <= _LARGEST:
        return list(dict.values(value))  # An OrderedDict's own method would hash the keys.
    return list(value) if is_exactly(value, list, tuple, deque) and len(value) <= _LARGEST else None


def _bases(value: object) -> tuple[type, ...]:
    bases: tuple[type, ...] = vars(type)["__mro__"].__get__(type(value))
    return bases


def _namespace(cls: type) -> Any:
    return vars(type)["__dict__"].__get__(cls)
