"""Checks of the source that ruff, mypy and import-linter do not make. `make lint` runs them.

Arguments narrow the report to the files whose paths contain one of them.
"""

import ast
import dataclasses
import enum
import graphlib
import importlib
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grimp
from radon.complexity import cc_visit_ast

import paceline
from paceline.data.loader import PreparedLoader
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.scheduler import PreparedScheduler

MOST_COMPLEXITY = 15
PACKAGE = Path(paceline.__file__).parent
SITE = Path(paceline.compat.path())
PUBLIC_MODULES = ("", ".big_modeling", ".compat", ".hooks", ".logging", ".tracking", ".utils")
PREPARED = (PreparedLoader, PreparedOptimizer, PreparedScheduler)

Finding = tuple[Path, int, str]


def source_files() -> dict[Path, ast.Module]:
    """The package's files, without those of `import accelerate`, which only pass names on."""
    paths = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.is_relative_to(SITE)]
    return {path: ast.parse(path.read_text()) for path in paths}


def too_complex(path: Path, tree: ast.Module) -> Iterator[Finding]:
    """Functions above the limit of cyclomatic complexity, nested ones too."""
    blocks = [block for block in cc_visit_ast(tree) if block.letter != "C"]
    for block in blocks:
        blocks += block.closures
        if block.complexity > MOST_COMPLEXITY:
            yield path, block.lineno, f"{block.name} has a complexity of {block.complexity}, above {MOST_COMPLEXITY}"


def not_plain(path: Path, tree: ast.Module) -> Iterator[Finding]:
    """Statements that assign several values, other than swaps, and variables that do not name their thing."""
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Assign)
            and isinstance(node.targets[0], ast.Tuple)
            and isinstance(node.value, ast.Tuple)
        ):
            targets = set(map(ast.unparse, node.targets[0].elts))
            if targets != set(map(ast.unparse, node.value.elts)):
                yield path, node.lineno, "assign one value in a statement"
        is_bound = isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        if is_bound and ast.unparse(node).partition(":")[0] == "it":
            yield path, node.lineno, "give `it` the name of its thing"


def repeated_class_names(trees: dict[Path, ast.Module]) -> Iterator[Finding]:
    """Names of two classes. `compat` and old pickles have to use the names that others chose."""
    places = defaultdict(list)
    for path, tree in trees.items():
        if path.relative_to(PACKAGE).parts[0] not in ("compat", "_old_pickles"):
            for node in ast.walk(tree):
                if isinstance(node, ast.ClassDef):
                    places[node.name.lstrip("_")].append((path, node.lineno))
    for name, found in places.items():
        if len(found) > 1:
            yield from ((path, line, f"{len(found)} classes are named {name}") for path, line in found)


def import_circles() -> Iterator[Finding]:
    """Files that import each other, directly or not, also inside functions or for type checking."""
    graph = grimp.build_graph("paceline", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        yield PACKAGE.parent.joinpath(*circle[0].split(".")), 1, f"import circle: {' <- '.join(circle)}"


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """The functions, classes and properties that Paceline defines in a module or class, without a leading `_`."""
    for name, member in vars(owner).items():
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and is_paceline(code_of(member)):
            yield name, member


def code_of(member: Any) -> Any:
    """The function or class behind a property or a decorator."""
    member = getattr(member, "fget", None) or getattr(member, "func", member) if is_property(member) else member
    return inspect.unwrap(member) if inspect.isfunction(member) else member


def is_prepared(kind: type) -> bool:
    """Whether only `prepare` makes this class's objects. Users build those of `compat` themselves."""
    return issubclass(kind, PREPARED) and not kind.__module__.startswith("paceline.compat.")


def is_property(member: Any) -> bool:
    """`property` or `functools.cached_property`."""
    return type(member).__name__ in ("property", "cached_property")


def is_paceline(code: Any) -> bool:
    """Whether this is a class or function whose source is in the package, and no stand-in that a factory made."""
    is_code = inspect.isclass(code) or inspect.isfunction(code)
    return is_code and code.__module__.startswith("paceline.") and "<" not in code.__qualname__


def place_of(member: Any) -> tuple[Path, int]:
    """The file and line of a definition."""
    code = code_of(member)
    line = code.__code__.co_firstlineno if inspect.isfunction(code) else 1
    return Path(sys.modules[code.__module__].__file__), line


def undocumented(path: Path) -> Iterator[Finding]:
    """A module, and its names without a leading `_`, need a docstring. A method may inherit one."""
    module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
    if not module.__doc__:
        yield path, 1, "the module has no docstring"
    for name, member in members(module):
        if member.__module__ != module.__name__:
            continue
        if not member.__doc__ or member.__doc__.startswith(f"{name}("):  # That is a dataclass's own.
            yield *place_of(member), f"{name} has no docstring"
        for inner, method in members(member) if inspect.isclass(member) else ():
            if not inspect.isclass(method) and not (method.__doc__ or inherits_docstring(member, inner)):
                yield *place_of(method), f"{name}.{inner} has no docstring"


def inherits_docstring(kind: type, name: str) -> bool:
    """Whether a base class documents this member."""
    return any(name in vars(base) and inspect.getdoc(getattr(base, name)) for base in kind.__mro__[1:])


def public_api() -> dict[Any, bool]:
    """Every public function, class and method, with whether it has to say which ranks call it."""
    own = [importlib.import_module(f"paceline{name}") for name in PUBLIC_MODULES]
    values = {getattr(module, name): True for module in own for name in module.__all__}
    paceline.compat.activate()
    for path in sorted(SITE.rglob("*.py")):
        name = ".".join(path.relative_to(SITE).with_suffix("").parts).removesuffix(".__init__")
        values = {member: False for _, member in members(importlib.import_module(name))} | values
    found = {}
    for value, is_own in (values | dict.fromkeys(PREPARED, True)).items():
        if not is_paceline(value):
            continue
        found[value] = is_own and not inspect.isclass(value)
        works_among_ranks = value in (paceline.Accelerator, paceline.PartialState, *PREPARED)
        for base in filter(is_paceline, getattr(value, "__mro__", ())):
            for name, method in members(base):
                if inspect.isfunction(method) and (method.__doc__ or not inherits_docstring(base, name)):
                    found[method] = works_among_ranks or found.get(method, False)
    return found


def parameters_of(value: Any) -> list[str]:
    """The arguments that a user passes."""
    if inspect.isclass(value):
        is_built_by_users = not issubclass(value, (enum.Enum, BaseException)) and not is_prepared(value)
        if not is_built_by_users or not (dataclasses.is_dataclass(value) or is_paceline(value.__init__)):
            return []
    return [name for name in inspect.signature(value).parameters if name not in ("self", "cls") and name[0] != "_"]


def gaps_in_docstring(value: Any, says_ranks: bool) -> Iterator[str]:
    """What a public docstring leaves out."""
    text = inspect.getdoc(value) or ""
    section = re.search(r"^Args:\n(.*?)(^\S|\Z)", text, re.DOTALL | re.MULTILINE)
    explained = re.findall(r"^    \*{0,2}(\w+): \S", section[1], re.MULTILINE) if section else []
    parameters = parameters_of(value)
    if missing := [name for name in parameters if name not in explained]:
        yield f"`Args:` for {', '.join(missing)}"
    if stale := [name for name in explained if name not in parameters]:
        yield f"only arguments that exist, unlike {', '.join(stale)}"
    if inspect.isfunction(value):
        returns = inspect.signature(value).return_annotation not in (None, "None", inspect.Signature.empty)
        if returns and not re.search(r"^(Returns|Yields):", text, re.MULTILINE):
            yield "`Returns:` or `Yields:`"
        tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
        if any(isinstance(node, ast.Raise) and node.exc for node in ast.walk(tree)) and "\nRaises:" not in text:
            yield "`Raises:`"
    if says_ranks and not re.search(r"\b([Ee]very|other|main) rank\b", text):
        yield "whether every rank must call it"


def findings() -> Iterator[Finding]:
    """All that is wrong."""
    trees = source_files()
    for path, tree in trees.items():
        yield from too_complex(path, tree)
        yield from not_plain(path, tree)
        if path.name != "__main__.py":
            yield from undocumented(path.parent if path.name == "__init__.py" else path)
    yield from repeated_class_names(trees)
    yield from import_circles()
    for value, says_ranks in public_api().items():
        for gap in gaps_in_docstring(value, says_ranks):
            yield *place_of(value), f"the docstring of {value.__qualname__} needs {gap}"


def main() -> int:
    """Print the findings, and return the exit code."""
    wanted = sys.argv[1:] or [""]
    found = sorted({finding for finding in findings() if any(part in str(finding[0]) for part in wanted)})
    for path, line, message in found:
        print(f"{path.relative_to(PACKAGE.parents[1])}:{line}: {message}")
    print(f"{len(found)} findings")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
