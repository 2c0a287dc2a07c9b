"""How many of the batches that a loop has taken are still to be trained on.

A *use* is one micro-batch of training, and a *burst* the batches that the loop takes between two uses.

| The loop | First burst | Later bursts | Waiting after a use |
|---|---|---|---|
| is plain | 1 | 1, or more if it skips batches | none |
| reads k ahead | k + 1 | 1 | k, and fewer once the loader has run out |
| takes n, and trains on each | n | n, after n uses | one less at each use |
| joins n batches into one | n | n, after one use | none |
| has a thread that reads | any | any | all that were taken, less the uses |

Until its second burst, the fourth looks like the second. So what a reader has shown is kept as its `Habit`.
"""

import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from paceline.core import nested
from paceline.core.errors import ResumeWarning, warn
from paceline.loop import script
from paceline.loop.script import Reader

LONGEST = 256
"""A loop that takes more batches before it trains is not reading ahead."""
_WATCHED = 8
"""Of so many batches it is checked whether the script still holds them."""

_LOST = (
    "The loop takes more batches than it trains on at the start of a pass, as it did in the saved run. If it reads "
    "ahead and keeps only copies, this resume has lost those that were waiting: keep the batch itself until it is "
    "trained on. If it skips batches by their index, use accelerator.enumerate(loader)."
)


class Taken(NamedTuple):
    """One batch that the loop took."""

    loader: int
    place: Any
    """What the loader needs to give it again."""
    tensors: list["weakref.ref[Any]"]

    @property
    def is_dropped(self) -> bool:
        """The script holds nothing of it any more."""
        return bool(self.tensors) and all(tensor() is None for tensor in self.tensors)


@dataclass
class Habit:
    """What one reader of the script has shown so far."""

    reads_ahead: bool | None = None
    depth: int = 0
    """The size of its first burst, if it then takes one batch at a time."""
    uses: int = 1
    """Of each batch, by a loop that reads ahead. One that trains two models has two."""
    skipped: int = 0
    """The batches that it seemed to skip at the start of its last pass."""
    is_inside_block: bool | None = None
    """Whether it takes its first batch inside `accumulate()`. If not, one that it takes there is for the next step."""
    needs_batch: bool = False
    """It may fail on an empty pass."""
    draws_first: bool | None = None
    """Whether it draws random numbers between an update and the next batch."""
    stops_after: int = 0
    """The steps after which it last left a pass, to go on with other training."""


class Backlog:
    """Follows one iteration or, if the loop reads across their ends, several."""

    def __init__(self, reader: Reader, habit: Habit) -> None:
        self.taken: deque[Taken] = deque(maxlen=LONGEST)
        self.burst = 0
        """The batches since the last use."""
        self.first = 0
        """The size of the first burst. It is 0 until the first use."""
        self.uses = 0
        """Those since the last batch."""
        self.has_run_out = False
        self.is_resumed = False
        """The pass began inside an epoch."""
        self._reader = reader
        self.habit = habit
        self._thread = threading.get_ident()
        self._is_threaded = False
        self._held = 0
        """The batches less the uses."""
        self._slides = bool(habit.reads_ahead and habit.depth)
        """The later bursts have had one batch each."""
        self._is_irregular = False
        """Some have had more."""
        self._joins = False
        self._seems_to_join = False
        """Until the second burst: the first was taken by `next` calls in the body of the training loop."""

    def note_batch(self, loader: int, place: Any, batch: Any) -> None:
        """The loop takes a batch."""
        is_watched = not self.first and self.burst < _WATCHED
        tensors = [weakref.ref(tensor) for tensor in nested.tensors(batch)[:4]] if is_watched else []
        if self.first or self.burst <= LONGEST:
            self.taken.append(Taken(loader, place, tensors))
        self.burst += 1

    def note_run_out(self, burst: int) -> None:
        """This pass, or one that it is zipped with, has run out after a burst. `zip` drops a batch beyond that."""
        self.has_run_out = True
        if self.burst == burst + 1:
            self.burst -= 1
            self.taken.pop()

    def go_on_with(self, later: "Backlog") -> None:
        """The loop has read across the end of this iteration, into a later one."""
        self.taken += later.taken
        self.burst += later.burst
        self.has_run_out = later.has_run_out

    def note_use(self, at_end: bool) -> None:
        """A micro-batch begins. `at_end` says that the newest batch is its loader's last, so the burst may be short."""
        if self.burst:
            if self.first:
                self._note_later_burst(at_end)
            else:
                self._note_first_burst(at_end)
            self.burst = self.uses = 0
        self.uses += 1
        self._held = max(self._held - 1, 0)
        while len(self.taken) > max(self.first, self._held + 1):
            self.taken.popleft()

    @property
    def is_needed(self) -> bool:
        """False once it is known that the loop trains on all that it takes, at once."""
        if self.habit.skipped and self.habit.reads_ahead is None:
            return True  # To see whether it skips others too.
        return self._is_threaded or not (self.first == 1 or self._joins or self.habit.reads_ahead is False)

    def count_waiting(self) -> int:
        """The batches that were still to be trained on after the last use."""
        if self._is_threaded:
            return self._held
        if self._seems_to_join or not self.is_needed:
            return 0
        if not self._slides:
            return self._held
        drained = (self.uses - 1) // self.habit.uses if self.has_run_out else 0
        return max(self.first - 1 - drained, 0)

    def _note_first_burst(self, at_end: bool) -> None:
        self._is_threaded = threading.get_ident() != self._thread
        self.first = self._held = 1 if self.burst > LONGEST else self.burst - self._count_skipped()
        if self._slides:
            self.first = self._held = min(self.first, self.habit.depth)
        if not (self.is_needed or at_end):
            self.habit.reads_ahead = False
        elif self.habit.reads_ahead is None and self._reader.is_direct and not self._reader.is_for:
            self._seems_to_join = self._reader.loop == next(iter(script.loops_around()), None)

    def _count_skipped(self) -> int:
        """A `for` loop that has let its first batches go, untrained, has skipped them.

        If it skips nowhere else, and does just the same after a resume, it may be training on copies of them.
        """
        if not (self._reader.is_for and self._reader.is_direct) or self._is_threaded or self.habit.reads_ahead:
            return 0
        *older, _ = self.taken
        skipped = sum(taken.is_dropped for taken in older)
        skipped = len(older) if skipped == _WATCHED else skipped
        if skipped and skipped == self.habit.skipped and self.is_resumed and self._reader.hands_on:
            warn(_LOST, ResumeWarning)
        self.habit.skipped = skipped
        return skipped

    def _note_later_burst(self, at_end: bool) -> None:
        if self.habit.skipped and self.first == 1:
            self._held = 1
            self.habit.reads_ahead = False if self.burst > 1 else self.habit.reads_ahead
            return
        self._held += self.burst
        self._seems_to_join = False
        if self._is_threaded or (at_end and self.burst == 1):
            return
        self._is_irregular |= self.burst > 1 and not self._slides
        if self._is_irregular:
            self._joins |= self._held > self.first
        elif self.burst == 1:
            self._slides = True
            self.habit.uses = self.uses
            self.habit.depth = self.habit.depth or self.first
        self.habit.reads_ahead = not self._joins
