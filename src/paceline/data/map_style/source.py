"""The steps of an epoch of map-style data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

from paceline.data import partition, spec
from paceline.data.map_style.order import Walk
from paceline.data.partition import Deal, Slot
from paceline.data.spec import Layout
from paceline.data.state import Mark, Position, Step
from paceline.data.workers.task import Begin
from paceline.loop.batch_info import BatchInfo

_BURST = 32

Planned = tuple[Deal, BatchInfo, Position]
Answers = Callable[[Iterator[Any]], Iterator[Any]]


def planned(layout: Layout, walk: Walk, start: Position, dropped_batches: int, skipped_steps: int) -> Iterator[Planned]:
    """Each step's indices for all ranks, with its receipt and the position after it."""
    batched, strided = layout.order == spec.BATCH_SAMPLER, layout.order == spec.DISTRIBUTED
    units = (1 if layout.split_batches else layout.ranks) if batched else layout.ranks * layout.size
    if not start.samples:
        walk.skip(dropped_batches * (units if strided else layout.batch_size or 1))
    walk.skip(skipped_steps * units)

    def next_deal() -> Deal | None:
        first, taken = walk.samples, walk.take(units)
        # A DistributedSampler fills up before its loader decides whether the last batch is short.
        length = partition.ceil_div(len(taken), layout.ranks) * layout.ranks if strided else len(taken)
        if not taken or (layout.drop_last and length < units):
            return None
        return _deal(layout, walk, taken, first, short=len(taken) < units)

    deal, steps = next_deal(), start.steps + skipped_steps
    while deal is not None:
        steps += 1
        samples, (digest, sampler) = walk.samples, walk.mark()
        following = next_deal()
        if following is None:
            sampler = walk.mark()[1]
        last = following is None or None in following
        receipt = BatchInfo(tuple([slot.share if slot else None for slot in deal]), last, strided, _places(deal))
        yield (
            deal,
            receipt,
            start.moved(samples=samples, steps=steps, digest=digest, sampler=sampler, finished=following is None),
        )
        deal = following


def planned_in_windows(layout: Layout, walk: Walk, start: Position, dropped_batches: int) -> Iterator[Planned]:
    """The same, where each update covers `layout.window` micro-batches whatever the number of ranks."""
    assert layout.window is not None
    batched = layout.order == spec.BATCH_SAMPLER
    size = 1 if batched else layout.size
    if not start.samples:
        walk.skip(dropped_batches * size)

    def next_slots(count: int) -> list[Slot]:
        first, taken = walk.samples, walk.take(count * size)
        batches = taken if batched else [taken[at : at + size] for at in range(0, len(taken), size)]
        kept = [batch for batch in batches if batched or len(batch) == size or not layout.drop_last]
        return [slot for slot in partition.deal_batches(kept, first, len(kept), ()) if slot]

    before, slots = start, next_slots(layout.window)
    while slots:
        samples, (digest, sampler) = walk.samples, walk.mark()
        following = next_slots(layout.window)
        sampler = sampler if following else walk.mark()[1]
        after = start.moved(
            samples=samples, digest=digest, sampler=sampler, finished=not following, offset=0, late=False
        )
        for window in partition.lay_out_window(len(slots), layout.ranks, before.late)[before.offset :]:
            deal: Deal = [slots[0]._replace(real=0) if at is None else slots[at] for at in window.micro_batches]
            shares = tuple(slot.share if slot else None for slot in deal)
            receipt = BatchInfo(shares, window.closes and not following, False, _places(deal), window)
            yield deal, receipt, after if window.closes else before.moved(offset=window.step + 1)
        before, slots = after, following


def in_bursts(steps: Iterator[Planned]) -> Iterator[Planned]:
    """For an order without state. Between two batches this code would run from cold caches, at half the speed."""
    return chain.from_iterable(iter(lambda: list(islice(steps, _BURST)), []))


def fetched(
    steps: Iterator[Planned], start: Position, ranks: Sequence[int], begins: Sequence[Begin], answers: Answers
) -> Iterator[Step]:
    """The steps with the batches of `ranks`. `begins` has one ticket for each worker."""
    waiting: deque[tuple[BatchInfo, Position]] = deque()

    def tickets() -> Iterator[Any]:
        yield from begins
        yield from repeat(None, start.turn)
        for deal, receipt, position in steps:
            waiting.append((receipt, position))
            yield {rank: slot for rank in ranks if (slot := deal[rank]) is not None}

    marks, turn = list(start.marks), start.turn
    for answer in answers(tickets()):
        if answer is None:
            continue
        batches, state = answer
        receipt, position = waiting.popleft()
        if marks:
            marks[turn], turn = Mark(state=state), (turn + 1) % len(marks)
            position = position.moved(marks=tuple(marks), turn=turn)
        yield Step(batches, receipt, position)


def _deal(layout: Layout, walk: Walk, taken: Sequence[Any], first: int, short: bool) -> Deal:
    ranks = layout.ranks
    if layout.order == spec.DISTRIBUTED:
        return partition.deal_strided(taken, first, ranks, walk.head(ranks) if short else ())
    if layout.order == spec.BATCH_SAMPLER and layout.split_batches:
        # Any batch may be too short to go round, and a rank cannot sit out a step in mid-epoch.
        return partition.deal_samples(
            taken[0], first, ranks, partition.ceil_div(len(taken[0]), ranks) or 1, walk.head(1)[0]
        )
    filling = walk.head(ranks * layout.size) if short and layout.even and ranks > 1 else ()
    if layout.order == spec.BATCH_SAMPLER:
        return partition.deal_batches(taken, first, ranks, filling)
    return partition.deal_samples(taken, first, ranks, layout.size, filling)


def _places(deal: Deal) -> tuple[int, ...]:
    return tuple([slot.positions[0] if slot and slot.positions else 0 for slot in deal])
