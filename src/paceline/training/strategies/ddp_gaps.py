"""The gradients of a model under DDP that DDP does not average.

It knows only the parameters that were trained when it was built, and only the backward passes that follow its own
`forward`. So it misses a layer that is unfrozen later, and a loss that comes from a method of the unwrapped model.
"""

from collections.abc import Sequence
from typing import Any

from torch.nn import Parameter

from paceline.core import torch_private


class Gaps:
    """Follows one `Replicated` through the backward passes."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper
        self.has_synced = False
        """DDP has averaged in the last backward pass."""
        self._owes = False
        """An earlier micro-batch of this window has left gradients that DDP may never average."""
        self._marks: list[Any] | None = None
        self.look_again()

    def look_again(self) -> None:
        """Take note of parameters that the model has gained."""
        ignored = self.wrapper.parameters_to_ignore
        self._all = [parameter for name, parameter in self.wrapper.module.named_parameters() if name not in ignored]
        self._outside = [parameter for parameter in self._all if id(parameter) not in self.wrapper.known_parameters]

    def before_backward(self, is_only_model: bool) -> None:
        """Remember the gradients, unless the pass is sure to be this model's."""
        self._marks = None if is_only_model and self.wrapper.has_run else self._present_marks()

    def after_backward(self, ends_window: bool) -> list[Parameter]:
        """The parameters whose gradients must be averaged now."""
        wrapper = self.wrapper
        is_reached = self._marks is None or self._marks != self._present_marks()
        has_run = wrapper.has_run and is_reached
        self.has_synced = has_run and wrapper.has_run_synced
        if is_reached:
            wrapper.has_run = False
        unfrozen = _trained(self._outside) if is_reached else []
        self._owes = (self._owes and not self.has_synced) or (is_reached and not has_run)
        self._owes = self._owes or (bool(unfrozen) and not self.has_synced)
        if not (ends_window and wrapper.require_backward_grad_sync):
            return []
        owed = _trained(self._all) if self._owes else unfrozen
        self._owes = False
        return owed

    def _present_marks(self) -> list[Any]:
        gradients = (parameter.grad for parameter in self._all)
        return [gradient is not None and (id(gradient), torch_private.version(gradient)) for gradient in gradients]


def _trained(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [parameter for parameter in parameters if parameter.requires_grad]
