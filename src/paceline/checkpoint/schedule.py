"""`checkpoint()` and `save_state()`: when a save is made, under which name, and the one that is in flight.

Each call of `checkpoint()`:

1. Returns at once inside an accumulation window, or in a step for which some rank has no batch.
2. With `on_failure`, takes a mark for `failure`. Then it casts this rank's votes and counts those of the call before,
   so that no rank waits for another.
3. Asks `is_due`. If no save is due, no signal has come and no save has failed, it returns. So it does at a point
   from which the script could not be resumed, if a later batch offers a better one.
4. Waits for the save in flight, and saves: in the background or, after a signal, at once and then exits.

Whatever decides is the same on all ranks: the count of updates, and the counted votes. At most one save is in flight.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

from paceline.checkpoint import save
from paceline.checkpoint.custody import Custody, Series, on_main_rank
from paceline.checkpoint.failure.project import ProjectRescue, SaveAttempt
from paceline.checkpoint.frozen import FrozenWeights
from paceline.checkpoint.preemption import Poll, SignalTrap, Votes
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.save import SaveOptions
from paceline.config import environment
from paceline.config.options import ProjectConfiguration, StrPath
from paceline.core import checks, pickling
from paceline.core.errors import PREEMPTED, CheckpointError, CheckpointWarning, ConfigurationError, warn
from paceline.distributed import alarm, objects
from paceline.launch.error_file import LOST_PEER
from paceline.storage import catalog, rotation
from paceline.storage.background import BackgroundSave, HostBuffers, Spares
from paceline.storage.choose import checked_location, storage_for
from paceline.storage.rotation import Keeping

_METRIC_IN_WINDOW = (
    "checkpoint() was given a metric in the middle of an update, where nothing can be saved, so it is not recorded. "
    "Evaluate when accelerator.sync_gradients is true."
)
_BACKWARDS_WITHOUT_UPDATE = 8
"""A loop may leave out its first few steps, as for gradients that are not finite."""


def is_due(every: int | timedelta | None, updates: int, saved_at: int | None, time_is_up: bool) -> bool:
    """Whether `checkpoint(every)` saves at this update, if it last did at `saved_at`."""
    if updates == saved_at:
        return False
    if every is None:
        return True
    if isinstance(every, timedelta):
        return time_is_up
    return updates // every > (saved_at or 0) // every


class Checkpointer:
    """Saves one accelerator's run."""

    _PICKLED = ("_saved_at",)

    def __init__(self, run: RunState, project: ProjectConfiguration) -> None:
        self.run = run
        self.project = project
        self.damaged: set[str] = set()
        """Checkpoints that a load passed over."""
        self._saved_at: int | None = None
        """The `Loop.progress` at the last `checkpoint()` or load."""
        self._saved_time = time.monotonic()
        self._spares = Spares()
        self._buffers = HostBuffers(self._spares)
        self._has_spares = False
        self._custody = Custody()
        self._frozen = FrozenWeights()
        self._claimed = ""
        """The project that `checkpoint()` has claimed."""
        self._rules = Keeping()
        """The last `keep_best`, `mode` and `keep_every` that any call has given, and whether a milestone is owed."""
        self._last_keep: int | None = 1
        """That of the last call without a metric."""
        self._newest: tuple[str, Series] | None = None
        """The checkpoint of `_saved_at`, if it is one of this project's by `checkpoint()`."""
        self._in_flight: BackgroundSave | None = None
        self._last_attempt: SaveAttempt | None = None
        self._rescue: ProjectRescue | None = None
        self._saves_on_failure = environment.switch(environment.SAVE_ON_FAILURE)
        self._poll = Poll(run.engine.topology.world)
        self._trap: SignalTrap | None = None
        self.stand_in: Callable[[str], None] | None = None
        """Does `save_to` for a loop that has checkpoints of its own kind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpointer, (self.run, self.project), pickling.pack(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    def output_location(self, name: str, given: object) -> str:
        """Where to write what the script asks for with the argument `name`."""
        return self.run.engine.loop.observer.output_path(checked_location(name, given))

    def project_dir(self, caller: str) -> str:
        """The project's location, which `caller` cannot do without."""
        if self.project.project_dir is None:
            raise ConfigurationError(f"{caller} needs a directory. Pass project_dir to the Accelerator.")
        return self.output_location("project_dir", self.project.project_dir)

    def checkpoint(
        self, every: int | timedelta | None, keep: int | None, asked: Keeping | None, on_failure: bool = False
    ) -> str | None:
        """`Accelerator.checkpoint`. `asked` has its metric and its other rules, if it was given any."""
        loop = self.run.engine.loop
        if self._trap is None or not self.project.project_dir:
            self.project_dir("checkpoint()")
        keep = None if keep is None else checks.integer("keep", keep, 1)
        self._saves_on_failure |= on_failure
        loop.note_checkpoint_call()
        self.run.engine.loop.cycles.refuse()
        if not loop.observer.on_checkpoint():
            return None
        trap = self._trap = self._trap or SignalTrap()
        every = _checked_interval(every)
        metric = None if asked is None else self._take_rules(asked, saves_now=every is None)
        attached = self._attach(metric, keep) if metric is not None and loop.progress == self._saved_at else None
        if not self._is_between_updates():
            if metric is not None and every is None and not attached:
                warn(_METRIC_IN_WINDOW, CheckpointWarning)
            return attached
        keep = self._keep_for_call(keep, has_metric=metric is not None)
        self._mark(keep)
        self._get_ready()
        loop.observer.keep_history(self._claimed)
        return self._save_if_due(every, keep, None if attached else metric, trap) or attached

    def best(self) -> str | None:
        """`Accelerator.best_checkpoint`."""
        self.wait()
        return None if self.project.project_dir is None else rotation.best(self.project_dir(""), self.damaged)

    def _mark(self, keep: int | None) -> None:
        if not self._saves_on_failure:
            return
        if self._rescue is None:
            self._rescue = ProjectRescue(
                self.run,
                self._absolute_project(),
                self._custody,
                self.project.save_on_each_node,
                last_attempt=lambda: self._last_attempt,
                has_signal=lambda: self._trap is not None and self._trap.caught,
            )
        self._rescue.mark(keep, self._rules, self.damaged)

    def _take_rules(self, asked: Keeping, saves_now: bool) -> float | None:
        """Returns the metric. A call that waits for the others in any case gets the main rank's."""
        self._rules = replace(asked.after(self._rules), is_milestone=self._rules.is_milestone)
        return objects.share(self.run.engine.topology.world, asked.metric) if saves_now else asked.metric

    def _keep_for_call(self, keep: int | None, has_metric: bool) -> int | None:
        if not has_metric:
            self._last_keep = keep
        return _larger(keep, self._last_keep)

    def _save_if_due(
        self, every: int | timedelta | None, keep: int | None, metric: float | None, trap: SignalTrap
    ) -> str | None:
        loop = self.run.engine.loop
        if metric is not None and loop.progress == self._saved_at:  # No checkpoint here has the weights as they are.
            self._saved_at = None
        keep_every = self._rules.keep_every
        if keep_every and loop.progress % keep_every == 0 and loop.progress not in (0, self._saved_at):
            self._rules = replace(self._rules, is_milestone=True)
        has_failed = self._in_flight is not None and self._in_flight.failed
        own = Votes(stop=trap.caught, due=self._time_is_up(every), failed=has_failed)
        agreed = self._poll.turn(own)
        due = self._rules.is_milestone or is_due(every, loop.progress, self._saved_at, agreed.due)
        if not (due or agreed.stop or agreed.failed):
            return None
        if not agreed.failed and metric is None and self._should_wait():
            return None
        stops = self._poll.now(own._replace(stop=trap.caught)).stop
        return self._act(due, stops, keep, metric)

    def save_state(self, output_dir: StrPath | None, safe: bool, blocking: bool) -> str:
        """`Accelerator.save_state`."""
        self.wait()
        if self.project.automatic_checkpoint_naming:
            if output_dir is not None:
                warn(
                    "With automatic_checkpoint_naming=True, save_state saves under project_dir and not to output_dir.",
                    CheckpointWarning,
                )
            return self._save_numbered("save_state", self.project.total_limit, None, safe, blocking)[0]
        if output_dir is None:
            raise ConfigurationError(
                "save_state needs an output_dir, or ProjectConfiguration(project_dir, "
                "automatic_checkpoint_naming=True)."
            )
        location = self.output_location("output_dir", output_dir)
        self._save(location, None, safe, blocking)
        return location

    def save_to(self, location: str) -> None:
        """Save to exactly this location, and wait for that."""
        self.wait()
        if self.stand_in is not None:
            self.stand_in(location)
        else:
            self._save(location, None, safe=True, blocking=True)

    def note_changed(self) -> None:
        """Something has been loaded, so the last checkpoint no longer shows the run."""
        self._custody.saved.clear()
        self._newest = self._last_attempt = None
        if self._rescue is not None:
            self._rescue.rescue.marks.clear()

    def note_loaded(self, location: str, info: dict[str, Any], is_as_saved: bool) -> None:
        """The run has gone to this checkpoint's place."""
        self._note_saved()
        if self.project.project_dir is not None and info.get("series") == "checkpoint":
            project = self._absolute_project()
            number = location.rpartition("_")[2]
            own = catalog.numbered_location(project, int(number)) if number.isdecimal() else None
            if own == storage_for(location).absolute(location):
                keeping = rotation.keeping_of(location, info)
                series = Series("checkpoint", project, int(number), None, (), keeping)
                self._newest = (location, series) if is_as_saved else None
                self._rules = self._rules.after(keeping)

    def _note_saved(self) -> None:
        """A checkpoint of this update exists. The next interval starts here."""
        self._saved_at = self.run.engine.loop.progress
        self._saved_time = time.monotonic()

    def wait(self) -> None:
        """Return once no save is in flight, or raise its error."""
        if self._in_flight is not None:
            try:
                with self.run.engine.loop.observer.saving():
                    self._in_flight.wait()
            except CheckpointError:
                self._in_flight = self._saved_at = self._newest = None
                raise
            self._in_flight = None

    def close(self) -> None:
        """Wait for the save in flight, free its buffers, and stop catching signals."""
        try:
            self.wait()
        finally:
            if self._rescue is not None and self._rescue.rescue.close():
                self._rescue = None
                self._saves_on_failure = environment.switch(environment.SAVE_ON_FAILURE)
            self._custody.release()
            self._claimed = ""
            self.run.engine.loop.observer.end_history("finished")
        self._spares.free()
        self._buffers = HostBuffers(self._spares)
        if (trap := self._trap) is not None:
            self._trap = None
            trap.release()

    def reset(self) -> None:
        """Close, and forget the last save."""
        self.close()
        self._saved_at = self._newest = self._last_attempt = None

    def _absolute_project(self) -> str:
        project = self.project_dir("Automatic naming")
        return storage_for(project).absolute(project)

    @property
    def _writes(self) -> bool:
        return self.run.engine.topology.world.is_writer(self.project.save_on_each_node)

    def _get_ready(self) -> None:
        """Long before the first save: find out whether it would be refused, and have its buffers made."""
        if not self._claimed:
            self._custody.hold_on_main_rank(self.run.engine.topology.world, self._absolute_project())
            self._claimed = self._absolute_project()
        if not self._has_spares and self.run.engine.loop.progress:
            self._has_spares = True
            self._spares.make(save.likely_tensors(self.run, self._writes))

    def _attach(self, metric: float, keep: int | None) -> str | None:
        """Give the checkpoint of this update its metric, if there is one."""
        self.wait()
        if self._newest is None:
            return None
        location, series = self._newest
        assert series.keeping is not None
        keeping = replace(self._rules, progress=series.keeping.progress, is_milestone=series.keeping.is_milestone)
        keeping = replace(keeping, metric=objects.share(self.run.engine.topology.world, metric))
        keep = _larger(keep, series.keep)
        series = replace(series, keep=keep, damaged=frozenset(self.damaged), keeping=keeping)
        absolute = catalog.numbered_location(series.project, series.number)

        def attach() -> None:
            self._custody.hold(series.project).confirm()
            rotation.attach(absolute, keeping)
            self._custody.rotate(series, absolute)

        on_main_rank(self.run.engine.topology.world, series.project, attach)
        is_copy = self._writes and self.run.engine.topology.world.rank > 0
        if is_copy and rotation.keeping_of(absolute, catalog.info(absolute)).stored() != keeping.stored():
            attach()
        return location

    def _is_between_updates(self) -> bool:
        loop = self.run.engine.loop
        if loop.backwards and not (loop.has_optimizer or loop.turns):
            warn(
                "checkpoint() counts updates, and sees none. Prepare the optimizer, or use accumulate().",
                CheckpointWarning,
            )
        window_is_open = self.run.engine.window_is_open
        if loop.backwards >= _BACKWARDS_WITHOUT_UPDATE and loop.has_optimizer and not (loop.updates or window_is_open):
            warn(
                "checkpoint() counts updates, and sees none, although the gradients are used. Call the methods of the "
                "optimizer that prepare() returned, or use accumulate().",
                CheckpointWarning,
            )
        batch = loop.current_batch()
        return not (window_is_open or (batch and batch.uneven))

    def _should_wait(self) -> bool:
        return self.run.engine.loop.resume_point(self.run.loaders.untouched_batches()).is_awkward

    def _time_is_up(self, every: int | timedelta | None) -> bool:
        """Only the main rank's clock counts."""
        if not isinstance(every, timedelta) or self.run.engine.topology.world.rank > 0:
            return False
        return time.monotonic() - self._saved_time >= every.total_seconds()

    def _act(self, due: bool, stops: bool, keep: int | None, metric: float | None) -> str | None:
        loop = self.run.engine.loop
        if stops:
            self._custody.is_leaving.set()
        self.wait()
        location = None
        if (due or stops) and loop.progress != self._saved_at:
            keeping = replace(self._rules, progress=loop.progress, metric=metric)
            self._newest = self._save_numbered("checkpoint", keep, keeping, safe=True, blocking=stops)
            location = self._newest[0]
            self._rules = replace(self._rules, is_milestone=False)
            self._note_saved()
        if stops:
            if self.run.engine.topology.world.rank == 0:
                place = f"{'update' if loop.trains else 'batch'} {loop.progress}"
                print(f"Paceline: saved at {place} after a signal; exiting with {PREEMPTED}.", file=sys.stderr)
            loop.observer.end_history("signal")
            raise SystemExit(PREEMPTED)
        return location

    def _save_numbered(
        self,
        name: Literal["checkpoint", "save_state"],
        keep: int | None,
        keeping: Keeping | None,
        safe: bool,
        blocking: bool,
    ) -> tuple[str, Series]:
        project = self.project_dir("Automatic naming")
        number = self._next_number(project)
        if name == "checkpoint" and self.project.save_on_each_node:  # One machine may have a checkpoint more.
            number = max(objects.distinct(self.run.engine.topology.world, number).values())
        location = catalog.numbered_location(project, number)
        series = Series(name, self._absolute_project(), number, keep, frozenset(self.damaged), keeping)
        self._save(location, series, safe, blocking)
        self.project.iteration = number + 1
        return location, series

    def _next_number(self, project: str) -> int:
        """While this job's own last checkpoint is the newest, the others need not be listed."""
        number = self.project.iteration
        last, following = (catalog.numbered_location(project, one) for one in (number - 1, number))
        is_after_own = self._newest is not None and self._newest[0] == last
        if is_after_own and catalog.is_checkpoint(last) and not catalog.is_checkpoint(following):
            return number
        return catalog.next_numbered(project, number)

    def _frozen_in(self, location: str) -> tuple[str, int] | None:
        """A checkpoint outside the project, or with a copy on each machine, holds all its weights."""
        if not self.project.save_frozen_once or self.project.save_on_each_node:
            return None
        storage = storage_for(location)
        project = self.project_dir("save_frozen_once")
        top = storage_for(project).above(project, 0)
        levels = next((one for one in range(location.count(os.sep) + 2) if storage.above(location, one) == top), None)
        return None if levels is None else (top, levels)

    def _save(self, location: str, series: Series | None, safe: bool, blocking: bool) -> None:
        with self.run.engine.loop.observer.saving():
            self._begin_save(location, series, safe, blocking)

    def _begin_save(self, location: str, series: Series | None, safe: bool, blocking: bool) -> None:
        self.run.engine.loop.course.note_save()
        self.run.engine.loop.cycles.refuse()
        options = SaveOptions(location, self.project.save_on_each_node, series, safe, self._frozen_in(location))
        attempt = self._note_attempt(series)
        write = save.begin(self.run, options, None if blocking else self._buffers, self._custody, self._frozen)

        def write_and_note() -> None:
            write()
            attempt.has_ended_well = True

        if blocking:
            write_and_note()
        else:
            self._has_spares = True
            self._spares.free()
            self._in_flight = attempt.background = BackgroundSave(write_and_note)

    def _note_attempt(self, series: Series | None) -> SaveAttempt:
        """The survivors of a failure leave this save's number alone. Once they have begun, no other may."""
        mark = self._rescue.rescue.marks.newest if self._rescue else None
        attempt = SaveAttempt(series, after_mark=mark.serial if mark else 0)
        if series is not None and series.name == "checkpoint":
            before = self._last_attempt
            self._last_attempt = attempt
            if self._rescue is not None and alarm.has_sounded():
                self._last_attempt = before
                raise CheckpointError(f"The save is left to the survivors, because {LOST_PEER}.")
        return attempt


def _larger(keep: int | None, other: int | None) -> int | None:
    """A call that brings a metric removes no more than the loop's own calls do."""
    return keep and other and max(keep, other)


def checked_keeping(metric: Any, keep_best: int | None, mode: str | None, keep_every: int | None) -> Keeping:
    """The arguments of `checkpoint()`."""
    if metric is not None and (isinstance(metric, str | bool) or math.prod(getattr(metric, "shape", ())) != 1):
        raise ConfigurationError(f"metric={metric!r} is not valid. Use one number.")
    return Keeping(
        metric=None if metric is None else _as_number(metric),
        mode=None if mode is None else checks.choice("mode", mode, ("min", "max")),
        keep_best=None if keep_best is None else checks.integer("keep_best", keep_best, 1),
        keep_every=None if keep_every is None else checks.integer("keep_every", keep_every, 1),
    )


def _as_number(metric: Any) -> float:
    try:
        return float(metric.item() if hasattr(metric, "item") else metric)
    except TypeError:
        raise ConfigurationError(f"metric={metric!r} is not valid. Use one number.") from None


def _checked_interval(every: int | timedelta | None) -> int | timedelta | None:
    if not isinstance(every, timedelta):
        return None if every is None else checks.integer("every", every, 1)
    if every <= timedelta(0):
        raise ConfigurationError(f"every={every!r} is not valid. Use a positive timedelta or number of updates.")
    return every
