"""The prepared models' states at each update. `state_dict` and `named_parameters` are too slow to call that often."""

from collections import OrderedDict
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from paceline.checkpoint import model_state
from paceline.checkpoint.failure.keeper import Prepickled, are_same
from paceline.core import dtensor, ties, torch_private
from paceline.training import wrappers
from paceline.training.prepared import Prepared


class ModelTensors:
    """What the models hold, for as long as `is_current`. A state with more than their own tensors is got each time."""

    def __init__(self, prepared: Prepared) -> None:
        self._models = list(prepared.models)
        self._modules: list[Module] = list(map(wrappers.bare, prepared.models))
        parts = [part for module in self._modules for part in module.modules()]
        self._tables = [table for part in parts for table in torch_private.member_tables(part)]
        self._members = self._present_members()
        self.named: dict[str, Parameter] = prepared.named_parameters()
        self.buffers = {id(buffer) for module in self._modules for buffer in module.buffers()}
        """Their ids."""
        self._own = {ties.identity(member): member for member in self._members if isinstance(member, Tensor)}
        states = list(map(self._state_of, self._modules))
        members = set(map(id, self._members))
        are_members = all(id(value) in members for state in states for value in state.values())
        self._states = Prepickled(states) if are_members else None

    def is_current(self, prepared: Prepared) -> bool:
        """Whether the script has not added or replaced a model, a module, a parameter or a buffer."""
        return are_same(self._models, prepared.models) and are_same(self._members, self._present_members())

    def states(self) -> Any:
        """Once it has been kept: each model's state, in which a tied weight is one object."""
        if self._states is not None:
            return self._states
        self._own = {ties.identity(member): member for member in self._members if isinstance(member, Tensor)}
        return list(map(self._state_of, self._modules))

    def _present_members(self) -> list[Any]:
        return list(chain.from_iterable(table.values() for table in self._tables))

    def _state_of(self, module: Module) -> dict[str, Any]:
        state = model_state.plain(module.state_dict())
        with_members = OrderedDict((key, self._member_for(value)) for key, value in state.items())
        vars(with_members)["_metadata"] = getattr(state, "_metadata", None)
        return with_members

    def _member_for(self, value: Any) -> Any:
        """A parameter follows the script's `p.data = ...`, which the tensor in a state does not."""
        member = self._own.get(ties.identity(value), value) if isinstance(value, Tensor) else value
        return member if type(member) in (Tensor, Parameter) or dtensor.is_sharded(member) else value


def detached(state: dict[str, Any]) -> dict[str, Any]:
    """One of `ModelTensors.states`, as the model's `state_dict` would have given it."""
    plain = OrderedDict((key, value.detach() if isinstance(value, Tensor) else value) for key, value in state.items())
    vars(plain)["_metadata"] = vars(state)["_metadata"]
    return plain
