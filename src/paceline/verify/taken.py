"""Which of the batches that a rank takes belong to its training."""

from typing import Any

from paceline.core.fingerprint import fingerprint
from paceline.loop.iteration import Iteration
from paceline.verify.trace import Batch


class TakenBatches:
    """Holds each batch's digest until it is known whether its pass trains."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: dict[tuple[Iteration, int], Batch | None] = {}
        """By pass and index, because `global_batch_size` may give a pass's first batch again. None is filling."""

    def add(self, iteration: Iteration, batch: Any, rank: int) -> None:
        """The loop is about to get this batch."""
        info = iteration.batch_info
        assert info is not None
        self.count += 1
        counts = info.row_counts[rank]
        place = info.places[rank] if info.places else rank
        entry = Batch(self.count, iteration.ordinal, place, fingerprint(batch)) if counts and counts.real else None
        self._waiting[iteration, iteration.delivered] = entry

    def for_update(self) -> list[Batch]:
        """Those of training passes since the last call, also of passes that have run out since."""
        found = []
        for iteration, index in list(self._waiting):
            if iteration.live and not iteration.trained:
                continue
            batch = self._waiting.pop((iteration, index))
            if batch is not None and iteration.trained and not _was_left_unused(iteration, index):
                found.append(batch)
        return found


def _was_left_unused(iteration: Iteration, index: int) -> bool:
    """As is the batch in hand at a `break` before the training step, or the one that `zip` finds no partner for."""
    was_left = not (iteration.live or iteration.ran_out)
    return was_left and index == iteration.delivered and iteration.work_at_batch == iteration.work_at_end
