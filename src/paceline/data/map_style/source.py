"""The `BatchSource` of map-style data: an order of indices, dealt into steps, whose batches the workers fetch."""

import operator
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader

from paceline.core.errors import DataError
from paceline.data import huggingface, partition
from paceline.data.batch_source import BatchPlan, BatchSource
from paceline.data.distribution import Distribution
from paceline.data.loader_options import LoaderOptions
from paceline.data.map_style import index_steps
from paceline.data.map_style.fetch import Fetcher
from paceline.data.map_style.index_steps import IndexStep
from paceline.data.map_style.order import IndexOrder, distributed_length, open_order
from paceline.data.sampling import Sampling, all_samplers
from paceline.data.state import LoaderSignature, LoaderState, Order, Position, Step, WorkerPosition
from paceline.data.user_objects import UserObjects
from paceline.data.user_state import Given
from paceline.data.workers.pool import StartedWorkers, Workers
from paceline.loop.batch_info import BatchInfo


class MapStyleSource(BatchSource):
    """A dataset that is read by index."""

    skips_unread = True

    def __init__(
        self,
        loader: DataLoader[Any],
        options: LoaderOptions,
        plan: BatchPlan,
        distribution: Distribution,
        given: Given,
        sampling: Sampling,
    ) -> None:
        self.order = sampling.order
        self.is_sequential = self.order is Order.SEQUENTIAL
        self.order_is_computed = self.order in (Order.SEQUENTIAL, Order.SHUFFLED)
        self._loader = loader
        self._seeds_samples = options.config.seed_samples
        self._held_seed = options.held_seed
        self._plan = plan
        self._distribution = distribution
        self._given = given
        self._sampling = sampling

    @cached_property
    def user(self) -> UserObjects:
        samplers = all_samplers(self._loader)
        # torchdata's DistributedSampler has a state, but its order is computed without it.
        holders = [] if self.order in (Order.DISTRIBUTED, Order.SEEDABLE) else samplers
        return UserObjects(self._loader, holders, samplers, self._given)

    def length(self) -> int | None:
        dataset: Any = self._loader.dataset
        return len(dataset) if hasattr(dataset, "__len__") else None

    def has_length(self) -> bool:
        return operator.length_hint(self._sampling.sampler, -1) >= 0

    def count_steps(self) -> int:
        plan = self._plan
        sampler = self._sampling.sampler
        if self.order is Order.BATCH_SAMPLER:
            return plan.count_steps_of(len(sampler))
        if plan.window is not None:
            sized = self._loader.dataset if self.order is Order.DISTRIBUTED else sampler
            return plan.count_steps_of(plan.count_batches_of(len(sized)))  # type: ignore[arg-type]
        if self.order is Order.DISTRIBUTED:
            each = partition.ceil_div(distributed_length(sampler, plan.ranks), plan.ranks)
            return plan.count_batches_of(each - plan.dropped_batches * plan.size)
        samples = len(sampler) - plan.dropped_batches * (plan.batch_size or 1)
        return partition.count_steps(samples, plan.ranks, plan.size, plan.drop_last, plan.even, plan.rank)

    def count_steps_before(self, position: Position) -> int:
        plan = self._plan
        if plan.batch_size is None or plan.dropped_batches or self._distribution.has_own_data:
            return position.steps
        if plan.window is None:
            return partition.ceil_div(position.samples, plan.size * plan.ranks)
        batches = partition.ceil_div(position.samples, plan.size)
        return partition.count_window_steps(batches, plan.window, plan.ranks) + position.offset

    def facts(self) -> dict[str, Any]:
        return {
            "the batch size": self._plan.batch_size,
            "the dataset's length": self.length(),
            "the fingerprint of its first and last row": huggingface.end_rows(self._loader.dataset),
        }

    def tracks_workers(self, workers: int) -> bool:
        # The loop's own process shows its dataset's state at any time, unless it has read ahead.
        return self.user.dataset.carries and (workers > 0 or self._distribution.reads_ahead)

    def validate(self, saved: LoaderState, here: LoaderSignature) -> None:
        """A count of samples means the same for any batch size and any number of ranks."""

    def seek_may_refuse(self) -> bool:
        return not self.order_is_computed

    def seek(self, seed: int, start: Position, draws_first: bool) -> IndexOrder | None:
        if start.finished or not self._distribution.reads_for:
            return None
        generator = self._loader.generator
        is_shared = draws_first and any(generator is other for other in self.user.sampler.rngs)
        first_draw = generator if is_shared else None
        ranks_read = len(self._distribution.reads_for)
        return open_order(self._sampling, self._plan, self.user.sampler, seed, start, first_draw, ranks_read)

    def steps(
        self, seed: int, start: Position, sought: IndexOrder | None, skip: int, workers: Workers
    ) -> Iterator[Step]:
        if sought is None:
            return iter(())
        fetcher = self._fetcher(start, workers.count)
        steps = index_steps.after(self._plan, self.order, sought, start, skip)
        if self.order_is_computed:
            steps = index_steps.in_bursts(steps)
        else:
            # Such a sampler may follow the loop, so it is read no further ahead than torch would read it.
            fetcher.is_pure = False
        distribution = self._distribution
        started = workers.start(fetcher, seed, self._held_seed, start, distribution.part, distribution.runtime.rank)
        return self._fetched(steps, start, started)

    def report_other_order(self, own: str, other: str) -> None:
        raise DataError(
            f"The sampler gives the processes different orders ({own} and {other}), so samples would be lost and "
            "repeated. Seed it alike on each. If each is meant to have its own part, use "
            "prepare_data_loader(loader, presharded=True)."
        )

    def may_lose_read_ahead(self, start: Position) -> bool:
        return self.user.sampler.hold_an_iterator()

    def _fetcher(self, start: Position, workers: int) -> Fetcher:
        loader = self._loader
        fetcher = Fetcher(
            loader.dataset,
            loader.collate_fn,
            self._seeds_samples,
            reports_state=bool(start.worker_positions),
            batched=loader.batch_sampler is not None,
        )
        holds_batches = self._distribution.sends_batches or (self._distribution.reads_ahead and not workers)
        fetcher.copies = fetcher.collation_draws and holds_batches
        return fetcher

    def _fetched(self, steps: Iterator[IndexStep], start: Position, workers: StartedWorkers) -> Iterator[Step]:
        waiting: deque[tuple[BatchInfo, Position]] = deque()
        ranks = self._distribution.reads_for

        def tasks() -> Iterator[Any]:
            yield from workers.start_tasks
            yield from repeat(None, start.turn)
            for deal, info, position in steps:
                waiting.append((info, position))
                yield {rank: slot for rank in ranks if (slot := deal[rank]) is not None}

        worker_positions = list(start.worker_positions)
        turn = start.turn
        for result in workers.run(tasks()):
            if result is None:
                continue
            batches, dataset_state = result
            info, position = waiting.popleft()
            if worker_positions:
                worker_positions[turn] = WorkerPosition(state=dataset_state)
                turn = (turn + 1) % len(worker_positions)
                position = position.moved(worker_positions=tuple(worker_positions), turn=turn)
            yield Step(batches, info, position)
