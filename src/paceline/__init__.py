"""Run a plain PyTorch training loop on any number of processes, and resume it exactly."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from paceline import _old_paths
from paceline._version import __version__ as __version__

_old_paths.install()

_PUBLIC_MODULES = ("big_modeling", "compat", "hooks", "logging", "tracking", "utils")

if TYPE_CHECKING:
    from paceline._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"paceline.{name}")
        if name == "__all__":
            return [*_public().__all__, "__version__"]
        # `from paceline import cli` asks here before it imports the module, and that must not import torch.
        may_be_public = name.isidentifier() and name[0] != "_" and not importlib.util.find_spec(f"paceline.{name}")
        if may_be_public and name in _public().__all__:
            return getattr(_public(), name)
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), *_PUBLIC_MODULES]

    def _public() -> Any:
        return importlib.import_module("paceline._api")
