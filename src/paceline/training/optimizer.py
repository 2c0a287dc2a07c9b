"""The prepared optimizer."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.core import dtensor, pickling
from paceline.core.errors import ConfigurationError, ResumeWarning, TrainingWarning, warn
from paceline.distributed.process import placement
from paceline.loop.state import Loop
from paceline.training import own_methods
from paceline.training.loss_scaling import has_gradients
from paceline.training.origin import Origin

accumulating: ContextVar[Loop | None] = ContextVar("accumulating", default=None)
"""Set inside `accumulate()`, for an optimizer that was pickled apart from its accelerator to join it again."""

_ZERO_GRAD = Optimizer.zero_grad
_PICKLED = ("optimizer", "step_was_skipped", "_loop", "_round", "_backwards")
_OWN = frozenset({*_PICKLED, "_origin"})
"""The wrapper's attributes. All others are the user's optimizer's."""
_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict")


class PreparedOptimizer(Optimizer):
    """An optimizer that steps, and drops gradients, only at the end of an accumulation window.

    `Accelerator.prepare` makes these. Attributes that it lacks, such as `param_groups`, are those of your optimizer.

    Attributes:
        optimizer: Your optimizer.
        step_was_skipped: Whether fp16 gradients overflowed in the last step, which then changed nothing.
    """

    _is_accelerate_prepared = _is_accelerator_prepared = True

    def __init__(self, optimizer: Optimizer, step: Loop) -> None:
        self.optimizer = optimizer
        self.step_was_skipped = False
        self._origin = Origin.of(optimizer)
        self.join(step)

    def join(self, step: Loop) -> None:
        """Follow another accelerator's windows. `Accelerator.prepare` calls this. It needs no other rank.

        Args:
            step: That accelerator's loop.
        """
        self._loop = step
        self._round = -1
        """The loop's round of steps in which this last stepped."""
        self._backwards = step.backwards
        """The loop's count of backward passes at that time."""
        step.note_optimizer()
        if step.scaling:
            step.scaling.add(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        value = getattr(self.optimizer, name)
        if not own_methods.is_one(self.optimizer, name, value):
            return value
        return update_wrapper(partial(PreparedOptimizer._call_own_method, self, name), value)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's schedulers replace `step` on the optimizer that they are given.
        if name in _OWN or name == "step":
            object.__setattr__(self, name, value)
        else:
            setattr(self.optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        # torch copies a parameter without its gradient, and an open window's would be lost.
        parameters = parameters_of(self) if self.holds_unused_gradients else []
        waiting = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        return pickling.pack(self, _PICKLED, waiting=waiting, made_on=placement(), origin=self._origin)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, _PICKLED)
        self._origin = state.get("origin") or Origin([], {}, [])
        for parameter, gradient in state["waiting"]:
            parameter.grad = gradient
        if state["waiting"] and self._loop.micro_step and state["made_on"] != placement():
            warn(
                "This optimizer was pickled inside an accumulation window by another process, whose gradients are not "
                "this one's share, so its next update is not exact. Pickle between updates.",
                ResumeWarning,
            )
        if self._loop.scaling:
            self._loop.scaling.add(self.optimizer)

    def __repr__(self) -> str:
        return f"Prepared{self.optimizer!r}"

    @property
    def holds_unused_gradients(self) -> bool:
        """Whether `Accelerator.backward` has been called since this optimizer's last step."""
        return self._loop.backwards > self._backwards

    def state_dict(self) -> dict[str, Any]:
        """Get your optimizer's state. It needs no other rank.

        Returns:
            What your optimizer's `state_dict` gives. For a sharded model, that has this rank's shards.
        """
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state into your optimizer. Every rank calls this, or the replicas drift apart.

        Args:
            state_dict: What `state_dict` gave.
        """
        self.optimizer.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters to your optimizer. Every rank calls this, or the replicas drift apart.

        A load adds the groups that the saving run had added. Adding one of those again then changes nothing.

        Args:
            param_group: The `params` and their options, as for torch's method.
        """
        if self._origin.restored_groups and not isinstance(param_group["params"], set):
            given = param_group["params"]
            param_group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
            added = [id(entry[1] if isinstance(entry, tuple) else entry) for entry in param_group["params"]]
            for number in self._origin.restored_groups:
                if added == list(map(id, self.optimizer.param_groups[number]["params"])):
                    self._origin.restored_groups.remove(number)
                    return
        self.optimizer.add_param_group(param_group)

    def train(self) -> None:
        """Call `train` on an optimizer that has modes, such as a schedule-free one. It needs no other rank."""
        getattr(self.optimizer, "train", lambda: None)()

    def eval(self) -> None:
        """Call `eval` on an optimizer that has modes. It needs no other rank."""
        getattr(self.optimizer, "eval", lambda: None)()

    def zero_grad(self, set_to_none: bool | None = None, **options: Any) -> None:
        """Drop the gradients, unless a window is still accumulating them. It needs no other rank.

        Args:
            set_to_none: If false, fill them with zeros. By default, your optimizer decides.
            **options: For your optimizer's `zero_grad`.
        """
        loop = self._current_loop()
        if not loop.sync_gradients:
            return
        has_window = loop.backwards_at_entry == loop.backwards > max(self._backwards, loop.backwards_at_window)
        if loop.accumulating and has_window and has_gradients(self.optimizer):
            warn(
                "zero_grad() came before backward() in the last micro-batch of a window, and dropped the gradients of "
                "the earlier ones. Call it after optimizer.step().",
                TrainingWarning,
            )
        if set_to_none is not False and not options and _zeroes_as_torch_does(self.optimizer):
            # torch's method spends longer in its compiler's and its profiler's wrappers than on this.
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        elif set_to_none is None:
            self.optimizer.zero_grad(**options)
        else:
            self.optimizer.zero_grad(set_to_none=set_to_none, **options)
        if loop.scaling:
            loop.scaling.finish(self.optimizer)

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Update the weights, unless a window is still accumulating. Every rank calls this, in the same steps.

        Args:
            closure: Computes the loss and calls `Accelerator.backward`. It runs inside a window too. If it cannot be
                called, it is just the first argument of your optimizer's `step`.
            *args: For your optimizer's `step`.
            **kwargs: Likewise.

        Returns:
            What your optimizer's `step` or the closure returns, or else None.

        Raises:
            ConfigurationError: Under fp16 or `global_batch_size`, the gradients came from `loss.backward()`; or the
                optimizer is LBFGS under fp16.
        """
        loop = self._current_loop()
        leading = () if closure is None and not args else (closure,)
        closure = closure if callable(closure) else None
        if not loop.sync_gradients:
            return _evaluate(closure)  # It holds this micro-batch's backward pass, which must not be lost.
        if loop.weighs_losses and closure is None and not self.holds_unused_gradients and has_gradients(self.optimizer):
            raise ConfigurationError(
                "With global_batch_size each loss must be weighted. Call accelerator.backward(loss), not "
                "loss.backward()."
            )
        loop.note_step_begins()
        if loop.scaling is None:
            result = self.optimizer.step(*leading, *args, **kwargs)
        else:
            result = self._evaluate_under_scaling(closure)
            if closure is not None:
                leading = (None,) if args else ()
            self.step_was_skipped = loop.scaling.step(self.optimizer, *leading, *args, **kwargs)
        # Past `__setattr__`, which costs as much as the rest of this method.
        last_round = -1 if loop.phases and loop.phases.end(self) else self._round
        vars(self).update(_round=loop.note_optimizer_step(self, last_round), _backwards=loop.backwards)
        loop.observer.on_step()
        return result

    def _evaluate_under_scaling(self, closure: Callable[[], Any] | None) -> Any:
        if closure is not None and isinstance(self.optimizer, torch.optim.LBFGS):
            raise ConfigurationError("LBFGS cannot run with fp16 loss scaling. Use mixed_precision='bf16'.")
        return _evaluate(closure)

    def _call_own_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Such a method is a step, or a phase of one, if it changes the weights after a backward pass."""
        loop = self._current_loop()
        method = getattr(self.optimizer, name)
        if not (loop.sync_gradients and self.holds_unused_gradients):
            return method(*args, **kwargs)
        witness = own_methods.Witness(parameters_of(self))
        loop.note_step_begins()
        result = method(*args, **kwargs)
        if witness.has_seen_change():
            last_round = -1 if loop.phases.goes_on(self, name) else self._round
            self._round = loop.note_optimizer_step(self, last_round)
            self._backwards = loop.backwards
            loop.observer.on_step()
        return result

    def _restore(self, step_was_skipped: bool, holds_unused_gradients: bool) -> None:
        self.step_was_skipped = step_was_skipped
        self._backwards = self._loop.backwards - 1 if holds_unused_gradients else self._loop.backwards

    def _current_loop(self) -> Loop:
        current = accumulating.get()
        if current is not self._loop and current is not None and self._loop.is_detached:
            self.join(current)
        return self._loop


def is_optimizer(value: Any) -> bool:
    """Whether it can do what a `torch.optim.Optimizer` does, as wrappers around one can."""
    has_methods = all(callable(getattr(value, method, None)) for method in _METHODS)
    return isinstance(value, Optimizer) or (has_methods and isinstance(getattr(value, "param_groups", None), list))


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters of all groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_shards(optimizer: Optimizer) -> bool:
    """Whether an optimizer steps a sharded parameter."""
    return any(map(dtensor.is_sharded, parameters_of(optimizer)))


def _evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _zeroes_as_torch_does(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is _ZERO_GRAD
