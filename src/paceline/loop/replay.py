"""Leading a resumed script along its journal, back to where it saved.

1. `_enter` puts the RNGs to the start of a stage.
2. `consult` matches each pass with the journal. A side pass is given again. A stage's leading pass is empty if the
   stage is over, and the next stage begins.
3. The script *arrives* when it reads the last stage's leading pass. If the save came between passes, it arrives when it
   does anything that the journal does not have.
4. `finish` undoes what the script has done on the way: to loaders, RNGs, variables and buffers.

Invariant: nothing trains before the arrival. A script that does has departed from its journal, and is told.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from paceline.core import rng
from paceline.core.errors import ResumeWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.loop import script
from paceline.loop.journal import RECENT, Journal, Rngs, SidePass, Stage, Way

REMEDY = (
    "So the run is not exact. What decides the script's way must be the same after a resume: draw it from the global "
    "generators, or keep it in accelerator.variables()."
)


class Treatment(Enum):
    """What a pass gets."""

    AGAIN = "its batches once more, and its loader is put back afterwards"
    EMPTY = "nothing, because it has trained and ended"
    GO_ON = "the batches from its loader's saved position on"


@dataclass(frozen=True, slots=True)
class Match:
    """A pass's place in the journal."""

    treatment: Treatment
    side: SidePass | None = None
    """The entry of a pass that is given again, if it has one."""
    is_first: bool = False
    """It is that entry's first pass."""


@dataclass(frozen=True)
class Destination:
    """How things were at the save."""

    loaders: Collection[int]
    """Those that were inside a pass."""
    rngs: Rngs | None = None
    """None for a pickled copy, which does not own the process's RNGs."""
    restore: Sequence[Callable[[], None]] = ()
    """Each puts back something that the script may change on its way."""
    is_between_epochs: bool = False
    variables: dict[str, Any] = field(default_factory=dict)
    back_up: Callable[[], Callable[[], None]] | None = None
    """Called once the script is inside its loop, after what it changes on purpose. The result joins `restore`."""


class Replay:
    """The part of a journal that the resumed script has still to go through."""

    def __init__(
        self, journal: Journal, destination: Destination, device: torch.device, counters: Callable[[], script.Counters]
    ) -> None:
        self.journal = journal
        self.destination = destination
        self._counters = counters
        self.is_in_turn = False
        self._device = device
        self._away: dict[int, tuple[Callable[[bool], None], bool]] = {}
        """For each loader that has left its saved position: what takes it back, and whether the journal sent it."""
        self._ordinal = 0
        self._restore = list(destination.restore)
        self._back_up = None if destination.is_between_epochs else destination.back_up
        self._follow(journal.opening)

    @property
    def stage(self) -> Stage:
        """The one that the script is in."""
        return self._stages[self._at]

    @property
    def is_in_last_stage(self) -> bool:
        """Whether the script saved in this stage."""
        return self._is_on_last_way and self._at == len(self._stages) - 1

    @property
    def awaits_pass(self) -> bool:
        """Whether the saved run had a training pass on the rest of this way."""
        return any(stage.loader is not None for stage in self._stages[self._at :][-2:])

    @property
    def is_through(self) -> bool:
        """The script has done all that the journal has, and saved between passes."""
        return self.is_in_last_stage and self.stage.loader is None and not (any(self._left) or self._to_prepare)

    def consult(self, loader: int, reader: script.Reader) -> Match:
        """The script reads a pass for the first time in this stage."""
        self._catch_up()
        if match := self._side_pass(loader, reader.name):
            return match
        if loader in self.stage.spent and reader.name == self.stage.reader:
            return Match(Treatment.EMPTY)
        # A loop that calls `next` may take each batch from another loader.
        is_live = loader in self.destination.loaders or (not reader.is_for and reader.name == self.stage.reader)
        if self.is_in_last_stage and self.stage.loader is not None:
            return Match(Treatment.GO_ON if is_live or loader == self.stage.loader else Treatment.AGAIN)
        for index in range(self._at, len(self._stages)):
            if self._resolved(self._stages[index].loader) == loader:
                return self._leading_pass(index)
        return Match(Treatment.GO_ON if self.is_in_last_stage else Treatment.AGAIN)

    def pass_over(self, loader: int) -> None:
        """The script has found for itself that its next training pass, over this loader, is done."""
        if self._resolved(self.stage.loader) == loader and self._at + 1 < len(self._stages):
            self._enter(self._at + 1)

    def next_ordinal(self) -> int | None:
        """The ordinal that the saved run gave to the loader that is being prepared, if the journal has it."""
        self._catch_up()
        return self._ordinal if self._to_prepare else None

    def note_prepared(self) -> None:
        """A loader has been prepared."""
        if self._to_prepare:
            self._to_prepare -= 1
            self._ordinal += 1

    def has_had_scheduler_step(self) -> bool:
        """A scheduler is about to step. Returns whether the checkpoint holds that step already."""
        self._scheduler_steps -= 1
        return self._scheduler_steps >= 0

    def note_away(self, loader: int, come_back: Callable[[bool], None], is_matched: bool) -> None:
        """A loader leaves its saved position. `come_back`'s argument says whether to leave a running pass alone."""
        self._away[loader] = come_back, is_matched

    def begin_turn(self) -> None:
        """The script is at the top of the epoch's body in which it saved."""
        assert self.journal.turn is not None
        self._bring_back(lambda is_matched: not is_matched)  # A prefetcher that was made before the loop goes on.
        self.is_in_turn = True
        self._note_in_loop()
        self._follow(self.journal.turn)

    def end_epochs(self) -> bool:
        """A loop over `epochs()` has had no turn left. Returns whether the journal goes on after it."""
        later = (index for index in range(self._at + 1, len(self._stages)) if self._stages[index].follows_epochs)
        if (index := next(later, None)) is not None:
            self._enter(index)
        return index is not None

    def finish(self, keeps_passes: bool = False) -> None:
        """Make all as it was at the save. `keeps_passes` leaves the loaders alone that the script is reading."""
        self._bring_back(lambda _: keeps_passes)
        # After a save between passes, the script has gone on from there by itself.
        has_passed = self.is_in_last_stage and self.stage.loader is None
        if not has_passed:
            self._restore_objects()
        if not (has_passed or (self.is_in_last_stage and self.journal.draws_first)):
            self._set_rngs(self.destination.rngs)

    def arrive_at_save(self) -> None:
        """The script has come to the call that saved between passes."""
        self._restore_objects()
        if self.stage.rngs_at_end is not None:
            self.check_draws()
            self._set_rngs(self.destination.rngs)

    def check_draws(self) -> None:
        """The script is at the end of the stage's way. Warn if it has drawn other numbers on it than the saved run."""
        now = rng.freeze(rng.capture(self._device))
        # The saved run's draws may all have been in the last pass's loop. Then this one has drawn nothing.
        is_unknown = self.stage.rngs_at_end is None or self.destination.rngs is None
        if not (is_unknown or now == self.stage.rngs or fingerprint(now) == self.stage.rngs_at_end):
            warn(
                "The resumed script has drawn other random numbers since its last training pass than the saved run "
                "did. That pass's loop reads ahead, and draws after its last step, which the journal cannot tell from "
                "the draws after the loop. Call checkpoint() at the end of that loop's body.",
                ResumeWarning,
            )

    def _restore_objects(self) -> None:
        for restore in self._restore:
            restore()

    def warn_of_departure(self, what: str) -> None:
        """`what` says what the script does in place of the next pass."""
        expected = next((stage for stage in self._stages[self._at :] if stage.loader is not None), None)
        if expected is not None and expected.reader:  # A checkpoint without a journal names no reader.
            warn(
                f"The resumed script departs here from what the saved run did: it {what}. The saved run next trained "
                f"on loader {self._resolved(expected.loader)}, in {expected.reader.partition('/')[0]}. {REMEDY}",
                ResumeWarning,
            )

    @property
    def _is_on_last_way(self) -> bool:
        return self.is_in_turn or self.journal.turn is None

    def _note_in_loop(self) -> None:
        if self._back_up is not None:
            self._restore.append(self._back_up())
            self._back_up = None

    def _follow(self, way: Way) -> None:
        self._stages = way.unfolded()
        self._enter(0)

    def _enter(self, index: int) -> None:
        self._at = index
        stage = self.stage
        self._left = [side.count for side in stage.side]
        self._to_prepare = stage.prepared
        self._scheduler_steps = stage.scheduler_steps
        if stage.loaders is not None:
            self._ordinal = stage.loaders
        if not self.is_in_last_stage:
            self._set_rngs(stage.rngs)
            return
        self._set_rngs(self.destination.rngs if self.journal.draws_first else stage.rngs or self.destination.rngs)
        if stage.loader is None:
            self._restore_objects()

    def _set_rngs(self, rngs: Rngs | None) -> None:
        if rngs is not None and self.destination.rngs is not None:
            rng.restore(rng.thaw(rngs), self._device)

    def _resolved(self, loader: int | None) -> int | None:
        return loader if loader is None or loader >= 0 else self._ordinal + self._to_prepare + loader

    def _side_pass(self, loader: int, reader: str) -> Match | None:
        stage = self.stage
        left = [at for at, side in enumerate(stage.side) if self._left[at] and self._resolved(side.loader) == loader]
        own = [at for at in left if stage.side[at].reader == reader]
        # A script may leave out a look at the data when it resumes.
        is_leading = reader == stage.reader and loader == self._resolved(stage.loader)
        if not own and (is_leading or not left):
            return None
        at = (own or left)[0]
        self._left[at] -= 1
        return Match(Treatment.AGAIN, stage.side[at], is_first=self._left[at] == stage.side[at].count - 1)

    def _leading_pass(self, index: int) -> Match:
        if index > self._at and self._stages[index].rngs is not None and self._stages[index].reader:
            self.warn_of_departure("leaves out a pass, after which the saved run drew random numbers")
        if index + 1 < len(self._stages):
            self.check_draws()
            self._note_in_loop()
            self._enter(index + 1)
            return Match(Treatment.EMPTY)
        self._enter(index)
        return Match(Treatment.GO_ON)

    def _catch_up(self) -> None:
        """A script that restores a counter of its own, as in `range(start, n)`, leaves out stages by itself."""
        if not self.stage.counters:
            return
        now = self._counters()
        recent = range(max(self._at + 1, len(self._stages) - RECENT), len(self._stages))
        if _is_past(now, self.stage) and recent:
            self._enter(next((index for index in recent if not _is_past(now, self._stages[index])), recent[-1]))

    def _bring_back(self, keeps_pass: Callable[[bool], bool]) -> None:
        away = self._away
        self._away = {}
        for come_back, is_matched in away.values():
            come_back(keeps_pass(is_matched))


def _is_past(counters: script.Counters, stage: Stage) -> bool:
    name = script.first_difference(counters, stage.counters)
    return name is not None and counters[name] > stage.counters[name]
