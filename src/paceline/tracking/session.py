"""An accelerator's trackers, and their part in its checkpoints."""

import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paceline.config.options import StrPath
from paceline.core import checks, rng
from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.loop.state import Loop
from paceline.tracking import registry
from paceline.tracking.builtin import BuiltIn
from paceline.tracking.general import Blank, GeneralTracker, runs_here
from paceline.tracking.registry import LoggerType
from paceline.tracking.steps import Steps
from paceline.tracking.values import checked, checked_step
from paceline.tracking.wandb import WandBTracker

Options = Mapping[str, Mapping[str, Any]] | None


class Trackers:
    def __init__(self, step: Loop) -> None:
        self.chosen: list[LoggerType | GeneralTracker] = []
        self.active: list[GeneralTracker] = []
        """The trackers that run on this process."""
        self._step, self._steps = step, Steps()
        self._project: str | None = None
        self._work = 0
        self._loaded: dict[str, Any] | None = None
        """What the loaded checkpoint says, until the run that it belongs to ends."""
        self._expected: list[Callable[[], None]] | None = None
        """While the trackers are on a checkpoint's run that is not yet loaded: what to do if it never is."""
        self._config: dict[str, Any] | None = None
        self._finished = False
        self._left_behind: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """A tracker of the user's own may hold anything, and stays behind."""
        own = [it.name for it in self.chosen if isinstance(it, GeneralTracker) and not isinstance(it, BuiltIn)]
        return vars(self) | {
            "chosen": [it for it in self.chosen if isinstance(it, LoggerType | BuiltIn)],
            "active": self._built_in(),
            "_left_behind": self._left_behind + own,
            "_expected": None if self._expected is None else [],
            "_config": None,
        }

    def start(
        self,
        project_name: str,
        config: Mapping[str, Any] | None,
        options: Options,
        logging_dir: StrPath | None,
        newest: Callable[[], str | None],
    ) -> None:
        """`newest` gives the trackers' state in the checkpoint that `resume()` would load."""
        if not self.chosen:
            return
        checks.instance("project_name", project_name, str)
        config = vars(config) if isinstance(config, Namespace) else config
        plain = None if config is None else checked("config", config)
        options, observer = self._options("init_kwargs", options), self._step.observer
        built = [
            registry.build(it, project_name, logging_dir, dict(options.get(it, {}))) if isinstance(it, str) else it
            for it in self.chosen
        ]
        if self._project is not None:
            self.finish()
        # Nothing can keep a tracker of the user's own out of the real runs, so `paceline verify` does without.
        self.active = [it for it in built if runs_here(it) and (not observer.is_rehearsal or isinstance(it, BuiltIn))]
        self._project, self._config, self._finished, self._steps = project_name, plain, False, Steps()
        if self._loaded is None:
            self._work = self._step.work
        text = newest() if self._built_in() and self._loaded is None and not observer.is_rehearsal else None
        expected = self._ours(json.loads(text) if text else {})
        with rng.RngSnapshot():
            for tracker in self._built_in():
                tracker._has_trained = self._has_trained
                tracker._scratch = Path(observer.output_path(tracker.name)) if observer.is_rehearsal else None
                position = expected.get("positions", {}).get(tracker.name, {})
                if tracker._handle is None:
                    tracker._switch(position.get("run"))
            if self._loaded is not None:
                self._join(self._loaded)
            elif expected:
                # Scripts use a run as soon as `init_trackers` returns, and that is often before `resume()`.
                self._expected, self._steps.known = [], expected["steps"]["known"]
            for each in self.active:
                each.start()
                if config is not None and not (isinstance(each, BuiltIn) and self._expected is not None):
                    each.store_init_configuration(dict(config))

    def log(self, values: Mapping[str, Any], step: int | None, options: Options) -> None:
        if self._left_behind:
            warn(
                f"This copy of an accelerator lacks the trackers {self._left_behind}. Log with the original.",
                TrackingWarning,
            )
        if not (self.chosen or self.active):
            return
        if self._project is None and not self.active:
            warn(
                "log() comes before init_trackers(), so its values go nowhere. Call init_trackers first.",
                TrackingWarning,
            )
        step, options = checked_step(step), self._options("log_kwargs", options)
        if not self.active:
            return
        with rng.RngSnapshot():
            if self._built_in():
                self._log_built_in(checked("values", values), step, options)
            for tracker in self.active:
                if not isinstance(tracker, BuiltIn):
                    tracker.log(dict(values), step=step, **options.get(tracker.name, {}))

    def get(self, name: str, unwrap: bool) -> Any:
        for tracker in self.active:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker  # type: ignore[attr-defined]
        if self.chosen and name not in self._names():
            raise ConfigurationError(f"There is no tracker {name!r}. log_with has: {', '.join(self._names())}.")
        if self.chosen and self._project is None:
            warn(
                "get_tracker() comes before init_trackers(), so its tracker does nothing. Call init_trackers first.",
                TrackingWarning,
            )
        return Blank(_blank=True)

    def finish(self) -> None:
        with rng.RngSnapshot():
            for tracker in self.active:
                if isinstance(tracker, BuiltIn) or not self._finished:
                    tracker.finish()
        if self._project is not None:
            self._loaded, self._expected, self._finished = None, None, True

    def state(self) -> str | None:
        """JSON for a checkpoint. A job without some tracker passes on what it loaded for it."""
        if not self._built_in():
            return json.dumps(self._loaded) if self._loaded and "project" in self._loaded else None
        with rng.RngSnapshot():
            self._begin_anew()
            positions = {it.name: it._position() for it in self._built_in()}
        positions = self._ours(self._loaded or {}).get("positions", {}) | positions
        return json.dumps({"project": self._project, "positions": positions, "steps": self._steps.state()})

    def restore(self, state: str | None, saved_at: float) -> None:
        """Go on from a checkpoint. If there is none, `saved_at` is 0."""
        self._loaded, self._work = {**json.loads(state or "{}"), "saved_at": saved_at}, self._step.work
        if self._project is not None and not self._finished:
            with rng.RngSnapshot():
                self._join(self._loaded)

    def _join(self, loaded: dict[str, Any]) -> None:
        saved = self._ours(loaded)
        repeats = bool(saved) and self._steps.only_repeats(saved["steps"])
        if saved:
            self._steps.load(saved["steps"])
        else:
            self._begin_anew()
        for tracker in () if self._step.observer.is_rehearsal else self._built_in():
            run, position = tracker._run_id, saved.get("positions", {}).get(tracker.name)
            tracker._join(position or {"since": loaded["saved_at"]}, repeats and position is not None)
            if self._config is not None and (self._expected is not None or run not in (None, tracker._run_id)):
                tracker.store_init_configuration(self._config)
        self._expected = None

    def _begin_anew(self) -> None:
        """The script goes on without the checkpoint that it was expected to load."""
        if self._expected is None:
            return
        postponed, self._expected, self._steps = self._expected, None, Steps()
        for tracker in self._built_in():
            tracker._switch(None)
            tracker.start()
            if self._config is not None:
                tracker.store_init_configuration(self._config)
        for log in postponed:
            log()

    def _log_built_in(self, values: dict[str, Any], step: int | None, options: Mapping[str, Any]) -> None:
        trained = self._has_trained()
        if self._expected is not None and not trained and self._steps.knows(values, step or 0):
            self._expected.append(lambda: self._log_built_in(values, step, options))
            return
        self._begin_anew()
        number = self._steps.number(values, step, self._step.updates)
        new = self._steps.note(values, number, trained)
        for tracker in self._built_in() if new or not values else ():
            own = tracker._not_before(number) if step is None and isinstance(tracker, WandBTracker) else number
            tracker.log(new, step=own, **options.get(tracker.name, {}))

    def _has_trained(self) -> bool:
        return self._step.work != self._work

    def _ours(self, saved: dict[str, Any]) -> dict[str, Any]:
        return saved if saved.get("project") == self._project else {}

    def _built_in(self) -> list[BuiltIn]:
        return [it for it in self.active if isinstance(it, BuiltIn)]

    def _names(self) -> list[str]:
        return [it.value if isinstance(it, LoggerType) else it.name for it in self.chosen]

    def _options(self, name: str, options: Options) -> Mapping[str, Mapping[str, Any]]:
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
