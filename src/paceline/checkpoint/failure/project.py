"""The rescue of a loop that calls `checkpoint()`: its save is the next of the project's numbered checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from paceline.checkpoint.components.models import Models
from paceline.checkpoint.components.optimizers import Optimizers
from paceline.checkpoint.components.position import DataPosition
from paceline.checkpoint.components.records import EqualReplicas, TrackerRuns
from paceline.checkpoint.custody import Custody, Series
from paceline.checkpoint.failure import marks
from paceline.checkpoint.failure.marks import Mark
from paceline.checkpoint.failure.rescue import Owner, Rescue
from paceline.checkpoint.run_state import RunState
from paceline.core.errors import CheckpointError, ConfigurationError
from paceline.storage.background import BackgroundSave
from paceline.storage.rotation import Keeping

_NOT_LIGHT = (EqualReplicas, Models, Optimizers, TrackerRuns)


@dataclass
class SaveAttempt:
    """A save that has begun."""

    series: Series | None
    background: BackgroundSave | None = None
    has_ended_well: bool = False


class ProjectRescue(Owner):
    """`last_attempt` gives the newest save by `checkpoint()`."""

    def __init__(
        self,
        run: RunState,
        project: str,
        custody: Custody,
        on_each_node: bool,
        last_attempt: Callable[[], SaveAttempt | None],
        has_signal: Callable[[], bool],
    ) -> None:
        self.project = project
        self.custody = custody
        self.on_each_node = on_each_node
        self._run = run
        self._last_attempt = last_attempt
        self._has_signal = has_signal
        self.rescue = Rescue(run, self)

    def mark(self, keep: int | None, rules: Keeping, damaged: set[str]) -> None:
        """Take a mark, unless this update has one, or a later call will offer a better point to resume from."""
        run = self._run
        progress = run.engine.loop.progress
        newest = self.rescue.marks.newest
        if not progress or (newest is not None and newest.progress == progress):
            return
        if run.save_hooks:
            raise ConfigurationError(
                "on_failure=True cannot run save hooks: at a failure, what they would save may be in the middle of a "
                "step. Pass that state to register_for_checkpointing, or leave out on_failure."
            )
        data, *others = [one for one in run.components().to_capture if type(one) not in _NOT_LIGHT]
        assert isinstance(data, DataPosition)
        capture = marks.new_capture(run)
        data.capture(capture)
        if not data.point.is_awkward:
            capture.snapshot.info["trackers"] = run.trackers.state_since_last_log()
            self.rescue.marks.take(capture, others, progress, details=(keep, rules, frozenset(damaged)))

    def least_number(self) -> int:
        attempt = self._last_attempt()
        return attempt.series.number + 1 if attempt and attempt.series else 0

    def is_saved(self, mark: Mark) -> bool:
        attempt = self._last_attempt()
        if attempt is None or attempt.series is None or (keeping := attempt.series.keeping) is None:
            return False
        if attempt.background is not None:
            attempt.background.join()
        if attempt.has_ended_well:
            return keeping.progress >= mark.progress
        if keeping.progress < mark.progress and (keeping.is_milestone or keeping.metric is not None):
            raise CheckpointError(f"update {keeping.progress} was to be kept, and its save was cut short")
        return False

    def series(self, mark: Mark, number: int) -> Series:
        keep, rules, damaged = mark.details
        attempt = self._last_attempt()
        keeping = attempt.series.keeping if attempt and attempt.series else None
        if keeping is None or keeping.progress != mark.progress:
            keeping = replace(rules, progress=mark.progress, metric=None)
        return Series("checkpoint", self.project, number, keep, damaged, keeping)

    def has_signal(self) -> bool:
        return self._has_signal()

    def loaders_in(self, process: dict[str, Any]) -> list[Any]:
        return list(process["loaders"]["states"].values())
