"""The `for` and `while` loops of a function, from its bytecode. A script's source is not always at hand."""

import dis
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

_NO_WAY_ON = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_", "RAISE_", "RERAISE")
_LOADS = ("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")
_ORDERINGS = ("<", "<=", ">", ">=")


@dataclass(frozen=True, slots=True)
class Statement:
    """One `for` or `while` statement, or a comprehension."""

    number: int
    """Among the loops of its function. Unlike a line, this stays the same when a print is added."""
    lines: range
    start: int
    """The offset of its first instruction."""
    targets: tuple[str, ...] | None
    """The variables that a `for` assigns. None for `while`."""
    overwritten: tuple[str, ...]
    """Those of them that its body assigns too."""
    counters: tuple[str, ...]
    """Those that it counts up, and that decide when it ends, such as `step` or `self.epoch`."""
    first_call: int
    """The offset of its first call."""
    hands_on: bool
    """Its body reads a variable that it sets later, other than by counting it up: one from the lap before."""


class Function:
    """What a code object says about its loops."""

    def __init__(self, code: CodeType) -> None:
        self._steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        self._offsets = [step.offset for step in self._steps]
        self._guarded = [range(entry.start, entry.end) for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
        spans = sorted(self._spans().items())
        self.loops = [
            _statement(number, self._steps[first : last + 1]) for number, (_, (first, last)) in enumerate(spans)
        ]

    def around(self, line: int, offset: int) -> list[Statement]:
        """The loops that hold an instruction, the outermost first. What a `for` goes over is made outside it."""
        return [loop for loop in self.loops if line in loop.lines and (loop.targets is None or offset >= loop.start)]

    def instruction_at(self, offset: int) -> dis.Instruction:
        """The instruction that a frame's `f_lasti` lies in."""
        return self._steps[bisect_right(self._offsets, offset) - 1]

    def is_before_for(self, offset: int) -> bool:
        """Whether the instruction after this one begins a `for` statement."""
        return [step.opname for step in self._steps[bisect_right(self._offsets, offset) :][:1]] == ["FOR_ITER"]

    def is_bare_next(self, offset: int) -> bool:
        """Whether an instruction is a call of `next` with no default and no `try` around it."""
        call = self.instruction_at(offset)
        on_line = [step.argval for step in self._steps if _line(step) == _line(call) and step.opname.startswith(_LOADS)]
        return "next" in on_line and call.arg == 1 and not any(offset in span for span in self._guarded)

    def _spans(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Each loop's first and last instruction, by its first line. A `while` can have two ways back."""
        spans: dict[tuple[int, int], tuple[int, int]] = {}
        for last in self._reached_without_errors():
            step = self._steps[last]
            if "BACKWARD" in step.opname and not step.opname.endswith("NO_INTERRUPT"):
                first = self._index_of(step.argval)
                is_for = self._steps[first].opname == "FOR_ITER"
                key = _lines(self._steps[first : last + 1]).start, first if is_for else -1
                known_first, known_last = spans.get(key, (first, last))
                spans[key] = min(first, known_first), max(last, known_last)
        return spans

    def _reached_without_errors(self) -> set[int]:
        """Since Python 3.12 an `except` block lies at the function's end, and its jump back is no loop."""
        reached: set[int] = set()
        waiting = [0]
        while waiting:
            index = waiting.pop()
            if index in reached or index >= len(self._steps):
                continue
            reached.add(index)
            step = self._steps[index]
            if step.opcode in dis.hasjrel:
                waiting.append(self._index_of(step.argval))
            if not step.opname.startswith(_NO_WAY_ON) or step.opname == "RETURN_GENERATOR":
                waiting.append(index + 1)
        return reached

    def _index_of(self, target: int) -> int:
        return bisect_right(self._offsets, target - 1)


@lru_cache(maxsize=1024)
def read(code: CodeType) -> Function:
    """The loops of a function."""
    return Function(code)


def _statement(number: int, steps: Sequence[dis.Instruction]) -> Statement:
    lines = _lines(steps)
    targets = _targets(steps[1:]) if steps[0].opname == "FOR_ITER" else None
    calls = [step.offset for step in steps if step.opname.startswith("CALL")]
    counters = sorted(_counted_up(steps) & _deciding(steps, lines.start))
    stored = [name for step in steps for name in _stored(step)]
    overwritten = tuple(name for name in targets or () if stored.count(name) > 1)
    first_call = min(calls, default=steps[-1].offset)
    return Statement(
        number, lines, steps[0].offset, targets, overwritten, tuple(counters), first_call, _hands_on(steps)
    )


def _lines(steps: Sequence[dis.Instruction]) -> range:
    lines = [line for step in steps if (line := _line(step))] or [0]
    return range(min(lines), max(lines) + 1)


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None


def _targets(steps: Sequence[dis.Instruction]) -> tuple[str, ...]:
    names: list[str] = []
    for step in steps:
        if not step.opname.startswith(("STORE_", "UNPACK_")):
            break
        names += _stored(step)
    return tuple(names)


def _stored(step: dis.Instruction) -> list[str]:
    is_variable = step.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF"))
    return _names(step)[: step.opname.count("STORE_")] if is_variable else []


def _hands_on(steps: Sequence[dis.Instruction]) -> bool:
    first_reads: dict[str, int | None] = {}
    stored = set()
    for step in steps:
        for name in _stored(step):
            if name not in stored and first_reads.get(name, _line(step)) != _line(step):
                return True
            stored.add(name)
        if step.opname.startswith(_LOADS):
            first_reads.update({name: _line(step) for name in _names(step) if name not in first_reads})
    return False


def _counted_up(steps: Sequence[dis.Instruction]) -> set[str]:
    """The variables and attributes on the left of a `+=`."""
    lines = {_line(step) for step in steps if step.opname == "BINARY_OP" and step.argrepr == "+="}
    stored = {step.argval for step in steps if _line(step) in lines and step.opname.startswith("STORE_")}
    return {name for name in _loaded(steps, lines) if name.rpartition(".")[2] in stored}


def _deciding(steps: Sequence[dis.Instruction], first_line: int) -> set[str]:
    """What is compared by size in the condition of a `while`, or in that of a `break` or a bare `return`."""
    lines = set()
    for index, step in enumerate(steps):
        if step.opname != "COMPARE_OP" or step.argval not in _ORDERINGS:
            continue
        guarded = [later.opname for later in steps[index + 2 : index + 5] if later.opname != "NOT_TAKEN"]
        leaves = not guarded or guarded[0].startswith(("POP_TOP", "JUMP_", "RETURN_"))
        if leaves or guarded[:2] == ["LOAD_CONST", "RETURN_VALUE"] or _line(step) == first_line:
            lines.add(_line(step))
    return _loaded(steps, lines)


def _loaded(steps: Sequence[dis.Instruction], lines: set[int | None]) -> set[str]:
    """The names that these lines read, with their attributes: `self.state.step` and each start of that."""
    names = set()
    path = ""
    for step in steps:
        if _line(step) not in lines:
            continue
        if step.opname == "LOAD_ATTR" and path:
            path = f"{path}.{step.argval}"
            names.add(path)
        elif step.opname.startswith(_LOADS):
            names.update(_names(step))
            path = _names(step)[-1]
        elif step.opname != "COPY":
            path = ""
    return names


def _names(step: dis.Instruction) -> list[str]:
    """Since Python 3.13 one instruction may have two."""
    return list(step.argval) if isinstance(step.argval, tuple) else [step.argval]
