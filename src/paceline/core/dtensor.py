"""Tensors that are spread over the ranks. torch's package for them is slow to import, so this does not import it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from paceline.core.errors import UnsupportedError

Runs = list[list[int]]
"""The start and the stop of each stretch that a rank holds along one dimension."""


def is_sharded(value: Any) -> bool:
    """Whether this is a DTensor. None can exist before its module is imported."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """What this rank holds, not copied."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def summed(tensor: Any) -> Any:
    """The tensor without pending sums over ranks. Resolving those takes all of them."""
    if not is_sharded(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.redistribute(placements=placements)


def count(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    parts = 1
    for dimension, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
        parts *= tensor.device_mesh.size(dimension) if hasattr(placement, "dim") else 1
    return parts


class ShardLocator:
    """Finds which indices a rank holds, by having torch split a row of them in the same way."""

    def __init__(self) -> None:
        self._known: dict[Any, Runs] = {}

    def of(self, tensor: Any) -> list[Runs]:
        """The indices of a DTensor that this rank holds, along each dimension."""
        runs = self.runs(tensor.shape, tensor.device_mesh, tensor.placements)
        if local(tensor).numel() and extent(runs) != list(local(tensor).shape):
            raise UnsupportedError(
                f"Paceline cannot tell which part of a tensor of shape {tuple(tensor.shape)} with the placements "
                f"{tensor.placements} this process holds. Use sizes that the tensor-parallel size divides."
            )
        return runs

    def runs(self, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> list[Runs]:
        """The same for a tensor of this shape that would be placed so."""
        from torch.distributed.tensor import Replicate, distribute_tensor

        found = []
        for dimension, size in enumerate(shape):
            cuts = tuple(cut if cuts_along(cut, len(shape)) == dimension else Replicate() for cut in placements)
            key = size, dimension, len(shape), mesh, cuts
            if key not in self._known:
                row = torch.arange(size).view([-1 if other == dimension else 1 for other in range(len(shape))])
                held = distribute_tensor(row, mesh, cuts, src_data_rank=None).to_local().flatten().cpu()
                stretches = held.tensor_split((held.diff() != 1).nonzero().flatten() + 1)
                self._known[key] = [[int(run[0]), int(run[-1]) + 1] for run in stretches if len(run)]
            found.append(self._known[key])
        return found


def cuts_along(placement: Any, dimensions: int) -> int | None:
    """The dimension that a placement cuts, if it cuts one."""
    return placement.dim % dimensions if hasattr(placement, "dim") else None


def extent(runs: Sequence[Runs]) -> list[int]:
    """The shape of the part that these runs describe."""
    return [sum(stop - start for start, stop in along) for along in runs]
