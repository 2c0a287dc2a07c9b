"""What the ranks tell each other about a pass, where they cannot each work it out."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from tqdm.auto import tqdm

from paceline.core.errors import DataError, ResumeError
from paceline.core.fingerprint import fingerprint
from paceline.data.state import Position, Step
from paceline.data.stream.source import Lanes
from paceline.distributed import objects
from paceline.distributed.process import Runtime, first_to_say
from paceline.loop.batch_info import BatchInfo, RowCounts, require_one_start
from paceline.loop.state import Loop

READ_AHEAD = 8
"""Steps between two agreements of ranks that each read their own data."""


def arrive(runtime: Runtime, lanes: Lanes | None, start: Position) -> None:
    """Bring the lanes to their marks. The ranks meet several times a second, so none of them waits long."""
    total = sum(mark.count for mark in start.marks)
    with tqdm(
        total=total, desc="Replaying the stream", unit=" samples", delay=1, leave=False, disable=runtime.rank > 0
    ) as bar:
        while True:
            failure: Exception | None = None
            if lanes is not None and not lanes.arrived:
                try:
                    lanes.seek()
                except Exception as error:
                    failure = error
                bar.update(sum(lanes.replayed) - bar.n)
            reports = objects.exchange(runtime, _report(failure) or lanes is None or lanes.arrived)
            if failure is not None:
                raise failure
            for rank, report in enumerate(reports):
                if isinstance(report, str):
                    raise ResumeError(f"Process {rank} could not return to its place in the stream. {report}")
            if all(reports):
                return


def sent(runtime: Runtime, steps: Iterator[Step]) -> Iterator[Step]:
    """On the main process: send each rank its own batch."""
    channels = {rank: objects.Channel(runtime, rank) for rank in range(1, runtime.size)}
    try:
        while True:
            try:
                step = next(steps, None)
                parcels = [channel.pack(step and _parcel(step, rank)) for rank, channel in channels.items()]
            except Exception as error:
                for channel in channels.values():
                    channel.send(channel.pack(_report(error)))
                raise
            for channel, parcel in zip(channels.values(), parcels, strict=True):
                channel.send(parcel)
            if step is None:
                return
            yield step
            if step.position.finished:
                return
    finally:
        for channel in channels.values():
            channel.wait()


def received(runtime: Runtime, start: Position) -> Iterator[Step]:
    channel = objects.Channel(runtime, 0)
    while (parcel := channel.receive()) is not None:
        if isinstance(parcel, str):
            raise DataError(f"The main process, which reads for all, failed. {parcel}")
        batch, receipt, (samples, offset, late, finished) = parcel
        yield Step(
            {runtime.rank: batch}, receipt, start.moved(samples=samples, offset=offset, late=late, finished=finished)
        )
        if finished:
            return


def aligned(runtime: Runtime, steps: Iterator[Step], start: Position, even: bool) -> Iterator[Step]:
    """Join ranks that each read their own data. With `even`, one that has run out repeats another's batches."""
    ranks, position = list(range(runtime.size)), start
    while runtime.rank in ranks:
        own = list(islice(steps, READ_AHEAD))
        goes_on = len(own) == READ_AHEAD and not own[-1].position.finished
        reports = objects.exchange(runtime, ([step.receipt.row_counts[0] for step in own], goes_on), ranks)
        coming = {rank: shares for rank, (shares, _) in zip(ranks, reports, strict=True)}
        continuing = [rank for rank, (_, more) in zip(ranks, reports, strict=True) if more]
        for number in range(max(map(len, coming.values())) if even else len(own)):
            shares = {rank: ahead[number] for rank, ahead in coming.items() if number < len(ahead)}
            ending = {rank for rank in shares if number + 1 == len(coming[rank]) and rank not in continuing}
            finished = len(ending) == len(shares) if even else runtime.rank in ending
            batch, position = (own[number].batches[0], own[number].position) if number < len(own) else (None, position)
            filling = None
            if even and len(shares) < runtime.size:
                donor, share = next(iter(shares.items()))
                repeat = objects.share(runtime, batch, donor, keeps_form=True)
                filling = RowCounts(share.rows if share else 0, 0)
                batch = batch if number < len(own) else repeat
            receipt = BatchInfo(
                tuple(shares.get(rank, filling) for rank in range(runtime.size)),
                finished or (not even and bool(ending)),
            )
            yield Step({runtime.rank: batch}, receipt, position.moved(finished=finished))
        if not (even and continuing):
            ranks = continuing


def alike(row: Runtime, rank: int, steps: Iterator[Step], name: str) -> Iterator[Step]:
    """Raise unless the ranks that split the layers have read the same batch. One that comes first does not wait."""
    store = row.store(f"batches/{name}")
    for number, step in enumerate(steps):
        own = f"{fingerprint(step.batches.get(rank)):016x}"
        if first_to_say(store, str(number), own) != own:
            raise DataError(
                "Processes that split a model's layers between them have read different batches. Give them the same "
                "data, and have it draw only from the global generators, with seed_samples=True."
            )
        if store.add(f"{number}/seen", 1) == row.size:
            store.delete_key(str(number))
            store.delete_key(f"{number}/seen")
        yield step


def check_in_step(runtime: Runtime, name: str, step: Loop, start: str) -> None:
    """As training on a pass begins: raise if another rank began it elsewhere. A rank that comes first does not wait."""
    other = first_to_say(runtime.store("start"), f"{name}/{step.updates}/{step.backwards}", start)
    require_one_start([start, other])


def _parcel(step: Step, rank: int) -> tuple[Any, ...]:
    position = step.position
    return step.batches.get(rank), step.receipt, (position.samples, position.offset, position.late, position.finished)


def _report(error: Exception | None) -> str | None:
    return None if error is None else " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
