"""A prepared optimizer's state and record at each update. From one step to the next, most of that keeps its form."""

from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from paceline.checkpoint import optimizer_record
from paceline.checkpoint.components.optimizers import has_plain_state, whole_state
from paceline.checkpoint.failure.keeper import Prepickled, Unchanging, are_same
from paceline.training.optimizer import PreparedOptimizer, parameters_of


class OptimizerStates:
    """For as long as `is_current`. `named` has the models' parameters."""

    def __init__(self, prepared: PreparedOptimizer, named: dict[str, Parameter]) -> None:
        self._prepared = prepared
        self._named = named
        self._members = self._present_members()
        self._lasting_record = Unchanging(optimizer_record.of_parameters(prepared, named))
        self._entries: Prepickled | None = None
        self._numbers: list[Any] = []
        is_all_tensors = all(isinstance(member, Tensor | None) for member in self._members)
        if has_plain_state(prepared.optimizer) and is_all_tensors:
            state = prepared.optimizer.state_dict()
            self._entries = Prepickled(state["state"])
            self._numbers = [group["params"] for group in state["param_groups"]]

    def is_current(self, prepared: PreparedOptimizer, named: dict[str, Parameter]) -> bool:
        """Whether the optimizer has the same parameters, and the same objects in its state."""
        is_same = prepared is self._prepared and named is self._named
        return is_same and are_same(self._members, self._present_members())

    def state(self) -> dict[str, Any]:
        """As `whole_state` gives it, once it has been kept."""
        if self._entries is None:
            return whole_state(self._prepared)
        pairs = zip(self._prepared.optimizer.param_groups, self._numbers, strict=True)
        groups = [group | {"params": numbers} for group, numbers in pairs]
        return {"outer": {"state": self._entries, "param_groups": groups}, "inner": {}}

    def record(self) -> list[Any]:
        """The two halves of what `optimizer_record.of` gives."""
        return [self._lasting_record, optimizer_record.of_options(self._prepared)]

    def _present_members(self) -> list[Any]:
        optimizer = self._prepared.optimizer
        entries = optimizer.state.values() if has_plain_state(optimizer) else ()
        return [*parameters_of(optimizer), *chain.from_iterable(map(dict.values, entries))]
