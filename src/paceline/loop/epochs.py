"""The saved epoch counter, and the warnings for a save after which a resumed run would skip or repeat work.

A *turn* is one run of the body of `for epoch in accelerator.epochs(n)`.

1. A save tells `note_save` where in the turn it came.
2. If training then goes on in a way that a resume from that save would skip, `note_change` warns.
3. A load calls `restore`. Where it has no journal to follow, the passes that the turn had finished are `owed`, and are
   empty when the turn runs again.
"""

from collections import Counter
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
        "resumed run would train on more batches. Count the batches with accelerator.enumerate(loader), and break "
        "before the training step, or save at the start of the next epoch's body."
    ),
}


class Epochs:
    """Counts the turns of `Accelerator.epochs()`."""

    _PICKLED = ("epoch", "body", "done", "owed", "_turns", "_worked", "_broke", "_saved")

    def __init__(self) -> None:
        self.epoch = 0
        self.body: int | None = None
        """Identifies the turn in progress. It stays set after a `break`."""
        self.done: Counter[int] = Counter()
        """Training iterations that ended in this turn, by loader."""
        self.owed: Counter[int] = Counter()
        """Iterations that the interrupted turn had finished, by loader."""
        self._turns = 0
        self._worked = False
        self._broke = False
        self._saved: SavePoint | None = None

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    @property
    def has_worked(self) -> bool:
        """Whether this turn has trained."""
        return self._worked or bool(self.done)

    def begin_counting(self) -> None:
        """The script enters a loop over `epochs()`. If it has left an earlier one after a turn's work, that is done."""
        if self.body is not None and self.has_worked and not self._broke:
            self.epoch += 1
        self.body = None

    def begin_turn(self) -> None:
        """The script is at the top of an epoch's body."""
        self._turns += 1
        self.body = self._turns
        self.done = Counter()
        self._worked = self._broke = False

    def end_turn(self) -> None:
        """That body has run to its end."""
        self.epoch += 1
        self.body = None
        self.owed.clear()
        if self._saved is not None:
            self._saved = None if self._saved is SavePoint.AFTER_EPOCH else SavePoint.LEFT_BEHIND

    def note_save(self, ends_epoch: bool, has_batch: bool, has_broken_off: bool) -> None:
        """Remember where in the turn a save came."""
        if ends_epoch:
            self._saved = SavePoint.AFTER_EPOCH
        elif has_broken_off and self.body is not None:
            self._saved = SavePoint.AFTER_BREAK
        else:
            self._saved = SavePoint.IN_BATCH if has_batch else None

    def note_work(self) -> None:
        """The loop trains."""
        self._worked = True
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

    def note_end(self, ordinal: int, completed: bool, body: int | None, leads: bool) -> None:
        """A training iteration over loader `ordinal`, which began in the turn `body`, has ended."""
        if self._saved is SavePoint.IN_BATCH and (leads or completed):
            self._saved = None if completed or self.body is None else SavePoint.AFTER_BREAK
        if body is not None and body == self.body:
            self.done[ordinal] += completed
            self._broke = not completed if leads else self._broke

    def restore(self, epoch: int, owed: dict[int, int]) -> None:
        """Go to a saved epoch."""
        self.epoch = epoch
        self.body = None
        self.owed = Counter(owed)
        self._saved = None

    def is_owed(self, ordinal: int) -> bool:
        """A pass over loader `ordinal` begins. Returns whether the interrupted turn had finished it."""
        if self.body is None or self.owed[ordinal] <= 0:
            return False
        self.owed[ordinal] -= 1
        return True
