"""Finding the generators that a dataset, a transform or a collator holds, however deep.

The search follows attributes, containers, partials and bound methods, and in the user's own code also closures and
global variables. It runs none of that code.
"""

import functools
import logging
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from paceline.core import nested, rng
from paceline.core.fingerprint import fingerprint

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_OPAQUE = (torch.Tensor, np.ndarray, np.generic, type, types.ModuleType, logging.Logger, DataLoader)
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__call__")
_SELF_SEEDING = ("datasets.", "litdata.", "torch.utils.data.", "webdataset.")
"""These packages set their own generators whenever a pass begins."""
_LONG = 200
"""A longer container is taken for data, and passed over, if its first item holds no generator."""
_MOST_OBJECTS = 50_000


def is_generator(value: Any) -> bool:
    """Whether it is one of torch's, numpy's or Python's, with a state that can be read."""
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


def find(root: Any, stops_at: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """The generators by their paths from `root`, without the global ones. `stops_at` says what not to look into."""
    found = {}
    global_ones = (torch.default_generator, np.random.random_sample.__self__)  # type: ignore[attr-defined]
    seen = set(map(id, global_ones))
    waiting = [("", root)]
    for path, value in waiting:
        if id(value) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        if is_generator(value):
            found[path] = value
        elif not stops_at(value):
            parts = _parts(value, stops_at)
            waiting += [(f"{path}/{name}", part) for name, part in parts if type(part) not in nested.SCALAR_TYPES]
    return found


def state_of(generator: Any) -> Any:
    """A generator's state, in plain values."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    """Take what `state_of` gave."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed(generator: Any, key: int) -> None:
    """Seed a generator in place, so that all who hold it follow."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        bits.state = type(bits)(key).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    else:
        generator.seed(key if isinstance(generator, random.Random) else key & 0xFFFFFFFF)


class Seeder:
    """Seeds generators so that those which were equal at first stay equal, as an image's and its mask's must."""

    def __init__(self) -> None:
        self.generators: list[Any] = []
        self._first_states: list[int] = []
        """The fingerprint that each had when it was first seen."""
        self._places: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeder, ()  # A spawned worker has generators of its own.

    def follow(self, generators: Iterable[Any]) -> None:
        """Seed these from now on."""
        given = list(generators)
        known = dict(zip(map(id, self.generators), self._first_states, strict=True))
        self._first_states = [known.get(id(one)) or fingerprint(state_of(one)) for one in given]
        self._places = list(map(self._first_states.index, self._first_states))
        self.generators = given

    def seed(self, key: int) -> None:
        """Give each a sequence that follows from `key`."""
        for generator, place in zip(self.generators, self._places, strict=True):
            seed(generator, rng.derive(key, place))


@contextmanager
def kept(generators: Sequence[Any]) -> Iterator[None]:
    """Leave the generators as they were before the block."""
    states = list(map(state_of, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            set_state(generator, state)


def _parts(value: Any, stops_at: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        return _items(value, stops_at)
    if isinstance(value, functools.partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), ("func", value.__func__)]
    if isinstance(value, types.FunctionType):
        return _variables(value)
    module = str(type(value).__module__)
    if isinstance(value, _OPAQUE) or module.startswith("paceline."):
        return []
    attributes = {**_shared_by(type(value)), **_own_attributes(value)}
    if module.startswith(_SELF_SEEDING):
        return [(name, part) for name, part in attributes.items() if not (is_generator(part) or "prepared" in name)]
    return list(attributes.items())


def _items(container: Any, stops_at: Callable[[Any], bool]) -> list[tuple[Any, Any]]:
    if len(container) > _LONG:
        first = next(iter(nested.children(container)))
        if not (isinstance(first, Dataset) or find(first, lambda part: part is container or stops_at(part))):
            return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _own_attributes(value: Any) -> dict[str, Any]:
    attributes = {}
    # Past any `__getattr__`, which is the user's code.
    for name in ("__dict__", *_slots_of(type(value))):  # type: ignore[arg-type]
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return {**attributes.pop("__dict__", {}), **attributes}


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[str]:
    own = [vars(base) for base in _classes_of(kind) if "__slots__" in vars(base)]
    return [name for names in own for name, value in names.items() if isinstance(value, types.MemberDescriptorType)]


@functools.lru_cache(1024)
def _classes_of(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not base.__module__.startswith(("builtins", "torch.", "typing", "abc"))]


def _shared_by(kind: type) -> dict[str, Any]:
    """A class's own generators, as MONAI has one, and the methods by which a loader calls its objects."""
    return {
        name: value
        for base in reversed(_classes_of(kind))
        for name, value in vars(base).items()
        if isinstance(value, _KINDS) or (name in _ENTRY_POINTS and isinstance(value, types.FunctionType))
    }


def _variables(function: types.FunctionType) -> list[tuple[Any, Any]]:
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    variables = []
    for name, cell in cells.items():
        with suppress(ValueError):  # The variable has no value yet.
            variables.append((name, cell.cell_contents))
    if code.co_filename.startswith((sys.prefix, sys.base_prefix, "<frozen")) and function.__module__ != "__main__":
        return variables
    names = [name for name in _names(code) if name in function.__globals__]
    return [*variables, ("defaults", function.__defaults__), *((name, function.__globals__[name]) for name in names)]


def _names(code: types.CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for nested_code in inner for name in _names(nested_code))]
