"""Parts of other libraries that the tests run as they are."""

import importlib
import importlib.util
import sys


def timm(name):
    """One of timm's modules, without the packages' own `__init__`, which need torchvision."""
    packages = ["timm", "timm.data"] if name.startswith("data.") else ["timm"]
    for package in packages:
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(f"timm.{name}")
