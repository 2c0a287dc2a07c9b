"""Telling from a function's code that a call of it changes nothing, so that nobody can tell that it was called.

The answer errs towards no. A function is pure if it assigns only to its own variables, and all that it can reach is
data, arithmetic or another pure function.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from paceline.core import nested

_WRITES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR")
_BUILTINS = "abs all any bool dict divmod enumerate float int isinstance len list max min pow range reversed round"
_PURE_BUILTINS = [getattr(builtins, name) for name in f"{_BUILTINS} sorted str sum tuple zip".split()]
_READING_METHODS = (dict.get, dict.items, dict.keys, dict.values, list.index, list.count)
_ARITHMETIC = ("math", "_bisect", "numpy")


def is_pure(function: Any) -> bool:
    """Whether calling this function or `partial` with numbers is sure to leave everything as it was."""
    return _is_inert(function, frozenset(), set())


def _is_inert(value: Any, attributes: frozenset[str], seen: set[Any]) -> bool:
    """Whether code that reads these attributes, and calls what it finds, can change nothing through `value`."""
    if type(value) in nested.SCALAR_TYPES or (id(value), attributes) in seen:
        return True
    seen.add((id(value), attributes))
    if _is_arithmetic(value):
        return True
    if isinstance(value, types.FunctionType):
        return _is_pure_function(value, seen)
    if isinstance(value, functools.partial):
        given = [*value.args, *value.keywords.values()]
        inner = value.func
        return isinstance(inner, types.FunctionType) and _is_pure_function(inner, seen, given)
    if callable(value) or isinstance(value, Iterator):
        return False
    if isinstance(value, property):
        return getattr(value.fget, "__module__", "").startswith("paceline.")
    reachable = [inspect.getattr_static(value, name, None) for name in attributes]
    items = nested.children(value) if isinstance(value, list | tuple | dict) else ()
    return all(_is_inert(item, attributes, seen) for item in (*reachable, *items))


def _is_pure_function(function: types.FunctionType, seen: set[Any], given: Any = ()) -> bool:
    code = function.__code__
    instructions = list(_instructions(code))
    if any(_has_an_effect(instruction, code) for instruction in instructions):
        return False
    attributes = frozenset(one.argval for one in instructions if one.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    names = {one.argval for one in instructions if one.opname == "LOAD_GLOBAL"}
    reachable = [function.__globals__.get(name, getattr(builtins, name, None)) for name in names]
    reachable += [*given, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    try:
        reachable += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable that has no value yet.
        return False
    return all(_is_inert(value, attributes, seen) for value in reachable)


def _has_an_effect(instruction: dis.Instruction, code: types.CodeType) -> bool:
    if instruction.opname == "STORE_DEREF":
        return instruction.argval in code.co_freevars
    return instruction.opname in (*_WRITES, "IMPORT_NAME")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_arithmetic(value: Any) -> bool:
    if any(value is known for known in (*_PURE_BUILTINS, *_READING_METHODS)):
        return True
    if isinstance(value, type):
        return issubclass(value, Exception)
    module = str(getattr(value, "__module__", None) or type(value).__module__) if callable(value) else ""
    is_method = inspect.ismethoddescriptor(value) or inspect.ismethod(value)
    return module.partition(".")[0] in _ARITHMETIC and "random" not in module and not is_method
