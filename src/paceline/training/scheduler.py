"""The prepared learning-rate scheduler.

A scheduler's *stride* is how many times it steps in each update. That is the number of processes, as in Accelerate,
because scripts size their schedule by the unprepared loader. After a resize the schedule must keep its curve, so the
stride is carried over from the save and follows the global batch, with the fraction of a step that is left kept as
`_owed`.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from paceline.core import pickling
from paceline.core.errors import ResumeWarning, TrainingWarning, warn
from paceline.distributed.process import Runtime
from paceline.loop.state import Loop
from paceline.training import hidden_state, lr_curve
from paceline.training.lr_curve import Agreement
from paceline.training.optimizer import PreparedOptimizer, is_optimizer

_PICKLED = ("scheduler", "optimizers", "_loop", "_runtime", "_follows_optimizer", "_per_process", "_pace", "_owed")
_OWN = frozenset({*_PICKLED, "_is_copy", "_numbers_at_first"})
"""The wrapper's attributes. All others are the user's scheduler's."""


def is_scheduler(value: Any) -> bool:
    """Whether it steps for an optimizer that it holds. Of one without a state, a checkpoint has only `hidden_state`."""
    if not (is_optimizer(getattr(value, "optimizer", None)) and hasattr(value, "step")) or hasattr(value, "zero_grad"):
        return False
    return (
        hasattr(value, "load_state_dict") or hasattr(value, "get_lr") or "schedul" in str(type(value).__mro__).lower()
    )


class PreparedScheduler:
    """A scheduler that steps when its optimizer has: once for each process, since that many batches were used.

    `Accelerator.prepare` makes these. Attributes that it lacks, such as `get_last_lr`, are those of your scheduler.

    Attributes:
        scheduler: Your scheduler.
        optimizers: The prepared optimizers that it follows.
    """

    _is_accelerate_prepared = _is_accelerator_prepared = True

    def __init__(
        self,
        scheduler: Any,
        optimizers: Sequence[PreparedOptimizer],
        loop: Loop,
        runtime: Runtime,
        follows_optimizer: bool,
        per_process: bool,
    ) -> None:
        self.scheduler = scheduler
        self.optimizers = list(optimizers)
        self._loop = loop
        self._runtime = runtime
        self._follows_optimizer = follows_optimizer
        # Stepping this kind again with the same metric would use up its patience.
        self._per_process = per_process and follows_optimizer and not isinstance(scheduler, ReduceLROnPlateau)
        self._pace: tuple[Fraction, int | None] | None = None
        """After a resize: the stride, and the global batch for which it holds."""
        self._owed = Fraction(0)
        self._is_copy = False
        """It came out of a pickle, and has not stepped since."""
        self._numbers_at_first = hidden_state.numbers_of(scheduler)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self.scheduler, name, value)

    def __getstate__(self) -> dict[str, Any]:
        made_on = self._runtime.size, self._current_loop().global_batch
        return pickling.pack(self, _PICKLED, made_on=made_on, numbers_at_first=self._numbers_at_first)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, _PICKLED)
        processes, global_batch = state["made_on"]
        self._numbers_at_first = state.get("numbers_at_first", {})
        self._is_copy = True
        if self._per_process and self._pace is None and processes != self._runtime.size:
            self._pace = Fraction(processes), global_batch  # The copy keeps its schedule, so it keeps its pace.

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Advance the schedule, unless a window is open or fp16 skipped the step. Every rank calls this.

        A scheduler of another library that is told its position, as in timm's `step(epoch)`, gets each call once.

        Args:
            *args: For your scheduler's `step`, such as a metric.
            **kwargs: Likewise.
        """
        loop = self._current_loop()
        is_told_position = bool(args or kwargs) and not isinstance(self.scheduler, LRScheduler)
        is_held_back = not loop.sync_gradients or any(optimizer.step_was_skipped for optimizer in self.optimizers)
        if is_held_back and self._follows_optimizer and not is_told_position:
            return
        if not loop.course.allows_scheduler_step():
            return
        loop.epochs.note_change()
        count = self._runtime.size if self._per_process else 1
        if is_told_position:
            count = 1
        elif self._pace is not None:
            count, self._owed = divmod(self._owed + self._stride(), 1)
        if count > 1:
            self._warn_if_stepped_by_epoch(loop, count)
        if self._is_copy:
            self._is_copy = False
            with warnings.catch_warnings():
                # torch looks for marks on the optimizer that no copy of one has.
                warnings.filterwarnings("ignore", "Seems like `optimizer.step|Detected call of `lr_scheduler")
                self._advance(count, args, kwargs)
        else:
            self._advance(count, args, kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Get your scheduler's state. It needs no other rank.

        Returns:
            What your scheduler's `state_dict` gives.
        """
        return dict(getattr(self.scheduler, "state_dict", dict)())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state into your scheduler. Every rank calls this, or their rates differ.

        Args:
            state_dict: What `state_dict` gave.
        """
        if state_dict or hasattr(self.scheduler, "load_state_dict"):
            self.scheduler.load_state_dict(state_dict)

    def saved_state(self) -> dict[str, Any]:
        """Get what a checkpoint holds of this scheduler. It needs no other rank.

        Returns:
            Its state, with what a run on another number of processes needs to stay on its curve.
        """
        stride = self._stride()
        return {
            "kind": type(self.scheduler).__name__,
            "state": self.state_dict(),
            "hidden": hidden_state.capture(self.scheduler, self._numbers_at_first),
            "processes": self._runtime.size,
            "stride": stride.as_integer_ratio(),
            "owed": self._owed.as_integer_ratio(),
            "global_batch": self._current_loop().global_batch,
            "curve": lr_curve.sample(self.scheduler, stride) if self._per_process else [],
        }

    def load_saved_state(self, saved: dict[str, Any], load: Callable[[Any], None] | None = None) -> None:
        """Go on from a checkpoint, on any number of processes. Every rank calls this.

        Args:
            saved: What `saved_state` gave.
            load: Called in place of `load_state_dict`.
        """
        (load or self.load_state_dict)(saved["state"])
        if "hidden" in saved:
            hidden_state.restore(self.scheduler, self._numbers_at_first, saved["hidden"])
        self._pace = None
        self._owed = Fraction(*saved["owed"])
        stride = Fraction(*saved["stride"])
        size = self._runtime.size
        if not self._per_process or saved["processes"] == stride == size:
            return
        self._pace = stride, saved["global_batch"]
        if not lr_curve.can_be_sampled(self.scheduler):
            if saved["processes"] != size:
                warn(
                    f"The learning-rate schedule was saved on {saved['processes']} processes, and goes on from its "
                    f"saved position on {size}. That is right if its length is fixed. Its function may change "
                    "something when called, so this was not checked: make it depend on the step and constants alone.",
                    ResumeWarning,
                )
            return
        agreement = lr_curve.agreement(self.scheduler, saved["curve"], Fraction(1))
        if agreement is Agreement.EVERYWHERE:
            return
        # The script may size its schedule by the number of processes.
        factor = size / stride
        if_rescaled = lr_curve.agreement(self.scheduler, saved["curve"], factor)
        if if_rescaled > agreement and lr_curve.move(self.scheduler, factor):
            self._pace = None
            agreement = if_rescaled
        if agreement is not Agreement.EVERYWHERE and saved["processes"] != size:
            result = "another rate" if agreement is Agreement.NOWHERE else "the saved rate but another curve"
            warn(
                f"The learning-rate schedule was saved on {saved['processes']} processes, and on {size} it gives "
                f"{result}, from its saved position and from the rescaled one. Give the schedule a length that is "
                "fixed, or proportional to the number of processes.",
                ResumeWarning,
            )

    def back_up(self) -> Callable[[], None]:
        """Copy the state, as a load does first. It needs no other rank.

        Returns:
            A function that goes back to that state.
        """
        state = copy.deepcopy(self.state_dict())
        pace = self._pace
        owed = self._owed

        def undo() -> None:
            self.load_state_dict(state)
            self._pace = pace
            self._owed = owed

        return undo

    def _current_loop(self) -> Loop:
        return self.optimizers[0]._loop if self.optimizers else self._loop

    def _warn_if_stepped_by_epoch(self, loop: Loop, count: int) -> None:
        """One that is stepped with each update may also step after a pass, but has then kept up with the updates."""
        is_between_passes = loop.course.leader is None and loop.course.last_leader is not None
        if is_between_passes and getattr(self.scheduler, "last_epoch", loop.updates) < loop.updates - 1:
            warn(
                f"The scheduler is stepped between passes over the loader, and each call advances it {count} times, as "
                "suits one that is stepped with each update. For a schedule by epochs, pass "
                "step_scheduler_with_optimizer=False to the Accelerator.",
                TrainingWarning,
            )

    def _stride(self) -> Fraction:
        if self._pace is None:
            return Fraction(self._runtime.size if self._per_process else 1)
        stride, saved_batch = self._pace
        batch = self._current_loop().global_batch
        return stride * Fraction(batch, saved_batch) if batch and saved_batch else stride

    def _advance(self, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scheduler = self.scheduler
        # An epoch's filled-up last step can take it past an end that was counted in unprepared batches.
        has_end = self._per_process and isinstance(scheduler, OneCycleLR)
        for _ in range(count):
            if has_end and scheduler.last_epoch >= scheduler.total_steps:
                return
            scheduler.step(*args, **kwargs)
