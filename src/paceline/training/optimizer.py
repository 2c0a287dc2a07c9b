"""The prepared optimizer."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.distributed.process import placement
from paceline.loop.state import Loop
from paceline.training.loss_scaling import has_gradients

accumulating: ContextVar[Loop | None] = ContextVar("accumulating", default=None)
"""Set inside `accumulate()`, for an optimizer that was pickled apart from its accelerator to join it again."""

_ZERO_GRAD = Optimizer.zero_grad
_OWN = frozenset({"optimizer", "step_was_skipped", "_step_state", "_round", "_backwards"})


class PreparedOptimizer(Optimizer):
    """Steps, and drops gradients, only at the end of an accumulation window."""

    def __init__(self, optimizer: Optimizer, step: Loop) -> None:
        self.optimizer = optimizer
        self.step_was_skipped = False
        self.join(step)

    def join(self, step: Loop) -> None:
        self._step_state, self._round, self._backwards = step, -1, step.backwards
        step.has_optimizer = True
        if step.scaling:
            step.scaling.add(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's schedulers replace `step` on the optimizer that they are given.
        if name in _OWN or name == "step":
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        # torch copies a parameter without its gradient, and an open window's would be lost.
        groups = self.param_groups if self.holds_unused_gradients else ()
        waiting = [(it, it.grad) for group in groups for it in group["params"] if it.grad is not None]
        own = {name: value for name, value in vars(self).items() if name in _OWN}
        return {**own, "waiting": waiting, "made_on": placement()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        waiting, made_on = state.pop("waiting"), state.pop("made_on")
        vars(self).update(state)
        for parameter, gradient in waiting:
            parameter.grad = gradient
        if waiting and self._step_state.micro_step and made_on != placement():
            warn(
                "This optimizer was pickled inside an accumulation window by another process, whose gradients are not "
                "this one's share, so its next update is not exact. Pickle between updates.",
                TrainingWarning,
            )
        if self._step_state.scaling:
            self._step_state.scaling.add(self.optimizer)

    def __repr__(self) -> str:
        return f"Prepared{self.optimizer!r}"

    @property
    def holds_unused_gradients(self) -> bool:
        return self._step_state.backwards > self._backwards

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def train(self) -> None:
        """Passed on to optimizers that have modes, such as schedule-free ones."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        getattr(self.optimizer, "eval", lambda: None)()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        step = self._state()
        if not step.sync_gradients:
            return
        has_window = step.backwards_at_entry == step.backwards > max(self._backwards, step.backwards_at_window)
        if step.accumulating and has_window and has_gradients(self.optimizer):
            warn(
                "zero_grad() came before backward() in the last micro-batch of a window, and dropped the gradients of "
                "the earlier ones. Call it after optimizer.step().",
                TrainingWarning,
            )
        if set_to_none is not False and _zeroes_as_torch_does(self.optimizer):
            # torch's method spends longer in its compiler's and its profiler's wrappers than on this.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        elif set_to_none is None:
            self.optimizer.zero_grad()
        else:
            self.optimizer.zero_grad(set_to_none=set_to_none)
        if step.scaling:
            step.scaling.finish(self.optimizer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        step = self._state()
        if not step.sync_gradients:
            if closure is None:
                return None
            # The closure holds this micro-batch's backward pass, which must not be lost.
            with torch.enable_grad():
                return closure()
        if step.weighs_losses and closure is None and not self.holds_unused_gradients and has_gradients(self.optimizer):
            raise ConfigurationError(
                "With global_batch_size each loss must be weighted. Call accelerator.backward(loss), not "
                "loss.backward()."
            )
        step.observer.before_step()
        result = None
        if step.scaling is None:
            result = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        else:
            if closure is not None:
                if isinstance(self.optimizer, torch.optim.LBFGS):
                    raise ConfigurationError("LBFGS cannot run with fp16 loss scaling. Use mixed_precision='bf16'.")
                with torch.enable_grad():
                    result = closure()
            self.step_was_skipped = step.scaling.step(self.optimizer)
        vars(self).update(_round=step.note_optimizer_step(self, self._round), _backwards=step.backwards)
        step.observer.on_step()
        return result

    def _state(self) -> Loop:
        current = accumulating.get()
        if current is not self._step_state and current is not None and self._step_state.is_orphan:
            self.join(current)
        return self._step_state


def _zeroes_as_torch_does(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is _ZERO_GRAD
