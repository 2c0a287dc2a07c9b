"""Finding the entries of a saved state that a live one does not have alike."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from paceline.core import dtensor, nested, ties
from paceline.core.fingerprint import tensor_bytes

_ABSENT = object()


@dataclass(frozen=True)
class Mismatch:
    """One entry that differs."""

    path: tuple[Any, ...]
    """The keys and indices that lead to it."""
    saved: Any
    live: Any

    def __str__(self) -> str:
        name = "/".join(map(str, self.path)) or "the state"
        if self.live is _ABSENT:
            return f"{name} is missing"
        saved = _described(self.saved)
        live = _described(self.live)
        return f"{name} has other values" if saved == live else f"{name} was saved as {saved}, but is {live}"


def between(saved: Any, live: Any, path: tuple[Any, ...] = ()) -> Iterator[Mismatch]:
    """The differences, in the order of `saved`. Keys that only `live` has are none."""
    if isinstance(saved, Mapping) and isinstance(live, Mapping):
        for key, item in saved.items():
            yield from between(item, live.get(key, _ABSENT), (*path, key))
    elif isinstance(saved, list | tuple) and isinstance(live, list | tuple) and len(saved) == len(live):
        for index, item in enumerate(saved):
            yield from between(item, live[index], (*path, index))
    elif not _is_alike(saved, live):
        yield Mismatch(path, saved, live)


def _is_alike(saved: Any, live: Any) -> bool:
    if saved is live:
        return True
    if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
        return saved.dtype == live.dtype and saved.shape == live.shape and _has_same_bits(saved, live)
    if isinstance(saved, np.ndarray) and isinstance(live, np.ndarray):
        return _is_same_array(saved, live)
    if _is_number(saved) and _is_number(live):  # torch turns an old state's count of steps into a tensor.
        return bool(saved == live) or (math.isnan(saved) and math.isnan(live))
    if type(saved) is not type(live) or isinstance(saved, list | tuple):
        return False
    # Only pickle can have stored any other object, and its own comparison may mean anything.
    return type(saved) not in {*nested.SCALAR_TYPES, set, frozenset} or bool(saved == live)


def _is_same_array(saved: Any, live: Any) -> bool:
    has_same_form = saved.dtype == live.dtype and saved.shape == live.shape
    return bool(has_same_form and (saved.dtype.hasobject or saved.tobytes() == live.tobytes()))


def _has_same_bits(saved: torch.Tensor, live: torch.Tensor) -> bool:
    saved = dtensor.local(saved)
    live = dtensor.local(live)
    if live.is_meta:
        return False
    if not (ties.is_plain(saved) and ties.is_plain(live)) or saved.is_quantized or saved.shape != live.shape:
        return True
    if ties.identity(saved) == ties.identity(live):
        return True
    saved = saved.to(live.device)
    if saved.nbytes > 1 << 16 and all(_fills_words(tensor) for tensor in (saved, live)):
        return torch.equal(tensor_bytes(saved).view(torch.int64), tensor_bytes(live).view(torch.int64))
    # The second is for NaN.
    is_equal = saved.element_size() > 1 and torch.equal(saved, live)
    return is_equal or torch.equal(tensor_bytes(saved), tensor_bytes(live))


def _fills_words(tensor: torch.Tensor) -> bool:
    """Whether it can be compared eight bytes at a time, which is quicker."""
    return tensor.is_contiguous() and not (tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8)


def _is_number(value: Any) -> bool:
    is_scalar_tensor = isinstance(value, torch.Tensor) and value.ndim == 0
    return is_scalar_tensor or isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"{len(value)} items"
    return repr(value)[:60] if type(value) in nested.SCALAR_TYPES else f"a {type(value).__name__}"
