"""Pickles of the public classes for big models, which users subclass and other libraries add attributes to."""

from collections.abc import Callable
from typing import Any, TypeVar

from paceline.core import pickling

T = TypeVar("T", bound=type)


def pickled_with_added(*fields: str) -> Callable[[T], T]:
    """As `pickling.pickled`, but the attributes that are not in `fields` are kept too.

    A subclass with an `__init__` of its own may lack some of the fields.
    """

    def get_state(value: object) -> dict[str, Any]:
        return pickling.pack_with_added(value, [name for name in fields if name in vars(value)])

    def set_state(value: object, state: Any) -> None:
        current = pickling.unpack(value, state, ())
        vars(value).update({name: current[name] for name in fields if name in current})

    def decorate(kind: Any) -> Any:
        kind.__getstate__ = get_state
        kind.__setstate__ = set_state
        return kind

    return decorate
