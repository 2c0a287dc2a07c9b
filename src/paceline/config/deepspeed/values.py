"""Reading the values of a DeepSpeed config. As there, a number or a switch may come as text."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from paceline.core.checks import parse_boolean

AUTO = "auto"
"""A value that the script's or `Trainer`'s arguments are to fill in."""

Reader = Callable[[Any], Any]
"""Gives a value in its one spelling, or raises `InvalidValue`."""


class InvalidValue(Exception):
    """Its text says what the valid values are."""


def is_auto(value: Any) -> bool:
    """Whether a value is `AUTO`, in any letter case."""
    return isinstance(value, str) and value.strip().lower() == AUTO


def switch(value: Any) -> bool:
    """True or false."""
    parsed = parse_boolean(str(value))
    if parsed is None:
        raise InvalidValue("Use true or false.")
    return parsed


def number(value: Any) -> float:
    """A number that is not negative."""
    parsed = _as_float(value)
    if not parsed >= 0:
        raise InvalidValue("Use a number of at least 0.")
    return parsed


def numbers(value: Any) -> float | list[float]:
    """A number, or a list with one for each group of parameters."""
    return list(map(number, value)) if isinstance(value, list | tuple) else number(value)


def pair(value: Any) -> tuple[float, float]:
    """Adam's betas."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InvalidValue("Use two numbers, such as [0.9, 0.999].")
    return number(value[0]), number(value[1])


def names(value: Any) -> list[str]:
    """One name, or a list of them. A class stands for its own."""
    given = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str | type) for name in given):
        raise InvalidValue("Use a list of names.")
    return [name.strip() if isinstance(name, str) else name.__name__ for name in given]


def whole(least: int, most: float = math.inf) -> Reader:
    """A reader of integers within the bounds, which are included. It takes `1e3` for 1000."""

    def read(value: Any) -> int:
        parsed = _as_float(value)
        if not (parsed.is_integer() and least <= parsed <= most):
            bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise InvalidValue(f"Use an integer {bounds}.")
        return int(parsed)

    return read


def one_of(*valid: str) -> Reader:
    """A reader of these names, in any letter case."""

    def read(value: Any) -> str:
        if (name := str(value).strip().lower()) not in valid:
            raise InvalidValue(f"Use one of: {', '.join(valid)}.")
        return name

    return read


def as_it_is(value: Any) -> Any:
    """For a value that torch checks."""
    return value


def is_off(value: Any) -> bool:
    """Whether a switch, or a section with its `enabled`, asks for nothing."""
    if isinstance(value, dict):
        return is_off(value["enabled"]) if "enabled" in value else not value
    return not value or is_auto(value) or parse_boolean(str(value)) is False


def is_one(value: Any) -> bool:
    """Whether the size of a group of ranks asks for nothing."""
    return _as_float(value) in (0, 1)


@dataclass(frozen=True, slots=True)
class Refusal:
    """A key that would change the result in a way that Paceline does not implement."""

    feature: str
    remedy: str = "Leave it out."
    is_harmless: Callable[[Any], bool] = is_off


def _as_float(value: Any) -> float:
    """NaN for what is no number."""
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return math.nan
    try:
        return float(value)
    except ValueError:
        return math.nan
