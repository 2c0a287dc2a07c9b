"""Who gets which samples: arithmetic that every rank does alike, so that they agree without talking."""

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

    @property
    def share(self) -> RowCounts:
        return _share(len(self.indices), self.real)


Deal = list[Slot | None]
_share = lru_cache(1024)(RowCounts)


def deal_samples(samples: Sequence[Any], start: int, ranks: int, size: int, filling: Sequence[Any]) -> Deal:
    """Give rank r the r-th run of `size` samples. A short step is made full with `filling`, if there is any."""
    if ranks == 1 and len(samples) == size:
        return [Slot(samples, range(start, start + size), size)]
    full = _filled(samples, ranks * size, filling)
    places = range(start, start + len(full))
    return [
        Slot(full[at : at + size], places[at : at + size], max(0, min(size, len(samples) - at)))
        if at < len(full)
        else None
        for at in range(0, ranks * size, size)
    ]


def deal_strided(samples: Sequence[Any], start: int, ranks: int, filling: Sequence[Any]) -> Deal:
    """Give rank r every `ranks`-th sample, filled up to equal counts, as `DistributedSampler` does."""
    full = _filled(samples, ceil_div(len(samples), ranks) * ranks, filling)
    places = range(start, start + len(full))
    return [Slot(full[rank::ranks], places[rank::ranks], len(samples[rank::ranks])) for rank in range(ranks)]


def deal_batches(batches: Sequence[Sequence[Any]], start: int, ranks: int, filling: Sequence[Sequence[Any]]) -> Deal:
    """Give rank r the r-th batch. Batches stay whole, because a batch sampler chose their samples to go together."""
    deal: Deal = []
    for rank, batch in enumerate(_filled(batches, ranks, filling)):
        deal.append(Slot(batch, range(start, start + len(batch)), len(batch) if rank < len(batches) else 0))
        start += len(batch)
    return deal + [None] * (ranks - len(deal))


def lay_out_window(size: int, ranks: int, late: bool = False) -> list[Window]:
    """The steps in which the ranks work through an update's micro-batches, each rank a contiguous range of them.

    With `late` the first step has been dealt in turn already, before the loader was known to drive the training.
    """
    dealt = min(size, ranks) if late else 0
    each, extra = divmod(size - dealt, ranks)
    shares = []
    for rank in range(ranks):
        first = dealt + rank * each + min(rank, extra)
        shares.append([rank] * (rank < dealt) + list(range(first, first + each + (rank < extra))))
    steps = len(shares[0])
    return [
        Window(size, step, step == steps - 1, tuple(own[step] if step < len(own) else None for own in shares))
        for step in range(steps)
    ]


def count_window_steps(batches: int, window: int, ranks: int) -> int:
    whole, rest = divmod(max(batches, 0), window)
    return whole * ceil_div(window, ranks) + ceil_div(rest, ranks)


def count_steps(units: int, ranks: int, size: int, drop_last: bool, even: bool, rank: int) -> int:
    """How many batches `rank` gets when `units` samples or batches are dealt `size` at a time."""
    whole, rest = divmod(max(units, 0), ranks * size)
    if drop_last or not rest:
        return whole
    return whole + (even or rest > rank * size)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _filled(items: Sequence[Any], length: int, filling: Sequence[Any]) -> Sequence[Any]:
    return items if len(items) >= length else [*items, *islice(cycle(filling), length - len(items))]
