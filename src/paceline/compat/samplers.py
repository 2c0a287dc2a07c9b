"""The samplers and stream shards that people build by hand. Prepared loaders need none of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from paceline.core.errors import ConfigurationError
from paceline.data import partition


class SeedableRandomSampler(RandomSampler):
    """Its order depends on a seed and the epoch alone. The epoch grows with each complete iteration.

    Args:
        *args: As for `RandomSampler`.
        data_seed: The seed of epoch 0. By default, torch's initial seed.
        **kwargs: As for `RandomSampler`.
    """

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def __iter__(self) -> Iterator[int]:
        self.generator = (self.generator or torch.Generator()).manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's order.

        Args:
            epoch: Added to the seed.
        """
        self.epoch = epoch


class SkipBatchSampler(BatchSampler):
    """A batch sampler without its first batches.

    Args:
        batch_sampler: Any iterable of lists of indices.
        skip_batches: How many to leave out.
    """

    def __init__(self, batch_sampler: Any, skip_batches: int = 0) -> None:
        self.batch_sampler = batch_sampler
        self.skip_batches = skip_batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batch_sampler, self.skip_batches, None)

    def __len__(self) -> int:
        return max(self.total_length - self.skip_batches, 0)

    @property
    def total_length(self) -> int:
        """The length of `batch_sampler`."""
        return len(self.batch_sampler)


class BatchSamplerShard(BatchSampler):
    """One process's batches of a batch sampler.

    Args:
        batch_sampler: Any iterable of lists of indices, the same on all processes.
        num_processes: How many to divide among.
        process_index: Whose batches to give.
        split_batches: Cut each batch among the processes, and not give each a whole one.
        even_batches: Fill up the last step from the start of the epoch.

    Raises:
        ConfigurationError: With `split_batches`, the batch size is no multiple of `num_processes`.
    """

    def __init__(
        self,
        batch_sampler: Any,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        self.batch_sampler = batch_sampler
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches
        self.even_batches = even_batches
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        if split_batches:
            _check_split(self.batch_size, num_processes)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.batch_sampler)
        first = None
        while step := [list(batch) for batch in islice(batches, 1 if self.split_batches else self.num_processes)]:
            first = first or step
            deal = self._deal(step, first if self.even_batches else [])
            if deal and (slot := deal[self.process_index]) is not None:
                yield list(slot.indices)

    def _deal(self, step: list[list[Any]], filling: list[list[Any]]) -> partition.Deal | None:
        """None for a step that is dropped."""
        ranks = self.num_processes
        size = (self.batch_size or 0) // (ranks if self.split_batches else 1)
        is_regular = size and all(len(batch) == size for batch in step[:-1]) and len(step[-1]) <= size
        if not (self.split_batches or is_regular):  # Batches of the sampler's own sizes stay whole.
            return None if self.drop_last and len(step) < ranks else partition.deal_batches(step, 0, ranks, filling)
        samples = _joined(step)
        if self.drop_last and len(samples) < ranks * size:
            return None
        return partition.deal_samples(samples, 0, ranks, size, _joined(filling))

    def __len__(self) -> int:
        if self.split_batches:
            return self.total_length
        return partition.count_steps(
            self.total_length, self.num_processes, 1, self.drop_last, self.even_batches, self.process_index
        )

    @property
    def total_length(self) -> int:
        """The length of `batch_sampler`."""
        return len(self.batch_sampler)


class IterableDatasetShard(IterableDataset[Any]):
    """One process's samples of a stream that each process reads whole.

    Args:
        dataset: The stream, the same on all processes.
        batch_size: That of the loader which will read this.
        drop_last: Leave out a last step that is not full. Otherwise it is filled up from the first.
        num_processes: How many to divide among.
        process_index: Whose samples to give.
        split_batches: `batch_size` is that of all processes together.

    Raises:
        ConfigurationError: With `split_batches`, the batch size is no multiple of `num_processes`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
    ) -> None:
        if split_batches and batch_size > 1:
            _check_split(batch_size, num_processes)
        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch.

        Args:
            epoch: Passed on to the stream's `set_epoch`. If it has none, this seeds its `generator`.
        """
        self.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.dataset, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.dataset, "set_epoch"):
            generator.manual_seed(self.epoch)
        size = self._size
        samples = iter(self.dataset)
        first = None
        while step := list(islice(samples, size * self.num_processes)):
            first = first or step
            if len(step) == size * self.num_processes or not self.drop_last:
                slot = partition.deal_samples(step, 0, self.num_processes, size, first)[self.process_index]
                yield from slot.indices if slot else ()

    def __len__(self) -> int:
        return (
            partition.count_steps(len(self.dataset), self.num_processes, self._size, self.drop_last, True, 0)
            * self._size
        )

    @property
    def _size(self) -> int:
        return max(self.batch_size // self.num_processes, 1) if self.split_batches else self.batch_size


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [index for batch in batches for index in batch]


def _check_split(batch_size: int | None, processes: int) -> None:
    if not batch_size or batch_size % processes:
        raise ConfigurationError(
            f"With split_batches=True the batch size must be a multiple of the {processes} processes, but is "
            f"{batch_size}."
        )
