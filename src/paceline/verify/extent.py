"""How far a run goes, if the user has not said.

It makes `plan.UPDATES` updates. Unless the loader's length shows that the first epoch ends after `plan.BOUND`, it goes
on through three epochs, or to the script's end if `epochs()` shows that to be within the bound.
"""

from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.verify.plan import BOUND

_EPOCHS = 3
_AFTER_EPOCH = 3
"""The updates that are needed after an epoch's end, to see a resume from there go on."""


class Extent:
    """Counts the epochs of a run. Here a new one begins with each leading pass, and each turn of `epochs()`."""

    def __init__(self, loop: Loop) -> None:
        self.epoch = 0
        self.too_long: int | None = None
        """The updates of the first epoch, if they are known to be too many."""
        self._loop = loop
        self._leader: Iteration | None = None
        self._turn: int | None = None
        self._updates_in_epoch = 0
        self._total: float | None = None
        """The updates that the script is expected to make."""
        self._has_measured = False

    def note_update(self) -> None:
        """The loop has made an update."""
        # A loop that reads ahead still trains when its pass has ended.
        leader = self._loop.course.leader or self._loop.course.last_leader or self._leader
        if not self.epoch or leader is not self._leader or self._loop.epochs.body != self._turn:
            self.epoch += 1
            self._updates_in_epoch = 0
        self._leader = leader
        self._turn = self._loop.epochs.body
        self._updates_in_epoch += 1

    def note_turn_end(self, total: int) -> None:
        """One of this many turns has ended."""
        self._total = self._loop.progress * total / (self._loop.epochs.epoch + 1)

    def goes_on(self) -> bool:
        """Whether the update that has just been made is still wanted."""
        if not self._has_measured:
            self._has_measured = True
            self.too_long = self._first_epoch_if_too_long()
        if self.too_long or self._loop.progress > BOUND:
            return False
        if self._total is not None and self._total <= BOUND:
            return True
        return self.epoch <= _EPOCHS or (self.epoch == _EPOCHS + 1 and self._updates_in_epoch <= _AFTER_EPOCH)

    def _first_epoch_if_too_long(self) -> int | None:
        leader = self._leader
        loader = leader.loader() if leader is not None and leader.loader is not None else None
        if self.epoch > 1 or leader is None or loader is None:
            return None
        try:
            updates = -(-len(loader) * self._loop.progress // max(leader.steps, 1))
        except TypeError:  # A stream may have no length.
            return None
        return updates if updates + _AFTER_EPOCH > BOUND else None
