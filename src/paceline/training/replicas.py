"""Checking that the ranks' copies of the trained weights are still equal.

Each parameter is summed up in two numbers: a fixed random projection, and the scale of that. So one pass over the
weights finds a drift in any direction, and ranks that merely round apart, as different hardware does, pass.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from paceline.config import environment
from paceline.core import dtensor, ties
from paceline.core.errors import ReplicaError
from paceline.distributed import objects
from paceline.distributed.process import Runtime

Summary = dict[str, list[float]]

_COLUMNS = 1021  # A prime, so that no layer's rows fall onto each other.
_TOLERANCE = 1e-5


def is_checked() -> bool:
    """Whether the user has left the check on."""
    return environment.switch(environment.CHECK_REPLICAS, default=True)


@torch.no_grad()
def summary(parameters: dict[str, Parameter]) -> Summary:
    """The two numbers of each parameter that has plain values."""
    plain = {name: one for name, one in parameters.items() if _has_plain_values(one)}
    if not plain:
        return {}
    device = next(iter(plain.values())).device
    folded = torch.zeros(len(plain), _COLUMNS, dtype=torch.float32, device=device)
    for row, parameter in zip(folded, plain.values(), strict=True):
        values = (torch.view_as_real(parameter) if parameter.is_complex() else parameter).reshape(-1)
        rest = len(values) % _COLUMNS
        row[:rest] = values[:rest]
        if len(values) > rest:
            row += values[rest:].view(-1, _COLUMNS).sum(0, dtype=torch.float32).to(device)
    columns = folded.cpu().double()
    numbers = torch.stack([(columns * _direction()).sum(1), columns.norm(dim=1)], dim=1)
    return dict(zip(plain, numbers.tolist(), strict=True))


def first_drifted(own: Summary, mains: Summary) -> str | None:
    """The name of a parameter that is not the main rank's."""
    for name, (projection, scale) in own.items():
        if name not in mains:
            continue
        other = mains[name][0]
        if math.isfinite(projection) != math.isfinite(other) or abs(projection - other) > _TOLERANCE * scale:
            return name
    return None


class ReplicaCheck:
    """Compares in the first four backward passes that the ranks make together, and then in the 8th, the 16th and so on.

    It counts those passes and not the updates, because a rank that skips an update is just what it is to find.
    """

    def __init__(self, group: Runtime) -> None:
        self._group = group
        self._passes = 0
        self._own: Summary | None = None

    def restart(self) -> None:
        """Count from the start, because other parameters are trained now."""
        self._passes = 0

    def note_pass(self, parameters: Callable[[], dict[str, Parameter]]) -> None:
        """A backward pass begins. An update's first has the weights to compare: SAM moves them apart for its second."""
        if self._own is None and self._is_due():
            self._own = summary(parameters())

    def note_joint_pass(self) -> None:
        """Every rank calls this. If the replicas have drifted, it raises on all."""
        is_due = self._is_due()
        own = self._own or {}
        self._own = None
        self._passes += 1
        if not is_due:
            return
        drifted = objects.exchange(self._group, first_drifted(own, objects.share(self._group, own)))
        for rank, name in enumerate(drifted):
            if name is not None:
                raise drift_error(name, rank)

    def _is_due(self) -> bool:
        number = self._passes + 1
        return (number <= 4 or number.bit_count() == 1) and self._group.size > 1 and is_checked()


def drift_error(name: str, rank: int) -> ReplicaError:
    """The error for a name out of `Prepared.named_parameters()`."""
    model, _, parameter = name.partition(".")
    return ReplicaError(
        f"The replicas have drifted: {parameter} of model {model} differs between processes 0 and {rank}, so they "
        "train different models. Likely causes: only some processes called optimizer.step() or scheduler.step(), "
        "loaded weights or changed them; the parameter was created, or its whole model unfrozen, after prepare() with "
        "another seed on each process; the update draws random numbers; or the gradients were not averaged, because "
        "the last backward pass before a step ran under no_sync(), or was loss.backward() and not "
        f"accelerator.backward(loss). If they are meant to differ, set {environment.CHECK_REPLICAS}=0."
    )


def _has_plain_values(parameter: Parameter) -> bool:
    return not (is_lazy(parameter) or dtensor.is_sharded(parameter) or parameter.is_meta) and ties.is_plain(parameter)


@cache
def _direction() -> torch.Tensor:
    return torch.randn(_COLUMNS, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
