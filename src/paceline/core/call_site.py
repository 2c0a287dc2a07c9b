"""Finding the line of the user's script that led into Paceline."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

# Libraries that call Paceline on the script's behalf. A line of theirs is none that the user can change.
_GO_BETWEENS = {
    "accelerate",
    "diffusers",
    "paceline",
    "peft",
    "skorch",
    "torch",
    "torchdata",
    "tqdm",
    "transformers",
    "trl",
}
_NOT_THE_SCRIPT = (_GO_BETWEENS | sys.stdlib_module_names) - {"__main__"}


@dataclass(frozen=True, slots=True)
class CallSite:
    """A line of code, with the globals of its module."""

    file: str
    line: int
    module_globals: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


on_behalf_of: ContextVar[CallSite | None] = ContextVar("on_behalf_of", default=None)
"""In a thread of Paceline's: the line that started its work."""


def find() -> CallSite:
    """The innermost line of the user's own code on the stack, or else the outermost line."""
    if (site := on_behalf_of.get()) is not None:
        return site
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame):
        frame = frame.f_back
    return CallSite(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs the user's own code."""
    module = str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] not in _NOT_THE_SCRIPT or module.startswith("paceline.examples.")
