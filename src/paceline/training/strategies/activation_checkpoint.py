"""Running FSDP's units again in the backward pass, in place of keeping their activations."""

from typing import Any

import torch
from torch.nn import Module
from torch.utils.checkpoint import checkpoint

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core.errors import ConfigurationError
from paceline.core.forward import ForwardWrapper
from paceline.training.strategies import fsdp_units


class Recomputed(ForwardWrapper):
    """Runs a module's `forward` without keeping its activations."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__
        if not (self.module.training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
        return checkpoint(lambda *given: forward(*given, **kwargs), *map(_without_cache, args), use_reentrant=False)


def apply(model: Module, plugin: FullyShardedDataParallelPlugin) -> None:
    """Recompute the units that the plugin's policy picks."""
    units = fsdp_units.choose(model, plugin._policy_for(model))
    if not units:
        raise ConfigurationError(
            "activation_checkpointing recomputes the wrapped modules, and the policy wraps none of "
            f"{type(model).__name__}. Set transformer_cls_names_to_wrap or min_num_params."
        )
    for unit in units:
        if Recomputed.of(unit) is None:
            Recomputed(unit).install()


def _without_cache(value: Any) -> Any:
    """The second run would append to transformers' cache of keys and values again."""
    bases = type(value).__mro__
    is_cache = any(base.__name__ == "Cache" and base.__module__.startswith("transformers.") for base in bases)
    if is_cache and value.get_seq_length():
        raise ConfigurationError("activation_checkpointing cannot train with past_key_values. Leave out one of them.")
    return None if is_cache else value
