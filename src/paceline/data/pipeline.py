"""Putting one pass together: order, workers, and what the ranks exchange."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from paceline.core import rng
from paceline.core.errors import DataError, DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data import distribution, spec
from paceline.data.map_style import order
from paceline.data.map_style import source as indexed
from paceline.data.spec import LoaderOptions
from paceline.data.state import Frozen, Mark, Position, Step
from paceline.data.stream import source as streams
from paceline.data.stream.worker_stream import Batching, Lane
from paceline.data.user_state import DatasetState, Given, SamplerState, has_state
from paceline.data.workers.pool import InProcess, Pool, unchanged
from paceline.data.workers.task import Begin, Fetcher, Source
from paceline.distributed import objects, topology
from paceline.distributed.process import Runtime, first_to_say


class Pipeline:
    """A loader as it is set up at this moment. Users may change `collate_fn` or `num_workers` between passes."""

    def __init__(self, loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime, given: Given) -> None:
        self.loader, self.options, self.runtime = loader, options, runtime
        self.layout = spec.describe(loader, options, runtime)
        self.samplers = spec.all_samplers(loader)
        custom = options.custom_iter
        # torchdata's DistributedSampler has a state, but its order is computed without it.
        holders = [] if self.layout.order in (spec.DISTRIBUTED, spec.SEEDABLE) else self.samplers
        if custom is not None:
            holders = [*holders, _Holder(custom.generator)]
        elif self.layout.is_stream and not has_state(loader.dataset):
            holders = [loader.dataset]  # A stream is its own sampler.
        self.sampler_state = SamplerState(holders, given)
        self.dataset_state = DatasetState(loader.dataset, given)
        self.workers = loader.num_workers if custom is None else 0
        self.is_copied = False
        """The batches go through a `Copier`, which pins what nothing else has."""
        self.pool: Pool | None = None
        """Persistent workers: the loader lends them to a pass, and takes them back."""
        self._running: InProcess | Pool | None = None

    def begin(self, position: Position) -> Position:
        """Complete a position from which a pass is about to start."""
        if position.started and (position.marks or self.dataset_state.carries):
            if position.workers != self.workers and not position.finished:
                warn(
                    f"The loader was saved with num_workers={position.workers}, and its dataset has a state in each "
                    f"worker. This epoch is finished with that many; the next one uses {self.workers}.",
                    DataWarning,
                )
            return position
        if position.started:
            if self.workers and not self.options.config.seed_samples:
                warn(
                    "With seed_samples=False, random draws in loader workers are not those of the uninterrupted run.",
                    DataWarning,
                )
            return position
        lanes = position.origin.lanes
        if lanes and (len(lanes) != self.workers or not self.loader.persistent_workers):
            warn(
                f"The states that {len(lanes)} persistent workers had built up in their datasets cannot pass to "
                f"num_workers={self.workers}. The workers start from the state of the main process's dataset.",
                DataWarning,
            )
            lanes = ()
        dataset = self.dataset_state.get() if self.dataset_state.carries else None
        origin = replace(position.origin, sampler=self.sampler_state.get(), dataset=dataset, lanes=lanes)
        # The loop's own process shows its dataset's state at any time, unless it has read ahead.
        marked = self.layout.is_stream or (self.dataset_state.carries and bool(self.workers or self.layout.split))
        return replace(
            position, origin=origin, workers=self.workers, marks=(Mark(),) * (marked and (self.workers or 1))
        )

    def workers_from(self, start: Position) -> int:
        """A pass whose workers have states goes on with as many as it began with."""
        return start.workers if start.marks or self.dataset_state.carries else self.workers

    def may_read_ahead(self, start: Position) -> bool:
        """Workers have done so in any case. Without them, an early read might miss what the loop changes."""
        has_workers = self.workers_from(start) > 0
        if self.layout.dispatch:  # Ranks that talk during a pass have to do so at the same steps.
            return objects.share(self.runtime, has_workers)
        return all(objects.exchange(self.runtime, has_workers)) if self.layout.split else has_workers

    def walk(self, seed: int, start: Position, draws_first: bool) -> order.Walk:
        generator = self.loader.generator
        shared = draws_first and any(generator is it for it in self.sampler_state.generators)
        return order.open_walk(self.layout, self.sampler_state, seed, start, generator if shared else None)

    def steps(
        self, seed: int, start: Position, skip: int, walk: order.Walk | None, name: str
    ) -> Generator[Step, None, None]:
        """The steps after `start` and `skip` more. `name` identifies this pass among the ranks."""
        layout, runtime = self.layout, self.runtime
        if start.finished:
            return
        reads = runtime.rank == 0 or not layout.dispatch
        steps: Iterator[Step]
        if layout.is_stream:
            lanes = self._lanes(seed, start) if reads else None
            if start.started:
                distribution.arrive(runtime, lanes, start)
            deal = streams.dealt if layout.window is None else streams.dealt_in_windows
            steps = deal(layout, lanes, self.options.dropped_batches) if lanes else iter(())
            if isinstance(self._running, InProcess):
                steps = self._running.together(steps)
        else:
            steps = self._indexed(seed, start, skip, walk) if walk is not None else iter(())
        if layout.dispatch:
            steps = distribution.sent(runtime, steps) if reads else distribution.received(runtime, start)
        elif layout.split:
            steps = distribution.aligned(runtime, steps, start, layout.even)
        elif runtime.size > 1 and layout.order not in (spec.SEQUENTIAL, spec.SHUFFLED):
            steps = self._compared(steps, name)
        if (row := topology.row_of(runtime)) is not None:
            steps = distribution.alike(row, runtime.rank, steps, name)
        if layout.is_stream and skip:
            quiet = runtime.rank > 0
            for _ in tqdm(islice(steps, skip), "Skipping batches", skip, leave=False, delay=1, disable=quiet):
                pass
        yield from steps

    def close(self, keep_workers: bool) -> None:
        if self._running is not None and not (keep_workers and self._running is self.pool):
            self._running.close()
            self.pool = None if self._running is self.pool else self.pool
        self._running = None

    def _indexed(self, seed: int, start: Position, skip: int, walk: order.Walk) -> Iterator[Step]:
        loader, layout = self.loader, self.layout
        fetcher = Fetcher(
            loader.dataset,
            loader.collate_fn,
            self.options.config.seed_samples,
            bool(start.marks),
            loader.batch_sampler is not None,
        )
        is_early = layout.dispatch or (layout.split and not self.workers_from(start))
        fetcher.copies = fetcher.collation_draws and is_early and self.runtime.size > 1
        # Any other sampler may follow the loop, so it is read no further ahead than torch would read it.
        is_fixed = isinstance(walk, order.Lookup)
        fetcher.is_pure &= is_fixed
        begins, answers = self._start(fetcher, seed, start)
        if layout.window is None:
            planned = indexed.planned(layout, walk, start, self.options.dropped_batches, skip)
        else:
            planned = islice(indexed.planned_in_windows(layout, walk, start, self.options.dropped_batches), skip, None)
        if is_fixed:
            planned = indexed.in_bursts(planned)
        return indexed.fetched(
            planned, start, range(layout.ranks) if layout.dispatch else [layout.rank], begins, answers
        )

    def _lanes(self, seed: int, start: Position) -> streams.Lanes:
        layout, options = self.layout, self.options
        dataset: Any = self.loader.dataset
        collate = self.loader.collate_fn
        if start.started:
            self.sampler_state.put(start.origin.sampler)
        if options.custom_iter is not None:
            dataset, collate = _Batches(options.custom_iter), unchanged
            self.dataset_state.put(start.origin.dataset if start.started else None)
        elif layout.sharded_here:
            dataset = dataset.shard(self.runtime.size, self.runtime.rank, contiguous=False)
            dataset.set_epoch(start.epoch)
        if start.started and not options.config.seed_samples:
            warn(
                "With seed_samples=False, a stream's random draws are not those of the uninterrupted run.", DataWarning
            )
        batching = Batching(
            layout.batch_size, layout.drop_last, layout.ranks if layout.split_batches else 1, options.slice_fn
        )
        return streams.Lanes(
            start, *self._start(Lane(dataset, collate, options.config.seed_samples, batching), seed, start)
        )

    def _start(self, source: Source, seed: int, start: Position) -> tuple[list[Begin], indexed.Answers]:
        workers = self.workers_from(start)
        persistent = self.loader.persistent_workers and workers == self.workers
        new = self.pool is None or not persistent or not self.pool.serves(source, workers)
        if not workers:
            self._running = InProcess(source, self.loader.pin_memory and not self.is_copied)
        elif new:
            # Ranks that read one stream must see one seed in their workers, and so must a persistent worker's epochs.
            rank = self.runtime.rank if self.layout.split or not self.layout.is_stream else 0
            key = rng.derive(seed, "workers", rank, 0 if persistent else start.epoch)
            pins = self.is_copied and not self.layout.dispatch
            self._running = Pool(source, self.loader, workers, key, persistent, pins)
            self.pool = self._running if persistent else self.pool
        else:
            self._running = self.pool
        assert self._running is not None
        key = rng.derive(seed, start.epoch, self.runtime.rank if self.layout.split else 0)
        marks = start.marks or (Mark(),) * (workers or 1)
        origins: tuple[Frozen, ...] = (None,) * len(marks)
        if start.marks and source.state.carries and (new or start.started):
            origins = start.origin.lanes or (start.origin.dataset if start.started else None,) * len(marks)
        return [Begin(start.epoch, key, *lane) for lane in zip(origins, marks, strict=True)], self._running.answers

    def _compared(self, steps: Iterator[Step], name: str) -> Iterator[Step]:
        """Check at both ends of a pass that the ranks see one order. A rank that comes first does not wait."""
        for number, step in enumerate(steps):
            position = step.position
            if number == 0 or position.finished:
                seen = [mark.upcoming for mark in position.marks] if self.options.config.seed_samples else []
                own = f"{fingerprint([position.samples, position.digest, seen]):016x}"
                label = "last" if position.finished else "first"
                if (other := first_to_say(self.runtime.store("order"), f"{name}/{label}", own)) != own:
                    self._report_disagreement(own, other)
            yield step

    def _report_disagreement(self, own: str, other: str) -> None:
        remedy = "If each is meant to have its own part, use prepare_data_loader(loader, presharded=True)."
        if not self.layout.is_stream:
            raise DataError(
                f"The sampler gives the processes different orders ({own} and {other}), so samples would be lost and "
                f"repeated. Seed it alike on each. {remedy}"
            )
        warn(
            "The processes read different samples from a stream that each of them takes to be the whole. If its order "
            f"differs, samples are lost and repeated: seed it alike on each, or use dispatch_batches=True. {remedy}",
            DataWarning,
        )


class _Batches:
    """Another loader's batches, as a stream's samples."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)


class _Holder:
    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
