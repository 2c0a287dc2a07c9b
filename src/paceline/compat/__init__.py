"""Making `import accelerate` resolve to Paceline, when asked. This module does not import torch."""

import importlib
import os
import sys
from pathlib import Path

from paceline.config import environment
from paceline.core.errors import ConfigurationError

__all__ = ["activate", "path"]


def path() -> str:
    """The folder that holds `accelerate` and its metadata, for the front of `PYTHONPATH`."""
    return str(Path(__file__).with_name("site"))


def activate() -> None:
    """Make `accelerate` Paceline's, in this process and in those that it starts. Call it before importing a client."""
    imported = getattr(sys.modules.get("accelerate"), "__file__", None)
    if "accelerate" in sys.modules and not Path(imported or "").is_relative_to(path()):
        raise ConfigurationError(
            f"accelerate is already imported, from {imported}. Call paceline.compat.activate() before importing it or "
            "any library that uses it, or start the program with `paceline compat --`."
        )
    if "accelerate" not in sys.modules and (early := [it for it in ("transformers", "diffusers") if it in sys.modules]):
        raise ConfigurationError(
            f"{early[0]} is already imported, and has looked for accelerate. Call paceline.compat.activate() first."
        )
    sys.path[:] = [path(), *(entry for entry in sys.path if entry != path())]
    importlib.invalidate_caches()
    environment.update(_variables())


def _variables() -> dict[str, str]:
    def leading(name: str, entry: str) -> str:
        rest = text.split(os.pathsep) if (text := environment.text(name)) else []
        return os.pathsep.join([entry, *(it for it in rest if it != entry)])

    return {
        "PYTHONPATH": leading("PYTHONPATH", path()),
        "PATH": leading("PATH", os.path.join(path(), "bin")),
        "PACELINE_PYTHON": sys.executable,
    }
