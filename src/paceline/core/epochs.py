"""The saved epoch counter, and what a resume from each point of an epoch's body means."""

from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

from paceline.core.errors import warn


class _Saved(Enum):
    """Where the last save stood, with what to say if training goes on from there in a way that a resume would not."""

    IN_BATCH = (
        "Training went on after a save, before the next batch. The checkpoint counts the current batch as done, so a "
        "resumed run would skip that work. Save at the end of the loop's body, after the optimizer and the scheduler."
    )
    AFTER_EPOCH = (
        "Training went on after a save, in the same epoch. That checkpoint resumes with the next epoch, so a resumed "
        "run would skip this work. Save at the end of the epoch's body, or inside the loop over a prepared loader."
    )
    AFTER_BREAK = ""
    LEFT_BEHIND = (
        "The last checkpoint resumes in a pass that this run left unfinished when it went on to the next epoch, so a "
        "resumed run would train on more batches. Save at the start of the next epoch's body instead."
    )


class Epochs:
    """Counts the turns of `Accelerator.epochs()`."""

    def __init__(self) -> None:
        self.epoch = 0
        self.body: int | None = None
        """Identifies the turn in progress. It stays set after a `break`."""
        self.done: Counter[int] = Counter()
        """Training passes that ended in this turn, by loader."""
        self.owed: Counter[int] = Counter()
        """Passes that the interrupted turn had finished. They are empty when it runs again."""
        self.is_ignored = False
        """The run resumed in a later epoch, and the script has not asked where it stands."""
        self._turns = 0
        self._worked = False
        self._broke = False
        self._saved: _Saved | None = None
        self._rejoin: tuple[set[int], Callable[[bool], None]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rejoin": None}

    def count(self, total: int) -> Iterator[int]:
        self.epoch = self.resumes_at(in_pass=False)
        self.body, self.is_ignored = None, False
        while self.epoch < total:
            self._turns += 1
            self.body = self._turns
            self.done, self._worked, self._broke = Counter(), False, False
            self._reach(arrived=False)
            yield self.epoch
            self.epoch += 1
            self.body, self._rejoin = None, None
            self.owed.clear()
            if self._saved is not None:
                self._saved = None if self._saved is _Saved.AFTER_EPOCH else _Saved.LEFT_BEHIND

    def resumes_at(self, in_pass: bool) -> int:
        finished = self.body is not None and not in_pass and not self._broke and (self._worked or bool(self.done))
        return self.epoch + finished

    def note_save(self, in_pass: bool, has_batch: bool) -> None:
        if self.resumes_at(in_pass) > self.epoch:
            self._saved = _Saved.AFTER_EPOCH
        elif has_batch:
            self._saved = _Saved.IN_BATCH
        else:
            self._saved = _Saved.AFTER_BREAK if self._broke and self.body is not None else None

    def note_work(self) -> None:
        self._worked, self._rejoin = True, None
        if self._saved is not None:
            self.note_change()

    def note_change(self) -> None:
        if self._saved is not None and self._saved.value:
            warn(self._saved.value)
            self._saved = None

    def note_batch(self) -> None:
        if self._saved is _Saved.IN_BATCH:
            self._saved = None

    def note_end(self, ordinal: int, completed: bool, body: int | None) -> None:
        if self._saved is _Saved.IN_BATCH:
            self._saved = None if completed or self.body is None else _Saved.AFTER_BREAK
        if body is not None and body == self.body:
            self.done[ordinal] += completed
            self._broke = not completed

    def restore(self, epoch: int, owed: dict[int, int]) -> None:
        self.epoch, self.body, self.owed = epoch, None, Counter(owed)
        self._saved, self._rejoin = None, None

    def rejoin_at(self, loaders: set[int], action: Callable[[bool], None]) -> None:
        """Call `action` as the first turn begins, and again at a pass over one of `loaders` if there are any.

        Its argument says whether the script is now back where it saved.
        """
        self._rejoin = loaders, action

    @property
    def awaits_first_turn(self) -> bool:
        return self._rejoin is not None and self.body is None

    def begin_pass(self, ordinal: int) -> bool:
        """Returns whether the interrupted turn had finished this pass."""
        if self.body is None:
            return False
        if self.owed[ordinal] > 0:
            self.owed[ordinal] -= 1
            return True
        if self._rejoin is not None and ordinal in self._rejoin[0]:
            self._reach(arrived=True)
        return False

    def _reach(self, arrived: bool) -> None:
        if self._rejoin is not None:
            loaders, action = self._rejoin
            arrived = arrived or not loaders
            self._rejoin = None if arrived else self._rejoin
            action(arrived)
