"""The samplers and stream shards that people build by hand. Prepared loaders need none of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler

from paceline.core.errors import ConfigurationError
from paceline.data import partition


class SeedableRandomSampler(RandomSampler):
    """Its order depends on a seed and the epoch alone."""

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed, self.epoch = torch.initial_seed() if data_seed is None else data_seed, 0

    def __iter__(self) -> Iterator[int]:
        self.generator = (self.generator or torch.Generator()).manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class SkipBatchSampler(BatchSampler):
    def __init__(self, batch_sampler: Any, skip_batches: int = 0) -> None:
        self.batch_sampler, self.skip_batches = batch_sampler, skip_batches

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batch_sampler, self.skip_batches, None)

    def __len__(self) -> int:
        return max(self.total_length - self.skip_batches, 0)

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)


class BatchSamplerShard(BatchSampler):
    """One process's batches. With `even_batches`, the last step is filled up from the start of the epoch."""

    def __init__(
        self,
        batch_sampler: Any,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        self.batch_sampler, self.num_processes, self.process_index = batch_sampler, num_processes, process_index
        self.split_batches, self.even_batches = split_batches, even_batches
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        if split_batches:
            _check_split(self.batch_size, num_processes)

    def __iter__(self) -> Iterator[Any]:
        ranks, batches = self.num_processes, iter(self.batch_sampler)
        size, first = (self.batch_size or 0) // (ranks if self.split_batches else 1), None
        while step := [list(it) for it in islice(batches, 1 if self.split_batches else ranks)]:
            first, samples = first or step, _joined(step)
            # Batches of the sampler's own sizes stay whole.
            regular = self.split_batches or (
                size and all(len(it) == size for it in step[:-1]) and len(step[-1]) <= size
            )
            if self.drop_last and (len(samples) < ranks * size if regular else len(step) < ranks):
                continue
            filling = first if self.even_batches else []
            deal = (
                partition.deal_samples(samples, 0, ranks, size, _joined(filling))
                if regular
                else partition.deal_batches(step, 0, ranks, filling)
            )
            if (slot := deal[self.process_index]) is not None:
                yield list(slot.indices)

    def __len__(self) -> int:
        if self.split_batches:
            return self.total_length
        return partition.count_steps(
            self.total_length, self.num_processes, 1, self.drop_last, self.even_batches, self.process_index
        )

    @property
    def total_length(self) -> int:
        return len(self.batch_sampler)


class IterableDatasetShard(IterableDataset[Any]):
    """One process's samples of a stream that each process reads whole."""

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
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.num_processes, self.process_index, self.split_batches = num_processes, process_index, split_batches
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.dataset, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.dataset, "set_epoch"):
            generator.manual_seed(self.epoch)
        size, samples, first = self._size, iter(self.dataset), None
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
