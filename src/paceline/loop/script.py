"""Where the script stands, as its stack shows: the statement that reads a loader, and the counters of its loops.

The journal records these facts, and a resumed run compares them. No name of the script's means anything here.
"""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType, FrameType
from typing import Any

from paceline.core import call_site
from paceline.loop import bytecode

LoopKey = tuple[CodeType, int]
"""Identifies a `for` or `while` statement within this process."""

Counters = dict[str, int]
"""Values by `function:variable`, from the outermost loop inwards."""

_PULLS = ("FOR_ITER", "SEND", "YIELD_VALUE")


@dataclass(frozen=True, slots=True)
class Reader:
    """The statement that asks a loader for a batch."""

    name: str = ""
    """The same in another run of the script, also after small edits."""
    loop: LoopKey | None = None
    """The loop that asks again and again."""
    is_for: bool = False
    """It is a `for` statement, perhaps through `zip` or generators. Otherwise something calls `next`."""
    is_direct: bool = False
    """No generator of the script's lies between that `for` or `next` and the loader."""
    follows_calls: bool = False
    """Its loop calls something before the `next`, and so might draw random numbers before each batch."""
    hands_on: bool = False
    """The `for` statement's body hands a value on to its next lap, which might be a batch."""
    needs_batch: bool = False
    """It may fail on an empty pass: a bare `next`, or a generator that hands each batch on to its next lap."""


@dataclass(frozen=True, slots=True)
class Maker:
    """The instruction that asks a loader for an iterator."""

    code: CodeType
    offset: int
    is_for: bool
    """It begins a `for` statement, so nothing else holds the iterator."""


def reader(frame: FrameType | None) -> Reader:
    """The reader, given the frame that called the loader's iterator."""
    return replace(_reader(frame), needs_batch=frame is not None and _needs_batch(frame))


def _needs_batch(frame: FrameType) -> bool:
    function = bytecode.read(frame.f_code)
    loops = function.around(frame.f_lineno, frame.f_lasti)
    is_pulling = function.instruction_at(frame.f_lasti).opname == "FOR_ITER"
    if is_pulling and is_generator(frame) and call_site.is_users(frame):
        return bool(loops) and loops[-1].hands_on
    return function.is_bare_next(frame.f_lasti)


def _reader(frame: FrameType | None) -> Reader:
    name = _name_of(frame)
    is_direct = True
    for pulling in _outwards(frame):
        function = bytecode.read(pulling.f_code)
        if function.instruction_at(pulling.f_lasti).opname not in _PULLS:
            return _calling_next(f"{name}/next", pulling, is_direct and pulling is frame)
        if not is_generator(pulling):
            loops = function.around(pulling.f_lineno, pulling.f_lasti)
            key = (pulling.f_code, loops[-1].number) if loops else None
            return Reader(name, key, is_for=True, is_direct=is_direct, hands_on=bool(loops) and loops[-1].hands_on)
        is_direct = is_direct and not call_site.is_users(pulling)
    return Reader(name)


def maker(frame: FrameType | None) -> Maker | None:
    """The instruction that a frame is at."""
    if frame is None:
        return None
    function = bytecode.read(frame.f_code)
    offset = function.instruction_at(frame.f_lasti).offset
    return Maker(frame.f_code, offset, function.is_before_for(offset) and not is_generator(frame))


def loops_around() -> dict[LoopKey, bool]:
    """The script's loops that are running now, the innermost first, and for each whether it is a `while`."""
    return {
        (frame.f_code, loop.number): loop.targets is None
        for frame in _users_frames()
        for loop in reversed(bytecode.read(frame.f_code).around(frame.f_lineno, frame.f_lasti))
    }


def counters(in_body: bool = False, next_lap: bool = False) -> Counters:
    """The whole numbers that steer the script's running loops.

    `in_body` leaves out those that the loops' bodies may have overwritten by now, as `_` often is. With `next_lap`, the
    innermost `for` is counted one further.
    """
    found: Counters = {}
    innermost = None
    for frame in reversed(_users_frames()):
        function = bytecode.read(frame.f_code)
        offset = function.instruction_at(frame.f_lasti).offset
        names: list[str] = []
        targets: list[str] = []
        for loop in function.around(frame.f_lineno, frame.f_lasti):
            if loop.targets and loop.start != offset:  # Otherwise they are about to get their values.
                own = [name for name in loop.targets if not (in_body and name in loop.overwritten)]
                targets += own
                names += own
            names += loop.counters
        for name, value in _whole_numbers(frame, names) if names else ():
            key = f"{frame.f_code.co_qualname}:{name}"
            found[key] = value
            innermost = key if name in targets else innermost
    if next_lap and innermost is not None:
        found[innermost] += 1
    return found


def counter_names() -> set[str]:
    """Those that `counters` may have now, whatever the values."""
    return {
        f"{frame.f_code.co_qualname}:{name}"
        for frame in _users_frames()
        for loop in bytecode.read(frame.f_code).around(frame.f_lineno, frame.f_lasti)
        for name in (*(loop.targets or ()), *loop.counters)
    }


def is_counting(loop: LoopKey) -> bool:
    """Whether a running `for` statement goes over whole numbers."""
    code, number = loop
    targets = bytecode.read(code).loops[number].targets or ()
    return not counters().keys().isdisjoint(f"{code.co_qualname}:{name}" for name in targets)


def first_difference(now: Counters, then: Counters) -> str | None:
    """The outermost counter that both have, with two values."""
    return next((name for name, value in now.items() if then.get(name, value) != value), None)


def generator_frames() -> list[FrameType]:
    """The generators through which the script has come here."""
    return [frame for frame in _outwards(sys._getframe()) if is_generator(frame)]


def is_generator(frame: FrameType) -> bool:
    """Whether a frame is a generator's."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _users_frames() -> list[FrameType]:
    return [frame for frame in _outwards(sys._getframe(1)) if call_site.is_users(frame)]


def _name_of(frame: FrameType | None) -> str:
    users = next(filter(call_site.is_users, _outwards(frame)), None)
    if users is None:
        return ""
    loops = bytecode.read(users.f_code).around(users.f_lineno, users.f_lasti)
    return f"{users.f_code.co_qualname}/{loops[-1].number if loops else ''}"


def _calling_next(name: str, caller: FrameType, is_direct: bool) -> Reader:
    for frame in _outwards(caller):
        function = bytecode.read(frame.f_code)
        if loops := function.around(frame.f_lineno, frame.f_lasti):
            follows_calls = frame is not caller or loops[-1].first_call < function.instruction_at(frame.f_lasti).offset
            return Reader(name, (frame.f_code, loops[-1].number), False, is_direct and frame is caller, follows_calls)
    return Reader(name)


def _whole_numbers(frame: FrameType, names: list[str]) -> list[tuple[str, int]]:
    variables = frame.f_locals
    values = [(name, _value(name, variables, frame.f_globals)) for name in names]
    # Before Python 3.13 a function's `f_locals` is a copy that stays with the frame, and would keep the script's
    # iterators and batches alive. A fourth reference is the script's own `locals()`.
    is_copy = type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(variables) <= 3 and sys.gettrace() is None:
        variables.clear()
    return [(name, value) for name, value in values if type(value) is int]


def _value(path: str, variables: Any, module_globals: dict[str, Any]) -> Any:
    """None if there is none. No property of the script's is run."""
    name, *attributes = path.split(".")
    value = variables[name] if name in variables else module_globals.get(name)
    for attribute in attributes:
        value = inspect.getattr_static(value, attribute, None)
    return value
