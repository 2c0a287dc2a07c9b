"""How settings are pickled and copied: the listed fields, and whatever a user or a subclass has added."""

from collections.abc import Callable
from typing import Any, TypeVar

from paceline.core import pickling

T = TypeVar("T", bound=type)


def pickled_with_added(*fields: str) -> Callable[[T], T]:
    """`pickling.pickled` for a public class. A field that a stored state lacks keeps the class's default."""

    def get_state(value: object) -> dict[str, Any]:
        # Python's own state is a pair if a subclass has `__slots__`, which `vars` does not show.
        default_state = object.__getstate__(value)
        slots = default_state[1] if isinstance(default_state, tuple) else {}
        return pickling.pack_with_added(value, fields, __slots__=slots)

    def set_state(value: object, state: Any) -> None:
        state = pickling.unpack(value, state, ())
        listed = {name: state[name] for name in fields if name in state}
        for name, item in (listed | state["__slots__"]).items():
            object.__setattr__(value, name, item)

    def decorate(kind: Any) -> Any:
        kind.__getstate__ = get_state
        kind.__setstate__ = set_state
        return kind

    return decorate
