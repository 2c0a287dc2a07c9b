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
from paceline.storage import catalog
from paceline.storage.background import BackgroundSave
from paceline.storage.rotation import Keeping

_NOT_LIGHT = (EqualReplicas, Models, Optimizers, TrackerRuns)


@dataclass
class SaveAttempt:
    """A save that has begun."""

    series: Series | None
    after_mark: int = 0
    """The serial of the newest mark when it began."""
    background: BackgroundSave | None = None
    has_ended_well: bool = False

    def is_whole(self) -> bool:
        """The main rank may have died after it had finished the checkpoint, and before it had said so."""
        if self.has_ended_well or self.series is None:
            return self.has_ended_well
        return catalog.is_checkpoint(catalog.numbered_location(self.series.project, self.series.number))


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
        """Take a mark, unless the loop has left this update's body, or a later call will offer a better point."""
        run = self._run
        progress = run.engine.loop.progress
        newest = self.rescue.marks.newest
        if not progress or (newest is not None and newest.progress == progress and newest.body.has_ended):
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
            within = run.engine.loop.course.leader
            self.rescue.marks.take(capture, others, progress, (keep, rules, frozenset(damaged)), within)

    def least_number(self) -> int:
        attempt = self._last_attempt()
        return attempt.series.number + 1 if attempt and attempt.series else 0

    def wait_for_save(self) -> None:
        attempt = self._last_attempt()
        if attempt is not None and attempt.background is not None:
            attempt.background.join()

    def is_saved(self, mark: Mark) -> bool:
        attempt = self._last_attempt()
        if attempt is None or attempt.series is None or (keeping := attempt.series.keeping) is None:
            return False
        if attempt.is_whole():
            is_after_mark = attempt.after_mark >= mark.serial
            return keeping.progress > mark.progress or (keeping.progress == mark.progress and is_after_mark)
        if keeping.progress < mark.progress and (keeping.is_milestone or keeping.metric is not None):
            raise CheckpointError(f"update {keeping.progress} was to be kept, and its save was cut short")
        return False

    def series(self, mark: Mark, number: int) -> Series:
        keep, rules, damaged = mark.details
        attempt = self._last_attempt()
        keeping = attempt.series.keeping if attempt and attempt.series and not attempt.is_whole() else None
        if keeping is None or keeping.progress != mark.progress:
            keeping = replace(rules, progress=mark.progress, metric=None)
        return Series("checkpoint", self.project, number, keep, damaged, keeping)

    def has_signal(self) -> bool:
        return self._has_signal()

    def loaders_in(self, process: dict[str, Any]) -> list[Any]:
        return list(process["loaders"]["states"].values())
