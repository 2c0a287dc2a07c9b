"""Making `import accelerate` resolve to Paceline, when asked. This module does not import torch."""

import importlib
import os
import sys
from pathlib import Path

from paceline.config import environment
from paceline.core.errors import ConfigurationError

__all__ = ["activate", "path"]


def path() -> str:
    """Find Paceline's `accelerate` package, without activating it. This waits for no other rank.

    Returns:
        The folder that holds the package and its metadata. Put it at the front of `PYTHONPATH`.
    """
    return str(Path(__file__).with_name("site"))


def activate() -> None:
    """Make `import accelerate` give Paceline, in this process and in those that it starts.

    Call it before importing a library that uses Accelerate. It changes `sys.path`, `PYTHONPATH` and `PATH`, and waits
    for no other rank: each process that does not inherit those must call it. A second call changes nothing.

    Raises:
        ConfigurationError: The real `accelerate` is already imported, or transformers or diffusers is, and has found
            none.
    """
    _refuse_if_too_late()
    sys.path[:] = [path(), *(entry for entry in sys.path if entry != path())]
    importlib.invalidate_caches()
    environment.update(_variables())


def _refuse_if_too_late() -> None:
    if "accelerate" in sys.modules:
        imported = getattr(sys.modules["accelerate"], "__file__", None)
        if not Path(imported or "").is_relative_to(path()):
            raise ConfigurationError(
                f"accelerate is already imported, from {imported}. Call paceline.compat.activate() before importing it "
                "or any library that uses it, or start the program with `paceline compat --`."
            )
        return
    for client in ("transformers", "diffusers"):
        if client in sys.modules:
            raise ConfigurationError(
                f"{client} is already imported, and has looked for accelerate. Call paceline.compat.activate() first."
            )


def _variables() -> dict[str, str]:
    """What makes a child process find Paceline's `accelerate`, both the package and the command."""
    return {
        "PYTHONPATH": _with_first("PYTHONPATH", path()),
        "PATH": _with_first("PATH", os.path.join(path(), "bin")),
        "PACELINE_PYTHON": sys.executable,
    }


def _with_first(variable: str, first: str) -> str:
    text = environment.text(variable)
    entries = text.split(os.pathsep) if text else []
    return os.pathsep.join([first, *(entry for entry in entries if entry != first)])
