"""Calls into torch that seem to work along a split sequence, and so would see only one stretch of it.

Nothing marks the sequence's dimension in a tensor. It is taken to be the one that has a stretch's length, if no other
has. Another size may equal that length by chance, so what is found here is warned of, and not refused.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

_SCANS = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
_POOLS = ("mean", "sum", "max", "amax")
_NAMES = {getattr(owner, name): name for owner in (torch, Tensor) for name in (*_SCANS, *_POOLS, "roll", "flip")}
_SHIFTS = (slice(1, None), slice(None, -1), slice(0, -1))


def described(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lengths: Collection[int]) -> str | None:
    """What this call does along the sequence, in words, or None if it seems to treat each token alone."""
    name = "index" if func is Tensor.__getitem__ else _NAMES.get(func)
    if name is None or not args or (sequence := _sequence_of(args[0], lengths)) is None:
        return None
    tensor = args[0]
    # A loss may well add up its tokens, but it has no features after them.
    has_features = tensor.ndim >= 3 and 0 < sequence < tensor.ndim - 1
    if name == "index":
        return _indexing(dict(_by_dimension(args[1], tensor.ndim)).get(sequence), has_features)
    place = 2 if name == "roll" else 1
    given = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims"))
    is_along = _only_dimension(given, tensor.ndim) == sequence
    return f"calls {name} along the sequence" if is_along and (has_features or name not in _POOLS) else None


def _sequence_of(tensor: Tensor, lengths: Collection[int]) -> int | None:
    is_weight = tensor.is_leaf and tensor.requires_grad
    candidates = [dimension for dimension, size in enumerate(tensor.shape) if size in lengths]
    return candidates[0] if len(candidates) == 1 and tensor.ndim >= 2 and not is_weight else None


def _only_dimension(given: Any, ndim: int) -> int | None:
    if isinstance(given, tuple | list) and len(given) == 1:
        given = given[0]
    return given % ndim if type(given) is int else None


def _indexing(part: Any, has_features: bool) -> str | None:
    if isinstance(part, slice) and not isinstance(part.start or part.stop, Tensor) and part in _SHIFTS:
        return "shifts the sequence by a token"
    if type(part) is int and part in (0, -1) and has_features:
        return "takes the sequence's first or last token"
    return None


def _by_dimension(index: Any, ndim: int) -> Iterator[tuple[int, Any]]:
    """Each part of an index, with the dimension that it is for."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    skipped = 0
    for place, part in enumerate(parts):
        if part is Ellipsis:
            skipped = ndim - len(parts)
        else:
            yield place + skipped, part
