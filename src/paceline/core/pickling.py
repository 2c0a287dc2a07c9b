"""What Paceline's objects put into a pickle: a version, and the fields that their class lists.

A listed name is part of the stored format. To rename or drop one, raise `VERSION` and translate the older states in
`paceline._old_pickles`, which does that for the states without a version.
"""

import importlib
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from paceline.core.errors import CheckpointError

VERSION = 1
_VERSION_KEY = "__paceline__"
_OWN_KEY = "__own__"
"""If a state has this list, its other entries are attributes that the user added. A subclass may edit them."""

T = TypeVar("T", bound=type)


def pack(value: object, fields: Collection[str], **computed: Any) -> dict[str, Any]:
    """The result of a `__getstate__`: the attributes in `fields`, and the `computed` entries beside or for them."""
    return {_VERSION_KEY: VERSION, **{name: getattr(value, name) for name in fields}, **computed}


def pack_with_added(
    value: object, fields: Collection[str], own: Collection[str] = (), **computed: Any
) -> dict[str, Any]:
    """`pack` for an object that users subclass or add attributes to. Those are kept: all but `fields` and `own`."""
    added = {name: item for name, item in vars(value).items() if name not in fields and name not in own}
    state = pack(value, fields, **computed)
    return added | with_added(state, own=list(state))


def unpack(value: object, state: Any, fields: Collection[str]) -> dict[str, Any]:
    """In a `__setstate__`: set `fields`, and what users had added. Returns the state, in today's form.

    Objects in the state may be half built, because a user's model or dataset can refer back to `value`.
    """
    if not (isinstance(state, dict) and _VERSION_KEY in state):
        # By name, because that package knows every layer, and this one is the lowest.
        state = importlib.import_module("paceline._old_pickles").upgrade(type(value), state)
    elif state[_VERSION_KEY] > VERSION:
        raise CheckpointError(
            f"This {type(value).__name__} was pickled in format version {state[_VERSION_KEY]}, and this release reads "
            f"up to {VERSION}. Upgrade Paceline."
        )
    for name in fields:
        object.__setattr__(value, name, state[name])
    if _OWN_KEY in state:
        vars(value).update({name: item for name, item in state.items() if name not in state[_OWN_KEY]})
    return dict(state)


def with_added(state: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    """For an upgrade: a state that was `vars(value)`, with all but the `own` attributes marked as the user's."""
    return state | {_OWN_KEY: [*own, _OWN_KEY]}


def pickled(*fields: str, **later: Any) -> Callable[[T], T]:
    """A class decorator, for a class whose pickle is just these attributes. It goes above `@dataclass`.

    `later` are those that older pickles lack, each with the value that it then has.
    """

    def get_state(value: object) -> dict[str, Any]:
        return pack(value, (*fields, *later))

    def set_state(value: object, state: Any) -> None:
        state = unpack(value, state, fields)
        for name, default in later.items():
            object.__setattr__(value, name, state.get(name, default))

    return _pickling_with(get_state, set_state)


def pickled_with_added(*fields: str) -> Callable[[T], T]:
    """`pickled` for a public class: what a user's subclass or script has added is kept too.

    A field that an object lacks, as when a subclass has an `__init__` of its own, is left out.
    """

    def get_state(value: object) -> dict[str, Any]:
        # Python's own state is a pair if a subclass has `__slots__`, which `vars` does not show.
        default_state = object.__getstate__(value)
        slots = default_state[1] if isinstance(default_state, tuple) else {}
        return pack_with_added(value, [name for name in fields if name in vars(value)], __slots__=slots)

    def set_state(value: object, state: Any) -> None:
        state = unpack(value, state, ())
        listed = {name: state[name] for name in fields if name in state}
        for name, item in (listed | state.get("__slots__", {})).items():
            object.__setattr__(value, name, item)

    return _pickling_with(get_state, set_state)


def _pickling_with(get_state: Callable[..., Any], set_state: Callable[..., None]) -> Callable[[T], T]:
    def decorate(kind: Any) -> Any:
        kind.__getstate__ = get_state
        kind.__setstate__ = set_state
        return kind

    return decorate
