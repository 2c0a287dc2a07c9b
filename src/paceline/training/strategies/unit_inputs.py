"""Adding up gradients at a unit's inputs in the order that FSDP does, in a run that has a plugin and shards nothing.

FSDP passes a unit's inputs through a node of its own. If a tensor is used twice in the unit and again after it, as an
encoder's output is by a decoder's layers, that node turns `(c + b) + a` into `c + (b + a)`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import nested
from paceline.training.strategies import fsdp_units

_MARK = "_paceline_joins_inputs"


class _Joined(torch.autograd.Function):
    """Changes no value, in either direction."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def imitate_fsdp(model: Module, plugin: FullyShardedDataParallelPlugin) -> None:
    """Give each module that the plugin would make a unit such a node."""
    for unit in (*fsdp_units.choose(model, plugin._policy_for(model)), model):
        if _MARK not in vars(unit):
            vars(unit)[_MARK] = True
            unit.register_forward_pre_hook(join_inputs, with_kwargs=True)


def join_inputs(_: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The hook. Pickles of a model name it."""
    inputs = [tensor for tensor in nested.tensors((args, kwargs)) if tensor.requires_grad]
    if not (inputs and torch.is_grad_enabled()):
        return None
    joined = iter(_Joined.apply(*inputs))  # type: ignore[no-untyped-call]

    def replaced(value: Any) -> Any:
        if not any(tensor.requires_grad for tensor in nested.tensors(value)):
            return value  # The unit may be meant to change this very container.
        return next(joined) if isinstance(value, Tensor) else nested.map_children(replaced, value)

    return replaced(args), replaced(kwargs)
