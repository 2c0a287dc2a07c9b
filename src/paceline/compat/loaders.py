"""Accelerate's loader classes, each a prepared loader that belongs to no accelerator."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from paceline.compat.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler
from paceline.compat.state import PartialState
from paceline.config.options import DataLoaderConfiguration, GradientAccumulationPlugin
from paceline.core import checks, pickling, torch_private
from paceline.core.errors import ConfigurationError
from paceline.data import sampling
from paceline.data.cursor import Cursor
from paceline.data.loader import PreparedLoader, cursor_of
from paceline.data.loader_options import LoaderOptions
from paceline.data.registry import Loaders
from paceline.distributed import objects
from paceline.distributed.process import Runtime, placement
from paceline.distributed.topology import flat
from paceline.loop.state import Loop


class StandsFor(type):
    """A class whose instances include what `prepare` returns in its place."""

    def __instancecheck__(cls, value: Any) -> bool:
        includes = vars(cls).get("_includes")
        return issubclass(type(value), cls) or (includes is not None and includes(value))

    def __subclasscheck__(cls, kind: type) -> bool:
        return super().__subclasscheck__(kind) or issubclass(kind, vars(cls).get("_includes_classes", ()))


class _Placed(Runtime):
    """This job or, `alone`, this process as a job of its own, on a given device."""

    def __init__(self, device: Any, alone: bool) -> None:
        super().__init__(cpu=device is None)
        self.device = torch.device(device or "cpu")
        self._arguments = device, alone
        if alone:
            self.rank = 0
            self.size = 1

    def __reduce__(self) -> tuple[Any, ...]:
        return _Placed, self._arguments


class _Built(PreparedLoader, metaclass=StandsFor):
    """With `use_stateful_dataloader=True`, an instance is of a subclass that is a `StatefulDataLoader` too."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        position = {DataLoaderAdapter: 1, DataLoaderShard: 5, DataLoaderDispatcher: 3, SkipDataLoader: 2}.get(cls)
        if position is None or not kwargs.get("use_stateful_dataloader", args[position:][:1] == (True,)):
            return object.__new__(cls)
        # By name, because that module needs torchdata, and subclasses these classes.
        return object.__new__(importlib.import_module("paceline.compat.stateful").VARIANTS[cls])


class DataLoaderAdapter(_Built):
    """A loader of this process alone, and the base of the others. Every prepared loader is an instance.

    Args:
        dataset: As for `DataLoader`.
        use_stateful_dataloader: Be an instance of torchdata's `StatefulDataLoader`. `state_dict` works either way.
        batch_sampler: As for `DataLoader`.
        **kwargs: As for `DataLoader`.
    """

    _includes_classes = PreparedLoader

    def __init__(
        self, dataset: Any, use_stateful_dataloader: bool = False, batch_sampler: Any = None, **kwargs: Any
    ) -> None:
        loader = DataLoader(dataset, batch_sampler=batch_sampler, **kwargs)
        self._become(_prepared(loader, DataLoaderConfiguration(), None, True), 0)

    def _become(self, prepared: PreparedLoader, skip_batches: int, iteration: int = 0) -> None:
        vars(self).update(vars(prepared), _skip=checks.integer("skip_batches", skip_batches, 0))
        if iteration:
            self.set_epoch(iteration)

    @property
    def skip_batches(self) -> int:
        """The batches that each iteration leaves out at the start of its epoch."""
        return self._skip


class DataLoaderShard(DataLoaderAdapter):
    """Gives the batches of its own sampler, on `device`. A `BatchSamplerShard` divides them among processes.

    Args:
        dataset: As for `DataLoader`.
        device: Where to put each batch. None leaves it where it is.
        rng_types: Global RNGs to copy from the main rank as each epoch begins: "torch", or the device's type.
        synchronized_generator: Not needed: the ranks' samplers are given the main rank's RNGs in any case.
        skip_batches: How many batches to leave out at the start of each epoch.
        use_stateful_dataloader: Be an instance of torchdata's `StatefulDataLoader`. `state_dict` works either way.
        torch_device_mesh: Only checked: one with a `tp` axis is refused.
        iteration: The first epoch.
        **kwargs: As for `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        device: Any = None,
        rng_types: Sequence[str] | None = None,
        synchronized_generator: Any = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        config = DataLoaderConfiguration(non_blocking=_non_blocking, dispatch_batches=False)
        shard = kwargs.get("batch_sampler")
        place = placement()
        of_this_job = type(shard) is BatchSamplerShard and (shard.process_index, shard.num_processes) == (
            place.rank,
            place.size,
        )
        if of_this_job and isinstance(shard, BatchSamplerShard):  # Then gather_for_metrics knows what fills it up.
            config = replace(config, split_batches=shard.split_batches, even_batches=shard.even_batches)
            kwargs["batch_sampler"] = shard.batch_sampler
        prepared = _prepared(
            DataLoader(dataset, **kwargs), config, device, not of_this_job, rng_types, torch_device_mesh
        )
        self._become(with_shown_shard(prepared), skip_batches, iteration)

    @staticmethod
    def _includes(value: Any) -> bool:
        return _is_from_prepare(value) and not _dispatches(value)


class DataLoaderDispatcher(DataLoaderAdapter):
    """The main process reads, and sends each process its batch. Every rank must make one.

    Args:
        dataset: As for `DataLoader`.
        split_batches: Cut each batch among the ranks, and not give each a whole one.
        skip_batches: How many batches to leave out at the start of each epoch.
        use_stateful_dataloader: Be an instance of torchdata's `StatefulDataLoader`. `state_dict` works either way.
        slice_fn: Cuts a stream's finished batch for `split_batches`, as `slice_fn(batch, rows, process_index=,
            num_processes=)`.
        torch_device_mesh: Only checked: one with a `tp` axis is refused.
        iteration: The first epoch.
        **kwargs: As for `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        split_batches: bool = False,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        slice_fn: Any = None,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **kwargs: Any,
    ) -> None:
        config = DataLoaderConfiguration(split_batches, dispatch_batches=True, non_blocking=_non_blocking)
        if _drop_last and kwargs.get("batch_sampler") is None:
            kwargs.setdefault("drop_last", True)
        loader = DataLoader(dataset, **kwargs)
        prepared = _prepared(loader, config, PartialState().device, False, None, torch_device_mesh, slice_fn)
        self._become(prepared, skip_batches, iteration)

    @staticmethod
    def _includes(value: Any) -> bool:
        return _is_from_prepare(value) and _dispatches(value)


class SkipDataLoader(DataLoaderAdapter):
    """A loader of this process alone, without the first batches of each epoch.

    Args:
        dataset: As for `DataLoader`.
        skip_batches: How many batches to leave out.
        use_stateful_dataloader: Be an instance of torchdata's `StatefulDataLoader`. `state_dict` works either way.
        **kwargs: As for `DataLoader`.
    """

    def __init__(
        self, dataset: Any, skip_batches: int = 0, use_stateful_dataloader: bool = False, **kwargs: Any
    ) -> None:
        self._become(_prepared(DataLoader(dataset, **kwargs), DataLoaderConfiguration(), None, True), skip_batches)


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: Any = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Sequence[str] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: Any = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: Any = None,
) -> PreparedLoader:
    """Divide a loader without an `Accelerator`. For this job's own processes, every rank must call it.

    Args:
        dataloader: The loader of all the data.
        device: Where `put_on_device` puts the batches. By default, this process's device.
        num_processes: How many to divide among. By default, this job's.
        process_index: Whose batches to give. By default, this process's. It may be one of another job than this.
        split_batches: Cut each batch among the processes, and not give each a whole one.
        put_on_device: Move each batch to `device`.
        rng_types: Global RNGs to copy from the main rank as each epoch begins: "torch", or the device's type.
        dispatch_batches: Have the main process read for all. By default it does for a stream, with `put_on_device`.
        even_batches: Fill up the last step, so that all get equally many batches.
        slice_fn_for_dispatch: Cuts a stream's finished batch for `split_batches`.
        use_seedable_sampler: Shuffle in Accelerate's seedable order.
        data_seed: Seeds the order and the samples' randomness.
        non_blocking: Passed to `Tensor.to`.
        use_stateful_dataloader: Give an instance of torchdata's `StatefulDataLoader`.
        torch_device_mesh: Only checked: one with a `tp` axis is refused.

    Returns:
        A loader of one process's batches.

    Raises:
        ConfigurationError: `dispatch_batches=True` comes without `put_on_device`, or for another job's process.
    """
    if dispatch_batches and not put_on_device:
        raise ConfigurationError("dispatch_batches=True needs put_on_device=True.")
    state = PartialState()
    size = state.num_processes if num_processes is None else num_processes
    rank = state.process_index if process_index is None else process_index
    dispatch = dispatch_batches if put_on_device else False
    config = DataLoaderConfiguration(
        split_batches, dispatch, even_batches, use_seedable_sampler, data_seed, non_blocking, use_stateful_dataloader
    )
    total = _total_batch_size(dataloader, split_batches, size)
    alone = (rank, size) != (state.process_index, state.num_processes)
    if alone and size > 1:
        dataloader = _one_part(dataloader, config, rank, size)
    device = (device or state.device) if put_on_device else None
    prepared = _prepared(dataloader, config, device, alone, rng_types, torch_device_mesh, slice_fn_for_dispatch)
    prepared._total_batch_size = total if alone else None
    return with_shown_shard(prepared)


def get_sampler(dataloader: DataLoader[Any]) -> Any:
    """Look through a loader's batch samplers.

    Args:
        dataloader: A loader, prepared or not.

    Returns:
        Its sampler of single indices.
    """
    holder = sampling.sampler_holder(dataloader)
    return getattr(holder, "sampler", holder)


class _ShownShard(BatchSamplerShard, sampling.ShownBatchSampler):
    """A prepared loader's `batch_sampler`. `Trainer` sets its `num_processes` to 1 to keep its own split by rank."""

    def __init__(self, batch_sampler: Any, cursor: Cursor) -> None:
        config = cursor.options.config
        runtime = cursor.topology.data
        super().__init__(batch_sampler, runtime.size, runtime.rank, False, config.even_batches)
        self.split_batches = config.split_batches
        self._cursor = cursor

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, ["_cursor"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, ["_cursor"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_processes" and "_cursor" in vars(self) and value != self.num_processes:
            if value != 1:
                raise ConfigurationError(
                    "A prepared loader's num_processes can only be set to 1, for data that is split."
                )
            self._cursor.make_presharded(max(objects.exchange(self._cursor.topology.data, len(self.batch_sampler))))
        super().__setattr__(name, value)


def with_shown_shard(loader: PreparedLoader) -> PreparedLoader:
    """Have a loader that divides map-style data show a `BatchSamplerShard`, as Accelerate's does."""
    shown = loader.batch_sampler
    cursor = cursor_of(loader)
    is_divisible = not (cursor.options.presharded or isinstance(loader.dataset, IterableDataset))
    divides = cursor.topology.data.size > 1 and is_divisible
    if divides and shown is not None and not isinstance(shown, _ShownShard) and not _dispatches(loader):
        vars(loader)["batch_sampler"] = _ShownShard(shown, cursor)
    return loader


def _is_from_prepare(value: Any) -> bool:
    return isinstance(value, PreparedLoader) and not isinstance(value, _Built)


def _dispatches(loader: PreparedLoader) -> bool:
    chosen = cursor_of(loader).options.config.dispatch_batches
    return isinstance(loader.dataset, IterableDataset) if chosen is None else chosen


def _prepared(
    loader: DataLoader[Any],
    config: DataLoaderConfiguration,
    device: Any,
    alone: bool,
    rng_types: Sequence[str] | None = None,
    mesh: Any = None,
    slice_fn: Any = None,
) -> PreparedLoader:
    if mesh is not None and "tp" in (mesh.mesh_dim_names or ()) and not alone:
        raise ConfigurationError("For tensor parallelism, prepare the loader with an Accelerator's parallelism_config.")
    loop = Loop(GradientAccumulationPlugin())
    # An accelerator follows an iteration that has no owner, and this one's row counts are not about its processes.
    loop.is_private = alone and placement().size > 1
    if not alone:
        PartialState()
    options = LoaderOptions(config, slice_fn=slice_fn)
    return Loaders(loop, flat(_Placed(device, alone))).prepare(loader, options, device is not None, rng_types or ())


def _total_batch_size(loader: DataLoader[Any], split_batches: bool, size: int) -> int | None:
    return loader.batch_size and loader.batch_size * (1 if split_batches else size)


def _one_part(loader: DataLoader[Any], config: DataLoaderConfiguration, rank: int, size: int) -> DataLoader[Any]:
    if config.dispatch_batches:
        raise ConfigurationError("dispatch_batches=True works only with this job's num_processes and process_index.")
    part = torch_private.without_workers(loader)
    sampler, batch_size, drop_last = sampling.index_source(loader)
    if isinstance(loader.dataset, IterableDataset):
        size_of_batch = loader.batch_size or 1
        dataset = IterableDatasetShard(
            loader.dataset, size_of_batch, loader.drop_last, size, rank, config.split_batches
        )
        vars(part).update(dataset=dataset, batch_size=loader.batch_size and dataset._size)
        return part  # type: ignore[no-any-return]
    if loader.batch_sampler is None:
        raise ConfigurationError("A loader with batch_size=None can be divided only among this job's processes.")
    batches: Any = loader.batch_sampler
    if config.use_seedable_sampler and sampling.behaves_like(sampler, torch.utils.data.RandomSampler):
        seedable = SeedableRandomSampler(
            sampler.data_source, sampler.replacement, len(sampler), data_seed=config.data_seed
        )
        batches = torch.utils.data.BatchSampler(seedable, batch_size or 1, drop_last)
    vars(part)["batch_sampler"] = BatchSamplerShard(batches, size, rank, config.split_batches, config.even_batches)
    return part  # type: ignore[no-any-return]
