"""A digest of a sample or an index that is the same in every process. Checkpoints hold these, so it cannot change."""

import numbers
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import xxhash

from paceline.core import composite, dtensor, nested, raw_memory


def fingerprint(value: Any) -> int:
    """Digest the numbers, text and arrays in `value`. Other objects count by their type and such attributes."""
    digest = xxhash.xxh3_64()
    _feed(digest, value)
    return digest.intdigest()


def tensor_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's values as one row of bytes, without a copy where its layout allows that."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def _feed(digest: Any, value: Any) -> None:
    if raw_memory.is_plain(value):
        digest.update(raw_memory.view(value))
    elif isinstance(value, torch.Tensor):
        _feed_tensor(digest, value)
    elif isinstance(value, np.ndarray):
        _feed(digest, value.tolist() if value.dtype.hasobject else value.tobytes())
    elif isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, Mapping):
        # Keys that came out of a set have another order in each process.
        for key in sorted(value, key=str):
            _feed(digest, value[key])
    elif isinstance(value, str | numbers.Number | PurePath | range | slice):
        digest.update(ascii(str(value)).encode())
    elif isinstance(value, list | tuple):
        _feed_sequence(digest, value)
    elif nested.is_container(value):
        for leaf in nested.leaves(value):
            _feed(digest, leaf)
    else:
        _feed_object(digest, value)


def _feed_tensor(digest: Any, tensor: torch.Tensor) -> None:
    part = dtensor.local(tensor)
    if composite.is_one(part):
        _feed(digest, composite.taken_apart(part))
    elif part.layout == torch.strided and not part.is_nested:
        digest.update(tensor_bytes(part).cpu().numpy())


def _feed_sequence(digest: Any, items: list[Any] | tuple[Any, ...]) -> None:
    if isinstance(items, list) and all(type(item) is int for item in items):
        digest.update(str(items).encode())
    else:
        for item in items:
            _feed(digest, item)


def _feed_object(digest: Any, value: Any) -> None:
    digest.update(type(value).__name__.encode())
    for name, item in sorted(getattr(value, "__dict__", {}).items()):
        if not name.startswith("_") and isinstance(item, str | bytes | numbers.Number | np.ndarray | torch.Tensor):
            _feed(digest, item)
