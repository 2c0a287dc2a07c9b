"""Optimizers that are driven by methods of their own in place of `step`, as SAM is by two."""

import inspect
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.core import dtensor, torch_private


def is_one(optimizer: Optimizer, name: str, value: Any) -> bool:
    """Whether an attribute is a public method that torch's base class lacks."""
    is_method = inspect.ismethod(value) and (value.__self__ is optimizer or isinstance(value.__self__, Optimizer))
    return is_method and not (name.startswith("_") or hasattr(Optimizer, name))


class Witness:
    """Tells whether parameters have changed since it was made."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions = self._present_versions()
        # A change through `.data` counts as no version, so the values of one are compared too.
        with_gradients = [parameter for parameter in parameters if parameter.grad is not None]
        self._sample = min(with_gradients, key=torch.Tensor.numel, default=None)
        self._values = None if self._sample is None else dtensor.local(self._sample.detach()).clone()

    def has_seen_change(self) -> bool:
        """Compare."""
        if self._versions != self._present_versions():
            return True
        if self._sample is None or self._values is None:
            return False
        return not torch.equal(self._values, dtensor.local(self._sample.detach()))

    def _present_versions(self) -> list[int]:
        return list(map(torch_private.version, self._parameters))
