"""Gradients as flat rows, one for each kind of device and type."""

from collections.abc import Collection
from operator import attrgetter, is_

import torch
from torch import Tensor
from torch.nn import Parameter

from paceline.core import torch_private
from paceline.core.errors import ConfigurationError

_IS_SPARSE = attrgetter("is_sparse")


def check_same_are_trained(now: list[Parameter], before: list[Parameter]) -> None:
    """Raise unless these are the parameters that were trained when the update began."""
    if len(now) != len(before) or not all(map(is_, now, before)):
        raise ConfigurationError(
            "With reproducible=True the trained parameters must stay the same throughout an update. Freeze, "
            "unfreeze or add them between updates, when sync_gradients is true."
        )


class GradientRows:
    """The layout of one update. Each row is padded to a multiple of `ranks`."""

    def __init__(self, parameters: list[Parameter], ranks: int) -> None:
        self.known = parameters
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        kinds: dict[tuple[torch.device, torch.dtype], list[Parameter]] = {}
        for parameter in self.trained:
            kinds.setdefault((parameter.device, parameter.dtype), []).append(parameter)
        self._groups = {f"{device.type} {dtype}": group for (device, dtype), group in kinds.items()}
        if len(self._groups) < len(kinds):
            raise ConfigurationError(
                "reproducible=True cannot train a model that is spread over several GPUs. Use one."
            )
        self._sizes = {name: list(map(Tensor.numel, group)) for name, group in self._groups.items()}
        self._padding = {
            name: self._groups[name][0].new_zeros(-sum(sizes) % ranks) for name, sizes in self._sizes.items()
        }

    def check(self, parameters: list[Parameter]) -> None:
        """Raise unless the same parameters are trained as when the update began."""
        check_same_are_trained([parameter for parameter in parameters if parameter.requires_grad], self.trained)

    def drop_gradients(self) -> None:
        """Set the trained parameters' gradients to None."""
        for parameter in self.trained:
            parameter.grad = None

    def used(self) -> list[int]:
        """The numbers of the parameters that have a gradient."""
        return [number for number, parameter in enumerate(self.trained) if parameter.grad is not None]

    def take(self) -> dict[str, Tensor]:
        """Move the gradients into new rows, with zeros for those that are missing."""
        rows = {}
        for name, group in self._groups.items():
            gradients = [
                torch.zeros_like(parameter) if (gradient := parameter.grad) is None else gradient for parameter in group
            ]
            if any(map(_IS_SPARSE, gradients)):
                raise ConfigurationError("reproducible=True cannot sum sparse gradients. Use sparse=False.")
            row = torch_private.flatten([*gradients, self._padding[name]])
            rows[name] = row.detach() if row.requires_grad else row
        self.drop_gradients()
        return rows

    def shapes(self) -> dict[str, tuple[Tensor, int]]:
        """For each row, a tensor of its kind, and its length."""
        return {name: (padding, sum(self._sizes[name]) + len(padding)) for name, padding in self._padding.items()}

    def give(self, rows: dict[str, Tensor], used: Collection[int]) -> None:
        """Make the rows the gradients of the parameters whose numbers are in `used`."""
        wanted = {id(self.trained[number]) for number in used}
        for name, row in rows.items():
            *parts, _ = row.split_with_sizes([*self._sizes[name], len(self._padding[name])])
            for parameter, part in zip(self._groups[name], parts, strict=True):
                if id(parameter) in wanted:
                    values = part.view_as(parameter)
                    is_alike = parameter.is_contiguous()
                    parameter.grad = values if is_alike else torch.empty_like(parameter).copy_(values)
