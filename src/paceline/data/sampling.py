"""How the user's loader chooses its samples, read from its samplers' classes."""

from typing import Any, NamedTuple

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from paceline.data.loader_options import LoaderOptions
from paceline.data.state import Order
from paceline.data.user_state import samplers_in


class ShownBatchSampler:
    """What a prepared loader shows as its `batch_sampler`, in place of the one that it reads."""

    batch_sampler: Any


class Sampling(NamedTuple):
    """The order of a loader's samples, and how it groups them."""

    order: Order
    sampler: Any
    """What gives the indices: one at a time, or in batches for a batch sampler. A stream has none."""
    batch_size: int | None
    """None where the loader takes whole batches from elsewhere."""
    drop_last: bool


def sampling_of(loader: DataLoader[Any], options: LoaderOptions) -> Sampling:
    """Look at a loader as it is now."""
    if options.custom_iter is not None:
        return Sampling(Order.STREAM, None, None, False)
    if isinstance(loader.dataset, IterableDataset):
        return Sampling(Order.STREAM, None, loader.batch_size, loader.drop_last)
    sampler, batch_size, drop_last = index_source(loader)
    order = Order.BATCH_SAMPLER if sampler is _batch_sampler(loader) else _order_of(sampler, options)
    return Sampling(order, sampler, batch_size, drop_last)


def index_source(loader: DataLoader[Any]) -> tuple[Any, int | None, bool]:
    """The sampler, looking through a stock `BatchSampler`, with the batch size and `drop_last`."""
    batches = _batch_sampler(loader)
    if batches is None:
        return loader.sampler, None, False
    if behaves_like(batches, BatchSampler):
        return batches.sampler, batches.batch_size, batches.drop_last
    return batches, None, bool(getattr(batches, "drop_last", False))


def sampler_holder(loader: DataLoader[Any]) -> Any:
    """The innermost batch sampler, or else the loader: that whose `sampler` gives single indices."""
    holder: Any = loader.batch_sampler
    if holder is None:
        holder = loader.sampler if hasattr(loader.sampler, "sampler") else loader
    while (inner := getattr(holder, "batch_sampler", None)) is not None:
        holder = inner
    return holder


def all_samplers(loader: DataLoader[Any]) -> list[Any]:
    """The loader's sampler or batch sampler, and those that it wraps."""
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
    return batches.batch_sampler if isinstance(batches, ShownBatchSampler) else batches


def _order_of(sampler: Any, options: LoaderOptions) -> Order:
    if options.owns_sampler and behaves_like(sampler, DistributedSampler):
        return Order.DISTRIBUTED
    if behaves_like(sampler, SequentialSampler):
        return Order.SEQUENTIAL
    if not behaves_like(sampler, RandomSampler):
        return Order.SAMPLER
    if options.config.use_seedable_sampler:
        return Order.SEEDABLE
    if sampler.generator is None and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return Order.SHUFFLED
    return Order.SAMPLER
