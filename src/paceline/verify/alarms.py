"""Recording the warnings that Paceline gives in a script, and the error that ends it."""

import sys
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from paceline.core import call_site, errors
from paceline.core.errors import CheckpointWarning, PacelineError, PacelineWarning, ResumeWarning
from paceline.verify.trace import Alarm


class Alarms:
    """Listens for as long as it is alive. `write` takes the kind of an entry and its value."""

    def __init__(self, write: Callable[[str, Any], None]) -> None:
        self._write = write
        self._save: str | None = None
        """The key of the last planned save."""
        self._is_saving = False
        errors.listeners.add(self)
        sys.excepthook = partial(_on_crash, weakref.ref(self), sys.excepthook)

    def __call__(self, message: str, category: type[PacelineWarning]) -> None:
        """Paceline warns."""
        # A save is found wanting as it is made, or once training goes on in a way that a resume would skip.
        is_about_save = category is CheckpointWarning and (self._is_saving or "resume" in message)
        if is_about_save or category is ResumeWarning:
            self._write("warning", asdict(Alarm(category.__name__, message, save=self._save)))

    @contextmanager
    def saving(self, key: str) -> Iterator[None]:
        """A planned save. If Paceline refuses it, the run goes on to the other ones."""
        self._save = key
        self._is_saving = True
        try:
            yield
        except PacelineError as error:
            self._write("refusal", asdict(Alarm(type(error).__name__, str(error), save=key)))
        finally:
            self._is_saving = False

    def note_crash(self, error: BaseException) -> None:
        """Nothing has caught this error."""
        line = module = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = str(frame.f_globals.get("__name__"))
            if call_site.is_users(frame):
                line = f"{Path(frame.f_code.co_filename).name}:{number}"
        alarm = Alarm(type(error).__name__, str(error), line, module if isinstance(error, PacelineError) else "")
        self._write("crash", {"time": time.time(), "error": asdict(alarm)})


def _on_crash(
    reference: "weakref.ref[Alarms]",
    show: Callable[..., Any],
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    if (alarms := reference()) is not None:
        alarms.note_crash(error)
    show(kind, error, frames)
