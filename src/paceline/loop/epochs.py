"""The saved epoch counter, and what a resume from each point of an epoch's body means.

A *turn* is one run of the body of `for epoch in accelerator.epochs(n)`.

1. A save asks `resumes_at` for the epoch to store, and tells `note_save` where in the turn it came.
2. If training then goes on in a way that a resume from that save would skip, `note_change` warns.
3. A load calls `restore`, and `rejoin_at` with what to do when the script is back where it saved.
4. The interrupted turn runs again. Iterations that it had finished are `owed`, and are empty this time.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from paceline.core import pickling
from paceline.core.errors import CheckpointWarning, warn


class SavePoint(Enum):
    """Where the last save stood."""

    IN_BATCH = "in a batch"
    AFTER_EPOCH = "after the epoch"
    AFTER_BREAK = "after a break"
    LEFT_BEHIND = "left behind"


_IF_TRAINING_GOES_ON = {
    SavePoint.IN_BATCH: (
        "Training went on after a save, before the next batch. The checkpoint counts the current batch as done, so a "
        "resumed run would skip that work. Save at the end of the loop's body, after the optimizer and the scheduler."
    ),
    SavePoint.AFTER_EPOCH: (
        "Training went on after a save, in the same epoch. That checkpoint resumes with the next epoch, so a resumed "
        "run would skip this work. Save at the end of the epoch's body, or inside the loop over a prepared loader."
    ),
    SavePoint.LEFT_BEHIND: (
        "The last checkpoint resumes in a pass that this run left unfinished when it went on to the next epoch, so a "
        "resumed run would train on more batches. Save at the start of the next epoch's body instead."
    ),
}


class Epochs:
    """Counts the turns of `Accelerator.epochs()`."""

    _PICKLED = ("epoch", "body", "done", "owed", "is_ignored", "_turns", "_worked", "_broke", "_saved")

    def __init__(self) -> None:
        self.epoch = 0
        self.body: int | None = None
        """Identifies the turn in progress. It stays set after a `break`."""
        self.done: Counter[int] = Counter()
        """Training iterations that ended in this turn, by loader."""
        self.owed: Counter[int] = Counter()
        """Iterations that the interrupted turn had finished, by loader."""
        self.is_ignored = False
        """The run resumed in a later epoch, and the script does not use this counter."""
        self._turns = 0
        self._worked = False
        self._broke = False
        self._saved: SavePoint | None = None
        self._rejoin: tuple[set[int], Callable[[bool], None]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)
        self._rejoin = None

    def count(self, total: int) -> Iterator[int]:
        """The epochs up to `total`, from the one that the run has reached."""
        self.epoch = self.resumes_at(in_iteration=False)
        self.body = None
        self.is_ignored = False
        while self.epoch < total:
            self._begin_turn()
            yield self.epoch
            self._end_turn()

    def resumes_at(self, in_iteration: bool) -> int:
        """The epoch that a run would go on with if it were saved now."""
        has_worked = self._worked or bool(self.done)
        is_finished = self.body is not None and has_worked and not in_iteration and not self._broke
        return self.epoch + 1 if is_finished else self.epoch

    def note_save(self, in_iteration: bool, has_batch: bool) -> None:
        """Remember where in the turn a save came."""
        if self.resumes_at(in_iteration) > self.epoch:
            self._saved = SavePoint.AFTER_EPOCH
        elif has_batch:
            self._saved = SavePoint.IN_BATCH
        else:
            self._saved = SavePoint.AFTER_BREAK if self._broke and self.body is not None else None

    def note_work(self) -> None:
        """The loop trains."""
        self._worked = True
        self._rejoin = None
        if self._saved is not None:
            self.note_change()

    def note_change(self) -> None:
        """Something that checkpoints hold changes. Warn if a resume from the last one would skip that."""
        if self._saved is not None and self._saved in _IF_TRAINING_GOES_ON:
            warn(_IF_TRAINING_GOES_ON[self._saved], CheckpointWarning)
            self._saved = None

    def note_batch(self) -> None:
        """The loop gets another batch."""
        if self._saved is SavePoint.IN_BATCH:
            self._saved = None

    def note_end(self, ordinal: int, completed: bool, body: int | None) -> None:
        """A training iteration over loader `ordinal`, which began in the turn `body`, has ended."""
        if self._saved is SavePoint.IN_BATCH:
            self._saved = None if completed or self.body is None else SavePoint.AFTER_BREAK
        if body is not None and body == self.body:
            self.done[ordinal] += completed
            self._broke = not completed

    def restore(self, epoch: int, owed: dict[int, int]) -> None:
        """Go to a saved epoch."""
        self.epoch = epoch
        self.body = None
        self.owed = Counter(owed)
        self._saved = None
        self._rejoin = None

    def expect_use(self, is_needed: bool) -> None:
        """After a resume: whether a script that never asks this counter would repeat epochs."""
        self.is_ignored = is_needed

    def rejoin_at(self, loaders: set[int], action: Callable[[bool], None]) -> None:
        """Call `action` as the first turn begins, and again at an iteration over one of `loaders` if there are any.

        Its argument says whether the script is now back where it saved.
        """
        self._rejoin = loaders, action

    @property
    def awaits_first_turn(self) -> bool:
        """Whether the run has resumed, and has not entered its loop over the epochs yet."""
        return self._rejoin is not None and self.body is None

    def begin_iteration(self, ordinal: int) -> bool:
        """Returns whether the interrupted turn had finished this iteration over loader `ordinal`."""
        if self.body is None:
            return False
        if self.owed[ordinal] > 0:
            self.owed[ordinal] -= 1
            return True
        if self._rejoin is not None and ordinal in self._rejoin[0]:
            self._reach(arrived=True)
        return False

    def _begin_turn(self) -> None:
        self._turns += 1
        self.body = self._turns
        self.done = Counter()
        self._worked = self._broke = False
        self._reach(arrived=False)

    def _end_turn(self) -> None:
        self.epoch += 1
        self.body = None
        self._rejoin = None
        self.owed.clear()
        if self._saved is not None:
            self._saved = None if self._saved is SavePoint.AFTER_EPOCH else SavePoint.LEFT_BEHIND

    def _reach(self, arrived: bool) -> None:
        if self._rejoin is None:
            return
        loaders, action = self._rejoin
        arrived = arrived or not loaders
        if arrived:
            self._rejoin = None
        action(arrived)
