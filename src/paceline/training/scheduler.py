"""The prepared learning-rate scheduler."""

import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from paceline.core.errors import TrainingWarning, warn
from paceline.distributed.process import Runtime
from paceline.loop.state import Loop
from paceline.training import lr_curve
from paceline.training.optimizer import PreparedOptimizer

_OWN = frozenset(
    {
        "scheduler",
        "optimizers",
        "_step_state",
        "_runtime",
        "_follows_optimizer",
        "_per_process",
        "_pace",
        "_owed",
        "_copied",
    }
)


class PreparedScheduler:
    """Steps when its optimizer has: once for each process, since that many batches were used."""

    def __init__(
        self,
        scheduler: Any,
        optimizers: Sequence[PreparedOptimizer],
        step: Loop,
        runtime: Runtime,
        follows_optimizer: bool,
        per_process: bool,
    ) -> None:
        self.scheduler, self.optimizers = scheduler, list(optimizers)
        self._step_state, self._runtime = step, runtime
        self._follows_optimizer = follows_optimizer
        # Stepping this kind again with the same metric would use up its patience.
        self._per_process = per_process and follows_optimizer and not isinstance(scheduler, ReduceLROnPlateau)
        self._pace: tuple[Fraction, int | None] | None = None
        """After a resize: the steps per update, and the global batch for which they hold."""
        self._owed = Fraction(0)
        self._copied = False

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
        return {**vars(self), "_copied": True, "made_on": (self._runtime.size, self._state().global_batch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        processes, global_batch = state.pop("made_on")
        vars(self).update(state)
        if self._per_process and self._pace is None and processes != self._runtime.size:
            self._pace = Fraction(processes), global_batch  # The copy keeps its schedule, so it keeps its pace.

    def step(self, *args: Any, **kwargs: Any) -> None:
        state = self._state()
        if self._follows_optimizer and (not state.sync_gradients or any(it.step_was_skipped for it in self.optimizers)):
            return
        state.epochs.note_change()
        count = self._runtime.size if self._per_process else 1
        if self._pace is not None:
            count, self._owed = divmod(self._owed + self._stride(), 1)
        if self._copied:
            self._copied = False
            with warnings.catch_warnings():
                # torch looks for marks on the optimizer that no copy of one has.
                warnings.filterwarnings("ignore", "Seems like `optimizer.step|Detected call of `lr_scheduler")
                self._advance(count, args, kwargs)
        else:
            self._advance(count, args, kwargs)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.scheduler.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state_dict)

    def saved_state(self) -> dict[str, Any]:
        """The scheduler's state, with what a run on another number of processes needs to stay on its curve."""
        stride = self._stride()
        return {
            "kind": type(self.scheduler).__name__,
            "state": self.state_dict(),
            "processes": self._runtime.size,
            "stride": stride.as_integer_ratio(),
            "owed": self._owed.as_integer_ratio(),
            "global_batch": self._state().global_batch,
            "curve": lr_curve.sample(self.scheduler, stride) if self._per_process else [],
        }

    def load_saved_state(self, saved: dict[str, Any]) -> None:
        self.load_state_dict(saved["state"])
        self._pace, self._owed = None, Fraction(*saved["owed"])
        stride, size = Fraction(*saved["stride"]), self._runtime.size
        if not self._per_process or saved["processes"] == stride == size:
            return
        self._pace = stride, saved["global_batch"]
        if lr_curve.agreement(self.scheduler, saved["curve"], Fraction(1)) == lr_curve.WHOLE:
            return
        # The script may size its schedule by the number of processes.
        factor = size / stride
        kept, rescaled = (lr_curve.agreement(self.scheduler, saved["curve"], scale) for scale in (Fraction(1), factor))
        if rescaled > kept and lr_curve.move(self.scheduler, factor):
            self._pace, kept = None, rescaled
        if kept != lr_curve.WHOLE and saved["processes"] != size:
            warn(
                f"The learning-rate schedule was saved on {saved['processes']} processes, and on {size} it gives "
                f"{'the saved rate but another curve' if kept else 'another rate'}, from its saved position and from "
                "the rescaled one. Give the schedule a length that is fixed, or proportional to the number of "
                "processes.",
                TrainingWarning,
            )

    def _state(self) -> Loop:
        return self.optimizers[0]._step_state if self.optimizers else self._step_state

    def _stride(self) -> Fraction:
        if self._pace is None:
            return Fraction(self._runtime.size if self._per_process else 1)
        (stride, then), now = self._pace, self._state().global_batch
        return stride * Fraction(now, then) if now and then else stride

    def _advance(self, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scheduler = self.scheduler
        for _ in range(count):
            # An epoch's filled-up last step can take it past an end that was counted in unprepared batches.
            if (
                self._per_process
                and isinstance(scheduler, OneCycleLR)
                and scheduler.last_epoch >= scheduler.total_steps
            ):
                return
            scheduler.step(*args, **kwargs)
