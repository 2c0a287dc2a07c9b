"""The ranks' comparison of what they ran finds each difference, in a message whose size is not the job's."""

import pytest
import ranks
import torch.distributed as dist

from paceline import DataError
from paceline.distributed.process import Runtime
from paceline.training.strategies import fsdp_checks


def test_any_difference_raises_on_every_rank_and_each_check_is_one_small_all_reduce():
    def work():
        world = Runtime().start()
        sizes = []
        all_reduce = dist.all_reduce
        dist.all_reduce = lambda tensor, *options: sizes.append(tensor.nbytes) or all_reduce(tensor, *options)
        dist.all_gather = None
        fsdp_checks.check_same_units(world, -(2**63))
        assert fsdp_checks.used_on_any_rank(world, 7, {world.rank, 4}, 6, may_differ=True) == {0, 1, 2, 4}
        assert fsdp_checks.used_on_any_rank(world, 7, set(), 6, may_differ=False) == set()
        assert sizes == [16, 28, 28]
        for odd_rank, bit in [(0, 0), (1, 31), (2, 62)]:
            digest = -5 ^ (world.rank == odd_rank) << bit
            with pytest.raises(DataError, match="different parts"):
                fsdp_checks.check_same_units(world, digest)
            with pytest.raises(DataError, match="different parts"):
                fsdp_checks.used_on_any_rank(world, digest, {1}, 6, may_differ=True)
            with pytest.raises(DataError, match="different parts"):
                fsdp_checks.used_on_any_rank(world, 7, {1, 5} if world.rank == odd_rank else {1}, 6, may_differ=False)

    ranks.run(3, work)
