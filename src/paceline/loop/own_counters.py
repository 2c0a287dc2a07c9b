"""Telling a script that a counter of its own has started again. No checkpoint holds those."""

from paceline.core.errors import CheckpointWarning, ResumeWarning, warn
from paceline.loop import script
from paceline.loop.iteration import Iteration
from paceline.loop.journal import Journal
from paceline.loop.script import Counters

REMEDY = (
    "For the epochs, use accelerator.epochs(n); for the batches, accelerator.enumerate(loader) or "
    "accelerator.steps(loader, max_updates); and for other counters, accelerator.variables()."
)


class OwnCounters:
    """Compares what the script counts after a resume with what it had counted."""

    def __init__(self) -> None:
        self._expected: Counters = {}
        self._resumed: Iteration | None = None
        """The interrupted pass, until the script has gone on after it."""
        self._next_loader: int | None = None
        """The one with which a resume from the last save would begin, if that takes the script's lap to be over."""
        self._steps_of_resumed = 0
        """Those since the resume, if the script then left it early."""
        self.updates_at_resume = 0
        self.may_repeat_epochs = False
        """The run has resumed after its first epoch, at a point for which the journal has no counter to compare."""

    def expect(self, saved: Counters) -> None:
        """The run has resumed from a save at which the script had these counters."""
        self._expected = saved
        self._resumed = None
        self._steps_of_resumed = 0

    def expect_lap(self, journal: Journal) -> None:
        """Without `epochs()`, a save has taken the script's lap to be over."""
        loaders = [stage.loader for stage in journal.way.stages if stage.loader is not None]
        is_set_up = len(set(loaders)) == 1 and not any(stage.prepared for stage in journal.way.stages)
        self._next_loader = loaders[0] if is_set_up else None

    def note_leader(self, loader: int) -> None:
        """A new training pass begins."""
        expected = self._next_loader
        self._next_loader = None
        if expected is not None and loader != expected:
            warn(
                "The last checkpoint resumes at the top of the script's loop, but training went on with another "
                "loader, so a resumed run would repeat a pass. Save inside the loops over the loaders, or use "
                "accelerator.epochs().",
                CheckpointWarning,
            )

    def compare(self, now: Counters) -> None:
        """The script begins its first training pass after the resume."""
        then = self._expected
        self._expected = {}
        if now.keys() & then.keys() or self._has_restored(now):
            self.may_repeat_epochs = False
        name = script.first_difference(now, then)
        if name is not None and now[name] < then[name]:
            function, _, variable = name.partition(":")
            warn(
                f"The script's own counter `{variable}` in {function} is {now[name]} after the resume, where the saved "
                f"run would have had {then[name]}. A loop over range(n) repeats the epochs or steps that were done. "
                f"{REMEDY}",
                ResumeWarning,
            )

    def note_arrival(self, iteration: Iteration) -> None:
        """This is the interrupted pass."""
        self._resumed = iteration

    def note_training(self) -> None:
        """The loop trains."""
        resumed = self._resumed
        if resumed is not None and not (resumed.live or resumed.trained) and resumed.delivered > 1:
            self._resumed = None
            warn(
                "The resumed script departs from what the saved run did: before it trains here, it has gone through "
                f"the rest of the interrupted pass in {resumed.reader.name.partition('/')[0]}, without training. So "
                "those batches are lost. Make that pass in every run, or over a loader of its own.",
                ResumeWarning,
            )

    def note_epoch_ended(self, is_in_while: bool, now: Counters) -> None:
        """The first training pass has run out. A `while` without counters goes by `updates`, and repeats nothing."""
        if not (self._has_restored(now) if now else is_in_while):
            warn(
                "The run resumed after its first epoch, and the script does not use accelerator.epochs(). A loop over "
                "range(n) repeats the epochs that were done: use accelerator.epochs(n).",
                ResumeWarning,
            )
        self.may_repeat_epochs = False

    def _has_restored(self, now: Counters) -> bool:
        """Where the checkpoint has no counter to compare: whether the outermost has not begun as a new one does."""
        value = next(iter(now.values()), 0)
        return value > 1 or value == self.updates_at_resume > 0

    def note_gone_on(self, left: Iteration | None, journal: Journal) -> None:
        """The script goes on to other training after this pass. If it left it early, it may have a limit for it."""
        if left is None or left.completed or left.is_counted:
            return
        habit = journal.habit(left.reader.name)
        steps = left.steps - left.has_led_from
        if left is self._resumed:
            self._resumed = None
            self._steps_of_resumed = steps if left.began_inside_epoch and left.reader.is_for else 0
        else:
            habit.stops_after = steps
        if self._steps_of_resumed and self._steps_of_resumed == habit.stops_after:
            self._steps_of_resumed = 0
            warn(
                f"The loop leaves each pass when it has taken {steps} batches, and counted them from 0 again after the "
                f"resume, so the interrupted pass had too many. {REMEDY}",
                ResumeWarning,
            )
