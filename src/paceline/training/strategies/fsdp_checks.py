"""Whether the ranks ran the same parts of a sharded model. Each check is one all-reduce, whose size is the model's own.

FSDP pairs up the ranks' tensors by their order. If ranks run different units of one size, it mixes up their weights and
gradients without an error. Every rank of `group` must make each call, and all raise or none does.
"""

from collections.abc import Collection

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from paceline.core.errors import DataError
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime

_DIGEST_BYTES = 8
_MIXED_UP = (
    "The processes ran different parts of a sharded model, so its weights and gradients are mixed up. Take the same "
    "path on each, or wrap only modules that all of them run."
)


def check_same_units(group: Runtime, units_run: int) -> None:
    """Raise unless all ranks have this 64-bit digest of the units that they ran."""
    smallest, largest = _extremes(group, _bytes_of(units_run))
    if not np.array_equal(smallest, largest):
        raise DataError(_MIXED_UP)


def used_on_any_rank(group: Runtime, units_run: int, used: Collection[int], count: int, may_differ: bool) -> set[int]:
    """The numbers of the parameters, out of `count`, that some rank's backward pass has reached.

    It raises as `check_same_units` does and, unless they `may_differ`, if the ranks have `used` different parameters.
    """
    flags = np.zeros(count, np.uint8)
    flags[list(used)] = 1
    smallest, largest = _extremes(group, np.concatenate([_bytes_of(units_run), flags]))
    if not np.array_equal(smallest[:_DIGEST_BYTES], largest[:_DIGEST_BYTES]):
        raise DataError(_MIXED_UP)
    if not (may_differ or np.array_equal(smallest, largest)):
        raise DataError(f"{_MIXED_UP} From torch 2.13 on, they may use different weights inside one wrapped module.")
    return set(np.flatnonzero(largest[_DIGEST_BYTES:]).tolist())


def _bytes_of(digest: int) -> NDArray[np.uint8]:
    return np.array([digest], np.int64).view(np.uint8)


def _extremes(group: Runtime, own: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Each byte's least and greatest value on any rank. The least is the complement of the greatest complement."""
    both = np.stack([own, ~own])
    if group.size > 1:
        with watchdog.waiting():
            dist.all_reduce(torch.from_numpy(both), dist.ReduceOp.MAX, group.host_group())
    return ~both[1], both[0]
