"""Which names a method's bytecode reads. `seedless` builds its proof on that.

This fails closed: on a Python or at an opcode that is not listed here there is no answer, and the dataset is seeded.

To add a Python, read what its `dis` documentation says of each new or changed opcode. An opcode may be listed if it
reaches no object other than through the stack, a variable or a constant. Then run tests/data/map_style/test_bytecode.py
with it. This file imports only the standard library, so that the test needs nothing installed there.
"""

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

KNOWN_PYTHONS = {("cpython", 3, minor) for minor in (11, 12, 13, 14, 15)}

_LOADS_VARIABLE = {
    *("LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_AND_CLEAR", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"),
    *("LOAD_FAST_BORROW_LOAD_FAST_BORROW", "LOAD_FAST_LOAD_FAST", "STORE_FAST_LOAD_FAST"),
}
_STORES_VARIABLE = {"STORE_DEREF", "STORE_FAST", "STORE_FAST_STORE_FAST"}
_LOADS_ATTRIBUTE = {"LOAD_ATTR", "LOAD_METHOD"}
_REACHES_NOTHING = {
    # The stack, and the frame
    *("COPY", "NOP", "NOT_TAKEN", "POP_TOP", "PUSH_NULL", "RESUME", "RETURN_CONST", "RETURN_VALUE", "SWAP"),
    # Constants. The common ones are literals, two exceptions, and `all`, `any`, `list`, `set` and `tuple`.
    *("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_SMALL_INT"),
    # Operators
    *("BINARY_OP", "COMPARE_OP", "CONTAINS_OP", "IS_OP", "TO_BOOL"),
    *("UNARY_INVERT", "UNARY_NEGATIVE", "UNARY_NOT", "UNARY_POSITIVE"),
    *("BINARY_SLICE", "BINARY_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE", "STORE_SUBSCR"),
    # Containers
    *("BUILD_CONST_KEY_MAP", "BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_SLICE", "BUILD_TUPLE"),
    *("DICT_MERGE", "DICT_UPDATE", "LIST_APPEND", "LIST_EXTEND", "LIST_TO_TUPLE", "MAP_ADD", "SET_ADD", "SET_UPDATE"),
    *("UNPACK_EX", "UNPACK_SEQUENCE"),
    # f-strings
    *("BUILD_STRING", "CONVERT_VALUE", "FORMAT_SIMPLE", "FORMAT_VALUE", "FORMAT_WITH_SPEC"),
    # Calls
    *("CALL", "CALL_FUNCTION_EX", "CALL_KW", "KW_NAMES", "PRECALL"),
    # Branches and loops
    *("END_FOR", "FOR_ITER", "GET_ITER", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD", "POP_ITER"),
    *("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP", "RAISE_VARARGS", "RERAISE"),
    *(
        f"POP_JUMP{direction}_IF_{condition}"
        for direction in ("", "_BACKWARD", "_FORWARD")
        for condition in ("FALSE", "NONE", "NOT_NONE", "TRUE")
    ),
    # Comprehensions, generator expressions and lambdas, whose own code is read too
    *("COPY_FREE_VARS", "LOAD_CLOSURE", "MAKE_CELL", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"),
    *("RETURN_GENERATOR", "YIELD_VALUE"),
}
_INTRINSICS = {"INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR", "INTRINSIC_UNARY_POSITIVE"}
"""The functions of `CALL_INTRINSIC_1` that are known."""

KNOWN_OPCODES = {"LOAD_GLOBAL", *_LOADS_VARIABLE, *_STORES_VARIABLE, *_LOADS_ATTRIBUTE, *_REACHES_NOTHING}


class NamesRead(NamedTuple):
    """All the names through which a method reaches objects."""

    own_attributes: frozenset[str]
    """Those read as `self.name`."""
    other_attributes: frozenset[str]
    """Those read of any other object."""
    global_names: frozenset[str]
    """Globals and built-ins."""


def names_read(method: CodeType) -> NamesRead | None:
    """What a method reads. None if its bytecode is not understood, or if it uses `self` other than as `self.name`."""
    if (sys.implementation.name, *sys.version_info[:2]) not in KNOWN_PYTHONS:
        return None
    return _names_read(method, method.co_varnames[0])


@lru_cache(256)
def _names_read(code: CodeType, self_name: str) -> NamesRead | None:
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    if not all(map(_is_known, instructions)):
        return None
    own_attributes: set[str] = set()
    other_attributes: set[str] = set()
    global_names: set[str] = set()
    # The first instruction sets up the frame, and reads no name.
    for previous, instruction in pairwise(instructions):
        if self_name in _variables(previous):
            if not _reads_own_attribute(previous, instruction, self_name):
                return None
            own_attributes.add(instruction.argval)
        elif instruction.opname in _LOADS_ATTRIBUTE:
            other_attributes.add(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            global_names.add(instruction.argval)
    for inner_code in _inner_functions(code):
        hides_self = self_name in (*inner_code.co_varnames, *inner_code.co_cellvars)
        if hides_self or (inner := _names_read(inner_code, self_name)) is None:
            return None
        own_attributes |= inner.own_attributes
        other_attributes |= inner.other_attributes
        global_names |= inner.global_names
    return NamesRead(frozenset(own_attributes), frozenset(other_attributes), frozenset(global_names))


def _is_known(instruction: dis.Instruction) -> bool:
    if instruction.opname == "CALL_INTRINSIC_1":
        return instruction.argrepr in _INTRINSICS
    return instruction.opname in KNOWN_OPCODES


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction loads or stores. From Python 3.13 on, it can have two."""
    if instruction.opname not in _LOADS_VARIABLE and instruction.opname not in _STORES_VARIABLE:
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _reads_own_attribute(previous: dis.Instruction, instruction: dis.Instruction, self_name: str) -> bool:
    """Whether `previous` only puts `self` on top of the stack, and `instruction` only ever takes that."""
    return (
        previous.opname in _LOADS_VARIABLE
        and self_name not in _variables(previous)[:-1]
        and instruction.opname in _LOADS_ATTRIBUTE
        and not instruction.is_jump_target
    )


def _inner_functions(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
