"""Who gets which samples: arithmetic that every rank does alike, so that they agree without talking.

A step is one batch for each rank. Where an epoch's last samples do not make a full step, the `filling` that the caller
gives is repeated to make it full, and each batch says how many of its samples are real.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice
from typing import Any, NamedTuple

from paceline.loop.batch_info import RowCounts, Window


class Slot(NamedTuple):
    """One rank's batch, as indices into the dataset."""

    indices: Sequence[Any]
    positions: Sequence[int]
    """Each sample's place in the epoch, which keys its randomness."""
    real: int
    """How many of the samples, from the first on, are not filling."""

    @property
    def row_counts(self) -> RowCounts:
        """Its rows, and how many of them are real."""
        return _row_counts(len(self.indices), self.real)


Deal = list[Slot | None]
"""One step: each rank's batch, or None for a rank that has none."""

_row_counts = lru_cache(1024)(RowCounts)


def deal_samples(samples: Sequence[Any], start: int, ranks: int, size: int, filling: Sequence[Any]) -> Deal:
    """Give rank r the r-th run of `size` samples. A short step is made full with `filling`, if there is any."""
    if ranks == 1 and len(samples) == size:
        return [Slot(samples, range(start, start + size), size)]
    full = _filled(samples, ranks * size, filling)
    positions = range(start, start + len(full))
    deal: Deal = []
    for first in range(0, ranks * size, size):
        end = first + size
        real = max(0, min(size, len(samples) - first))
        deal.append(Slot(full[first:end], positions[first:end], real) if first < len(full) else None)
    return deal


def deal_strided(samples: Sequence[Any], start: int, ranks: int, filling: Sequence[Any]) -> Deal:
    """Give rank r every `ranks`-th sample, filled up to equal counts, as `DistributedSampler` does."""
    full = _filled(samples, ceil_div(len(samples), ranks) * ranks, filling)
    positions = range(start, start + len(full))
    return [Slot(full[rank::ranks], positions[rank::ranks], len(samples[rank::ranks])) for rank in range(ranks)]


def deal_batches(batches: Sequence[Sequence[Any]], start: int, ranks: int, filling: Sequence[Sequence[Any]]) -> Deal:
    """Give rank r the r-th batch. Batches stay whole, because a batch sampler chose their samples to go together."""
    deal: Deal = []
    for rank, batch in enumerate(_filled(batches, ranks, filling)):
        deal.append(Slot(batch, range(start, start + len(batch)), len(batch) if rank < len(batches) else 0))
        start += len(batch)
    return deal + [None] * (ranks - len(deal))


def lay_out_window(size: int, ranks: int, late: bool = False, sharing: int = 1) -> list[Window]:
    """The steps in which the ranks work through an update's micro-batches, each rank a contiguous range of them.

    With `late` the first step has been dealt in turn already, before the loader was known to drive the training.

    Each run of `sharing` ranks pools its ranges, and takes from them in turn. Ranks that shard a model between them get
    each other's gradients in every step, and can add those of neighbouring micro-batches at once.
    """
    dealt = min(size, ranks) if late else 0
    each, extra = divmod(size - dealt, ranks)
    by_rank = []
    for rank in range(ranks):
        leader = rank - rank % sharing
        first = dealt + leader * each + min(leader, extra) + rank % sharing
        count = each + 1 if rank < extra else each
        micro_batches = [rank] if rank < dealt else []
        micro_batches += range(first, first + count * sharing, sharing)
        by_rank.append(micro_batches)
    steps = len(by_rank[0])
    return [
        Window(size, step, step == steps - 1, tuple(own[step] if step < len(own) else None for own in by_rank))
        for step in range(steps)
    ]


def count_window_steps(batches: int, window: int, ranks: int) -> int:
    """How many steps `batches` micro-batches take, if each update has `window` of them."""
    full_windows, rest = divmod(max(batches, 0), window)
    return full_windows * ceil_div(window, ranks) + ceil_div(rest, ranks)


def count_steps(units: int, ranks: int, size: int, drop_last: bool, even: bool, rank: int) -> int:
    """How many batches `rank` gets when `units` samples or batches are dealt `size` at a time."""
    full_steps, rest = divmod(max(units, 0), ranks * size)
    if drop_last or not rest:
        return full_steps
    is_in_last_step = even or rest > rank * size
    return full_steps + 1 if is_in_last_step else full_steps


def ceil_div(count: int, size: int) -> int:
    """`count / size`, rounded up."""
    return -(-count // size)


def _filled(items: Sequence[Any], length: int, filling: Sequence[Any]) -> Sequence[Any]:
    return items if len(items) >= length else [*items, *islice(cycle(filling), length - len(items))]
