"""A job's processes as a grid: replicas, the shards of each, and the ranks that split each layer."""

import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from paceline.core import seeds
from paceline.core.config import InitProcessGroupKwargs
from paceline.runtime import messages
from paceline.runtime.process import Runtime, placement

# Like the process group itself, its subgroups belong to the process.
_subgroups: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


class Team(Runtime):
    """Some of a job's ranks, which `rank` and `size` then refer to.

    The job is cut into rows of `width` neighbours, which split the layers and share a batch. A team is a row or,
    `across` the rows, the ranks that have one place in theirs.
    """

    def __init__(self, cpu: bool, options: InitProcessGroupKwargs, width: int, across: bool) -> None:
        super().__init__(cpu, options)
        self.width, self._across, self._world = width, across, Runtime(cpu, options)
        row, place = divmod(self.rank, width)
        self.rank, self.size, self._number = (row, self.size // width, place) if across else (place, width, row)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self.cpu, self.options)  # No copy has the split models that made the ranks share a batch.

    def start(self) -> "Team":
        self.host_group()
        self.group_for(torch.empty(0, device=self.device))
        return self

    def host_group(self) -> Any:
        return self._subgroup("gloo")

    def group_for(self, tensor: torch.Tensor) -> Any:
        return self._subgroup("gloo" if tensor.is_cpu else str(dist.get_backend()))

    def store(self, prefix: str) -> Any:
        return self._world.store(f"{'column' if self._across else 'row'} {self._number}/{prefix}")

    @cached_property
    def row(self) -> "Team":
        return Team(self.cpu, self.options, self.width, across=False)

    def _subgroup(self, backend: str) -> Any:
        known, key = _subgroups.setdefault(dist.group.WORLD, {}), (self.width, self._across, backend)
        if key not in known:
            table = torch.arange(self._world.size).view(-1, self.width)
            teams = (table.T if self._across else table).tolist()
            known[key] = dist.new_subgroups_by_enumeration(teams, self.options.timeout, backend)[0]
        return known[key]


@dataclass(frozen=True)
class Grid:
    world: Runtime
    replicate: int
    shard: int
    tensor: int

    def __reduce__(self) -> tuple[Any, ...]:
        return flat, (self.world,)

    @property
    def shape(self) -> list[int]:
        return [self.replicate, self.shard, self.tensor]

    @property
    def splits_models(self) -> bool:
        return self.shard * self.tensor > 1

    @cached_property
    def data(self) -> Runtime:
        """The ranks among which the data is divided."""
        if self.tensor == 1:
            return self.world
        team = Team(self.world.cpu, self.world.options, self.tensor, across=True).start()
        team.row.start()
        return team

    @property
    def mesh(self) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        known, key = _subgroups.setdefault(dist.group.WORLD, {}), (self.world.device.type, *self.shape)
        if key not in known:
            sizes = {"dp_replicate": self.replicate, "dp_shard": self.shard, "tp": self.tensor}
            sizes = {name: size for name, size in sizes.items() if size > 1 or name == "dp_shard"}
            known[key] = init_device_mesh(self.world.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        return known[key]


def flat(world: Runtime) -> Grid:
    return Grid(world, world.size, 1, 1)


def row_of(runtime: Runtime) -> Team | None:
    """The ranks that must have the same batch and the same random numbers as this one, if there are others."""
    return runtime.row if isinstance(runtime, Team) else None


def level_generators(runtime: Runtime) -> None:
    """Ranks that split a layer must draw the same dropout for what they all compute."""
    if (row := row_of(runtime)) is not None:
        state = seeds.capture(row.device) if row.rank == 0 else {}
        seeds.restore(messages.share(row, state), row.device)


def data_rank() -> int:
    """This process's rank among those that get different data, as far as the job has been arranged."""
    known = _subgroups.get(dist.group.WORLD, {}) if dist.is_initialized() else {}
    return placement().rank // next((key[0] for key in reversed(known) if isinstance(key[0], int)), 1)
