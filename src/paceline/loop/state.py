"""Where the training loop stands. An accelerator shares its `Loop` with everything that it prepares.

The events of one update, in order:

1. `begin_iteration` at `iter(loader)`, and `note_batch` for each batch.
2. `begin_micro_batch` on entry to `accumulate()`. It decides `sync_gradients`: whether this one closes the window.
3. `note_backward` for each backward pass.
4. `note_optimizer_step` for each optimizer that steps, and `end_micro_batch` on the way out.

A script may leave out any of 1, 2 and 4. `updates` still grows exactly once for each closed window: at its first
optimizer step, or else at the end of its last micro-batch.

The `Course` hears of these events too, and keeps the journal that a resumed run follows.
"""

import copy
import uuid
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from paceline.config.options import GradientAccumulationPlugin
from paceline.core import pickling
from paceline.core.errors import CheckpointWarning, ResumeWarning, warn
from paceline.distributed import watchdog
from paceline.loop import save_point
from paceline.loop.batch_info import BatchInfo
from paceline.loop.course import Course
from paceline.loop.cycles import Cycles
from paceline.loop.epochs import Epochs
from paceline.loop.iteration import Iteration, all_live, put_on_top, take_off_stack
from paceline.loop.journal import Journal
from paceline.loop.observer import NoObserver, Observer
from paceline.loop.phases import Phases
from paceline.loop.replay import Destination
from paceline.loop.resume_point import Resume
from paceline.loop.save_point import ResumePoint, Situation
from paceline.loop.variables import Variables


class Loop:
    """The accumulation window, the count of updates, the iterations over loaders, and the epochs."""

    _PICKLED = (
        *("plugin", "num_steps", "scaling", "weighs_losses", "family", "is_private", "epochs", "sync_gradients"),
        *("updates", "micro_step", "turns", "counted", "round", "work", "has_optimizer", "global_batch"),
        *("backwards", "backwards_stepped", "backwards_at_entry", "backwards_at_window"),
    )

    def __init__(self, plugin: GradientAccumulationPlugin, scaling: Any = None, weighs_losses: bool = False) -> None:
        self.plugin = plugin
        self.num_steps = plugin.num_steps or 1
        """The micro-batches in a full window."""
        self.scaling = scaling
        """Under fp16, the `LossScaling` that the optimizers share. The loop only carries it."""
        self.weighs_losses = weighs_losses
        """Each loss must go through `Accelerator.backward`."""
        self.family = uuid.uuid4().hex
        """Shared with the accelerator's clones and pickles, which may gather the batches of its loaders."""
        self.is_private = False
        """No accelerator may follow this loop's iterations, although none owns it."""
        self.owner: Callable[[], Any] | None = None
        """A weak reference to the accelerator."""
        self.observer: Observer = NoObserver()
        self.variables = Variables()
        self.reset()

    def reset(self) -> None:
        """Go back to before the first batch."""
        self.epochs = Epochs()
        self.sync_gradients = True
        self.updates = 0
        self.batches = 0
        """In a loop without an optimizer: those that `checkpoint()` has counted."""
        self.micro_step = 0
        """Micro-batches in the open accumulation window."""
        self.turns = 0
        """Entries into `accumulate()`."""
        self.counted = False
        """Whether `updates` includes the optimizers' current round of steps."""
        self.round = 0
        self.backwards = 0
        """Backward passes."""
        self.backwards_stepped = 0
        """The value of `backwards` at the last step of any optimizer."""
        self.backwards_at_entry = 0
        """Its value at the start of this micro-batch."""
        self.backwards_at_window = 0
        """Its value at the start of this window."""
        self.work = 0
        """Counts every sign of training."""
        self.has_optimizer = False
        self.global_batch: int | None = None
        """The samples in a full update, as of the last one."""
        self._reset_unpickled()

    def _reset_unpickled(self) -> None:
        self.accumulating = False
        """The script is inside `accumulate()`."""
        self.course = Course(self, partial(_device_of, weakref.ref(self)))
        self.cycles = Cycles()
        self.before_step: list[Callable[[], None]] = []
        """What is called just before an optimizer changes the weights."""
        self.phases = Phases()
        self.uses = 0
        """The micro-batches that have begun."""
        self._last_epoch: int | None = None
        self._copied_in_turn: dict[str, Any] | None = None
        """In a copy that was pickled inside a turn, until it calls `epochs()`: how to get back there."""
        self.stepped_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_iteration: Iteration | None = None
        """The one that gave the latest batch, live or not."""
        self.guessed_training_loader: Callable[[], Any] | None = None
        """The cursor of the loader that is expected to enter `accumulate()`, until one has."""

    def __getstate__(self) -> dict[str, Any]:
        in_turn = self._copied_in_turn or self._way_back_for_copy()
        return pickling.pack(self, self._PICKLED, batches=self.batches, variables=self.variables, in_turn=in_turn)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, self._PICKLED)
        self.owner = None
        self.observer = NoObserver()
        self._reset_unpickled()
        # Older pickles lack these.
        self.batches = state.get("batches", 0)
        self.variables = state.get("variables") or Variables()
        self._copied_in_turn = state.get("in_turn")

    def _way_back_for_copy(self) -> dict[str, Any] | None:
        if self.course.journal.turn is None:
            return None
        point = self.resume_point()
        if point.resume is Resume.NEXT_EPOCH:
            return None
        loaders = [iteration.ordinal for iteration in self.live_iterations()]
        return {"journal": point.journal.to_dict(), "loaders": loaders, "variables": self.variables.state()}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loop":
        return self  # A deep copy of the accelerator is the accelerator, so copies of the rest stay linked to it.

    @property
    def is_detached(self) -> bool:
        """It was pickled or built without an accelerator, so any may drive it. That its own is gone does not count."""
        return self.owner is None and not self.is_private

    @property
    def is_in_use(self) -> bool:
        """The script can still call the accelerator that owns it."""
        return self.is_private or (self.owner is not None and self.owner() is not None)

    @property
    def trains(self) -> bool:
        """Whether this is a training loop. Another, such as batch inference, goes by its batches."""
        return self.has_optimizer or bool(self.updates or self.backwards or self.turns)

    @property
    def is_between_phases(self) -> bool:
        """An optimizer has made only the first of the phases of an update."""
        return bool(self.phases) and any(len(called) == 1 for called in self.phases.values())

    @property
    def progress(self) -> int:
        """What `checkpoint(every=)` counts."""
        return self.updates if self.trains else self.batches

    # Epochs

    def count_epochs(self, total: int) -> Iterator[int]:
        """The epochs up to `total`, from the one that the run has reached."""
        if (copied := self._copied_in_turn) is not None:
            self._copied_in_turn = None
            self.epochs.restore(self.epochs.epoch, {})
            variables = copy.deepcopy(copied["variables"])
            destination = Destination(
                copied["loaders"], None, [partial(self.variables.load, variables)], False, variables
            )
            self.course.follow(Journal.from_dict(copied["journal"]), destination)
        self.epochs.begin_counting()
        self._last_epoch = total - 1
        self.course.own_counters.may_repeat_epochs = False
        while self.epochs.epoch < total:
            self.epochs.begin_turn()
            self.course.begin_turn()
            yield self.epochs.epoch
            self.observer.on_epoch_end(total)
            self.course.end_turn()
            self.epochs.end_turn()
        self.course.end_epochs()

    # Saving

    def note_checkpoint_call(self) -> None:
        """The script calls `checkpoint()`."""
        self.course.note_save()
        self.note_batch_done()

    def note_batch_done(self) -> None:
        """The script is done with the batch in hand. Without an optimizer, that is the only sign of work."""
        if self.trains or self.course.replay is not None:
            return
        iteration = self.course.leader or self.last_iteration
        if iteration is not None and iteration.steps > iteration.counted_steps:
            if iteration.live:
                self._note_work(is_use=True)
                iteration = self.course.leader or iteration
            self.batches += iteration.steps - iteration.counted_steps
            iteration.counted_steps = iteration.steps

    def resume_point(self, untouched: dict[int, Any] | None = None, has_registered: bool = False) -> ResumePoint:
        """Where a run that is saved now goes on. `Situation` describes the arguments."""
        live = self.live_iterations()
        is_last_turn = self.epochs.body is not None and self.epochs.epoch == self._last_epoch
        now = Situation(
            live, untouched or {}, self.epochs.has_worked, self.has_broken_off, has_registered, is_last_turn
        )
        return save_point.find(self.course, now)

    def note_saved(self, point: ResumePoint, ends_epoch: bool) -> None:
        """A save is being made. What the script does next may show that a resume from it would not be exact."""
        if point.caveat:
            warn(point.caveat, CheckpointWarning)
        if not point.given_back:
            has_batch = point.resume is Resume.IN_PASS and bool(self.live_iterations())
            self.epochs.note_save(ends_epoch, has_batch, self.has_broken_off)
        if point.resume is Resume.NEXT_EPOCH and point.journal.turn is None:
            self.course.own_counters.expect_lap(self.course.journal)
        if point.journal.gives_back is not None:
            self.course.read_ahead.assumed = point.journal.habit(point.journal.gives_back)

    @property
    def has_broken_off(self) -> bool:
        """Whether the script has left its last training pass early, perhaps to stop the run, and not trained since."""
        last = self.course.last_leader
        if self.course.leader is not None or last is None or last.live or last.work_at_end != self.work:
            return False
        steps = last.steps - last.has_led_from
        is_at_limit = last.is_counted or steps == self.course.journal.habit(last.reader.name).stops_after
        return not (last.completed or is_at_limit)

    # Iterations

    def live_iterations(self) -> list[Iteration]:
        """Those that are giving batches to this loop, the latest last."""
        return [live for live in all_live() if live.batch_info and (live.loop is self or live.loop.is_detached)]

    def current_iteration(self) -> Iteration | None:
        """The last of `live_iterations`."""
        for iteration in all_live()[::-1]:
            if iteration.batch_info and (iteration.loop is self or iteration.loop.is_detached):
                return iteration
        return None

    def current_batch(self) -> BatchInfo | None:
        """The info of the batch in hand."""
        iteration = self.current_iteration()
        return iteration.batch_info if iteration else None

    def private_iteration(self) -> Iteration | None:
        """The one that gave the latest batch, if what it says of its batches is not about this job's ranks."""
        latest = all_live()[-1:]
        return latest[0] if latest and latest[0].loop.is_private and latest[0].batch_info else None

    def begin_iteration(self, ordinal: int) -> Iteration:
        """The script has called `iter` on loader `ordinal`."""
        iteration = Iteration(self, ordinal, work_before=self.work, body=self.epochs.body)
        for other in all_live():
            if other.loop is self and other.delivered == 0:
                other.companions.add(iteration)
                iteration.companions.add(other)
            elif other.loop is self and not (other.is_peek and other.ordinal == ordinal):
                iteration.nested = True
        put_on_top(iteration)
        return iteration

    def note_batch(self, iteration: Iteration) -> None:
        """An iteration hands over a batch."""
        if iteration.delivered == 1:
            iteration.work_before = self.work
        iteration.work_at_batch = self.work
        iteration.uses_at_batch = self.uses
        iteration.companion_ran_out = False
        put_on_top(iteration)
        self.last_iteration = iteration
        watchdog.note_progress()
        if self.phases and iteration.trained:
            self.phases.clear()
        self.epochs.note_batch()

    def end_iteration(self, iteration: Iteration) -> None:
        """An iteration has run out or failed, or its iterator was dropped."""
        iteration.live = False
        iteration.work_at_end = self.work
        take_off_stack(iteration)
        if iteration.ran_out:
            for other in all_live():
                is_zipped = (
                    iteration.reader.is_for and other.reader.is_for and other.reader.loop == iteration.reader.loop
                )
                other.companion_ran_out |= is_zipped or other in iteration.companions
        self.cycles.note_end(iteration)
        if self.drives(iteration) and (iteration.ran_out or iteration.trained or not iteration.is_peek):
            leads = iteration is self.course.leader or not self.work
            self.epochs.note_end(iteration.ordinal, iteration.completed, iteration.body, leads)

    def is_untouched(self, iteration: Iteration) -> bool:
        """Whether the batch in hand came after the last training, or in the middle of it and for the next step."""
        if iteration.work_at_batch == self.work:
            return True
        is_for_next_step = self.course.journal.habit(iteration.reader.name).is_inside_block is False
        return is_for_next_step and iteration.uses_at_batch == self.uses and iteration.loop is self and self.uses > 0

    def drives(self, iteration: Iteration) -> bool:
        """Whether an iteration is the loop's own work, as opposed to an evaluation beside it."""
        return iteration.trained or not (self.has_optimizer or self.work or iteration.nested)

    def was_interrupted(self, iteration: Iteration) -> bool:
        """Whether a run that resumes from now should go on with an iteration that was left early."""
        if iteration.completed or (iteration.body is not None and iteration.body != self.epochs.body):
            return False
        if iteration.trained and (self.course.leader or self.course.last_leader):
            return self.has_broken_off and iteration.work_at_end == self.work
        return iteration.trained or not (self.work or iteration.nested)

    # Training

    def set_plugin(self, plugin: GradientAccumulationPlugin) -> None:
        """Accumulate in another way from now on."""
        self.plugin = plugin
        self.num_steps = plugin.num_steps or 1

    def set_window_size(self, num_steps: int) -> None:
        """Put this many micro-batches into each window from now on."""
        self.num_steps = num_steps

    def guess_training_loader(self, cursor: Callable[[], Any] | None) -> None:
        """Expect the loader of this weakly held cursor to enter `accumulate()`. None ends the guessing."""
        self.guessed_training_loader = cursor

    def set_sync_gradients(self, closes_window: bool) -> None:
        """The script says by itself whether this micro-batch closes the window."""
        self.sync_gradients = closes_window

    def begin_micro_batch(self, batch: BatchInfo | None) -> None:
        """The script enters `accumulate()`, with this batch in hand."""
        self._note_work(is_use=True)
        self.backwards_at_entry = self.backwards
        if self.micro_step == 0:
            self.backwards_at_window = self.backwards
        self.turns += 1
        self.micro_step += 1
        if batch is not None and batch.window is not None:
            self.sync_gradients = batch.window.closes
        else:
            if batch is None and (private := self.private_iteration()):
                batch = private.batch_info
            at_end = batch is not None and batch.last and self.plugin.sync_with_dataloader
            self.sync_gradients = at_end or self.micro_step >= self.num_steps
        self.accumulating = True
        if self.sync_gradients:
            self.micro_step = 0
            self.counted = False

    def reenter_micro_batch(self) -> None:
        """The script enters `accumulate()` again with the same batch, as for a second model."""
        self._note_work(is_use=False)
        self.backwards_at_entry = self.backwards
        self.accumulating = True

    def end_micro_batch(self, succeeded: bool) -> None:
        """The script leaves `accumulate()`."""
        self.accumulating = False
        if succeeded and self.sync_gradients and not self.counted:
            self._count_update()

    def note_backward(self) -> None:
        """A backward pass begins."""
        self._note_work(is_use=not (self.accumulating or self.is_between_phases))
        self.backwards += 1

    def note_optimizer(self) -> None:
        """An optimizer follows this loop."""
        self.has_optimizer = True

    def note_step_begins(self) -> None:
        """An optimizer is about to step."""
        self.observer.before_step()
        for listener in self.before_step:
            listener()

    def note_optimizer_step(self, optimizer: Any, last_round: int) -> int:
        """Count an update unless this step belongs to one that is counted. Returns the round that it belongs to."""
        self._note_work(is_use=not (self.backwards or self.turns))
        self.backwards_stepped = self.backwards
        if not self.counted or (last_round == self.round and not self.accumulating):
            self._count_update()
        self.stepped_optimizers.add(optimizer)
        return self.round

    def restore_window(
        self, updates: int, micro_step: int, sync_gradients: bool, global_batch: int | None, is_open: bool
    ) -> None:
        """Go to a saved update. `is_open` says that gradients are waiting for an optimizer."""
        self.updates = updates
        self.micro_step = micro_step
        self.sync_gradients = sync_gradients
        self.global_batch = global_batch
        self.counted = False
        self.backwards_stepped = self.backwards_at_window = self.backwards
        if is_open:
            self.backwards += 1

    def restore_micro_step(self, micro_batches: int) -> None:
        """Go to the place in a window that a count of all micro-batches gives."""
        self.micro_step = micro_batches % self.num_steps

    def _note_work(self, is_use: bool) -> None:
        self.work += 1
        self.uses += is_use
        self.epochs.note_work()
        live = self.live_iterations()
        for iteration in live:
            iteration.companion_ran_out = False
            if not iteration.trained:
                # An iterator that was kept after a look at its first batch is live, but not what the loop trains on.
                reader = iteration.reader
                is_in_loop = reader.is_for or (reader.loop is not None and reader.loop == live[-1].reader.loop)
                iteration.trained = iteration.delivered > 1 or iteration is live[-1] or is_in_loop
                self.course.is_settled &= not iteration.trained
            if iteration.loop is not self:
                iteration.loop.work += 1
            if iteration.trained and (check := iteration.on_training):
                iteration.on_training = None
                check()
            if iteration.caveat and iteration.delivered == 1:
                warn(iteration.caveat, ResumeWarning)
                iteration.caveat = None
        if not self.course.is_settled:
            self.course.note_training([iteration for iteration in live if iteration.loop is self], is_use)

    def _count_update(self) -> None:
        self.updates += 1
        self.round += 1
        self.counted = True
        watchdog.note_progress()
        self.course.note_update()
        if (current := self.current_iteration()) is not None:
            self.global_batch = current.batch_size * self.num_steps


def _device_of(reference: "weakref.ref[Loop]") -> torch.device:
    loop = reference()
    accelerator = loop.owner() if loop is not None and loop.owner is not None else None
    return torch.device("cpu") if accelerator is None else accelerator.device
