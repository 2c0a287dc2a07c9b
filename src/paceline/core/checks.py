"""Checks of users' arguments. Each error names the argument and the valid values."""

import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeVar

from paceline.core.errors import ConfigurationError, UnsupportedError

T = TypeVar("T")

_TRUE = ("true", "yes", "on", "y", "t", "1")
_FALSE = ("false", "no", "off", "n", "f", "0")


def choice(name: str, value: object, valid: Iterable[str]) -> str:
    """Return the valid spelling of `value`, which may come in any letter case or as an enum."""
    spellings = {option.lower(): option for option in valid}
    text = value.value if isinstance(value, Enum) else value
    if not isinstance(text, str) or text.lower() not in spellings:
        raise ConfigurationError(f"{name}={value!r} is not valid. Use one of: {', '.join(spellings.values())}.")
    return spellings[text.lower()]


def integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an `int`, if it is an integer within the bounds, which are included. A bool is none."""
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        number = operator.index(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    valid = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise ConfigurationError(f"{name}={value!r} is not valid. Use an integer {valid}.")


def flag(name: str, value: object) -> bool:
    """Return `value` as a `bool`, if it equals `True` or `False`. Text is refused: `boolean` reads that."""
    if value not in (True, False):
        raise ConfigurationError(f"{name}={value!r} is not valid. Use True or False.")
    return bool(value)


def parse_boolean(text: str) -> bool | None:
    """What a text such as `"Yes"`, `"off"` or `"1"` says, or `None` if it says neither true nor false."""
    word = text.strip().lower()
    if word in _TRUE:
        return True
    return False if word in _FALSE else None


def boolean(name: str, text: object) -> bool:
    """Return what `text` says, if that is true or false."""
    value = parse_boolean(text) if isinstance(text, str) else None
    if value is None:
        raise ConfigurationError(f"{name}={text!r} is not valid. Use true or false.")
    return value


def instance(name: str, value: object, kind: type[T]) -> T:
    """Return `value`, if it is an instance of `kind`."""
    if not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be of type {kind.__name__}, but is of type {type(value).__name__}.")
    return value


def unsupported(**options: object) -> None:
    """Refuse whichever of these options was given."""
    for name, value in options.items():
        if value:
            raise UnsupportedError(f"Paceline does not implement {name}. Leave it out.")
