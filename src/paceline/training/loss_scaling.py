"""fp16 loss scaling for any number of optimizers.

In a round of steps each optimizer is unscaled at most once, and is then finished: it has stepped, or has dropped its
gradients. The scale changes only when no optimizer holds scaled gradients any more.
"""

import weakref
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.core import torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, warn


class LossScaling:
    """Drives a `GradScaler`, whose scale must not change while any optimizer still holds scaled gradients."""

    def __init__(self, scaler: torch.amp.GradScaler) -> None:
        self.scaler = scaler
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unscaled: set[Optimizer] = set()
        self._finished: set[Optimizer] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        self.settle()
        return LossScaling, (self.scaler,)

    def add(self, optimizer: Optimizer) -> None:
        """Wait for this optimizer too before the scale changes."""
        self._optimizers.add(optimizer)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss times the scale."""
        self.settle()
        return self.scaler.scale(loss)

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        """Go on from a `GradScaler`'s state."""
        self.settle()
        self.scaler.load_state_dict(state)
        # A scaler can step only once it has scaled something, and a resumed run may begin with restored gradients.
        self.scaler.scale(torch.zeros((), device=device))

    def unscale(self, optimizer: Optimizer) -> None:
        """Divide an optimizer's gradients by the scale, once in each round of steps."""
        if optimizer not in self._unscaled and has_gradients(optimizer):
            self.scaler.unscale_(optimizer)
            self._unscaled.add(optimizer)

    def unscale_owners(self, parameters: list[torch.Tensor]) -> None:
        """`unscale` the optimizers that step any of these parameters."""
        left = {parameter for parameter in parameters if parameter.grad is not None}
        wanted = set(left)
        for optimizer in list(self._optimizers):
            own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            if own & wanted:
                self.unscale(optimizer)
                left -= own
        if left:
            warn(
                f"{len(left)} of the clipped parameters are in no prepared optimizer, so their fp16 gradients are "
                "still scaled. Clip only what is optimized, or freeze the rest.",
                TrainingWarning,
            )

    def step(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> bool:
        """Step unless the gradients overflowed. Returns whether they did."""
        self.add(optimizer)
        if not has_gradients(optimizer):
            optimizer.step(*args, **kwargs)
            return False
        if not torch_private.has_scaled(self.scaler):
            raise ConfigurationError(
                "With mixed_precision='fp16' the loss must be scaled. Call accelerator.backward(loss), not "
                "loss.backward()."
            )
        self.scaler.step(optimizer, *args, **kwargs)
        skipped = torch_private.found_overflow(self.scaler, optimizer)
        self._unscaled.add(optimizer)
        self.finish(optimizer)
        return skipped

    def finish(self, optimizer: Optimizer) -> None:
        """The optimizer has used its gradients, or has dropped them."""
        if optimizer in self._unscaled:
            self._finished.add(optimizer)
            if all(other in self._finished or not has_gradients(other) for other in self._optimizers):
                self.settle()

    def settle(self) -> None:
        """Update the scale if a round of steps is over."""
        if self._finished or any(not has_gradients(optimizer) for optimizer in self._unscaled):
            self.scaler.update()
            self._unscaled.clear()
            self._finished.clear()


def has_gradients(optimizer: Optimizer) -> bool:
    """Whether any of an optimizer's parameters has a gradient."""
    return any(parameter.grad is not None for group in optimizer.param_groups for parameter in group["params"])
