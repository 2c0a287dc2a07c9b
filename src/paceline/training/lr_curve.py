"""Comparing a schedule with the one that a checkpoint was saved with.

A scheduler's state holds its whole curve, except where the curve is a function. A function comes from the script,
which may have built it for another number of processes, so a checkpoint keeps some of its values.

A function may remember its calls, so only one whose code shows that it is pure is ever called here.
"""

import functools
import math
import types
from collections.abc import Callable
from enum import IntEnum
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from paceline.core import purity


class Agreement(IntEnum):
    """Where a schedule gives the saved values."""

    NOWHERE = 0
    AT_POSITION = 1
    EVERYWHERE = 2


Samples = list[tuple[int, list[float | None]]]
"""Positions with each function's value there. The first is where the scheduler stood."""

_UPDATES_AWAY = [0, *(sign * round(1.5**power) for power in range(1, 33) for sign in (1, -1))]


def can_be_sampled(scheduler: Any) -> bool:
    """Whether calling the scheduler's functions is sure to change nothing."""
    return all(map(purity.is_pure, _functions(scheduler)))


def sample(scheduler: Any, stride: Fraction) -> Samples:
    """The values of the scheduler's functions, at its position and at growing distances from that."""
    found = _functions(scheduler)
    if not found or not can_be_sampled(scheduler):
        return []
    places = [scheduler.last_epoch + updates * stride.numerator for updates in _UPDATES_AWAY]
    return [(place, [_value(function, place) for function in found]) for place in places if place >= 0]


def agreement(scheduler: Any, samples: Samples, scale: Fraction) -> Agreement:
    """How well the scheduler's functions give the saved values, at the saved positions times `scale`."""
    functions = _functions(scheduler)
    matches = []
    for place, saved in samples:
        values = (_value(function, round(place * scale)) for function in functions)
        matches.append(len(saved) == len(functions) and all(map(_close, values, saved)))
    if all(matches):
        return Agreement.EVERYWHERE
    return Agreement.AT_POSITION if matches[0] else Agreement.NOWHERE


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
    if a is None or b is None:
        return a is b
    return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
