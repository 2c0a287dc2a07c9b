"""Finding a save in the training loop's code that may come too seldom for a short run to see it."""

import dis
from functools import cache

from paceline.loop import bytecode
from paceline.loop.script import LoopKey


@cache
def has_save_call(loop: LoopKey) -> bool:
    """Whether the loop's own statements name one of the methods that save. Functions that they call are not read."""
    code, number = loop
    function = bytecode.read(code)
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval in ("checkpoint", "save_state"):
            line = instruction.positions.lineno if instruction.positions else None
            if line is not None and any(
                around.number == number for around in function.around(line, instruction.offset)
            ):
                return True
    return False
