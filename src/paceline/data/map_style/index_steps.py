"""Cutting an order of indices into steps. No sample is read here.

Each step is planned one ahead, so that the last one is known to be the last.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain, cycle, islice
from typing import Any

from paceline.core.lazy import Computed
from paceline.data import partition
from paceline.data.batch_source import BatchPlan, MicroBatch, steps_of_update
from paceline.data.map_style import index_batch
from paceline.data.map_style.order import IndexOrder
from paceline.data.partition import Deal, Slot
from paceline.data.state import Order, Position
from paceline.loop.batch_info import BatchInfo

_BURST = 32

IndexStep = tuple[Sequence[Slot | None], BatchInfo, Position]
"""Each rank's indices, with the step's info and the position after it."""


def after(plan: BatchPlan, order: Order, indices: IndexOrder, start: Position, skip: int) -> Iterator[IndexStep]:
    """The steps after `start`, where `indices` stands, and `skip` more."""
    if plan.window is None:
        return _in_turn(plan, order, indices, start, skip)
    return islice(_in_updates(plan, plan.window, order, indices, start), skip, None)


def in_bursts(steps: Iterator[IndexStep]) -> Iterator[IndexStep]:
    """For an order without state. Between two batches this code would run from cold caches, at half the speed."""
    return chain.from_iterable(iter(lambda: list(islice(steps, _BURST)), []))


def _in_turn(plan: BatchPlan, order: Order, indices: IndexOrder, start: Position, skip: int) -> Iterator[IndexStep]:
    strided = order is Order.DISTRIBUTED
    units = _units_in_step(plan, order)
    if not start.samples:
        indices.skip(plan.dropped_batches * (units if strided else plan.batch_size or 1))
    indices.skip(skip * units)

    def next_deal() -> Deal | None:
        first = indices.samples
        taken = indices.take(units)
        # A DistributedSampler fills up before its loader decides whether the last batch is short.
        length = partition.ceil_div(len(taken), plan.ranks) * plan.ranks if strided else len(taken)
        if not taken or (plan.drop_last and length < units):
            return None
        return _deal(plan, order, indices, taken, first, is_short=len(taken) < units)

    deal = next_deal()
    steps = start.steps + skip
    while deal is not None:
        steps += 1
        samples = indices.samples
        digest, sampler = indices.progress()
        following = next_deal()
        finished = following is None
        if finished:
            sampler = indices.progress()[1]
        is_last = following is None or following.counts[-1] is None  # Those without a batch are the last ranks.
        info = BatchInfo(deal.counts, is_last, strided, deal.places())
        yield deal, info, start.moved(samples=samples, steps=steps, digest=digest, sampler=sampler, finished=finished)
        deal = following


def _in_updates(
    plan: BatchPlan, window: int, order: Order, indices: IndexOrder, start: Position
) -> Iterator[IndexStep]:
    """Each update covers `window` micro-batches, whatever the number of ranks."""
    batched = order is Order.BATCH_SAMPLER
    size = 1 if batched else plan.size
    if not start.samples:
        indices.skip(plan.dropped_batches * size)

    def next_update() -> Sequence[MicroBatch]:
        first = indices.samples
        taken = indices.take(window * size)
        if (plan.as_on or 1) > 1 and len(taken) < window * size:
            taken = _as_on_other_ranks(plan, indices, taken, size)
        if not batched:
            count = len(taken) // size if plan.drop_last else partition.ceil_div(len(taken), size)
            return Computed(cache(partial(_micro_batch, taken, first, size)), count)
        slots = partition.deal_batches(taken, first, len(taken), ())
        return [MicroBatch(slot, slot.real, place) for slot, place in zip(slots, slots.places(), strict=True) if slot]

    before = start
    update = next_update()
    while update:
        samples = indices.samples
        digest, sampler = indices.progress()
        following = next_update()
        if not following:
            sampler = indices.progress()[1]
        end = start.moved(samples=samples, digest=digest, sampler=sampler, finished=not following, offset=0, late=False)
        yield from steps_of_update(update, plan, before, end)
        before = end
        update = following


def _micro_batch(taken: Sequence[Any], first: int, size: int, number: int) -> MicroBatch:
    indices = taken[number * size : (number + 1) * size]
    place = first + number * size
    return MicroBatch(Slot(indices, range(place, place + len(indices)), len(indices)), len(indices), place)


def _as_on_other_ranks(plan: BatchPlan, indices: IndexOrder, taken: Sequence[Any], size: int) -> Sequence[Any]:
    """An epoch's last units, filled up or cut to whole steps of `plan.as_on` ranks."""
    step = (plan.as_on or 1) * size
    if plan.drop_last:
        return taken[: len(taken) - len(taken) % step]
    return [*taken, *islice(cycle(indices.head(step)), -len(taken) % step)]


def _units_in_step(plan: BatchPlan, order: Order) -> int:
    if order is Order.BATCH_SAMPLER:
        return 1 if plan.split_batches else plan.ranks
    return plan.ranks * plan.size


def _deal(plan: BatchPlan, order: Order, indices: IndexOrder, taken: Sequence[Any], first: int, is_short: bool) -> Deal:
    ranks = plan.ranks
    if order is Order.DISTRIBUTED:
        return partition.deal_strided(taken, first, ranks, indices.head(ranks) if is_short else ())
    if order is Order.BATCH_SAMPLER and plan.split_batches:
        # Any batch may be too short to go round, and a rank cannot sit out a step in mid-epoch.
        size = partition.ceil_div(len(taken[0]), ranks) or 1
        deal = partition.deal_samples(taken[0], first, ranks, size, indices.head(1)[0])
        return Deal(lambda rank: _like_batch(taken[0], deal[rank]), deal.counts)
    filling = indices.head(ranks * plan.size) if is_short and plan.even and ranks > 1 else ()
    if order is Order.BATCH_SAMPLER:
        return partition.deal_batches(taken, first, ranks, filling)
    return partition.deal_samples(taken, first, ranks, plan.size, filling)


def _like_batch(batch: Any, slot: Slot | None) -> Slot | None:
    return slot and slot._replace(indices=index_batch.like(batch, slot.indices))
