"""The weighted mean of an update's gradients, with no look-ahead."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Parameter

from paceline.core.errors import ConfigurationError
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.loop.state import Loop

Parameters = Callable[[], Iterable[Parameter]]

_STORED_KEYS = ("estimate", "total", "turn", "weight", "factor", "spans_micro_batches")


@dataclass
class WeightedMean:
    """Early micro-batches are divided by an estimate of the total weight, which the last one corrects."""

    estimate: float | None = None
    """The same on all ranks, in case they average gradients inside the window. It keeps fp16 gradients in range."""
    total: float = 0.0
    turn: int = -1
    """Identifies the micro-batch that `weight` and `factor` belong to."""
    weight: float = 0.0
    factor: float = 0.0
    spans_micro_batches: bool = False

    @property
    def is_open(self) -> bool:
        """Whether a window has weights that no update has used yet."""
        return self.estimate is not None or self.total > 0

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {key: getattr(self, key) for key in _STORED_KEYS}

    @staticmethod
    def from_state(state: dict[str, Any]) -> "WeightedMean":
        """The mean that `state` describes. Its micro-batch is over."""
        return WeightedMean(**{**state, "turn": -1})

    def next_factor(
        self, weight: float, loop: Loop, group: Runtime, parameters: Parameters, ranks: Sequence[int] | None
    ) -> float:
        """What to multiply this loss by, so that DDP's mean over `group` ends as the weighted mean."""
        if loop.accumulating and self.turn == loop.turns and self.spans_micro_batches:
            if weight != self.weight:
                raise ConfigurationError(
                    f"backward was given weight={self.weight:g} and then {weight:g} for one micro-batch, and an "
                    "update has one total weight. Pass the same weight, or add the losses and call it once."
                )
            return self.factor
        self.turn = loop.turns
        self.weight = weight
        self.spans_micro_batches = (
            loop.backwards_at_window < loop.backwards_at_entry or self.estimate is not None or not loop.sync_gradients
        )
        self.total += weight
        if not loop.sync_gradients:
            if self.estimate is None:
                self.estimate = math.fsum(objects.exchange(group, weight, ranks)) * loop.num_steps or None
            self.factor = weight * group.size / self.estimate if self.estimate else 0.0
            return self.factor
        total = math.fsum(objects.exchange(group, self.total, ranks)) or 1.0
        if self.estimate is not None and self.estimate != total:
            _scale_gradients(parameters(), self.estimate / total)
        self.estimate = None
        self.total = 0.0
        self.factor = weight * group.size / total
        return self.factor


def checked(weight: Any) -> float:
    """A user's `weight=` as a number."""
    single = isinstance(weight, torch.Tensor) and weight.numel() == 1
    number = float(weight.detach()) if single else weight
    if not hasattr(number, "__float__") or isinstance(number, torch.Tensor) or not 0 <= float(number) < math.inf:
        raise ConfigurationError(f"weight={weight!r} is not valid. Use one finite number of at least 0.")
    return float(number)


def _scale_gradients(parameters: Iterable[Parameter], factor: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.detach().mul_(factor)


@contextmanager
def gradients_discarded(parameters: Iterable[Parameter]) -> Iterator[None]:
    """A backward pass inside adds zeros. Multiplying by 0 would not do: a mean over no tokens is NaN."""
    hooks = [parameter.register_hook(torch.zeros_like) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
