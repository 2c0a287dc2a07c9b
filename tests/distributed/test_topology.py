"""Which ranks belong together, against torch's `DeviceMesh`."""

import pytest
import ranks
import torch.distributed as dist

from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.distributed.topology import Topology


@pytest.mark.parametrize("grid", [(4, 1, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2), (1, 1, 4)])
def test_groups_are_the_rows_and_columns_of_torchs_mesh(grid):
    def work():
        world = Runtime(cpu=True).start()
        topology = Topology(world, *grid)
        mesh = dist.init_device_mesh("cpu", (grid[0] * grid[1], grid[2]), mesh_dim_names=("dp", "tp"))
        wanted = {axis: dist.get_process_group_ranks(mesh.get_group(axis)) for axis in ("dp", "tp")}
        for purpose, axis in {"data": "dp", "loss": "dp", "batch": "tp", "rng": "tp"}.items():
            group = getattr(topology, purpose)
            assert objects.exchange(group, world.rank) == wanted[axis]
            assert wanted[axis][group.rank] == world.rank
        return topology.grid

    assert ranks.run(4, work) == [list(grid)] * 4
