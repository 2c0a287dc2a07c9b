"""The backlogs of a loop: which iteration has one, and what becomes of it when that iteration ends."""

from paceline.core.errors import ResumeWarning, warn
from paceline.loop.backlog import LONGEST, Habit, Taken
from paceline.loop.iteration import Iteration

_MISJUDGED = (
    "A checkpoint counts some batches as read ahead, because the loop had taken several before it trained. The loop "
    "turns out to join or skip batches instead, so a resume from that one checkpoint repeats them. Later ones "
    "are exact."
)


class ReadAhead:
    """Follows the batches that the loop has taken, and not yet trained on."""

    def __init__(self) -> None:
        self.ended: Iteration | None = None
        """The last that ran out while the loop may have held some of its batches."""
        self.assumed: Habit | None = None
        """That of a reader whose waiting batches a checkpoint has given back."""

    def note_end(self, iteration: Iteration) -> None:
        """An iteration has ended."""
        backlog = iteration.backlog
        if backlog is None:
            return
        if iteration.ran_out:
            for zipped in (iteration, *iteration.companions):
                if zipped.backlog is not None:
                    zipped.backlog.note_run_out(backlog.burst)
        if iteration.ran_out and (backlog.burst or backlog.count_waiting()):
            if iteration.trained or self.ended is None or not self.ended.trained:
                self.ended = iteration
        elif iteration.ran_out or not iteration.trained:
            iteration.backlog = None

    def short_pass(self) -> Iteration | None:
        """A pass that ran out before the loop began to train, and whose batches the loop still holds."""
        ended = self.ended
        if ended is None or ended.backlog is None or ended.backlog.first or ended.backlog.burst >= LONGEST:
            return None
        return None if any(taken.is_dropped for taken in ended.backlog.taken) else ended

    def note_use(self, trained: list[Iteration]) -> None:
        """A micro-batch begins, with the batches of these live iterations."""
        for iteration in trained:
            self._carry_over(iteration)
        if (ended := self.ended) is not None and not ended.trained:
            ended = self.ended = None
        for iteration in trained if ended is None else [*trained, ended]:
            if (backlog := iteration.backlog) is not None:
                backlog.note_use(at_end=backlog.has_run_out or bool(iteration.batch_info and iteration.batch_info.last))
                if not backlog.is_needed:
                    iteration.backlog = None
        if ended is not None and not (ended.backlog and ended.backlog.count_waiting()):
            self.ended = None
        if self.assumed is not None and self.assumed.reads_ahead is False:
            self.assumed = None
            warn(_MISJUDGED, ResumeWarning)

    def waiting(self, iterations: list[Iteration], is_at_top: bool = False) -> list[Taken]:
        """The batches of these iterations, and of the one that has ended, that a resumed run must get again.

        `is_at_top` says that the loop has not yet trained on the batch in hand.
        """
        ended = [self.ended] if self.ended is not None and self.ended.trained else []
        waiting: list[Taken] = []
        for iteration in (*ended, *iterations):
            backlog = iteration.backlog
            if backlog is not None and (backlog.first or backlog.habit.reads_ahead or is_at_top or backlog.has_run_out):
                count = min(backlog.count_waiting() + backlog.burst, len(backlog.taken))
                waiting += list(backlog.taken)[len(backlog.taken) - count :]
        return waiting

    def _carry_over(self, iteration: Iteration) -> None:
        """A prefetcher over several passes has no first burst in the later ones."""
        ended = self.ended
        later = iteration.backlog
        if ended is None or ended.backlog is None or not ended.trained or later is None or later.first:
            return
        if iteration in ended.companions:
            return
        earlier = ended.backlog
        if later.burst == 1 or not earlier.first:
            earlier.go_on_with(later)
            iteration.backlog = earlier
        elif earlier.habit.reads_ahead is None:
            earlier.habit.reads_ahead = False  # It has begun another pass, and not trained on what it seemed to hold.
        ended.backlog = self.ended = None
