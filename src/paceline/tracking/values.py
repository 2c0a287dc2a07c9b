"""Logged values, in the forms that trackers store."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from paceline.core import checks
from paceline.core.errors import ConfigurationError, TrackingWarning, warn


def checked_values(name: str, values: Any) -> dict[str, Any]:
    """The argument `name` as a dict of `plain` values with text for keys."""
    if not isinstance(values, Mapping):
        raise ConfigurationError(f"{name} is a {type(values).__name__}. Pass a dict with text for keys.")
    if others := [key for key in values if not isinstance(key, str)]:
        raise ConfigurationError(f"{name} has the key {others[0]!r}. Use text for keys.")
    return {key: plain(value) for key, value in values.items()}


def checked_step(step: Any) -> int | None:
    """A step as an integer of 64 bits, also if it came as a tensor or a float."""
    step = plain(step)
    if isinstance(step, float) and step.is_integer():
        step = int(step)
    return None if step is None else checks.integer("step", step, -(2**63), 2**63 - 1)


def plain(value: Any) -> Any:
    """A Python number for a tensor or array of one element, and an array for a larger tensor."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        value = value.detach()
        if value.numel() == 1:
            return value.item()
        return (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        return value.item()
    return value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with slashes in its keys."""
    found = {}
    for key, value in values.items():
        found.update(flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value})
    return found


def to_json(value: Any, **options: Any) -> str:
    """JSON of any value: arrays become lists, and unknown objects their `str`."""
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item), **options)


def warn_left_out(tracker: str, key: str, value: object) -> None:
    """Warn of a value that a tracker has no form for."""
    warn(
        f"{tracker} cannot store {key!r}, a {type(value).__name__}, and leaves it out. Log a number, or give the "
        "value to one tracker through get_tracker.",
        TrackingWarning,
    )


def warn_first_value_stays(where: str, key: str) -> None:
    """Warn that a resumed job logs another value for a step than the earlier job did."""
    warn(
        f"{key!r} is logged again for a step that {where} holds already, with another value. The first value stays. "
        "To record a different run, give init_trackers another project name.",
        TrackingWarning,
    )
