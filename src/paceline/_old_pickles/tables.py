"""Helpers for writing the tables."""

from collections.abc import Callable
from typing import Any

Moved = dict[str, dict[str, str]]
Upgrades = dict[str, Callable[[Any], dict[str, Any]]]


def now_in(module: str, *same: str, **renamed: str) -> dict[str, str]:
    """Names that `module` of this package now holds: under the `same` name, or `renamed` as old=new."""
    return {old: f"paceline.{module}.{new}" for old, new in ({name: name for name in same} | renamed).items()}


def renaming(**names: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """An upgrade that only renames attributes, as old=new."""
    return lambda state: {names.get(name, name): value for name, value in state.items()}


def naming(*fields: str) -> Callable[[list[Any]], dict[str, Any]]:
    """An upgrade for a frozen dataclass with slots, whose old state is the list of these fields' values."""
    return lambda values: dict(zip(fields, values, strict=True))
