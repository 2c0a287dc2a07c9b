"""The state that an accelerator shares with everything it prepares."""

import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch

from paceline.core import passes
from paceline.core.config import GradientAccumulationPlugin
from paceline.core.epochs import Epochs
from paceline.core.errors import warn
from paceline.core.passes import Pass
from paceline.core.receipt import Receipt
from paceline.core.scaling import LossScaling


class StepState:
    """Where the training loop stands: in its accumulation window, in its passes and in its epochs."""

    is_private = False
    """No accelerator may follow this state's passes, although none owns it."""

    def __init__(self, plugin: GradientAccumulationPlugin, scaler: torch.amp.GradScaler | None = None) -> None:
        self.plugin = plugin
        self.num_steps = plugin.num_steps or 1
        self.scaling = LossScaling(scaler) if scaler else None
        self.owner: Callable[[], Any] | None = None
        self.weighs_losses = False
        self.family = uuid.uuid4().hex
        """Shared with the accelerator's clones and pickles, which may gather the batches of its loaders."""
        self.probe: Any = None
        """Set under `paceline verify`, which watches each batch and each step."""
        self.reset()

    def reset(self) -> None:
        self.epochs = Epochs()
        self.sync_gradients = True
        self.updates = 0
        self.micro_step = 0
        """Micro-batches in the open accumulation window."""
        self.accumulating = False
        self.turns = 0
        """Entries into `accumulate()`."""
        self.counted = False
        """Whether `updates` includes the optimizers' current round of steps."""
        self.round = 0
        self.backwards = 0
        self.backwards_stepped = 0
        """The value of `backwards` at the last step of any optimizer."""
        self.backwards_at_entry = self.backwards_at_window = 0
        """Its value at the start of this micro-batch, and of this window."""
        self.work = 0
        """Counts every sign of training."""
        self.has_optimizer = False
        self.stepped_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.global_batch: int | None = None
        """The samples in a full update, as of the last one."""
        self.last_pass: Pass | None = None
        self.guessed_driver: Callable[[], Any] | None = None
        """The loader that is expected to drive `accumulate()`, until one has."""

    def __getstate__(self) -> dict[str, Any]:
        left_out = dict.fromkeys(("owner", "probe", "last_pass", "stepped_optimizers", "guessed_driver"))
        return {**vars(self), **left_out, "accumulating": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, stepped_optimizers=weakref.WeakSet())

    def __deepcopy__(self, memo: dict[int, Any]) -> "StepState":
        return self  # A deep copy of the accelerator is the accelerator, so copies of the rest stay linked to it.

    @property
    def is_orphan(self) -> bool:
        """No accelerator drives this state: it was pickled without its own, or that one is gone."""
        return (self.owner is None or self.owner() is None) and not self.is_private

    def live_passes(self) -> list[Pass]:
        """The passes that are giving batches to this loop, the latest last."""
        return [it for it in passes.live() if it.receipt and (it.step is self or it.step.is_orphan)]

    def current_pass(self) -> Pass | None:
        for record in passes.live()[::-1]:
            if record.receipt and (record.step is self or record.step.is_orphan):
                return record
        return None

    def private_pass(self) -> Pass | None:
        """The pass that gave the latest batch, if it is one whose receipts are not about this job."""
        latest = passes.live()[-1:]
        return latest[0] if latest and latest[0].step.is_private and latest[0].receipt else None

    def note_work(self) -> None:
        """Record that the loop trains."""
        self.work += 1
        self.epochs.note_work()
        latest = True
        for record in passes.live()[::-1]:
            if not (record.receipt and (record.step is self or record.step.is_orphan)):
                continue
            # An iterator that was kept after a look at its first batch is live, but not what the loop trains on.
            record.trained, latest = record.trained or record.handed > 1 or latest, False
            if record.step is not self:
                record.step.work += 1
            if record.trained and record.on_training:
                check, record.on_training = record.on_training, None
                check()
            if record.caveat and record.handed == 1:
                warn(record.caveat)
                record.caveat = None

    def begin_micro_step(self, receipt: Receipt | None) -> None:
        self.note_work()
        self.backwards_at_entry = self.backwards
        if self.micro_step == 0:
            self.backwards_at_window = self.backwards
        self.turns += 1
        self.micro_step += 1
        if receipt is not None and receipt.window is not None:
            self.sync_gradients = receipt.window.closes
        else:
            if receipt is None and (private := self.private_pass()):
                receipt = private.receipt
            at_end = receipt is not None and receipt.last and self.plugin.sync_with_dataloader
            self.sync_gradients = at_end or self.micro_step >= self.num_steps
        self.accumulating = True
        if self.sync_gradients:
            self.micro_step = 0
            self.counted = False

    def end_micro_step(self) -> None:
        if self.sync_gradients and not self.counted:
            self._count_update()

    def note_optimizer_step(self, last_round: int) -> int:
        """Count an update unless this step belongs to one that is counted. Returns the round that it belongs to."""
        self.note_work()
        self.backwards_stepped = self.backwards
        if not self.counted or (last_round == self.round and not self.accumulating):
            self._count_update()
        return self.round

    def _count_update(self) -> None:
        self.updates += 1
        self.round += 1
        self.counted = True
        if (current := self.current_pass()) is not None:
            self.global_batch = current.batch_size * self.num_steps

    def begin_pass(self, ordinal: int) -> Pass:
        record = Pass(self, ordinal, work_before=self.work, body=self.epochs.body)
        for other in passes.live():
            if other.step is self and other.handed == 0:
                other.companions.add(record)
                record.companions.add(other)
            elif other.step is self and not (other.is_peek and other.ordinal == ordinal):
                record.nested = True
        passes.put_on_top(record)
        return record

    def note_batch(self, record: Pass) -> None:
        if record.handed == 1:
            record.work_before = self.work
        record.work_at_batch, record.companion_ran_out = self.work, False
        passes.put_on_top(record)
        self.last_pass = record
        self.epochs.note_batch()

    def end_pass(self, record: Pass) -> None:
        record.live = False
        passes.remove(record)
        if record.ran_out and record.trained and self.epochs.is_ignored:
            self.epochs.is_ignored = False
            warn(
                "The run resumed after its first epoch, and the script uses neither accelerator.epochs() nor "
                "accelerator.updates. A loop over range(n) repeats the epochs that were done: use "
                "accelerator.epochs(n)."
            )
        if record.ran_out:
            for other in record.companions:
                other.companion_ran_out = other.live
        if self.drives(record) and (record.ran_out or record.trained or not record.is_peek):
            self.epochs.note_end(record.ordinal, record.completed, record.body)

    def drives(self, record: Pass) -> bool:
        """Whether a pass is the loop's own work, as opposed to an evaluation beside it."""
        return record.trained or not (self.has_optimizer or self.work or record.nested)

    def was_interrupted(self, record: Pass) -> bool:
        """Whether a run that resumes from now should go on with a pass that was left early."""
        if record.completed or (record.body is not None and record.body != self.epochs.body):
            return False
        return record.trained or not (self.work or record.nested)
