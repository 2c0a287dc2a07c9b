"""Comparing a schedule with the one that a checkpoint was saved with.

A scheduler's state holds its whole curve, except where the curve is a function. A function comes from the script,
which may have built it for another number of processes, so a checkpoint keeps some of its values.
"""

import functools
import math
import types
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

NONE, AT_POSITION, WHOLE = range(3)

Samples = list[tuple[int, list[float | None]]]
"""Positions with each function's value there. The first is where the scheduler stood."""

_UPDATES_AWAY = [0, *(sign * round(1.5**power) for power in range(1, 33) for sign in (1, -1))]


def sample(scheduler: Any, stride: Fraction) -> Samples:
    found = _functions(scheduler)
    if not found:
        return []
    places = [scheduler.last_epoch + updates * stride.numerator for updates in _UPDATES_AWAY]
    return [(place, [_value(function, place) for function in found]) for place in places if place >= 0]


def agreement(scheduler: Any, samples: Samples, scale: Fraction) -> int:
    """How well the scheduler's functions give the saved values, at the saved positions times `scale`."""
    found = _functions(scheduler)
    matches = [
        len(values) == len(found)
        and all(_close(_value(f, round(place * scale)), v) for f, v in zip(found, values, strict=True))
        for place, values in samples
    ]
    return WHOLE if all(matches) else AT_POSITION if matches[0] else NONE


def move(scheduler: Any, scale: Fraction) -> bool:
    """Rescale the position, if nothing else in the scheduler's state counts steps."""
    if isinstance(scheduler, LambdaLR):
        scheduler.last_epoch = round(scheduler.last_epoch * scale)
    return isinstance(scheduler, LambdaLR)


def _functions(scheduler: Any) -> list[Callable[[int], Any]]:
    # Callable objects are left out: their attributes are part of the state, and a call may change them.
    plain = (types.FunctionType, functools.partial)
    own = [function for function in getattr(scheduler, "lr_lambdas", ()) if isinstance(function, plain)]
    return own + [function for part in getattr(scheduler, "_schedulers", ()) for function in _functions(part)]


def _value(function: Callable[[int], Any], place: int) -> float | None:
    try:
        return float(function(place))
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
        return None  # The schedule is not defined this far out.


def _close(a: float | None, b: float | None) -> bool:
    return a is b if a is None or b is None else math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (a != a and b != b)
