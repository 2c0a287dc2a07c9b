"""Where the training loop stands. An accelerator shares its `Loop` with everything that it prepares.

The events of one update, in order:

1. `begin_iteration` at `iter(loader)`, and `note_batch` for each batch.
2. `begin_micro_batch` on entry to `accumulate()`. It decides `sync_gradients`: whether this one closes the window.
3. `note_backward` for each backward pass.
4. `note_optimizer_step` for each optimizer that steps, and `end_micro_batch` on the way out.

A script may leave out any of 1, 2 and 4. `updates` still grows exactly once for each closed window: at its first
optimizer step, or else at the end of its last micro-batch.
"""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

from paceline.config.options import GradientAccumulationPlugin
from paceline.core import pickling
from paceline.core.errors import ResumeWarning, warn
from paceline.loop.batch_info import BatchInfo
from paceline.loop.epochs import Epochs
from paceline.loop.iteration import Iteration, all_live, put_on_top, take_off_stack
from paceline.loop.observer import NoObserver, Observer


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
        self.reset()

    def reset(self) -> None:
        """Go back to before the first batch."""
        self.epochs = Epochs()
        self.sync_gradients = True
        self.updates = 0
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
        self.stepped_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.last_iteration: Iteration | None = None
        """The one that gave the latest batch, live or not."""
        self.guessed_training_loader: Callable[[], Any] | None = None
        """The cursor of the loader that is expected to enter `accumulate()`, until one has."""

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)
        self.owner = None
        self.observer = NoObserver()
        self._reset_unpickled()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Loop":
        return self  # A deep copy of the accelerator is the accelerator, so copies of the rest stay linked to it.

    @property
    def is_orphan(self) -> bool:
        """No accelerator drives this loop: it was pickled without its own, or that one is gone."""
        return (self.owner is None or self.owner() is None) and not self.is_private

    # Iterations

    def live_iterations(self) -> list[Iteration]:
        """Those that are giving batches to this loop, the latest last."""
        return [live for live in all_live() if live.batch_info and (live.loop is self or live.loop.is_orphan)]

    def current_iteration(self) -> Iteration | None:
        """The last of `live_iterations`."""
        for iteration in all_live()[::-1]:
            if iteration.batch_info and (iteration.loop is self or iteration.loop.is_orphan):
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
        iteration.companion_ran_out = False
        put_on_top(iteration)
        self.last_iteration = iteration
        self.epochs.note_batch()

    def end_iteration(self, iteration: Iteration) -> None:
        """An iteration has run out or failed, or its iterator was dropped."""
        iteration.live = False
        take_off_stack(iteration)
        if iteration.ran_out and iteration.trained and self.epochs.is_ignored:
            self.epochs.is_ignored = False
            warn(
                "The run resumed after its first epoch, and the script does not use accelerator.epochs(). A loop over "
                "range(n) repeats the epochs that were done: use accelerator.epochs(n). If the loop ends at a count "
                "of accelerator.updates, nothing is repeated: silence this with "
                "warnings.filterwarnings('ignore', 'The run resumed after its first epoch').",
                ResumeWarning,
            )
        if iteration.ran_out:
            for other in iteration.companions:
                other.companion_ran_out = other.live
        if self.drives(iteration) and (iteration.ran_out or iteration.trained or not iteration.is_peek):
            self.epochs.note_end(iteration.ordinal, iteration.completed, iteration.body)

    def drives(self, iteration: Iteration) -> bool:
        """Whether an iteration is the loop's own work, as opposed to an evaluation beside it."""
        return iteration.trained or not (self.has_optimizer or self.work or iteration.nested)

    def was_interrupted(self, iteration: Iteration) -> bool:
        """Whether a run that resumes from now should go on with an iteration that was left early."""
        if iteration.completed or (iteration.body is not None and iteration.body != self.epochs.body):
            return False
        return iteration.trained or not (self.work or iteration.nested)

    # Training

    def set_plugin(self, plugin: GradientAccumulationPlugin) -> None:
        """Accumulate in another way from now on."""
        self.plugin = plugin
        self.num_steps = plugin.num_steps or 1

    def set_window_size(self, num_steps: int) -> None:
        """Put this many micro-batches into each window from now on."""
        self.num_steps = num_steps

    def set_sync_gradients(self, closes_window: bool) -> None:
        """The script says by itself whether this micro-batch closes the window."""
        self.sync_gradients = closes_window

    def begin_micro_batch(self, batch: BatchInfo | None) -> None:
        """The script enters `accumulate()`, with this batch in hand."""
        self._note_work()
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
        self.accumulating = True

    def end_micro_batch(self, succeeded: bool) -> None:
        """The script leaves `accumulate()`."""
        self.accumulating = False
        if succeeded and self.sync_gradients and not self.counted:
            self._count_update()

    def note_backward(self) -> None:
        """A backward pass begins."""
        self._note_work()
        self.backwards += 1

    def note_optimizer(self) -> None:
        """An optimizer follows this loop."""
        self.has_optimizer = True

    def note_optimizer_step(self, optimizer: Any, last_round: int) -> int:
        """Count an update unless this step belongs to one that is counted. Returns the round that it belongs to."""
        self._note_work()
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

    def _note_work(self) -> None:
        self.work += 1
        self.epochs.note_work()
        is_latest = True
        for iteration in all_live()[::-1]:
            if not (iteration.batch_info and (iteration.loop is self or iteration.loop.is_orphan)):
                continue
            # An iterator that was kept after a look at its first batch is live, but not what the loop trains on.
            iteration.trained = iteration.trained or iteration.delivered > 1 or is_latest
            is_latest = False
            if iteration.loop is not self:
                iteration.loop.work += 1
            if iteration.trained and (check := iteration.on_training):
                iteration.on_training = None
                check()
            if iteration.caveat and iteration.delivered == 1:
                warn(iteration.caveat, ResumeWarning)
                iteration.caveat = None

    def _count_update(self) -> None:
        self.updates += 1
        self.round += 1
        self.counted = True
        if (current := self.current_iteration()) is not None:
            self.global_batch = current.batch_size * self.num_steps
