"""The curves of DeepSpeed's schedulers, as schedulers of torch's. The arguments are the keys of a config.

`last_epoch` counts the updates that are done. DeepSpeed's warm-ups are one update behind that: the first two both have
the lowest rate.
"""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.core.errors import ConfigurationError

PerGroup = float | list[float]


class _Warmup(LRScheduler):
    """Each group's rate is a share of the way from its lowest one to its `base_lrs`."""

    def __init__(self, optimizer: Optimizer, lowest: PerGroup, highest: PerGroup | None, steps: int, kind: str) -> None:
        self.min_lrs = _for_each_group(optimizer, "warmup_min_lr", lowest)
        self.warmup_num_steps = max(steps, 2)
        self.warmup_type = kind
        if highest is not None:
            _start_from(optimizer, _for_each_group(optimizer, "warmup_max_lr", highest))
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        position = self.last_epoch - 1
        if position < 0:
            share = 0.0
        elif position < self.warmup_num_steps:
            share = self._rising(position)
        else:
            share = self._after_warmup(position - self.warmup_num_steps)
        return [low + (high - low) * share for low, high in zip(self.min_lrs, self.base_lrs, strict=True)]

    def _rising(self, position: int) -> float:
        if self.warmup_type == "linear":
            return position / self.warmup_num_steps
        return math.log(position + 1, self.warmup_num_steps)

    def _after_warmup(self, steps: int) -> float:
        return 1.0


class WarmupLR(_Warmup):
    """Rises, and then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
    ) -> None:
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)


class WarmupDecayLR(_Warmup):
    """Rises, and then falls in a line to `warmup_min_lr`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
    ) -> None:
        self.total_num_steps = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)

    def _after_warmup(self, steps: int) -> float:
        length = self.total_num_steps - self.warmup_num_steps
        return max(length - steps, 0) / max(length, 1)


class WarmupCosineLR(_Warmup):
    """Rises to the optimizer's own rates, and then falls along a cosine."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type)

    def _rising(self, position: int) -> float:
        return _between(self.warmup_min_ratio, 1.0, super()._rising(position))

    def _after_warmup(self, steps: int) -> float:
        length = max(self.total_num_steps - self.warmup_num_steps, 1)
        angle = math.pi * min((steps + 1) / length, 1.0)
        return _between(self.cos_min_ratio, 1.0, (1 + math.cos(angle)) / 2)


class LRRangeTest(LRScheduler):
    """Rises without end, in a line or in stairs."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
    ) -> None:
        self.step_size = lr_range_test_step_size
        self.step_rate = lr_range_test_step_rate
        self.staircase = lr_range_test_staircase
        _start_from(optimizer, _for_each_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr))
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        intervals = self.last_epoch // self.step_size if self.staircase else self.last_epoch / self.step_size
        return [lowest * (1 + self.step_rate * intervals) for lowest in self.base_lrs]


class OneCycle(LRScheduler):
    """Rises, falls back and then decays, while Adam's first beta does the opposite. It sets the second to 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
    ) -> None:
        self.max_lrs = _for_each_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self.min_moms = _for_each_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self.max_moms = _for_each_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self.steps_up = cycle_first_step_size
        self.steps_down = cycle_second_step_size or cycle_first_step_size
        self.stairs_up = cycle_first_stair_count
        self.stairs_down = cycle_first_stair_count if cycle_second_stair_count is None else cycle_second_stair_count
        self.decay_step_size = decay_step_size
        self.decay_lr_rate = decay_lr_rate
        self.decay_mom_rate = decay_mom_rate
        self.cycles_momentum = cycle_momentum and "betas" in optimizer.defaults
        _start_from(optimizer, _for_each_group(optimizer, "cycle_min_lr", cycle_min_lr))
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        decay = 1 + self.decay_lr_rate * self._decay_intervals()
        bounds = zip(self.base_lrs, self.max_lrs, strict=True)
        return [_between(float(lowest), highest, self._height()) / decay for lowest, highest in bounds]

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        if not self.cycles_momentum:
            return
        growth = 1 + self.decay_mom_rate * self._decay_intervals()
        for group, lowest, highest in zip(self.optimizer.param_groups, self.min_moms, self.max_moms, strict=True):
            momentum = _between(highest, lowest, self._height()) * growth if self.last_epoch else lowest
            group["betas"] = (momentum, 0.99)

    def _height(self) -> float:
        """From 0 at both ends of the cycle to 1 at its top."""
        if self.last_epoch <= self.steps_up:
            return _in_stairs(self.last_epoch, self.steps_up, self.stairs_up)
        left = max(self.steps_up + self.steps_down - self.last_epoch, 0)
        return _in_stairs(left, self.steps_down, self.stairs_down)

    def _decay_intervals(self) -> float:
        after_cycle = max(self.last_epoch - self.steps_up - self.steps_down, 0)
        return after_cycle / self.decay_step_size if self.decay_step_size else 0.0


BY_TYPE: dict[str, type[LRScheduler]] = {
    kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)
}


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share


def _in_stairs(steps: int, length: int, stairs: int) -> float:
    return steps * stairs // length / stairs if stairs else steps / length


def _for_each_group(optimizer: Optimizer, key: str, value: PerGroup) -> list[float]:
    groups = len(optimizer.param_groups)
    if not isinstance(value, list):
        return [value] * groups
    if len(value) != groups:
        raise ConfigurationError(
            f"The DeepSpeed config's {key} has {len(value)} values, but the optimizer has {groups} groups of "
            "parameters. Give one number, or one for each group."
        )
    return list(value)


def _start_from(optimizer: Optimizer, rates: list[float]) -> None:
    """torch takes a schedule's `base_lrs` from here."""
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["initial_lr"] = rate
