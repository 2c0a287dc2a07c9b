"""Parts of other libraries that the tests run as they are."""

import importlib
import importlib.machinery
import importlib.util
import sys


def timm(name):
    """One of timm's modules, without the package's own `__init__`, which needs torchvision."""
    spec = importlib.machinery.PathFinder.find_spec("timm", [f"{sys.prefix}/apart"])
    sys.modules["timm"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module(f"timm.{name}")
    finally:
        del sys.modules["timm"]


def torchao():
    """Make it importable. Call this in a rank: transformers would import it wherever it finds it."""
    if (folder := f"{sys.prefix}/apart-torchao") not in sys.path:
        sys.path.append(folder)
    return importlib.import_module("torchao")
