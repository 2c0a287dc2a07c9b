"""What Paceline's own trackers share: they open on demand, and can go on from a checkpoint."""

import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.core import rng
from paceline.core.errors import ConfigurationError
from paceline.tracking.general import GeneralTracker, on_main_process, runs_here
from paceline.tracking.values import checked, checked_step

Position = dict[str, Any]
"""A tracker's part of a checkpoint. `run` is the run's id. Records later than the time `since` may come again."""


class BuiltIn(GeneralTracker):
    _package: str | None = None
    _handle: Any = None
    _run_id: str | None = None
    _since = 0.0
    _has_logged = False
    _ahead: Any = None
    """What an earlier job logged beyond the checkpoint, and this one has yet to reach."""
    _has_trained: Callable[[], bool] | None = None
    _scratch: Path | None = None
    """Where the run goes under `paceline verify`."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_handle": None, "_ahead": None, "_has_trained": None}

    @classmethod
    def _is_installed(cls) -> bool:
        return cls._package is None or importlib.util.find_spec(cls._package) is not None

    @classmethod
    def _require(cls) -> None:
        if not cls._is_installed():
            raise ConfigurationError(
                f"The tracker {cls.name!r} is not installed. Run `pip install {cls._package}`, or use "
                "log_with='jsonl', which needs nothing."
            )

    @property
    def tracker(self) -> Any:
        """The library's own object. It is None on processes that do not log."""
        if self._handle is None and runs_here(self):
            self._require()
            with rng.RngSnapshot():  # MLflow, for one, draws a run's name from `random`.
                self._handle = self._open()
        return self._handle

    def start(self) -> None:
        _ = self.tracker

    @on_main_process
    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.start()
        self._configure(checked("config", values))

    @on_main_process
    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self.start()
        self._has_logged = True
        self._write(checked("values", values), checked_step(step), kwargs)

    def finish(self) -> None:
        if self._handle is not None:
            self._close(discard=False)
            self._handle = None

    def _position(self) -> Position:
        return {"run": self._run_id, "since": self._since if self._ahead else time.time()}

    def _join(self, position: Position, repeats: bool) -> None:
        """Go on from a checkpoint. With `repeats`, the checkpoint's run has all that this job has logged so far."""
        if position.get("run"):
            self._switch(position["run"], discard=repeats and self._is_new())
        self.start()
        self._since = position["since"]
        if self._since or not self._is_new():
            self._look_ahead(position)

    def _switch(self, run_id: str | None, discard: bool = False) -> None:
        """Use that run from now on, or a new one."""
        if run_id != self._run_id and not self._is_pinned():
            if self._handle is not None:
                self._close(discard)
            self._handle, self._run_id, self._ahead, self._has_logged = None, run_id, None, False

    def _is_pinned(self) -> bool:
        """Whether the user has chosen the run."""
        return True

    def _is_new(self) -> bool:
        """Whether this object created the run."""
        return False

    def _open(self) -> Any:
        raise NotImplementedError

    def _configure(self, values: dict[str, Any]) -> None:
        raise NotImplementedError

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        raise NotImplementedError

    def _look_ahead(self, position: Position) -> None:
        raise NotImplementedError

    def _close(self, discard: bool) -> None:
        raise NotImplementedError
