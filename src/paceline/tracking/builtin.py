"""What Paceline's own trackers share: they open on demand, and can go on from a checkpoint.

1. A constructor only keeps its arguments. The first use of `tracker` calls `_open`, on the ranks that log.
2. At a save, `_position` gives the run's id and the time.
3. At a resume, `_resume` switches to that run, and `_look_ahead` reads what the run got after that time.
4. `_write` sees to it that a step which comes again is in the run once: `files` replaces the earlier record, and
   `already_logged` holds back the new one.
5. `finish` calls `_close`. A later use opens the same run again, and so does a pickled copy.

The members with a leading `_` are private to this package. `session` calls them, and each tracker implements the last
five. They have the underscore because users hold and subclass the trackers.
"""

import importlib.util
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from paceline.core import pickling, rng
from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.tracking.general import GeneralTracker, on_main_process, runs_here
from paceline.tracking.values import checked_step, checked_values

RunPosition = dict[str, Any]
"""A tracker's part of a checkpoint. `run` is the run's id. Records later than the time `since` may come again."""


class BuiltInTracker(GeneralTracker):
    """The base of the trackers that `log_with` can name."""

    _PICKLED: tuple[str, ...] = ("_run_id", "_since", "_has_logged", "_scratch")
    _NOT_PICKLED: tuple[str, ...] = ("_handle", "_lost_run", "_ahead", "_has_trained")

    _package: str | None = None
    """The library that has to be installed."""
    _handle: Any = None
    """The library's own object, while the run is open."""
    _run_id: str | None = None
    _lost_run: str | None = None
    """The checkpoint's run, if that could not be opened."""
    _since = 0.0
    """The loaded position's `since`."""
    _has_logged = False
    _ahead: Any = None
    """What an earlier job logged beyond the checkpoint, and this one has yet to reach."""
    _has_trained: Callable[[], bool] | None = None
    """Tells whether the job has trained since it started or resumed."""
    _scratch: Path | None = None
    """Where the run goes under `paceline verify`."""

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self._PICKLED, self._NOT_PICKLED)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self._PICKLED)

    @property
    def tracker(self) -> Any:
        """The library's own object. The first use opens the run. It is None on ranks that do not log."""
        if self._handle is None and runs_here(self):
            self._require_installed()
            with rng.RngSnapshot():  # MLflow, for one, draws a run's name from `random`.
                self._handle = self._open()
        return self._handle

    def start(self) -> None:
        _ = self.tracker

    @on_main_process
    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.start()
        self._configure(checked_values("config", values))

    @on_main_process
    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.start()
        self._has_logged = True
        write = partial(self._write, checked_values("values", values), checked_step(step), kwargs)
        try:
            write()
        except Exception:  # Each library has errors of its own.
            if not self._is_gone():
                raise
            warn(f"The {self.name} run has been deleted or moved, so a new one begins.", TrackingWarning)
            with suppress(Exception):  # Its last flush may fail as the write did, which the warning has told.
                self._close(discard=False)
            self._handle = self._run_id = self._ahead = None
            self._begin_anew()
            self.start()
            write()

    def finish(self) -> None:
        if self._handle is not None:
            self._close(discard=False)
            self._handle = None

    @classmethod
    def _is_installed(cls) -> bool:
        return cls._package is None or importlib.util.find_spec(cls._package) is not None

    @classmethod
    def _require_installed(cls) -> None:
        if not cls._is_installed():
            raise ConfigurationError(
                f"The tracker {cls.name!r} is not installed. Run `pip install {cls._package}`, or use "
                "log_with='jsonl', which needs nothing."
            )

    def _position(self) -> RunPosition:
        # While records of the earlier job lie ahead, a job that resumes from here has to find them too.
        return {"run": self._run_id, "since": self._since if self._ahead else time.time()}

    def _resume(self, position: RunPosition, repeats: bool) -> None:
        """Go on from a checkpoint. With `repeats`, the checkpoint's run has all that this job has logged so far."""
        if position.get("run"):
            self._switch(position["run"], discard=repeats and self._is_new())
        self.start()
        self._since = position["since"]
        if self._since or not self._is_new():
            self._look_ahead(position)

    def _is_gone(self) -> bool:
        """Whether the open run no longer exists."""
        return False

    def _begin_anew(self) -> None:
        """Forget what else belongs to a run that is gone."""

    def _give_up_run(self, cause: str) -> None:
        """The checkpoint's run cannot be opened, and the training must not depend on it."""
        warn(f"The checkpoint's {cause}", TrackingWarning)
        self._lost_run = self._run_id
        self._run_id = None

    def _switch(self, run_id: str | None, discard: bool = False) -> None:
        """Use that run from now on, or a new one."""
        if run_id == self._run_id or self._is_pinned() or (run_id and run_id == self._lost_run):
            return
        if self._handle is not None:
            self._close(discard)
        self._handle = None
        self._run_id = run_id
        self._ahead = None
        self._has_logged = False

    def _is_pinned(self) -> bool:
        """Whether the user has chosen the run."""
        return True

    def _is_new(self) -> bool:
        """Whether this object created the run."""
        return False

    def _choose_step(self, proposed: int) -> int:
        """The step for values that the script logs without one."""
        return proposed

    def _open(self) -> Any:
        """Open the run `_run_id`, or a new one, and return the library's object."""
        raise NotImplementedError

    def _configure(self, values: dict[str, Any]) -> None:
        """Store the hyperparameters, which a resumed job gives again."""
        raise NotImplementedError

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        """Store values that have been checked."""
        raise NotImplementedError

    def _look_ahead(self, position: RunPosition) -> None:
        """Set `_ahead` to what the run got after `_since`."""
        raise NotImplementedError

    def _close(self, discard: bool) -> None:
        """End the open run. With `discard` it is a repeat of another, and is deleted where that is possible."""
        raise NotImplementedError
