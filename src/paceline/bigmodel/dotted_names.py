"""Names of modules and tensors, such as `layers.3.weight`. The model itself is named `""`."""

from collections.abc import Collection, Mapping
from typing import TypeVar

T = TypeVar("T")

_MOST_SHOWN = 5


def join(prefix: str, name: str) -> str:
    """`prefix.name`, where either may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def parent(name: str) -> str:
    """The module that directly holds `name`."""
    return name.rpartition(".")[0]


def lineage(name: str) -> list[str]:
    """The modules around a name, from the outside in, and then the name: `a.b` gives `""`, `a` and `a.b`."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def is_within(name: str, owner: str) -> bool:
    """Whether `name` is `owner`, or something inside it."""
    return not owner or name == owner or name.startswith(owner + ".")


def lookup(table: Mapping[str, T], name: str) -> T | None:
    """The entry of a name, or else of the nearest module around it."""
    return next((table[owner] for owner in reversed(lineage(name)) if owner in table), None)


def abridged(names: Collection[str]) -> str:
    """The first few names and the number of the others, for a message."""
    more = f" and {len(names) - _MOST_SHOWN:,} more" if len(names) > _MOST_SHOWN else ""
    return ", ".join(list(names)[:_MOST_SHOWN]) + more
