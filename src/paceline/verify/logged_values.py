"""The arguments of a `log()` call as texts, which can be compared and shown."""

from collections.abc import Mapping

import numpy as np
import torch

from paceline.core.fingerprint import fingerprint


def as_texts(values: object, step: object) -> dict[str, str]:
    """By name. An object that is neither a number, a text nor an array, such as an image, counts by its class."""
    at = "" if step is None else f" at step {_text(step)}"
    return {name: text + at for name, text in _flat(values, "").items()}


def _flat(value: object, name: str) -> dict[str, str]:
    if not isinstance(value, Mapping):
        return {name: _text(value)}
    found: dict[str, str] = {}
    for key, item in value.items():
        found |= _flat(item, f"{name}/{key}" if name else str(key))
    return found


def _text(value: object) -> str:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and all(size == 1 for size in value.shape):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray | list | tuple):
        return f"a {type(value).__name__} with the digest {fingerprint(value):x}"
    return f"a {type(value).__name__}"
