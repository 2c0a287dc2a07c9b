"""Digests of the running script's own variables, among which may be state that no checkpoint holds."""

import inspect
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from paceline.core import nested
from paceline.core.fingerprint import fingerprint
from paceline.data.user_state import has_state

_PACKAGES = {"paceline", "torch", "tqdm", "numpy", "datasets", "transformers", "wandb", "mlflow"}
_LIBRARIES = (_PACKAGES | sys.stdlib_module_names) - {"__main__"}
_LARGEST = 10_000
"""Anything with more items is taken for data."""


def digests(parameter_shapes: Collection[torch.Size]) -> tuple[dict[str, int], dict[str, int]]:
    """By name: the variables that are state by their kind, and plain values that might be."""
    state = {}
    plain = {}
    for name, value in _variables().items():
        if _is_code_or_data(value):
            continue
        if has_state(value):
            state[name] = fingerprint(value.state_dict())
        elif tensors := _tensors_like_parameters(value, parameter_shapes):
            state[name] = fingerprint(tensors)
        elif isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() <= _LARGEST):
            plain[name] = fingerprint(value)
    return state, plain


def _is_code_or_data(value: Any) -> bool:
    is_data = isinstance(value, DataLoader | Dataset | Sampler)
    return is_data or inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)


def _tensors_like_parameters(value: Any, shapes: Collection[torch.Size]) -> list[torch.Tensor]:
    """The tensors in a value, if it looks like a moving average of the weights."""
    if not (nested.is_container(value) or isinstance(value, torch.Tensor)):
        value = getattr(value, "__dict__", value)
    is_small_container = isinstance(value, dict | list | tuple) and len(value) <= _LARGEST
    tensors = nested.tensors(value) if is_small_container or isinstance(value, torch.Tensor) else []
    own_shapes = {tensor.shape for tensor in tensors if tensor.ndim}
    return tensors if own_shapes and own_shapes.issubset(shapes) else []


def _variables() -> dict[str, Any]:
    """Those of the main module, and of the script's calls that led here."""
    found = dict(vars(sys.modules["__main__"]))
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not _is_library(frame.f_globals.get("__name__", "")):
            found.update(frame.f_locals)
    variables = {name: value for name, value in found.items() if not name.startswith("__")}
    for _ in range(2):  # A trainer keeps its state in attributes.
        variables |= _attributes(variables)
    # A tracker's run is no state of the training, and wandb's objects raise KeyError for an unknown attribute.
    trackers = ("wandb.", "mlflow.")
    return {name: value for name, value in variables.items() if not type(value).__module__.startswith(trackers)}


def _attributes(variables: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in variables.items():
        if not _is_library(type(value).__module__) and not isinstance(value, type | Dataset):
            found |= {f"{name}.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
    return found


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
