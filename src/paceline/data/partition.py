"""Who gets which samples: arithmetic that every rank does alike, so that they agree without talking.

A step is one batch for each rank. Where an epoch's last samples do not make a full step, the `filling` that the caller
gives is repeated to make it full, and each batch says how many of its samples are real.

A rank works out only its own batch, so its work in a step does not grow with the number of ranks.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from paceline.core.lazy import Computed, runs
from paceline.loop.batch_info import RowCounts, StepCounts, Window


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


class Deal(Computed[Slot | None]):
    """One step: each rank's batch, or None for a rank that has none. A batch is cut out when it is asked for."""

    __slots__ = ("counts",)

    def __init__(self, slot_of: Callable[[int], Slot | None], counts: StepCounts) -> None:
        self._function = slot_of
        self._length = len(counts)
        self.counts = counts

    def places(self) -> Sequence[int]:
        """The place in the epoch of each rank's first sample."""
        return Computed(self._place_of, self._length)

    def _place_of(self, rank: int) -> int:
        slot = self._function(rank)
        return slot.positions[0] if slot and slot.positions else 0


_row_counts = lru_cache(1024)(RowCounts)


@lru_cache(64)
def _full_step(size: int, ranks: int) -> StepCounts:
    return StepCounts.of_runs(((_row_counts(size, size), ranks),))


def deal_samples(samples: Sequence[Any], start: int, ranks: int, size: int, filling: Sequence[Any]) -> Deal:
    """Give rank r the r-th run of `size` samples. A short step is made full with `filling`, if there is any."""
    count = len(samples)
    if ranks == 1 and count == size:
        return Deal([Slot(samples, range(start, start + size), size)].__getitem__, _full_step(size, 1))
    length = max(count, ranks * size) if len(filling) else count

    def counts_of(rank: int) -> RowCounts | None:
        rows = min(size, length - rank * size)
        return _row_counts(rows, max(0, min(size, count - rank * size))) if rows > 0 else None

    def slot_of(rank: int) -> Slot | None:
        if (counts := counts_of(rank)) is None:
            return None
        first = rank * size
        end = first + counts.rows
        indices = samples[first:end] if end <= count else _filled_part(samples, filling, first, end)
        return Slot(indices, range(start + first, start + end), counts.real)

    is_full = count == ranks * size
    return Deal(slot_of, _full_step(size, ranks) if is_full else StepCounts.of_runs(runs(counts_of, ranks)))


def deal_strided(samples: Sequence[Any], start: int, ranks: int, filling: Sequence[Any]) -> Deal:
    """Give rank r every `ranks`-th sample, filled up to equal counts, as `DistributedSampler` does."""
    full = _filled(samples, ceil_div(len(samples), ranks) * ranks, filling)
    positions = range(start, start + len(full))

    def counts_of(rank: int) -> RowCounts:
        return _row_counts(len(range(rank, len(full), ranks)), len(range(rank, len(samples), ranks)))

    def slot_of(rank: int) -> Slot:
        return Slot(full[rank::ranks], positions[rank::ranks], counts_of(rank).real)

    return Deal(slot_of, StepCounts.of_runs(runs(counts_of, ranks)))


def deal_batches(batches: Sequence[Sequence[Any]], start: int, ranks: int, filling: Sequence[Sequence[Any]]) -> Deal:
    """Give rank r the r-th batch. Batches stay whole, because a batch sampler chose their samples to go together."""
    slots: list[Slot | None] = []
    for rank, batch in enumerate(_filled(batches, ranks, filling)):
        slots.append(Slot(batch, range(start, start + len(batch)), len(batch) if rank < len(batches) else 0))
        start += len(batch)
    slots += [None] * (ranks - len(slots))
    return Deal(slots.__getitem__, StepCounts.of([slot and slot.row_counts for slot in slots]))


def lay_out_window(size: int, ranks: int, late: bool = False, sharing: int = 1) -> list[Window]:
    """The steps in which the ranks work through an update's micro-batches, each rank a contiguous range of them.

    With `late` the first step has been dealt in turn already, before the loader was known to drive the training.

    Each run of `sharing` ranks pools its ranges, and takes from them in turn. Ranks that shard a model between them get
    each other's gradients in every step, and can add those of neighbouring micro-batches at once.
    """
    dealt = min(size, ranks) if late else 0
    steps = bool(dealt) + ceil_div(size - dealt, ranks)
    return [
        Window(size, step, step == steps - 1, Computed(partial(_micro_batch, size, ranks, dealt, sharing, step), ranks))
        for step in range(steps)
    ]


def _micro_batch(size: int, ranks: int, dealt: int, sharing: int, step: int, rank: int) -> int | None:
    """The first `dealt` micro-batches have gone to the first ranks."""
    if rank < dealt and step == 0:
        return rank
    turn = step - 1 if rank < dealt else step
    each, extra = divmod(size - dealt, ranks)
    leader = rank - rank % sharing
    first = dealt + leader * each + min(leader, extra) + rank % sharing
    count = each + 1 if rank < extra else each
    return first + turn * sharing if turn < count else None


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


def _filled_part(items: Sequence[Any], filling: Sequence[Any], first: int, end: int) -> list[Any]:
    """A slice of what `_filled` would give."""
    part = list(items[first:end])
    while first + len(part) < end:
        offset = (first + len(part) - len(items)) % len(filling)
        part += filling[offset : offset + end - first - len(part)]
    return part
