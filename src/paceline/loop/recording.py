"""Writing the journal while the script runs.

1. `begin_stage` notes the RNGs. Until something trains, each pass that is read is noted as a `Read`.
2. At the first training, `choose_leader` picks the pass that leads it, and `lead` makes the earlier reads side passes.
3. When that pass ends, the next stage begins.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from paceline.core.fingerprint import fingerprint
from paceline.loop import script
from paceline.loop.iteration import Iteration
from paceline.loop.journal import Journal, Rngs, SidePass, Stage, Way
from paceline.loop.script import Counters

_MOST_READS = 64


@dataclass(eq=False)
class Read:
    """A pass's first batch in a stage, with what the stage had seen by then."""

    iteration: Iteration
    side: SidePass
    is_new: bool
    """The pass began with this."""
    has_drawn: bool
    rngs_at_end: int | None
    prepared: int
    scheduler_steps: int
    counters: Counters


class Recording:
    """Adds to a journal. `take_rngs` gives the generators' present state."""

    def __init__(self, journal: Journal, take_rngs: Callable[[], Rngs | None]) -> None:
        self.journal = journal
        self.next_ordinal = 0
        self.reads: list[Read] = []
        self.outer_counters = set(script.counters())
        """Those of loops around the whole run, such as a sweep's."""
        self.is_unled = False
        """The stage has trained without a pass, so the way to this point cannot be gone again."""
        self._take_rngs = take_rngs
        self._has_drawn = False
        self._follows_read_ahead = False

    def counters(self, in_body: bool = False, next_lap: bool = False) -> Counters:
        """The run's own. `script.counters` describes the arguments."""
        found = script.counters(in_body, next_lap)
        return {name: value for name, value in found.items() if name not in self.outer_counters}

    def begin_opening(self) -> None:
        """The script has called `resume()`."""
        self.journal.opening = Way(self._new_stage())
        self.journal.turn = None

    def begin_turn(self) -> None:
        """The script is at the top of an epoch's body."""
        if self.journal.turn is None:
            self.journal.opening.stages[-1] = self.stage_so_far()
        self.journal.turn = Way(self._new_stage())

    def end_epochs(self) -> None:
        """A loop over `epochs()` has ended."""
        if self.journal.turn is None:
            self.journal.opening.stages[-1] = self.stage_so_far()
        self.journal.turn = None
        self.journal.opening.append(replace(self._new_stage(), follows_epochs=True))

    def begin_stage(self) -> None:
        """The leading pass has ended."""
        self.journal.way.append(self._new_stage())

    def begin_stage_again(self) -> None:
        """The loop was still training on the last pass's batches."""
        self.journal.way.stages[-1] = self._new_stage()
        self._follows_read_ahead = True

    def note_prepared(self, ordinal: int) -> None:
        """A loader has been prepared."""
        self.next_ordinal = ordinal + 1
        stage = self.journal.stage
        if stage.loader is None and stage.loaders is not None:
            stage.prepared += 1
            stage.loaders = self.next_ordinal - stage.prepared

    def note_scheduler_step(self) -> None:
        """A scheduler steps."""
        if self.journal.stage.loader is None and not self.is_unled:
            self.journal.stage.scheduler_steps += 1

    def note_read(self, iteration: Iteration, start: Callable[[], dict[str, Any]]) -> None:
        """A pass is read from `start` on, and no pass leads."""
        if len(self.reads) >= _MOST_READS:
            self.journal.stage.side = self._side_passes(self.reads[: _MOST_READS // 2])
            del self.reads[: _MOST_READS // 2]
        stage = self.journal.stage
        side = SidePass(iteration.ordinal, iteration.reader.name, None if self.is_unled else start())
        counters = self.counters() if self.journal.turn is None and not self.is_unled else {}
        is_new = iteration.delivered == 0
        self.reads.append(
            Read(
                iteration,
                side,
                is_new,
                self._check_drawn(),
                self._rngs_at_end(),
                stage.prepared,
                stage.scheduler_steps,
                counters,
            )
        )

    def note_unled_training(self) -> None:
        """The loop trains, and has no pass's batch in hand."""
        self.reads.clear()
        if not self.is_unled:
            self.is_unled = True
            self.journal.way.stages[-1] = Stage(follows_epochs=self.journal.stage.follows_epochs)

    def choose_leader(self, trained: list[Iteration]) -> Iteration:
        """Of the passes that are being trained on: that of the innermost `for`, or else the first that was read."""
        reads = [read for read in self.reads if read.iteration in trained]
        loops = [read.iteration.reader.loop for read in reads if read.iteration.reader.is_for]
        if loops:
            reads = [read for read in reads if read.iteration.reader.is_for and read.iteration.reader.loop == loops[-1]]
            reads = [read for read in reads if read.is_new] or reads
        return reads[0].iteration if reads else trained[-1]

    def lead(self, leader: Iteration) -> None:
        """This pass leads the stage."""
        self.journal.way.stages[-1] = self.stage_led_by(leader)
        self.reads = []
        self.is_unled = False
        if self.journal.turn is None:
            self.journal.way = self.journal.way.without_old_laps()

    def stage_led_by(self, leader: Iteration) -> Stage:
        """A copy of the present stage, with this as its leading pass."""
        stage = replace(self.journal.stage, loader=leader.ordinal, reader=leader.reader.name)
        own = next((read for read in self.reads if read.iteration is leader), None)
        earlier = self.reads[: self.reads.index(own)] if own else self.reads
        for read in earlier:
            reader = read.iteration.reader
            is_beside = (reader.is_for, reader.loop) == (leader.reader.is_for, leader.reader.loop)
            read.side.is_zipped = read.iteration.trained and is_beside
        stage.side = self._side_passes(earlier)
        if not (own.has_drawn if own else self._check_drawn()):
            stage.rngs = None
        if own is not None:
            stage.rngs_at_end = own.rngs_at_end
            stage.prepared = own.prepared
            stage.scheduler_steps = own.scheduler_steps
            stage.counters = own.counters
        return stage

    def lead_on(self, leader: Iteration) -> None:
        """This pass takes the place of the last stage's, inside the same loop."""
        self.journal.way.stages.pop()
        stage = self.journal.stage
        has_run_out = [other.ordinal for other in leader.companions if other.ran_out]
        stage.spent = sorted({*stage.spent, *has_run_out} - {leader.ordinal})
        stage.loader = leader.ordinal
        self.reads = []

    def lead_from(self, leader: Iteration, side: SidePass) -> bool:
        """A pass that the journal has as this side pass turns out to lead. Returns whether all since lies inside it."""
        for way in filter(None, (self.journal.turn, self.journal.opening)):
            for index, stage in enumerate(way.stages):
                if any(entry is side for entry in stage.side):
                    stage.side = [entry for entry in stage.side if entry is not side]
                    if way is self.journal.way and leader.reader.is_for:
                        del way.stages[index + 1 :]
                        stage.loader = leader.ordinal
                        stage.reader = leader.reader.name
                        self.reads = []
                        return True
        return False

    def stage_so_far(self) -> Stage:
        """A copy of the present stage, if no pass leads it: with all its reads as side passes."""
        stage = self.journal.stage
        if stage.loader is not None:
            return stage
        side = [] if self.is_unled else self._side_passes(self.reads)
        return replace(
            stage, side=side, rngs=stage.rngs if self._check_drawn() else None, rngs_at_end=self._rngs_at_end()
        )

    def _side_passes(self, reads: list[Read]) -> list[SidePass]:
        for read in reads:
            read.iteration.side = read.iteration.side or read.side
        return _merged(self.journal.stage.side, [read.side for read in reads])

    def _rngs_at_end(self) -> int | None:
        return fingerprint(self._take_rngs()) if self._follows_read_ahead and self._check_drawn() else None

    def _check_drawn(self) -> bool:
        rngs = self.journal.stage.rngs
        self._has_drawn = self._has_drawn or (rngs is not None and rngs != self._take_rngs())
        return self._has_drawn

    def _new_stage(self) -> Stage:
        self.reads = []
        self.is_unled = self._has_drawn = self._follows_read_ahead = False
        return Stage(self._take_rngs(), self.next_ordinal)


def _merged(passes: list[SidePass], later: list[SidePass]) -> list[SidePass]:
    """One entry for each loader and reader. No entry is changed."""
    merged = list(passes)
    for side in later:
        same = [at for at, entry in enumerate(merged) if (entry.loader, entry.reader) == (side.loader, side.reader)]
        if same:
            merged[same[-1]] = replace(merged[same[-1]], count=merged[same[-1]].count + side.count)
        else:
            merged.append(side)
    return merged
