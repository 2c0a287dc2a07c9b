"""The script's own values that checkpoints hold."""

import copy
from types import SimpleNamespace
from typing import Any

import torch

from paceline.core import nested, pickling


@pickling.pickled("namespace")
class Variables:
    """What is behind `Accelerator.variables`."""

    def __init__(self) -> None:
        self.namespace = SimpleNamespace()

    def declare(self, initial: dict[str, Any]) -> SimpleNamespace:
        """Add names. One that has a value keeps it."""
        for name, value in initial.items():
            if name not in vars(self.namespace):
                setattr(self.namespace, name, value)
        return self.namespace

    def state(self) -> dict[str, Any]:
        """The values themselves, and no copies."""
        return dict(vars(self.namespace))

    def load(self, state: dict[str, Any]) -> None:
        """Take copies of these values, so that they can be loaded once more. Other names keep theirs."""
        vars(self.namespace).update(copy.deepcopy(state))


def on_device(state: dict[str, Any]) -> dict[str, list[bool]]:
    """For each variable with a tensor that is not on the CPU: which of its tensors, in order, are not."""
    places = {name: [not tensor.is_cpu for tensor in nested.tensors(value)] for name, value in state.items()}
    return {name: flags for name, flags in places.items() if any(flags)}


def placed(state: dict[str, Any], places: dict[str, list[bool]], device: torch.device) -> dict[str, Any]:
    """Loaded values, with those tensors on `device` that `on_device` had found there."""
    result = dict(state)
    for name, flags in places.items():
        pairs = zip(nested.tensors(state[name]), flags, strict=True)
        moved = [tensor.to(device) if was_on_device else tensor for tensor, was_on_device in pairs]
        result[name] = nested.with_tensors(state[name], moved)
    return result
