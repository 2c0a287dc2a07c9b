"""An accelerator's trackers, and their part in its checkpoints.

A resumed job has to log to the runs of the killed one, whichever of `init_trackers` and `resume()` comes first:

- `restore`, then `start`: the checkpoint's state waits in `_loaded`, and `start` opens its runs.
- `start`, then `restore`: scripts use a run as soon as `init_trackers` returns. So `start` looks into the checkpoint
  that `resume()` would load, and opens its runs at once. They are *provisional*: the config, and calls of `log` that
  the saved job made too, are held back. `restore` drops those calls. If the script instead logs something new or
  saves, it is not resuming, and `_leave_provisional_runs` moves to new runs and makes the calls there.

Invariants:

- Nothing that goes through `log` is written to a provisional run.
- A checkpoint's runs are used only under the project name that they had.
- Trackers run inside an `RngSnapshot`, so they cannot change the training.
- Trackers of the user's own get each call as it was made, and have no part in resuming.
"""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from paceline.config.options import StrPath
from paceline.core import checks, pickling, rng
from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.loop.state import Loop
from paceline.tracking import registry
from paceline.tracking.builtin import BuiltInTracker
from paceline.tracking.general import Blank, GeneralTracker, runs_here
from paceline.tracking.registry import LoggerType
from paceline.tracking.steps import Steps
from paceline.tracking.values import checked_step, checked_values

Options = Mapping[str, Mapping[str, Any]] | None
"""Keyword arguments for each tracker, by its name."""

_PICKLED = (
    "chosen",
    "active",
    "_loop",
    "_steps",
    "_project",
    "_config",
    "_work_at_start",
    "_loaded",
    "_held_back",
    "_is_finished",
    "_left_behind",
)


class Trackers:
    """What is behind `init_trackers`, `log` and `get_tracker`."""

    def __init__(self, loop: Loop) -> None:
        self.chosen: list[LoggerType | GeneralTracker] = []
        """`log_with`, after its checks."""
        self.active: list[GeneralTracker] = []
        """The trackers that run on this rank."""
        self._loop = loop
        self._steps = Steps()
        self._project: str | None = None
        """None until `start`."""
        self._config: dict[str, Any] | None = None
        self._work_at_start = 0
        """The loop's `work` when the job started or resumed."""
        self._loaded: dict[str, Any] | None = None
        """What the loaded checkpoint says, until the run that it belongs to ends."""
        self._held_back: list[Callable[[], None]] | None = None
        """The calls of `log` that wait while the runs are provisional. None if they are not."""
        self._is_finished = False
        self._recent_state: list[str | None] = []
        self._left_behind: list[str] = []
        """In a pickled copy, the names of the user's own trackers."""

    def __getstate__(self) -> dict[str, Any]:
        """A tracker of the user's own may hold anything, and stays behind."""
        users_own = [choice.name for choice in self.chosen if not isinstance(choice, LoggerType | BuiltInTracker)]
        return pickling.pack(
            self,
            _PICKLED,
            chosen=[choice for choice in self.chosen if isinstance(choice, LoggerType | BuiltInTracker)],
            active=self._built_in(),
            _left_behind=self._left_behind + users_own,
            _held_back=[] if self._is_provisional() else None,
            _config=None,
        )

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, _PICKLED)
        self._recent_state = []

    def start(
        self,
        project_name: str,
        config: Mapping[str, Any] | None,
        options: Options,
        logging_dir: StrPath | None,
        newest: Callable[[], str | None],
    ) -> None:
        """Finish any earlier runs, and open those of a project.

        `newest` gives the trackers' state in the checkpoint that `resume()` would load.
        """
        if not self.chosen:
            return
        checks.instance("project_name", project_name, str)
        config = vars(config) if isinstance(config, Namespace) else config
        plain_config = None if config is None else checked_values("config", config)
        trackers = self._build(project_name, logging_dir, self._checked_options("init_kwargs", options))
        if self._project is not None:
            self.finish()
        self.active = trackers
        self._project = project_name
        self._recent_state = []
        self._config = plain_config
        self._is_finished = False
        self._steps = Steps()
        if self._loaded is None:
            self._work_at_start = self._loop.work
        expected = self._expected_state(newest)
        with rng.RngSnapshot():
            self._choose_runs(expected)
            for tracker in self.active:
                tracker.start()
                is_held_back = isinstance(tracker, BuiltInTracker) and self._is_provisional()
                if config is not None and not is_held_back:
                    tracker.store_init_configuration(dict(config))

    def log(self, values: Mapping[str, Any], step: int | None, options: Options) -> None:
        """Give values to each tracker of this rank."""
        if self._left_behind:
            warn(
                f"This copy of an accelerator lacks the trackers {self._left_behind}. Log with the original.",
                TrackingWarning,
            )
        if not (self.chosen or self.active):
            return
        # Scripts often call `init_trackers` on the main rank alone, which is the only one that writes.
        if self._project is None and not self.active and self._would_log_here():
            warn(
                "log() comes before init_trackers(), so its values go nowhere. Call init_trackers first.",
                TrackingWarning,
            )
        step = checked_step(step)
        options = self._checked_options("log_kwargs", options)
        if not self.active:
            return
        self._recent_state = []
        with rng.RngSnapshot():
            if self._built_in():
                self._log_built_in(checked_values("values", values), step, options)
            for tracker in self.active:
                if not isinstance(tracker, BuiltInTracker):
                    tracker.log(dict(values), step=step, **options.get(tracker.name, {}))

    def get(self, name: str, unwrap: bool) -> Any:
        """A tracker or its library's object. Where it does not run, an object whose methods do nothing."""
        for tracker in self.active:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker  # type: ignore[attr-defined]
        if self.chosen and name not in self._names():
            raise ConfigurationError(f"There is no tracker {name!r}. log_with has: {', '.join(self._names())}.")
        if self.chosen and self._project is None and self._would_log_here():
            warn(
                "get_tracker() comes before init_trackers(), so its tracker does nothing. Call init_trackers first.",
                TrackingWarning,
            )
        return Blank(_blank=True)

    def finish(self) -> None:
        """Close the runs. A built-in tracker opens its run again when it is used, so it is closed at every call."""
        with rng.RngSnapshot():
            for tracker in self.active:
                if isinstance(tracker, BuiltInTracker) or not self._is_finished:
                    tracker.finish()
        if self._project is not None:
            self._loaded = None
            self._held_back = None
            self._is_finished = True

    def state(self) -> str | None:
        """JSON for a checkpoint. A job without some tracker passes on what it loaded for it."""
        if not self._built_in():
            return json.dumps(self._loaded) if self._loaded and "project" in self._loaded else None
        with rng.RngSnapshot():
            self._leave_provisional_runs()
            positions = {tracker.name: tracker._position() for tracker in self._built_in()}
        positions = self._of_this_project(self._loaded or {}).get("positions", {}) | positions
        return json.dumps({"project": self._project, "positions": positions, "steps": self._steps.state()})

    def state_since_last_log(self) -> str | None:
        """`state`, as it was when first asked for after the last `log`. Asking may flush, and wait for a server."""
        if not self._recent_state:
            self._recent_state = [self.state()]
        return self._recent_state[0]

    def restore(self, state: str | None, saved_at: float) -> None:
        """Go on from a checkpoint that was saved at this time, in seconds. If there is none, `saved_at` is 0."""
        self._loaded = {**json.loads(state or "{}"), "saved_at": saved_at}
        self._work_at_start = self._loop.work
        self._recent_state = []
        if self._project is not None and not self._is_finished:
            with rng.RngSnapshot():
                self._resume(self._loaded)

    def _build(self, project: str, logging_dir: StrPath | None, options: Mapping[str, Any]) -> list[GeneralTracker]:
        """The trackers that run on this rank. Every rank builds all, so that each refuses bad options."""
        trackers = [
            registry.build(choice, project, logging_dir, options.get(choice, {})) if isinstance(choice, str) else choice
            for choice in self.chosen
        ]
        if self._loop.observer.is_rehearsal:
            # Nothing can keep a tracker of the user's own out of the real runs.
            trackers = [tracker for tracker in trackers if isinstance(tracker, BuiltInTracker)]
        return [tracker for tracker in trackers if runs_here(tracker)]

    def _expected_state(self, newest: Callable[[], str | None]) -> dict[str, Any]:
        """The state that a later `resume()` would bring for this project. Empty if there is none."""
        if not self._built_in() or self._loaded is not None or self._loop.observer.is_rehearsal:
            return {}
        return self._of_this_project(json.loads(newest() or "{}"))

    def _choose_runs(self, expected: dict[str, Any]) -> None:
        """Point the built-in trackers at the loaded checkpoint's runs, the expected one's, or new ones."""
        observer = self._loop.observer
        for tracker in self._built_in():
            tracker._has_trained = self._has_trained
            tracker._scratch = Path(observer.output_path(tracker.name)) if observer.is_rehearsal else None
            if tracker._handle is None:
                tracker._switch(expected.get("positions", {}).get(tracker.name, {}).get("run"))
        if self._loaded is not None:
            self._resume(self._loaded)
        elif expected:
            self._held_back = []
            self._steps.known = expected["steps"]["known"]

    def _resume(self, loaded: dict[str, Any]) -> None:
        saved = self._of_this_project(loaded)
        repeats = bool(saved) and self._steps.only_repeats(saved["steps"])
        if saved:
            self._steps.load(saved["steps"])
        else:
            self._leave_provisional_runs()
        if not self._loop.observer.is_rehearsal:
            for tracker in self._built_in():
                earlier_run = tracker._run_id
                position = saved.get("positions", {}).get(tracker.name)
                tracker._resume(position or {"since": loaded["saved_at"]}, repeats and position is not None)
                has_switched = earlier_run not in (None, tracker._run_id)
                if self._config is not None and (self._is_provisional() or has_switched):
                    tracker.store_init_configuration(self._config)
        self._held_back = None

    def _leave_provisional_runs(self) -> None:
        """The script goes on without the checkpoint that it was expected to load."""
        if self._held_back is None:
            return
        held_back = self._held_back
        self._held_back = None
        self._steps = Steps()
        for tracker in self._built_in():
            tracker._switch(None)
            tracker.start()
            if self._config is not None:
                tracker.store_init_configuration(self._config)
        for log in held_back:
            log()

    def _log_built_in(self, values: dict[str, Any], step: int | None, options: Mapping[str, Any]) -> None:
        has_trained = self._has_trained()
        if self._held_back is not None and not has_trained and self._steps.knows(values, step or 0):
            self._held_back.append(partial(self._log_built_in, values, step, options))
            return
        self._leave_provisional_runs()
        chosen_step = self._steps.choose(values, step, self._loop.updates)
        new_values = self._steps.note(values, chosen_step, has_trained)
        if values and not new_values:
            return
        for tracker in self._built_in():
            trackers_step = tracker._choose_step(chosen_step) if step is None else step
            tracker.log(new_values, step=trackers_step, **options.get(tracker.name, {}))

    def _would_log_here(self) -> bool:
        return any(runs_here(BuiltInTracker if isinstance(choice, str) else choice) for choice in self.chosen)

    def _is_provisional(self) -> bool:
        return self._held_back is not None

    def _has_trained(self) -> bool:
        return self._loop.work != self._work_at_start

    def _of_this_project(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved if saved.get("project") == self._project else {}

    def _built_in(self) -> list[BuiltInTracker]:
        return [tracker for tracker in self.active if isinstance(tracker, BuiltInTracker)]

    def _names(self) -> list[str]:
        return [choice.value if isinstance(choice, LoggerType) else choice.name for choice in self.chosen]

    def _checked_options(self, name: str, options: Options) -> Mapping[str, Mapping[str, Any]]:
        if not isinstance(options, Mapping | None):
            raise ConfigurationError(f"{name} is a {type(options).__name__}. Pass a dict of dicts, by tracker name.")
        for key, value in (options or {}).items():
            if not isinstance(value, Mapping):
                raise ConfigurationError(
                    f"{name}[{key!r}] is not a dict. Use {name}={{tracker name: {{{key!r}: ...}}}}."
                )
            if key not in (*self._names(), *self._left_behind, *LoggerType.list()):
                warn(
                    f"{name} has options for {key!r}, which is no tracker's name. Use: {', '.join(self._names())}.",
                    TrackingWarning,
                )
        return options or {}
