"""An update as DeepSpeed's engine makes it, at the script's `optimizer.step()`.

1. The gradient is clipped to the config's norm, unless `clip_grad_norm_` has had that done already.
2. The optimizer steps, unless the gradient has overflowed.
3. If it has stepped, so does the config's scheduler.
4. The gradients are dropped.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.core import pickling
from paceline.loop.state import Loop
from paceline.training.loss_scaling import has_gradients
from paceline.training.optimizer import PreparedOptimizer, parameters_of
from paceline.training.scheduler import PreparedScheduler


@pickling.pickled("max_norm", "skips_overflows", "schedulers", "clipped_at", "norm")
@dataclass
class UpdateRules:
    """What a config adds to one optimizer's step."""

    max_norm: float
    """0 for no limit."""
    skips_overflows: bool
    schedulers: list[Any] = field(default_factory=list)
    clipped_at: int | None = None
    """The loop's count of backward passes when the gradient was last clipped."""
    norm: torch.Tensor | None = None
    """That gradient's norm before."""


class DeepSpeedOptimizerWrapper(PreparedOptimizer):
    """What `Accelerator.prepare` makes of an optimizer under a DeepSpeed config.

    Its `step` also clips the gradient, steps the config's scheduler, and drops the gradients.
    """

    _rules: UpdateRules

    def __init__(self, optimizer: Optimizer, step: Loop, rules: UpdateRules) -> None:
        vars(self)["_rules"] = rules  # Past `__setattr__`, which would give it to the user's optimizer.
        super().__init__(optimizer, step)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rules": self._rules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self)["_rules"] = state["rules"]
        super().__setstate__(state)

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        loop = self._current_loop()
        if not loop.sync_gradients:
            return super().step(closure, *args, **kwargs)
        if loop.scaling is None:
            self.step_was_skipped = False
        if callable(closure):
            closure = partial(self._evaluate_and_clip, closure)
        else:
            self._get_ready()
        result = super().step(closure, *args, **kwargs)
        if not self.step_was_skipped:
            for scheduler in self._rules.schedulers:
                scheduler.step()
        self._drop_gradients()
        return result

    def _clip(self) -> torch.Tensor:
        """Clip once for each gradient. Returns the norm before that."""
        loop = self._current_loop()
        rules = self._rules
        if rules.norm is None or (rules.clipped_at != loop.backwards and has_gradients(self)):
            accelerator = loop.owner() if loop.owner else None
            # A copy that was pickled alone has no accelerator, and has no shards either.
            clip = accelerator._engine.clip_grad_norm if accelerator else torch.nn.utils.clip_grad_norm_
            if loop.scaling:
                loop.scaling.unscale(self.optimizer)
            rules.norm = clip(parameters_of(self), rules.max_norm or math.inf, 2.0)
            rules.clipped_at = loop.backwards
        return rules.norm

    def _get_ready(self) -> None:
        if not (self._rules.max_norm or self._rules.skips_overflows):
            return
        norm = self._clip()
        if self._rules.skips_overflows and not norm.isfinite():
            self.step_was_skipped = True
            self._drop_gradients()

    def _evaluate_and_clip(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._get_ready()
        return loss

    def _drop_gradients(self) -> None:
        self._rules.clipped_at = None
        for parameter in parameters_of(self):
            parameter.grad = None


class DeepSpeedSchedulerWrapper(PreparedScheduler):
    """What `Accelerator.prepare` gives for a `DummyScheduler`. It steps with its optimizer, once in each update."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the optimizer's `step` has advanced the schedule. It needs no other rank.

        Args:
            *args: Ignored.
            **kwargs: Ignored.
        """
