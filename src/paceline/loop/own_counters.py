"""Telling a script that a counter of its own has started again. No checkpoint holds those."""

from paceline.core.errors import ResumeWarning, warn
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
        self._steps_of_resumed = 0
        """Those since the resume, if the script then left it early."""
        self.may_repeat_epochs = False
        """The run has resumed after its first epoch, at a point for which the journal has no counter to compare."""

    def expect(self, saved: Counters) -> None:
        """The run has resumed from a save at which the script had these counters."""
        self._expected = saved
        self._resumed = None
        self._steps_of_resumed = 0

    def compare(self, now: Counters) -> None:
        """The script begins its first training pass after the resume."""
        then = self._expected
        self._expected = {}
        if now.keys() & then.keys():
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

    def note_epoch_ended(self, is_over_updates: bool) -> None:
        """The first training pass has run out. `is_over_updates` says that no count of epochs ends its loop."""
        if not is_over_updates:
            warn(
                "The run resumed after its first epoch, and the script does not use accelerator.epochs(). A loop over "
                "range(n) repeats the epochs that were done: use accelerator.epochs(n).",
                ResumeWarning,
            )
        self.may_repeat_epochs = False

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
