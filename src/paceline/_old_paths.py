"""Lets `pickle` import the modules that an earlier release had. `_old_pickles` says where their names are now."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class OldPathFinder:
    """An import finder and loader. It comes last, so Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """A spec if `name` is an old module or an old package."""
        if not name.startswith("paceline."):
            return None
        if any(old == name or old.startswith(f"{name}.") for old in _moved_modules()):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the module."""

    def exec_module(self, module: ModuleType) -> None:
        """Make the module look its names up where they are now."""
        paths = _moved_modules().get(module.__name__, {})

        def look_up(name: str) -> Any:
            if name not in paths:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, new_name = paths[name].rpartition(".")
            return getattr(importlib.import_module(home), new_name)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    """Append the finder to `sys.meta_path`."""
    sys.meta_path.append(OldPathFinder())


def _moved_modules() -> Any:
    return importlib.import_module("paceline._old_pickles").moved_modules()
