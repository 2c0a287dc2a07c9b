"""Adding up gradients at a unit's inputs in the order that FSDP does, in a run that has a plugin and shards nothing.

FSDP passes a unit's inputs through a node of its own. If a tensor is used twice in the unit and again after it, as an
encoder's output is by a decoder's layers, that node turns `(c + b) + a` into `c + (b + a)`. A run without a plugin
has no units, and keeps the first order. `InputOrder` tells a resume from one kind of run to the other.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import nested, torch_private
from paceline.core.errors import ResumeWarning, warn
from paceline.training.strategies import fsdp_units

_MARK = "_paceline_joins_inputs"


class _Joined(torch.autograd.Function):
    """Changes no value, in either direction."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        setattr(ctx, _MARK, True)
        return inputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


class InputOrder:
    """Whether the nodes at units' inputs change the order of a reproducible run's sums. Checkpoints hold that."""

    def __init__(self) -> None:
        self.is_changed: bool | None = None
        """As the saving run had it, until this one's first backward pass. None if neither has had one."""
        self._has_looked = False

    def expect(self, is_changed: bool | None) -> None:
        """Take over a checkpoint's finding. The next backward pass compares."""
        self.is_changed = is_changed
        self._has_looked = False

    def look(self, loss: Tensor) -> None:
        """Walk one graph, and warn if the saving run's was of the other kind."""
        if self._has_looked:
            return
        saved = self.is_changed
        self.is_changed = _changes_order(loss)
        self._has_looked = True
        if saved not in (None, self.is_changed):
            warn(
                "The run goes on with other last bits than if it had not stopped. This model uses a tensor twice in a "
                "wrapped module and again after it, so the order of its gradients' sums depends on the fsdp_plugin. "
                "Use the saving run's plugin, also on one process, or none if it had none.",
                ResumeWarning,
            )


def _changes_order(loss: Tensor) -> bool:
    users: dict[tuple[Any, int], list[Any]] = defaultdict(list)
    nodes = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for following, output in node.next_functions:
            users[following, output].append(node)
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    place = torch_private.place_in_forward
    return any(
        len(users[join, output]) > 1 and any(place(user) > place(join) for user in users[source])
        for join in nodes
        if hasattr(join, _MARK) or torch_private.is_node_at_unit_inputs(join)
        for output, source in enumerate(join.next_functions)
    )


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
