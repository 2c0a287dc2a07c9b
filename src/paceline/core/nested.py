"""Walking nested batches: mappings, sequences, named tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any

import torch

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes, range, torch.dtype})
"""Values of exactly these types cannot change, hold no other object, and run none of the user's code."""

# The built-in types come first, because a check for an abstract one is slow.
_MAPPINGS = (dict, Mapping)
_CONTAINERS = (list, tuple, *_MAPPINGS)
_SCALAR_BASES = tuple(SCALAR_TYPES)


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild a container with `function` applied to its items. Anything else is returned as it is."""
    if type(value) is list:
        return list(map(function, value))
    if isinstance(value, _MAPPINGS):
        return with_items(value, {key: function(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_dataclass(value):
        # A copy keeps attributes that are not fields, and does not run __post_init__ again.
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(clone, field.name, function(getattr(value, field.name)))
        return clone
    return value


def map_to_equals(function: Callable[[Any], Any], value: Any) -> Any:
    """`map_children` for a function that only moves tensors, after which a container's attributes still hold."""
    clone = map_children(function, value)
    if clone is value or not hasattr(clone, "__dict__") or _is_dataclass(value):
        return clone
    # A constructor that got only the items has left the rest at its defaults.
    for name, attribute in vars(value).items():
        default = vars(clone).get(name)
        if default is not attribute and _looks_like_a_default(default):
            vars(clone)[name] = attribute
    return clone


def is_container(value: object) -> bool:
    """Whether this is a mapping, list, tuple or dataclass. Anything else is a leaf."""
    return not isinstance(value, torch.Tensor) and (isinstance(value, _CONTAINERS) or _is_dataclass(value))


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested containers with `function` applied to each leaf."""
    if not is_container(value):
        return function(value)
    return map_children(lambda item: map_leaves(function, item), value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Rebuild nested containers with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, value)


def children(value: Any) -> Collection[Any]:
    """A container's items, in the order in which `map_children` visits them. Anything else has none."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, _MAPPINGS):
        return value.values()
    if _is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return ()


def leaves(value: Any) -> list[Any]:
    """The leaves, in the order in which `map_leaves` visits them."""
    return [leaf for item in children(value) for leaf in leaves(item)] if is_container(value) else [value]


def tensors(value: Any) -> list[torch.Tensor]:
    """The leaves that are tensors, in order."""
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def with_tensors(value: Any, replacements: Collection[Any]) -> Any:
    """`value` with its tensors replaced, in the order of `tensors(value)`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), value)


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | Collection[str] | None = None,
) -> Any:
    """Move the tensors in a nested batch to a device. It involves no other rank.

    Args:
        tensor: A tensor, or mappings, lists, tuples and dataclasses nested to any depth. Any other object that has a
            `to` method is moved by that, and the rest is kept as it is.
        device: Where the tensors go.
        non_blocking: Passed to each tensor's `to`. Other objects' `to` gets only the device.
        skip_keys: A key, or several, whose values stay where they are, in mappings at any depth.

    Returns:
        A batch of the same structure and types. Its containers are new, unless one moves itself in place.
    """
    skipped = {skip_keys} if isinstance(skip_keys, str) else set(skip_keys or ())

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if value.device == device else value.to(device, non_blocking=non_blocking)
        if skipped and isinstance(value, Mapping):
            return with_items(value, {key: item if key in skipped else move(item) for key, item in value.items()})
        if callable(getattr(value, "to", None)) and not isinstance(value, type):
            moved = value.to(device)
            return value if moved is None else moved
        return map_to_equals(move, value)

    return move(tensor)


def _looks_like_a_default(value: object) -> bool:
    return isinstance(value, _SCALAR_BASES) or (type(value) in (list, tuple, dict) and not value)


def _is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A mapping of the same type, with these values under its keys."""
    kind: Any = type(mapping)
    if kind is dict:
        return items
    # A shallow copy of any other mutable mapping could share its storage with the original.
    if isinstance(mapping, dict) or (isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__")):
        clone = copy.copy(mapping)
        for key, item in items.items():
            clone[key] = item
        return clone
    return kind(items)
