"""Checks of users' arguments. Each error names the argument and the valid values."""

import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeVar

from paceline.core.errors import ConfigurationError, UnsupportedError

T = TypeVar("T")


def choice(name: str, value: object, valid: Iterable[str]) -> str:
    """Return the valid spelling of `value`, which may come in any letter case or as an enum."""
    spellings = {option.lower(): option for option in valid}
    text = value.value if isinstance(value, Enum) else value
    if not isinstance(text, str) or text.lower() not in spellings:
        raise ConfigurationError(f"{name}={value!r} is not valid. Use one of: {', '.join(spellings.values())}.")
    return spellings[text.lower()]


def integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    if not isinstance(value, bool) and hasattr(value, "__index__"):
        number = operator.index(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    valid = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise ConfigurationError(f"{name}={value!r} is not valid. Use an integer {valid}.")


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ConfigurationError(f"{name}={value!r} is not valid. Use True or False.")
    return bool(value)


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ConfigurationError(f"{name} must be of type {kind.__name__}, but is of type {type(value).__name__}.")
    return value


def unsupported(**options: object) -> None:
    """Refuse whichever of these options was given."""
    for name, value in options.items():
        if value:
            raise UnsupportedError(f"Paceline does not implement {name}. Leave it out.")
