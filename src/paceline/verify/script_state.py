"""Digests of the running script's own variables, among which may be state that no checkpoint holds.

Everything is read through `passive`, so none of the script's code runs, not even a `state_dict`.
"""

import inspect
import random
import sys
from collections.abc import Collection
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from paceline.core.fingerprint import fingerprint
from paceline.verify import passive

_PACKAGES = {"paceline", "torch", "tqdm", "numpy", "datasets", "transformers", "wandb", "mlflow"}
_LIBRARIES = (_PACKAGES | sys.stdlib_module_names) - {"__main__"}
_NO_STATE_OF_THE_SCRIPT = {"paceline", "wandb", "mlflow"}
_CODE_AND_DATA = (type, ModuleType, FunctionType, DataLoader, Dataset, Sampler)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_LARGEST_TENSOR = 10_000
_LONG = 100
"""A longer container that ends in a number or a text is taken for a table of such."""
_DEPTH = 3
"""Of the containers that are opened."""


class Digests(NamedTuple):
    """Each is by the variable's name."""

    state: dict[str, int]
    """What is state by its kind, and so must be equal after a resume."""
    plain: dict[str, int]
    """Numbers and the like, which may explain a difference."""
    generators: list[str]


def digests(parameter_shapes: Collection[torch.Size], models: list[Any], registered: list[Any]) -> Digests:
    """Look at the variables. `models` are the prepared ones, and `registered` the objects that checkpoints hold."""
    found = Digests({}, {}, [])
    for name, value in _variables().items():
        if passive.is_a(value, *_GENERATORS):
            found.generators.append(name)
        elif passive.is_a(value, *_CODE_AND_DATA, torch.optim.Optimizer) or any(value is model for model in models):
            continue
        elif state := _state(value, parameter_shapes, any(value is other for other in registered)):
            found.state[name] = fingerprint(state)
        elif (plain := _plain(value)) is not None:
            found.plain[name] = fingerprint(plain)
    return found


def _state(value: Any, shapes: Collection[torch.Size], is_registered: bool) -> list[Any]:
    if passive.is_a(value, torch.nn.Module):
        return _weights(value, set())
    attributes = passive.attributes(value)
    tensors = _tensors(attributes or value, _DEPTH)
    own_shapes = {tensor.shape for tensor in tensors if tensor.ndim}
    # They look like a moving average of the weights.
    state: list[Any] = tensors if own_shapes and own_shapes.issubset(shapes) else []
    # A registered object has said itself which of its attributes are state.
    if passive.defines(value, "state_dict") and passive.defines(value, "load_state_dict") and not is_registered:
        state += [plain for name in sorted(attributes) if (plain := _plain(attributes[name])) is not None]
    return state


def _weights(module: Any, seen: set[int]) -> list[torch.Tensor]:
    """What a module's `state_dict` would have."""
    if id(module) in seen:
        return []
    seen.add(id(module))
    attributes = passive.attributes(module)
    unsaved = attributes.get("_non_persistent_buffers_set")
    own = passive.named(attributes.get("_parameters")) | passive.named(attributes.get("_buffers"))
    found = [
        item for name, item in own.items() if passive.is_tensor(item) and not (type(unsaved) is set and name in unsaved)
    ]
    for child in passive.named(attributes.get("_modules")).values():
        found += _weights(child, seen)
    return found


def _tensors(value: Any, depth: int) -> list[torch.Tensor]:
    if passive.is_tensor(value):
        return [value]
    items = passive.items(value) if depth else None
    if not items or (len(items) > _LONG and passive.is_exactly(items[-1], int, float, str)):
        return []
    return [tensor for item in items for tensor in _tensors(item, depth - 1)]


def _plain(value: Any) -> Any:
    """A number, a small tensor, or the length and the ends of a container that has such. Otherwise None."""
    if _is_small(value):
        return value
    items = passive.items(value)
    if items is None or not all(map(_is_small, items[-1:])):
        return None
    return [len(items), *filter(_is_small, items[:8] + items[-8:])]


def _is_small(value: Any) -> bool:
    return passive.is_number(value) or (passive.is_tensor(value) and value.numel() <= _LARGEST_TENSOR)


def _variables() -> dict[str, Any]:
    """Those of the main module, and of the script's calls that led here."""
    found = passive.attributes(sys.modules["__main__"])
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            found |= _locals(frame)
        frame = frame.f_back
    variables = {name: value for name, value in found.items() if not name.startswith("__")}
    for _ in range(2):  # A trainer keeps its state in attributes.
        variables |= _attributes(variables)
    return {
        name: value for name, value in variables.items() if passive.package_of(value) not in _NO_STATE_OF_THE_SCRIPT
    }


def _locals(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the snapshot stays with the frame, and would keep the script's iterators and batches alive. A
    # fourth reference is the script's own `locals()`.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None:
        snapshot.clear()
    return found


def _attributes(variables: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in variables.items():
        if passive.package_of(value) not in _LIBRARIES and not passive.is_a(value, *_CODE_AND_DATA):
            attributes = passive.attributes(value)
            # A module's private attributes are torch's tables, which `_weights` reads.
            hidden = "_" if passive.is_a(value, torch.nn.Module) else "__"
            found |= {f"{name}.{key}": item for key, item in attributes.items() if not key.startswith(hidden)}
    return found
