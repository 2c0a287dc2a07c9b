"""`checkpoint()` and `save_state()`: when a save is made, under which name, and the one that is in flight.

Each call of `checkpoint()`:

1. Returns at once inside an accumulation window, or in a step for which some rank has no batch.
2. Casts this rank's votes and counts those of the call before, so that no rank waits for another.
3. Asks `is_due`. If no save is due, no signal has come and no save has failed, it returns. So it does at a point
   from which the script could not be resumed, if a later batch offers a better one.
4. Waits for the save in flight, and saves: in the background or, after a signal, at once and then exits.

Whatever decides is the same on all ranks: the count of updates, and the counted votes. At most one save is in flight.
"""

import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from paceline.checkpoint import save
from paceline.checkpoint.preemption import Poll, SignalTrap, Votes
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.save import SaveOptions, Series
from paceline.config.options import ProjectConfiguration, StrPath
from paceline.core import checks, pickling
from paceline.core.errors import PREEMPTED, CheckpointError, CheckpointWarning, ConfigurationError, warn
from paceline.storage import catalog
from paceline.storage.background import BackgroundSave, HostBuffers
from paceline.storage.choose import checked_location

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
        self._buffers = HostBuffers()
        self._in_flight: BackgroundSave | None = None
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

    def checkpoint(self, every: int | timedelta | None, keep: int | None) -> str | None:
        """`Accelerator.checkpoint`."""
        loop = self.run.engine.loop
        if self._trap is None or not self.project.project_dir:
            self.project_dir("checkpoint()")
        keep = None if keep is None else checks.integer("keep", keep, 1)
        loop.note_checkpoint_call()
        self.run.engine.loop.cycles.refuse()
        if not loop.observer.on_checkpoint():
            return None
        trap = self._trap = self._trap or SignalTrap()
        every = _checked_interval(every)
        if not self._is_between_updates():
            return None
        has_failed = self._in_flight is not None and self._in_flight.failed
        own = Votes(stop=trap.caught, due=self._time_is_up(every), failed=has_failed)
        agreed = self._poll.turn(own)
        due = is_due(every, loop.progress, self._saved_at, agreed.due)
        if not (due or agreed.stop or agreed.failed):
            return None
        if not agreed.failed and self._should_wait():
            return None
        stops = self._poll.now(own._replace(stop=trap.caught)).stop
        return self._act(due, stops, keep)

    def save_state(self, output_dir: StrPath | None, safe: bool, blocking: bool) -> str:
        """`Accelerator.save_state`."""
        self.wait()
        if self.project.automatic_checkpoint_naming:
            if output_dir is not None:
                warn(
                    "With automatic_checkpoint_naming=True, save_state saves under project_dir and not to output_dir.",
                    CheckpointWarning,
                )
            return self._save_numbered("save_state", self.project.total_limit, safe, blocking)
        if output_dir is None:
            raise ConfigurationError(
                "save_state needs an output_dir, or ProjectConfiguration(project_dir, "
                "automatic_checkpoint_naming=True)."
            )
        location = self.output_location("output_dir", output_dir)
        self._save(SaveOptions(location, self.project.save_on_each_node, safe_serialization=safe), blocking)
        return location

    def save_to(self, location: str) -> None:
        """Save to exactly this location, and wait for that."""
        self.wait()
        if self.stand_in is not None:
            self.stand_in(location)
        else:
            self._save(SaveOptions(location, self.project.save_on_each_node), blocking=True)

    def note_saved(self) -> None:
        """A checkpoint of this update exists. The next interval starts here."""
        self._saved_at = self.run.engine.loop.progress
        self._saved_time = time.monotonic()

    def wait(self) -> None:
        """Return once no save is in flight, or raise its error."""
        if self._in_flight is not None:
            try:
                self._in_flight.wait()
            except CheckpointError:
                self._in_flight = self._saved_at = None
                raise
            self._in_flight = None

    def close(self) -> None:
        """Wait for the save in flight, free its buffers, and stop catching signals."""
        self.wait()
        self._buffers = HostBuffers()
        if (trap := self._trap) is not None:
            self._trap = None
            trap.release()

    def reset(self) -> None:
        """Close, and forget the last save."""
        self.close()
        self._saved_at = None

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

    def _act(self, due: bool, stops: bool, keep: int | None) -> str | None:
        loop = self.run.engine.loop
        self.wait()
        location = None
        if (due or stops) and loop.progress != self._saved_at:
            location = self._save_numbered("checkpoint", keep, safe=True, blocking=stops)
            self.note_saved()
        if stops:
            if self.run.engine.topology.world.rank == 0:
                place = f"{'update' if loop.trains else 'batch'} {loop.progress}"
                print(f"Paceline: saved at {place} after a signal; exiting with {PREEMPTED}.", file=sys.stderr)
            raise SystemExit(PREEMPTED)
        return location

    def _save_numbered(
        self, series_name: Literal["checkpoint", "save_state"], keep: int | None, safe: bool, blocking: bool
    ) -> str:
        project = self.project_dir("Automatic naming")
        number, location = catalog.next_numbered(project, self.project.iteration)
        series = Series(series_name, project, keep, frozenset(self.damaged))
        self._save(SaveOptions(location, self.project.save_on_each_node, series, safe), blocking)
        self.project.iteration = number + 1
        return location

    def _save(self, options: SaveOptions, blocking: bool) -> None:
        self.run.engine.loop.course.note_save()
        self.run.engine.loop.cycles.refuse()
        write = save.begin(self.run, options, None if blocking else self._buffers)
        if blocking:
            write()
        else:
            self._in_flight = BackgroundSave(write)


def _checked_interval(every: int | timedelta | None) -> int | timedelta | None:
    if not isinstance(every, timedelta):
        return None if every is None else checks.integer("every", every, 1)
    if every <= timedelta(0):
        raise ConfigurationError(f"every={every!r} is not valid. Use a positive timedelta or number of updates.")
    return every
