"""Which ranks belong together, and for what.

The ranks form an array with named axes, in which the last axis changes fastest. The group for a purpose is this rank
with those that differ from it only along that purpose's axes. A new kind of parallelism is a new axis, and its entries
in `_PURPOSES`.
"""

import math
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paceline.core import rng
from paceline.distributed import objects
from paceline.distributed.process import Runtime, placement, starting_gloo

_PURPOSES = {
    "data": ("dp_replicate", "dp_shard"),
    "loss": ("dp_replicate", "dp_shard", "cp"),
    "batch": ("cp", "tp"),
    "rng": ("cp", "tp"),
    "sequence": ("cp",),
}

# Like the process group itself, what is derived from it belongs to the process, and goes when it does.
_derived: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Group(Runtime):
    """Some of a job's ranks. `rank` and `size` refer to those, so whatever takes a `Runtime` works among them."""

    def __init__(self, world: Runtime, axes: dict[str, int], along: Sequence[str]) -> None:
        vars(self).update(vars(world))
        self._world = world
        self._name = " ".join([*along, "of", *map(str, axes.values())])
        self._all_groups = _groups_along(axes, along)
        self._number, self.rank = map(int, np.argwhere(self._all_groups == world.rank)[0])
        self.size = self._all_groups.shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._world.__reduce__()  # No copy has the split models that set these ranks apart.

    def start(self) -> "Group":
        """Make the process groups. Every rank of the job must call this, in the same order for all groups."""
        self.host_group()
        self.group_for(torch.empty(0, device=self.device))
        return self

    def host_group(self) -> Any:
        return self._process_group("gloo")

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self._process_group("gloo" if tensor.is_cpu else str(dist.get_backend()))

    def store(self, prefix: str) -> Any:
        return self._world.store(f"{self._name} {self._number}/{prefix}")

    def _process_group(self, backend: str) -> Any:
        # A `DeviceMesh` has groups for the device's back end alone, and Paceline's messages need the host's too.
        known = _derived.setdefault(dist.group.WORLD, {})
        key = self._name, backend
        if key not in known:
            timeout = self.options.timeout or timedelta(seconds=self._world.timeout)
            with starting_gloo(self.size):
                known[key] = dist.new_subgroups_by_enumeration(self._all_groups.tolist(), timeout, backend)[0]
        return known[key]


class Topology:
    """A job's ranks along the axes `dp_replicate`, `dp_shard`, `cp` and `tp`.

    Making one with `cp` or `tp` is a collective call. With `shards_over_cp`, the ranks that split a sequence also share
    the weights' shards, as they always do if `dp_shard` is above 1. Otherwise they are replicas.
    """

    def __init__(
        self, world: Runtime, dp_replicate: int, dp_shard: int, tp: int, cp: int = 1, shards_over_cp: bool = False
    ) -> None:
        self.world = world
        self.axes = {"dp_replicate": dp_replicate, "dp_shard": dp_shard, "cp": cp, "tp": tp}
        self._shards = dp_shard * cp if shards_over_cp or dp_shard > 1 else 1
        self.data = self._group("data")
        """Ranks that get different batches."""
        self.loss = self._group("loss")
        """Ranks over which losses and gradients are averaged."""
        self.batch = self._group("batch")
        """Ranks that must get the same batch."""
        self.rng = self._group("rng")
        """Ranks that must draw the same random numbers."""
        # Not the job's own group, even if it has all ranks: DDP's calls in that come at times that may differ by rank.
        self.sequence = self._started(Group(world, self.axes, _PURPOSES["sequence"]))
        """Ranks that each have one stretch of a batch's sequences."""

    def __reduce__(self) -> tuple[Any, ...]:
        return flat, (self.world,)

    @property
    def grid(self) -> list[int]:
        """The sizes as a manifest stores them. The third is the ranks that share a batch."""
        sizes = [self.axes["dp_replicate"], self.axes["dp_shard"], self.batch.size]
        return sizes if self.sequence.size == 1 else [*sizes, self.sequence.size, self._shards]

    @property
    def splits_models(self) -> bool:
        """Whether a rank holds only a part of each trained model."""
        return self._shards * self.axes["tp"] > 1

    @property
    def mesh(self) -> Any:
        """torch's `DeviceMesh`, with `dp_shard` and the axes that are longer than 1."""
        return self._mesh_of(self.axes)

    @property
    def weight_mesh(self) -> Any:
        """The mesh on which weights lie. In it, `cp` is a part of `dp_shard` or of `dp_replicate`."""
        replicas = self.loss.size // self._shards
        return self._mesh_of({"dp_replicate": replicas, "dp_shard": self._shards, "tp": self.axes["tp"]})

    def coordinate(self, axis: str) -> int:
        """This rank's place along an axis."""
        coordinates = np.unravel_index(self.world.rank, tuple(self.axes.values()))
        return int(coordinates[list(self.axes).index(axis)])

    def ranks_with_batches_of(self, data_ranks: Sequence[int]) -> list[int]:
        """The job's ranks that have one of these ranks in their `data` group."""
        return sorted(_groups_along(self.axes, _PURPOSES["data"])[:, list(data_ranks)].flatten().tolist())

    def loss_ranks_of(self, data_ranks: Sequence[int]) -> Sequence[int]:
        """The ranks of the `loss` group that have one of these ranks in their `data` group."""
        stretches = self.sequence.size
        if stretches == 1:
            return data_ranks
        return [rank * stretches + stretch for rank in data_ranks for stretch in range(stretches)]

    def ranks_along(self, axis: str) -> list[int]:
        """The job's ranks that differ from this one at most along this axis."""
        groups: list[list[int]] = _groups_along(self.axes, [axis]).tolist()
        return next(ranks for ranks in groups if self.world.rank in ranks)

    def level_rngs(self) -> None:
        """Give the `rng` group its first rank's generators, so that all draw the same dropout."""
        group = self.rng
        if group.size > 1:
            state = rng.capture(group.device) if group.rank == 0 else {}
            rng.restore(objects.share(group, state), group.device)

    def along(self, *axes: str) -> Runtime:
        """This rank with those that differ from it only along these axes. Every rank must call this."""
        if math.prod(self.axes[axis] for axis in axes) == self.world.size:
            return self.world
        group = Group(self.world, self.axes, axes)
        shares_batches = self.axes["cp"] * self.axes["tp"] > 1  # Then a `data` group of one rank may be asked for.
        return group.start() if shares_batches else self._started(group)

    @staticmethod
    def _started(group: Group) -> Runtime:
        return group.start() if group.size > 1 else group  # A rank that is alone never talks.

    def _mesh_of(self, axes: dict[str, int]) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        known = _derived.setdefault(dist.group.WORLD, {})
        sizes = {name: size for name, size in axes.items() if size > 1 or name == "dp_shard"}
        key = self.world.device.type, *sizes.items()
        if key not in known:
            known[key] = init_device_mesh(self.world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        return known[key]

    def _group(self, purpose: str) -> Runtime:
        return self.along(*_PURPOSES[purpose])


def flat(world: Runtime) -> Topology:
    """Plain data parallelism: each rank has its own batch, and the whole model."""
    return Topology(world, world.size, 1, 1)


def make_newest(topology: Topology) -> None:
    """Make this the topology that `data_rank` goes by."""
    if dist.is_initialized():
        _derived.setdefault(dist.group.WORLD, {})["data rank"] = topology.data.rank


def data_rank() -> int:
    """This rank in the `data` group of the newest `Accelerator`, for functions that are given none."""
    known = _derived.get(dist.group.WORLD, {}) if dist.is_initialized() else {}
    return int(known.get("data rank", placement().rank))


def _groups_along(axes: dict[str, int], along: Sequence[str]) -> Any:
    """The job's ranks, with one row for each group."""
    ranks = np.arange(math.prod(axes.values())).reshape(tuple(axes.values()))
    inner = [list(axes).index(axis) for axis in along]
    moved = np.moveaxis(ranks, inner, range(-len(inner), 0))
    return moved.reshape(-1, math.prod(axes[axis] for axis in along))
