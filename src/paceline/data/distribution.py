"""The seam for how the ranks get their batches, with its three implementations.

| Class        | Who reads                               | What the ranks exchange                           |
|--------------|-----------------------------------------|---------------------------------------------------|
| `SharedPlan` | Each rank, its own batches of one order | A fingerprint of the order, at both ends of it    |
| `Dispatched` | The main rank, for all                  | Each batch                                        |
| `Presharded` | Each rank, data that only it has        | Row counts, and a batch for a rank that has none  |

Whichever it is, every rank that has a batch in a step gets the same `BatchInfo` with it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from paceline.core.errors import ConfigurationError, DataError, DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data.dispatch_pace import DispatchPace
from paceline.data.state import LoaderSignature, MismatchError, Position, Step
from paceline.distributed import objects
from paceline.distributed.process import Runtime, first_to_say, first_to_say_if_there
from paceline.loop.batch_info import BatchInfo, RowCounts, StepCounts

READ_AHEAD = 8
"""Steps between two agreements of ranks that each read their own data."""

USE_PRESHARDED = "If each process is meant to have its own part, use prepare_data_loader(loader, presharded=True)."

OtherOrder = Callable[[str, str], None]
"""Called with two fingerprints, if this rank has seen another order than the first rank to report one."""


class Distribution(Protocol):
    """How one loader's steps reach the ranks of `runtime`. The defaults are those of ranks that share one order."""

    runtime: Runtime
    reads_for: Sequence[int]
    """The ranks of the source's plan whose batches this process reads."""
    has_own_data: bool = False
    """The data, the position and the user's state belong to this rank alone. Its source plans for one rank."""
    sends_batches: bool = False
    """Batches leave the process that read them, and may still be on their way when it reads the next."""
    reads_ahead: bool = False
    """`deliver` takes several steps from the source before it hands over the first."""
    fills_up: bool = False
    """`deliver` gives every rank as many steps as the one that has most."""

    @property
    def part(self) -> int:
        """Which part of the data this rank has. Ranks that share their data all have part 0."""
        return 0

    def deliver(
        self, steps: Iterator[Step], start: Position, name: str, other_order: OtherOrder | None
    ) -> Iterator[Step]:
        """The source's steps as this rank's loop is to get them. `name` identifies the iteration among the ranks."""

    def agree_on_workers(self, has_workers: bool) -> bool:
        """Whether the processes that read have workers. Ranks that talk during an iteration get the same answer."""
        return has_workers

    def ranks_can_drift(self) -> bool:
        """Whether one rank could run an iteration more than the others, and nothing would wait for it."""
        return self.runtime.size > 1

    def report_other_data(self, cause: str) -> None:
        """Raise or warn: the ranks were given data that differs where it should not."""
        raise ConfigurationError(
            f"{cause} Samples would be lost and repeated. Build it alike on each, with one seed for any "
            f"shuffle or random split. {USE_PRESHARDED}"
        )

    def validate(self, saved: LoaderSignature, here: LoaderSignature) -> None:
        """Raise `MismatchError` if a position inside an epoch was saved under a distribution that does not fit."""
        if saved.presharded:
            _require_same_place(saved, here)
            raise _split_otherwise("split by rank", "not split by rank")


class SharedPlan(Distribution):
    """Every rank works out the same plan, and reads its own batches."""

    def __init__(self, runtime: Runtime, compares_samples: bool) -> None:
        self.runtime = runtime
        self.reads_for = [runtime.rank]
        self._compares_samples = compares_samples

    def deliver(
        self, steps: Iterator[Step], start: Position, name: str, other_order: OtherOrder | None
    ) -> Iterator[Step]:
        if self.runtime.size == 1 or other_order is None:
            return steps
        return self._compared(steps, name, other_order)

    def _compared(self, steps: Iterator[Step], name: str, other_order: OtherOrder) -> Iterator[Step]:
        """Check at both ends of an iteration that the ranks see one order. A rank that comes first does not wait."""
        for number, step in enumerate(steps):
            position = step.position
            if number == 0 or position.finished:
                seen = [worker.upcoming for worker in position.worker_positions] if self._compares_samples else []
                own = f"{fingerprint([position.samples, position.digest, seen]):016x}"
                label = "last" if position.finished else "first"
                if (other := first_to_say_if_there(self.runtime.store("order"), f"{name}/{label}", own)) != own:
                    other_order(own, other)
            yield step


class Dispatched(Distribution):
    """The main rank reads, and sends each rank its batch. If it fails, it sends them the error's text."""

    sends_batches = True

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.reads_for = range(runtime.size) if runtime.rank == 0 else []

    def deliver(
        self, steps: Iterator[Step], start: Position, name: str, other_order: OtherOrder | None
    ) -> Iterator[Step]:
        return self._sent(steps) if self.runtime.rank == 0 else self._received(start)

    def agree_on_workers(self, has_workers: bool) -> bool:
        return objects.share(self.runtime, has_workers)

    def ranks_can_drift(self) -> bool:
        return False

    def report_other_data(self, cause: str) -> None:
        warn(f"{cause} Only the main process's is read. {USE_PRESHARDED}", DataWarning)

    def _sent(self, steps: Iterator[Step]) -> Iterator[Step]:
        channels = {rank: objects.Channel(self.runtime, rank) for rank in range(1, self.runtime.size)}
        pace = DispatchPace(self.runtime.size)
        try:
            while True:
                pace.begin_step()
                try:
                    step = next(steps, None)
                    messages = [channel.pack(step and _message(step, rank)) for rank, channel in channels.items()]
                except Exception as error:
                    for channel in channels.values():
                        channel.send(channel.pack(error_text(error)))
                    raise
                for channel, message in zip(channels.values(), messages, strict=True):
                    channel.send(message)
                if step is None:
                    return
                pace.end_step()
                yield step
                if step.position.finished:
                    return
        finally:
            for channel in channels.values():
                channel.wait()

    def _received(self, start: Position) -> Iterator[Step]:
        channel = objects.Channel(self.runtime, 0)
        while (message := channel.receive()) is not None:
            if isinstance(message, str):
                raise DataError(f"The main process, which reads for all, failed. {message}")
            batch, info, (samples, offset, late, finished) = message
            position = start.moved(samples=samples, offset=offset, late=late, finished=finished)
            yield Step({self.runtime.rank: batch}, info, position)
            if finished:
                return


class Presharded(Distribution):
    """Each rank reads its own data. In each round the ranks read `READ_AHEAD` steps and exchange their row counts.

    With `fills_up`, a rank that has run out repeats another's batches. Without it, that rank leaves the rounds.
    """

    has_own_data = True
    reads_ahead = True

    def __init__(self, runtime: Runtime, fills_up: bool) -> None:
        self.runtime = runtime
        self.reads_for = [0]
        self.fills_up = fills_up

    @property
    def part(self) -> int:
        return self.runtime.rank

    def deliver(
        self, steps: Iterator[Step], start: Position, name: str, other_order: OtherOrder | None
    ) -> Iterator[Step]:
        ranks = list(range(self.runtime.size))
        position = start
        while self.runtime.rank in ranks:
            own_steps = list(islice(steps, READ_AHEAD))
            coming, continuing = self._exchange_counts(own_steps, ranks)
            steps_in_round = max(map(len, coming.values())) if self.fills_up else len(own_steps)
            for number in range(steps_in_round):
                batch = None
                if number < len(own_steps):
                    batch = own_steps[number].batches[0]
                    position = own_steps[number].position
                counts = {rank: ahead[number] for rank, ahead in coming.items() if number < len(ahead)}
                ending = {rank for rank in counts if number + 1 == len(coming[rank]) and rank not in continuing}
                yield self._joint_step(batch, position, counts, ending)
            if not (self.fills_up and continuing):
                ranks = continuing

    def agree_on_workers(self, has_workers: bool) -> bool:
        return all(objects.exchange(self.runtime, has_workers))

    def validate(self, saved: LoaderSignature, here: LoaderSignature) -> None:
        _require_same_place(saved, here)
        if not saved.presharded:
            raise _split_otherwise("not split by rank", "split by rank")

    def _exchange_counts(self, own_steps: list[Step], ranks: list[int]) -> tuple[dict[int, list[Any]], list[int]]:
        """Each rank's row counts for this round, and the ranks that have another round."""
        goes_on = len(own_steps) == READ_AHEAD and not own_steps[-1].position.finished
        reports = objects.exchange(self.runtime, ([step.info.row_counts[0] for step in own_steps], goes_on), ranks)
        coming = {rank: counts for rank, (counts, _) in zip(ranks, reports, strict=True)}
        return coming, [rank for rank, (_, has_more) in zip(ranks, reports, strict=True) if has_more]

    def _joint_step(self, batch: Any, position: Position, counts: dict[int, RowCounts], ending: set[int]) -> Step:
        """`counts` has the ranks with a batch of their own in this step, and `ending` those whose last it is."""
        runtime = self.runtime
        finished = len(ending) == len(counts) if self.fills_up else runtime.rank in ending
        filling = None
        if self.fills_up and len(counts) < runtime.size:
            donor = min(counts)
            repeated = objects.share(runtime, batch, donor, keeps_form=True)
            filling = RowCounts(counts[donor].rows, 0)
            if runtime.rank not in counts:
                batch = repeated
        is_last = finished or (not self.fills_up and bool(ending))
        info = BatchInfo(StepCounts.of(counts.get(rank, filling) for rank in range(runtime.size)), is_last)
        return Step({runtime.rank: batch}, info, position.moved(finished=finished))


def checked_alike(batch_group: Runtime, rank: int, steps: Iterator[Step], name: str) -> Iterator[Step]:
    """Raise unless the ranks that must get the same batch have read it. One that comes first does not wait."""
    store = batch_group.store(f"batches/{name}")
    for number, step in enumerate(steps):
        own = f"{fingerprint(step.batches.get(rank)):016x}"
        if first_to_say(store, str(number), own) != own:
            raise DataError(
                "Processes that split a model's layers between them have read different batches. Give them the same "
                "data, and have it draw only from the global generators, with seed_samples=True."
            )
        if store.add(f"{number}/seen", 1) == batch_group.size:
            store.delete_key(str(number))
            store.delete_key(f"{number}/seen")
        yield step


def error_text(error: Exception) -> str:
    """An error with its notes, as one rank tells the others of it."""
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def _message(step: Step, rank: int) -> tuple[Any, ...]:
    position = step.position
    place = position.samples, position.offset, position.late, position.finished
    return step.batches.get(rank), step.info.for_rank(rank), place


def _require_same_place(saved: LoaderSignature, here: LoaderSignature) -> None:
    if not saved.has_place_of(here):
        cause = f"Each process reads its own part of this data. The position was {saved.saved_where(here)}"
        raise MismatchError.of(cause, "number of processes")


def _split_otherwise(saved: str, here: str) -> MismatchError:
    return MismatchError.of(f"The data was {saved} at the save, but is {here} now.", "loader and dispatch_batches")
