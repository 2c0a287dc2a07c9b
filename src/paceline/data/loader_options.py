"""What was decided when a loader was prepared."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.config.options import DataLoaderConfiguration
from paceline.core import pickling
from paceline.core.errors import ConfigurationError
from paceline.data import huggingface, partition
from paceline.data.user_state import DatasetState


@pickling.pickled(
    *("config", "presharded", "owns_sampler", "prepared_on", "dropped_batches", "custom_iter", "slice_fn"),
    *("global_batch_size", "is_training_loader", "reproducible"),
    held_seed=None,
    as_on=None,
    sharing=1,
)
@dataclass(frozen=True, slots=True)
class LoaderOptions:
    """The accelerator's settings for one loader, and what `prepare` has found out about it."""

    config: DataLoaderConfiguration
    presharded: bool = False
    """The user has given each rank its own data."""
    owns_sampler: bool = False
    """The loader had a `DistributedSampler` for this job, which stands for one order of the whole dataset."""
    prepared_on: tuple[int, int] = (0, 1)
    """The rank, and the number of ranks."""
    dropped_batches: int = 0
    """Batches of the unprepared loader that `skip_first_batches` took off."""
    custom_iter: DataLoader[Any] | None = None
    """A subclass with an `__iter__` of its own, which is read as a stream of finished batches."""
    slice_fn: Any = None
    global_batch_size: int | None = None
    is_training_loader: bool = False
    """Its batches enter `accumulate()`, or are expected to, so `global_batch_size` applies to it."""
    reproducible: bool = False
    held_seed: int | None = None
    """Keys the generators that the dataset and the collator hold. It is the fingerprint that they had at `prepare`."""
    as_on: int | None = None
    """Under `global_batch_size`: an epoch's end is filled up or cut as it would be without, on so many ranks."""
    sharing: int = 1
    """Under `reproducible=True`: how many neighbouring ranks shard a model, and so take micro-batches in turn."""


def micro_batches_in_update(loader: DataLoader[Any], options: LoaderOptions, ranks: int) -> int:
    """How many of the loader's batches make up `global_batch_size`. Raises if it cannot be the training loader."""
    total = options.global_batch_size or 0
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if not size:
        raise ConfigurationError(
            "global_batch_size needs a training loader with a batch_size. Give it one, or use "
            "gradient_accumulation_steps with backward(loss, weight=...)."
        )
    unit = size * ranks if options.presharded else size
    if total % unit:
        what = "the batch size of all processes together" if options.presharded else "the loader's batch size"
        raise ConfigurationError(
            f"global_batch_size={total} is not a multiple of {what}, {unit}. "
            f"Use {partition.ceil_div(total, unit) * unit}, for instance."
        )
    if options.reproducible:
        _check_reproducible(loader.dataset, options)
    return int(total // size)


def _check_reproducible(dataset: Any, options: LoaderOptions) -> None:
    if options.presharded or huggingface.split_by_node(dataset):
        raise ConfigurationError(
            "reproducible=True cannot train on data that is split by rank, whose order depends on the number of "
            "processes. Give every process the whole of it."
        )
    if not isinstance(dataset, IterableDataset) and DatasetState(dataset).carries:
        raise ConfigurationError(
            "reproducible=True cannot train on a map-style dataset with a state_dict, because each process's state "
            "depends on the samples that it reads. Draw from the global generators instead; Paceline seeds them."
        )
