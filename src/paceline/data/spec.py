"""Reading the user's loader, and choosing its `BatchSource` and `Distribution`. No other file makes that choice."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from paceline.core.errors import ConfigurationError
from paceline.data import huggingface, partition, selection
from paceline.data.batch_source import BatchPlan, BatchSource
from paceline.data.distribution import Dispatched, Distribution, Presharded, SharedPlan
from paceline.data.loader_options import LoaderOptions, micro_batches_in_update
from paceline.data.map_style.source import MapStyleSource
from paceline.data.sampling import Sampling, sampling_of
from paceline.data.state import LoaderSignature, Order, Position
from paceline.data.stream.source import StreamSource
from paceline.data.user_objects import UserObjects
from paceline.data.user_state import Given
from paceline.distributed.process import Runtime


@dataclass(frozen=True, slots=True)
class LoaderSpec:
    """A loader as it is set up at this moment. Users may change `collate_fn` or `num_workers` between iterations."""

    loader: DataLoader[Any]
    options: LoaderOptions
    plan: BatchPlan
    source: BatchSource
    distribution: Distribution

    @property
    def user(self) -> UserObjects:
        """The sampler and the dataset, as holders of state."""
        return self.source.user

    @property
    def workers(self) -> int:
        """The workers of a new epoch. A loader with an `__iter__` of its own starts its own."""
        return self.loader.num_workers if self.options.custom_iter is None else 0

    def workers_from(self, start: Position) -> int:
        """An epoch whose workers have states goes on with as many as it began with."""
        return start.workers if start.worker_positions or self.user.dataset.carries else self.workers

    def signature(self, long_selection: int | None) -> LoaderSignature:
        """What a position of this loader refers to. The caller has `long_selection`, which is slow to compute."""
        runtime = self.distribution.runtime
        return LoaderSignature(
            order=self.source.order.value,
            length=self.source.length(),
            selection=selection.selection(self.loader.dataset),
            batch_size=self.plan.batch_size,
            processes=runtime.size,
            rank=runtime.rank,
            presharded=self.distribution.has_own_data,
            dispatched=self.distribution.sends_batches,
            window=self.plan.window,
            long_selection=long_selection,
        )


def describe(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime, given: Given) -> LoaderSpec:
    """Look at a loader, without reading from it. Raises `ConfigurationError` if the ranks cannot divide it."""
    sampling = sampling_of(loader, options)
    if options.presharded and options.prepared_on[1] != runtime.size:
        raise ConfigurationError(
            f"This loader holds one part of data that was split for {options.prepared_on[1]} processes, but this job "
            f"has {runtime.size}. Build and prepare the loader again."
        )
    takes_shards = _can_take_shards(loader, options, runtime)
    even = options.config.even_batches or options.is_training_loader
    distribution = _choose_distribution(options, sampling, runtime, takes_shards, even)
    plan = _plan(loader, options, sampling, distribution, even)
    source: BatchSource
    if sampling.order is Order.STREAM:
        source = StreamSource(loader, options, plan, distribution, given, takes_shards)
    else:
        source = MapStyleSource(loader, options, plan, distribution, given, sampling)
    return LoaderSpec(loader, options, plan, source, distribution)


def _can_take_shards(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime) -> bool:
    """Whether each rank can read some shards of a stream, where it would otherwise read all and drop the most."""
    return (
        runtime.size > 1
        and options.config.dispatch_batches is False
        and not (options.presharded or options.config.split_batches or options.global_batch_size)
        and options.custom_iter is None
        and huggingface.can_shard(loader.dataset, runtime.size)
    )


def _choose_distribution(
    options: LoaderOptions, sampling: Sampling, runtime: Runtime, takes_shards: bool, even: bool
) -> Distribution:
    dispatches = options.config.dispatch_batches
    if dispatches is None:
        dispatches = sampling.order is Order.STREAM
    if runtime.size > 1 and (options.presharded or takes_shards):
        return Presharded(runtime, fills_up=even)
    if runtime.size > 1 and dispatches:
        return Dispatched(runtime)
    return SharedPlan(runtime, compares_samples=options.config.seed_samples)


def _plan(
    loader: DataLoader[Any], options: LoaderOptions, sampling: Sampling, distribution: Distribution, even: bool
) -> BatchPlan:
    runtime = distribution.runtime
    ranks = 1 if distribution.has_own_data else runtime.size
    rank = 0 if distribution.has_own_data else runtime.rank
    split_batches = options.config.split_batches and ranks > 1 and sampling.order is not Order.DISTRIBUTED
    if split_batches:
        _check_split(sampling, ranks)
    window = None
    if options.is_training_loader and not distribution.has_own_data:
        window = micro_batches_in_update(loader, options, ranks)
    return BatchPlan(
        sampling.batch_size,
        sampling.drop_last,
        even,
        split_batches,
        ranks,
        rank,
        window,
        options.dropped_batches,
        as_on=options.as_on if options.config.even_batches or sampling.drop_last else None,
        sharing=options.sharing if ranks % options.sharing == 0 else 1,  # A pickle may have come to another job.
    )


def _check_split(sampling: Sampling, ranks: int) -> None:
    size = sampling.batch_size
    if size is not None and size % ranks:
        raise ConfigurationError(
            f"With split_batches=True the batch size must be a multiple of the number of processes, but {size} "
            f"is not a multiple of {ranks}. Use batch_size={partition.ceil_div(size, ranks) * ranks}, for instance."
        )
    if size is None and sampling.order not in (Order.STREAM, Order.BATCH_SAMPLER):
        raise ConfigurationError(
            "split_batches=True needs a batch_size or a batch_sampler, and this loader has neither. "
            "Give it one, or use split_batches=False."
        )
