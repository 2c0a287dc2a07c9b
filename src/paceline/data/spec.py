"""What kind of loader a user built, and therefore how the ranks divide it."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)

from paceline.config.options import DataLoaderConfiguration
from paceline.core.errors import ConfigurationError
from paceline.core.fingerprint import fingerprint
from paceline.data import huggingface, partition
from paceline.data.state import Shape
from paceline.data.user_state import DatasetState, samplers_in
from paceline.distributed.process import Runtime

STREAM = "a stream"
SEQUENTIAL = "sequential"
SHUFFLED = "shuffled"
SEEDABLE = "the seedable sampler's"
DISTRIBUTED = "a DistributedSampler's"
SAMPLER = "a sampler's"
BATCH_SAMPLER = "a batch sampler's"


class Shown:
    """What a prepared loader shows as its `batch_sampler`, in place of the one that it reads."""

    batch_sampler: Any


@dataclass(frozen=True, slots=True)
class LoaderOptions:
    """What was decided when a loader was prepared."""

    config: DataLoaderConfiguration
    presharded: bool = False
    owns_sampler: bool = False
    """The loader had a `DistributedSampler` for this job, which stands for one order of the whole dataset."""
    prepared_on: tuple[int, int] = (0, 1)
    dropped_batches: int = 0
    """Batches of the unprepared loader that `skip_first_batches` took off."""
    custom_iter: DataLoader[Any] | None = None
    """A subclass with an `__iter__` of its own, which is read as a stream of finished batches."""
    slice_fn: Any = None
    global_batch_size: int | None = None
    governed: bool = False
    """The loader drives `accumulate()`, or is expected to, so `global_batch_size` applies to it."""
    reproducible: bool = False


@dataclass(frozen=True, slots=True)
class Layout:
    order: str
    sampler: Any
    """What gives the indices: one at a time, or in batches for a batch sampler."""
    batch_size: int | None
    """Of the user's loader; None where it takes whole batches from elsewhere."""
    drop_last: bool
    even: bool
    split_batches: bool
    split: bool
    """Each rank walks its own data."""
    sharded_here: bool
    dispatch: bool
    ranks: int
    """How many ranks one plan deals to."""
    rank: int
    window: int | None
    """The micro-batches that one plan deals for each update."""

    @property
    def size(self) -> int:
        """The samples in one rank's full batch."""
        return (self.batch_size or 1) // (self.ranks if self.split_batches and self.batch_size else 1)

    @property
    def is_stream(self) -> bool:
        return self.order == STREAM

    def shape(self, dataset: Any, runtime: Runtime) -> Shape:
        length = len(dataset) if hasattr(dataset, "__len__") and not self.is_stream else None
        return Shape(
            self.order,
            length,
            selection(dataset),
            self.batch_size,
            runtime.size,
            runtime.rank,
            self.split,
            self.dispatch,
            self.window,
        )

    def count_steps(self, loader: DataLoader[Any], options: LoaderOptions) -> int:
        """Raises TypeError, as `len` does, where the sampler or the stream has no length."""
        if self.window is not None:
            return partition.count_window_steps(
                self._count_batches(loader, options) - options.dropped_batches, self.window, self.ranks
            )
        if self.order == DISTRIBUTED:
            each = partition.ceil_div(distributed_length(self.sampler, self.ranks), self.ranks)
            return partition.count_steps(
                each - options.dropped_batches * self.size, 1, self.size, self.drop_last, True, 0
            )
        if self.order in (STREAM, BATCH_SAMPLER):
            batches = max(self._count_batches(loader, options) - options.dropped_batches, 0)
            if self.split_batches:
                return batches
            return partition.count_steps(batches, self.ranks, 1, self.drop_last, self.even, self.rank)
        samples = len(self.sampler) - options.dropped_batches * (self.batch_size or 1)
        return partition.count_steps(samples, self.ranks, self.size, self.drop_last, self.even, self.rank)

    def _count_batches(self, loader: DataLoader[Any], options: LoaderOptions) -> int:
        if options.custom_iter is not None:
            return len(options.custom_iter)
        if self.order == BATCH_SAMPLER:
            return len(self.sampler)
        sized: Any = loader.dataset if self.order in (STREAM, DISTRIBUTED) else self.sampler
        return partition.count_steps(len(sized), 1, self.batch_size or 1, self.drop_last, True, 0)


def describe(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime) -> Layout:
    config = options.config
    order, sampler, batch_size, drop_last = _order(loader, options)
    sharded_here = (
        runtime.size > 1
        and config.dispatch_batches is False
        and not (options.presharded or config.split_batches or options.global_batch_size)
        and options.custom_iter is None
        and huggingface.can_shard(loader.dataset, runtime.size)
    )
    if options.presharded and options.prepared_on[1] != runtime.size:
        raise ConfigurationError(
            f"This loader holds one part of data that was split for {options.prepared_on[1]} processes, but this job "
            f"has {runtime.size}. Build and prepare the loader again."
        )
    split = runtime.size > 1 and (options.presharded or sharded_here)
    ranks, rank = (1, 0) if split else (runtime.size, runtime.rank)
    split_batches = config.split_batches and ranks > 1 and order != DISTRIBUTED
    if split_batches and batch_size is not None and batch_size % ranks:
        raise ConfigurationError(
            f"With split_batches=True the batch size must be a multiple of the number of processes, but {batch_size} "
            f"is not a multiple of {ranks}. Use batch_size={partition.ceil_div(batch_size, ranks) * ranks}, for instance."
        )
    if split_batches and batch_size is None and order not in (STREAM, BATCH_SAMPLER):
        raise ConfigurationError(
            "split_batches=True needs a batch_size or a batch_sampler, and this loader has neither. "
            "Give it one, or use split_batches=False."
        )
    dispatch = ranks > 1 and (order == STREAM if config.dispatch_batches is None else config.dispatch_batches)
    window = micro_batches(loader, options, runtime) if options.governed and not split else None
    even = config.even_batches or options.governed
    return Layout(
        order, sampler, batch_size, drop_last, even, split_batches, split, sharded_here, dispatch, ranks, rank, window
    )


def micro_batches(loader: DataLoader[Any], options: LoaderOptions, runtime: Runtime) -> int:
    """How many of the loader's batches make up `global_batch_size`. Raises if it cannot drive such updates."""
    total = options.global_batch_size or 0
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not size:
        raise ConfigurationError(
            "global_batch_size needs a training loader with a batch_size. Give it one, or use "
            "gradient_accumulation_steps with backward(loss, weight=...)."
        )
    unit = size * (runtime.size if options.presharded else 1)
    if total % unit:
        what = (
            f"the batch size of all processes together, {unit}"
            if options.presharded
            else f"the loader's batch size, {size}"
        )
        raise ConfigurationError(
            f"global_batch_size={total} is not a multiple of {what}. Use {partition.ceil_div(total, unit) * unit}, for "
            "instance."
        )
    if options.reproducible and (options.presharded or huggingface.split_by_node(loader.dataset)):
        raise ConfigurationError(
            "reproducible=True cannot train on data that is split by rank, whose order depends on the number of "
            "processes. Give every process the whole of it."
        )
    if (
        options.reproducible
        and not isinstance(loader.dataset, IterableDataset)
        and DatasetState(loader.dataset).carries
    ):
        raise ConfigurationError(
            "reproducible=True cannot train on a map-style dataset with a state_dict, because each process's state "
            "depends on the samples that it reads. Draw from the global generators instead; Paceline seeds them."
        )
    return int(total // size)


def selection(dataset: Any) -> int:
    """Tells apart datasets that were shuffled or split with other seeds. It reads no sample."""
    if isinstance(dataset, Subset):
        return fingerprint([dataset.indices[:1000], selection(dataset.dataset)])
    if isinstance(dataset, ConcatDataset):
        return fingerprint(list(map(selection, dataset.datasets)))
    return (
        fingerprint(huggingface.selected_rows(dataset)[:1000].tolist())
        if huggingface.is_table(dataset)
        else huggingface.shuffle_seeds(dataset)
    )


def distributed_length(sampler: Any, ranks: int) -> int:
    length = len(sampler.dataset)
    return length - length % ranks if sampler.drop_last else length


def index_source(loader: DataLoader[Any]) -> tuple[Any, int | None, bool]:
    """The sampler, looking through a stock `BatchSampler`, with the batch size and `drop_last`."""
    batches = _batch_sampler(loader)
    if batches is None:
        return loader.sampler, None, False
    if behaves_like(batches, BatchSampler):
        return batches.sampler, batches.batch_size, batches.drop_last
    return batches, None, bool(getattr(batches, "drop_last", False))


def all_samplers(loader: DataLoader[Any]) -> list[Any]:
    if isinstance(loader.dataset, IterableDataset):
        return []
    return samplers_in(loader.sampler if loader.batch_sampler is None else _batch_sampler(loader))


def behaves_like(value: Any, stock: Any) -> bool:
    """Whether `value` iterates as torch's class does. torchdata's versions add only their own kind of state."""
    iterate = getattr(type(value), "__iter__", None)
    from_torchdata = getattr(iterate, "__module__", "").startswith("torchdata.")
    return isinstance(value, stock) and (iterate is stock.__iter__ or from_torchdata)


def _batch_sampler(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return batches.batch_sampler if isinstance(batches, Shown) else batches


def _order(loader: DataLoader[Any], options: LoaderOptions) -> tuple[str, Any, int | None, bool]:
    if options.custom_iter is not None:
        return STREAM, None, None, False
    if isinstance(loader.dataset, IterableDataset):
        return STREAM, None, loader.batch_size, loader.drop_last
    sampler, batch_size, drop_last = index_source(loader)
    if sampler is _batch_sampler(loader):
        order = BATCH_SAMPLER
    elif options.owns_sampler and behaves_like(sampler, DistributedSampler):
        order = DISTRIBUTED
    elif behaves_like(sampler, SequentialSampler):
        order = SEQUENTIAL
    elif not behaves_like(sampler, RandomSampler):
        order = SAMPLER
    elif options.config.use_seedable_sampler:
        order = SEEDABLE
    elif sampler.generator is None and not sampler.replacement and len(sampler) == len(sampler.data_source):
        order = SHUFFLED
    else:
        order = SAMPLER
    return order, sampler, batch_size, drop_last
