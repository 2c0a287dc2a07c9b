"""The `BatchSource` of a stream: the workers' batches in torch's order, dealt into steps."""

import operator
from collections.abc import Iterator
from functools import cached_property
from itertools import cycle, islice
from types import SimpleNamespace
from typing import Any

from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from paceline.core.errors import DataWarning, ResumeError, warn
from paceline.data.batch_source import BatchPlan, BatchSource, MicroBatch, steps_of_update
from paceline.data.distribution import Distribution, error_text
from paceline.data.loader_options import LoaderOptions
from paceline.data.sampling import all_samplers
from paceline.data.state import LoaderSignature, LoaderState, MismatchError, Order, Position, Step
from paceline.data.stream.interleave import InterleavedWorkers
from paceline.data.stream.worker_stream import Batching, WorkerStream
from paceline.data.user_objects import UserObjects
from paceline.data.user_state import Given, has_state
from paceline.data.workers.pool import Workers, unchanged
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.loop.batch_info import BatchInfo, RowCounts, StepCounts


class StreamSource(BatchSource):
    """An `IterableDataset`, or a loader with an `__iter__` of its own. With `takes_shards`, some of its shards."""

    order = Order.STREAM
    is_sequential = False
    order_is_computed = False
    skips_unread = False

    def __init__(
        self,
        loader: DataLoader[Any],
        options: LoaderOptions,
        plan: BatchPlan,
        distribution: Distribution,
        given: Given,
        takes_shards: bool,
    ) -> None:
        self._loader = loader
        self._options = options
        self._plan = plan
        self._distribution = distribution
        self._given = given
        self._takes_shards = takes_shards

    @cached_property
    def user(self) -> UserObjects:
        dataset = self._loader.dataset
        samplers = all_samplers(self._loader)
        if (custom := self._options.custom_iter) is not None:
            holders = [*samplers, SimpleNamespace(generator=custom.generator)]
        else:
            holders = [] if has_state(dataset) else [dataset]  # A stream is its own sampler.
        return UserObjects(self._loader, holders, samplers or [dataset], self._given, stream=dataset)

    def length(self) -> None:
        return None

    def has_length(self) -> bool:
        return not self._takes_shards and operator.length_hint(self._loader.dataset, -1) >= 0

    def count_steps(self) -> int:
        if self._options.custom_iter is not None:
            return self._plan.count_steps_of(len(self._options.custom_iter))
        dataset: Any = self._loader.dataset
        return self._plan.count_steps_of(self._plan.count_batches_of(len(dataset)))

    def count_steps_before(self, position: Position) -> int:
        return position.steps

    def facts(self) -> dict[str, Any]:
        return {"the batch size": self._plan.batch_size}

    def tracks_workers(self, workers: int) -> bool:
        return True

    def validate(self, saved: LoaderState, here: LoaderSignature) -> None:
        then = saved.signature
        if then.dispatched and then.rank > 0 and self._distribution.reads_for:
            cause = f"Only the main process knows a dispatched stream's position. This was {then.saved_where(here)}"
            raise MismatchError.of(cause, "process's state")
        workers = len(saved.position.worker_positions)
        if workers > 1 and then.batch_size != here.batch_size:
            cause = (
                f"The stream was batched in {workers} workers with batch_size={then.batch_size}, so "
                f"batch_size={here.batch_size} would give its samples in another order."
            )
            raise MismatchError.of(cause, "batch size")

    def seek_may_refuse(self) -> bool:
        return False

    def seek(self, seed: int, start: Position, draws_first: bool) -> None:
        """Only the workers can find their places, so `steps` has them do it."""

    def steps(self, seed: int, start: Position, sought: None, skip: int, workers: Workers) -> Iterator[Step]:
        stream = self._open(seed, start, workers) if self._distribution.reads_for else None
        if start.started:
            _arrive(self._distribution.runtime, stream, start)
        if stream is None:
            return iter(())
        batches = islice(stream.batches(), 0 if start.samples else self._plan.dropped_batches, None)
        if self._plan.window is None:
            return workers.step_by_step(_in_turn(self._plan, stream, batches))
        return workers.step_by_step(_in_updates(self._plan, self._plan.window, stream, batches))

    def report_other_order(self, own: str, other: str) -> None:
        warn(
            "The processes read different samples from a stream that each of them takes to be the whole. If its order "
            "differs, samples are lost and repeated: seed it alike on each, or use dispatch_batches=True. If each is "
            "meant to have its own part, use prepare_data_loader(loader, presharded=True).",
            DataWarning,
        )

    def may_lose_read_ahead(self, start: Position) -> bool:
        return not start.workers and self.user.sampler.hold_an_iterator()

    def _open(self, seed: int, start: Position, workers: Workers) -> InterleavedWorkers:
        options = self._options
        plan = self._plan
        dataset: Any = self._loader.dataset
        collate = self._loader.collate_fn
        if start.started:
            self.user.sampler.put(start.origin.sampler)
        if options.custom_iter is not None:
            dataset = _BatchesAsSamples(options.custom_iter)
            collate = unchanged
            self.user.dataset.put(start.origin.dataset if start.started else None)
        elif self._takes_shards:
            dataset = dataset.shard(self._distribution.runtime.size, self._distribution.part, contiguous=False)
            dataset.set_epoch(start.epoch)
        if start.started and not options.config.seed_samples:
            warn(
                "With seed_samples=False, a stream's random draws are not those of the uninterrupted run.", DataWarning
            )
        batching = Batching(plan.batch_size, plan.drop_last, plan.ranks if plan.split_batches else 1, options.slice_fn)
        part = self._distribution.part  # Ranks that read one stream must see one seed in their workers.
        parts = self._distribution.runtime.size if self._distribution.has_own_data else 1
        reader = WorkerStream(dataset, collate, options.config.seed_samples, batching, (part, parts))
        return InterleavedWorkers(start, workers.start(reader, seed, options.held_seed, start, part, seed_rank=part))


class _BatchesAsSamples:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


def _arrive(runtime: Runtime, stream: InterleavedWorkers | None, start: Position) -> None:
    """Bring the workers to their positions. The ranks meet several times a second, so none of them waits long."""
    total = sum(worker.count for worker in start.worker_positions)
    quiet = runtime.rank > 0
    with tqdm(total=total, desc="Replaying the stream", unit=" samples", delay=1, leave=False, disable=quiet) as bar:
        while True:
            if stream is not None and not stream.arrived:
                try:
                    stream.seek()
                except Exception as error:
                    objects.exchange(runtime, error_text(error))
                    raise
                bar.update(sum(stream.replayed) - bar.n)
            reports: list[Any] = objects.exchange(runtime, stream is None or stream.arrived)
            for rank, report in enumerate(reports):
                if isinstance(report, str):
                    raise ResumeError(f"Process {rank} could not return to its place in the stream. {report}")
            if all(reports):
                return


def _in_turn(plan: BatchPlan, stream: InterleavedWorkers, batches: Iterator[list[MicroBatch]]) -> Iterator[Step]:
    """The steps, with the batches of all ranks."""
    # Any worker's last batch may be too short to be split among all ranks, and none can sit out a step in mid-epoch.
    even = plan.even or plan.split_batches
    batches_in_step = 1 if plan.split_batches else plan.ranks

    def next_pieces() -> list[MicroBatch]:
        pieces = [piece for batch in islice(batches, batches_in_step) for piece in batch]
        return [] if plan.drop_last and len(pieces) < plan.ranks else pieces

    pieces = next_pieces()
    while pieces:
        position = stream.position
        following = next_pieces()
        # Filling from this very step needs nothing that a resumed run has not read.
        dealt = [pieces[rank % len(pieces)] for rank in range(plan.ranks if even else len(pieces))]
        row_counts: list[RowCounts | None] = [
            RowCounts(piece.rows, piece.rows if rank < len(pieces) else 0) for rank, piece in enumerate(dealt)
        ]
        row_counts += [None] * (plan.ranks - len(dealt))
        is_last = not following or (not even and len(following) < plan.ranks)
        info = BatchInfo(StepCounts.of(row_counts), is_last, places=tuple([piece.place for piece in dealt]))
        by_rank = {rank: piece.content for rank, piece in enumerate(dealt)}
        yield Step(by_rank, info, position if following else stream.position.moved(finished=True))
        pieces = following


def _in_updates(
    plan: BatchPlan, window: int, stream: InterleavedWorkers, batches: Iterator[list[MicroBatch]]
) -> Iterator[Step]:
    """Each update covers `window` micro-batches, whatever the number of ranks."""
    before = stream.position
    micro_batches = (pieces[0] for pieces in batches)
    group = plan.as_on or 1

    def next_group() -> list[MicroBatch]:
        """As `_in_turn` would make a step on so many ranks."""
        taken = list(islice(micro_batches, group))
        return [] if plan.drop_last and len(taken) < group else list(islice(cycle(taken), group))

    following = next_group()
    while following:
        update = [*following, *(batch for _ in range(window // group - 1) for batch in next_group())]
        end = stream.position
        following = next_group()
        end = (end if following else stream.position).moved(finished=not following, offset=0, late=False)
        for contents, info, position in steps_of_update(update, plan, before, end):
            yield Step(dict(enumerate(contents)), info, position)
        before = end
