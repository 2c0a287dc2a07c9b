"""Making the optimizer and the scheduler that a DeepSpeed config names."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from paceline.config.deepspeed import translation
from paceline.config.deepspeed.keys import Values
from paceline.config.deepspeed.plugin import HfDeepSpeedConfig
from paceline.core.errors import ConfigurationError
from paceline.training.deepspeed import schedules

T = TypeVar("T")


def optimizer(config: HfDeepSpeedConfig, parameters: Iterable[Any], automatic: Values) -> Optimizer:
    """torch's optimizer with the config's meaning. `automatic` has the values for `"auto"`."""
    found = config._values()
    kind = found["optimizer.type"]
    options = translation.parameters(found, "optimizer", automatic, config.name)
    if kind in ("Adam", "AdamW"):
        is_decoupled = options.pop("adam_w_mode", True) or kind == "AdamW"
        kind = "AdamW" if is_decoupled else "Adam"
        if not options.pop("torch_adam", False):
            options.setdefault("weight_decay", 0.0)  # DeepSpeed's own kernels have this default, and torch has 0.01.
    make: type[Optimizer] = getattr(torch.optim, kind)
    return _made(make, parameters, options, f"{config.name}: optimizer.params")


def scheduler(config: HfDeepSpeedConfig, optimizer: Optimizer, automatic: Values) -> LRScheduler:
    """A scheduler with the config's curve, to be stepped once in each update."""
    found = config._values()
    kind = found["scheduler.type"]
    options = translation.parameters(found, "scheduler", {"warmup_min_lr": 0.0} | automatic, config.name)
    make = schedules.BY_TYPE.get(kind) or getattr(torch.optim.lr_scheduler, kind)
    return _made(make, optimizer, options, f"{config.name}: scheduler.params")


def _made(make: Callable[..., T], first: Any, options: Values, section: str) -> T:
    try:
        inspect.signature(make).bind(first, **options)
    except TypeError as error:
        raise ConfigurationError(f"{section} do not fit {make.__name__}: {error}. Correct them.") from None
    return make(first, **options)
