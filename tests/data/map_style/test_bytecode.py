"""The names that the bytecode is said to read are those in the source, or there is no answer.

To check a Python that has nothing installed, run this file with it as a script.
"""

import ast
import dis
import runpy
import sys
import types
from pathlib import Path
from unittest import mock

# By path, since importing the package would need torch.
bytecode = types.SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[3] / "src/paceline/data/map_style/bytecode.py"))
)

UNDERSTOOD = [
    "return self.x[index], self.y[index]",
    "return self.x[index : index + 2, ::2], -self.y[~index], not index, f'{index!r:>4} {index}'",
    "row = self.rows[index]; item = {'a': row[0], **row[1]}; item['b'] = None; return item",
    "first, *rest = self.rows[index]; return (*rest, first), [*rest], {first}",
    "return torch.tensor(self.x[index], dtype=torch.long).view(*SHAPE)",
    "return self.transform(index) if self.transform is not None and index in self.x or index > 3 else 0",
    "return {key: column[index] for key, column in self.columns.items()}",
    "return [self.x[at] for at in range(index) if at]",
    "return tuple(column[0].clone() for column in self.columns)",
    "total = 0\n for at in range(index):\n  total += self.x[at]\n while total > 9:\n  total -= 1\n return total",
    "assert index >= 0; return self.x[index]",
    "return " + " + ".join(f"self.a{number}" for number in range(300)),
]

NOT_UNDERSTOOD = [
    # `self` gets away, or is another object.
    "return self",
    "return draw(self)",
    "return [self][0].draw",
    "other = self; return other.draw",
    "return (self if index else torch).draw",
    "return (torch if index else self).draw",
    "self = index; return self.draw",
    "return [self.draw for self in index]",
    "return (lambda self: self.draw)(index)",
    "return (lambda: self)().draw",
    # Opcodes that reach objects in other ways, or that are not listed.
    "import random; return random",
    "self.calls = index",
    "global CALLS; CALLS = index",
    "del index.x",
    "with self.lock:\n  return index",
    "try:\n  return self.x[index]\n except KeyError:\n  return 0",
    "match index:\n  case int(real=value):\n   return value",
    "class Inner: pass\n return Inner",
    "yield from self.x",
]


def source_of(body):
    return f"def method(self, index):\n {body}"


def code_of(body):
    scope = {}
    exec(source_of(body), scope)
    return scope["method"].__code__


def names_in_source(body):
    nodes = list(ast.walk(ast.parse(source_of(body))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    others = {node.attr for node in attributes if ast.unparse(node.value) != "self"}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    variables = {"self", "index", *(node.id for node in names if isinstance(node.ctx, ast.Store))}
    return own, others, {node.id for node in names} - variables


def test_names_read_are_those_in_the_source():
    for body in UNDERSTOOD:
        assert bytecode.names_read(code_of(body)) == names_in_source(body), body


def test_code_that_could_reach_anything_else_gets_no_answer():
    for body in NOT_UNDERSTOOD:
        assert bytecode.names_read(code_of(body)) is None, body


def test_unknown_python_gets_no_answer():
    code = code_of(UNDERSTOOD[0])
    assert bytecode.names_read(code) is not None
    with mock.patch.object(sys, "version_info", (3, 99, 0)):
        assert bytecode.names_read(code) is None
    with mock.patch.object(sys.implementation, "name", "pypy"):
        assert bytecode.names_read(code) is None


def test_unknown_opcode_gets_no_answer_wherever_it_stands():
    """Also in the code of an inner function."""
    code = code_of("return tuple(-row for row in self.rows[index])")
    read = dis.get_instructions
    everywhere = [(part, place) for part in (code, *bytecode._inner_functions(code)) for place in read(part)]
    assert bytecode.names_read(code) is not None and len({part for part, _ in everywhere}) == 2
    for changed_part, changed in everywhere:

        def with_new_opcode(part, changed_part=changed_part, changed=changed):
            return [
                old._replace(opname="OF_THE_FUTURE") if (part, old.offset) == (changed_part, changed.offset) else old
                for old in read(part)
            ]

        bytecode._names_read.cache_clear()
        with mock.patch.object(dis, "get_instructions", with_new_opcode):
            assert bytecode.names_read(code) is None, changed


def test_no_known_opcode_takes_a_name_that_is_not_reported():
    takes_a_name = {dis.opname[opcode] for opcode in dis.hasname}
    assert takes_a_name & bytecode.KNOWN_OPCODES <= {"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_METHOD"}


if __name__ == "__main__":
    for name, test in list(globals().items()):
        if name.startswith("test_"):
            test()
            print(name, "passed")
