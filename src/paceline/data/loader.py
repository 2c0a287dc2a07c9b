"""The prepared loader."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.core import checks, pickling, torch_private
from paceline.core.errors import ConfigurationError
from paceline.data import sampling
from paceline.data.cursor import Cursor
from paceline.data.iterator import Batches
from paceline.data.saved_loader import SavedLoader
from paceline.data.state import LoaderState
from paceline.loop import script
from paceline.loop.gradient_state import GradientState


class _Shown:
    """An attribute of Accelerate's loaders. One of that name in the user's subclass of `DataLoader` comes first."""

    def __init__(self, compute: Callable[["PreparedLoader"], Any]) -> None:
        self._compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "PreparedLoader | None", owner: type) -> Any:
        if loader is None or hasattr(loader._original, self._name) or hasattr(loader, "_is_base"):
            raise AttributeError(self._name)
        return self._compute(loader)


def _base_of(loader: "PreparedLoader") -> "PreparedLoader":
    """No loader lies inside this one. So it is the loader again, but without a base at which to go on unwrapping."""
    base = object.__new__(type(loader))
    base.__dict__ = vars(skipping(loader, 0) if loader._skip else loader)
    base._is_base = True
    return base


def is_torchdatas(loader: DataLoader[Any]) -> bool:
    """Whether this is a `StatefulDataLoader`, without importing that."""
    return any(kind.__module__.startswith("torchdata.") for kind in type(loader).__mro__)


class PreparedLoader(DataLoader[Any]):
    """What `prepare` makes of a `DataLoader`. It shows your dataset, sampler and collate function, and gives this
    rank's batches.

    Every rank must go through it alike. Each iteration is the next epoch, unless a load has chosen another place.
    """

    __slots__ = ("_is_base",)  # Apart from `__dict__`, which a `base_dataloader` shares.

    _is_accelerate_prepared = _is_accelerator_prepared = True
    _PICKLED = ("_original", "_cursor", "_places_batches", "_rng_types", "_skip", "_viewed", "_total_batch_size")
    _cursor: Cursor

    base_dataloader = _Shown(_base_of)
    gradient_state = _Shown(lambda loader: GradientState(loader._cursor.loop))
    use_stateful_dataloader = _Shown(is_torchdatas)

    def __init__(
        self, loader: DataLoader[Any], progress: Cursor, places_batches: bool, rng_types: Sequence[str]
    ) -> None:
        DataLoader.__init__(
            self,
            loader.dataset,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor if loader.num_workers else None,
            persistent_workers=loader.persistent_workers,
        )
        # DataLoader builds these itself, and forbids assigning them.
        vars(self).update(
            {name: getattr(loader, name) for name in ("batch_size", "drop_last", "sampler", "batch_sampler")}
        )
        self._original = torch_private.without_workers(loader)
        self._cursor = progress
        self._places_batches = places_batches
        self._rng_types = tuple(rng_types)
        self._skip = 0
        self._viewed: PreparedLoader | None = None
        """The loader of which `skip_first_batches` made this view."""
        self._total_batch_size: int | None = None
        """Where the loader's own sampler has divided the data among processes."""

    def __getattr__(self, name: str) -> Any:
        """What a subclass of `DataLoader` had added."""
        if name.startswith("_") or "_original" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __getstate__(self) -> dict[str, Any]:
        self._cursor.before_copy(self)
        return pickling.pack_with_added(self, self._PICKLED)  # torch's attributes count as added.

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    def __iter__(self) -> Batches:  # type: ignore[override]
        batches = Batches(self, self._cursor, self._skip, self._places_batches, self._rng_types)
        batches.iteration.maker = script.maker(sys._getframe().f_back)
        return batches

    def __len__(self) -> int:
        spec = self._cursor.describe(self)
        steps = self._cursor.longest if spec.distribution.fills_up else spec.source.count_steps()
        if steps is None:
            raise TypeError("This loader has no length, because its data has none.")
        return max(steps - self._skip, 0)

    @property
    def total_batch_size(self) -> int | None:
        """The samples that all processes together take in a full step, or None without a batch size."""
        if self._total_batch_size:
            return self._total_batch_size
        size = self.batch_size or getattr(self.batch_sampler, "batch_size", None)
        plan = self._cursor.describe(self).plan
        return size if size is None or plan.split_batches else size * self._cursor.topology.data.size

    @property
    def total_dataset_length(self) -> int:
        """The dataset's `total_length` if it has one, or else its length."""
        dataset: Any = self.dataset
        return int(dataset.total_length) if hasattr(dataset, "total_length") else len(dataset)

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch that was last handed over ends its iteration."""
        iteration = self._cursor.last_iteration
        return bool(iteration and iteration.batch_info and iteration.batch_info.last)

    @property
    def remainder(self) -> int:
        """The real samples in a last step that is short or filled up, 0 if it is full, or -1 if that is not known."""
        iteration = self._cursor.last_iteration
        size = self.total_batch_size
        if self.drop_last or not size:
            return -1
        if iteration and iteration.batch_info and iteration.batch_info.last:
            return sum(counts.real for counts in iteration.batch_info.row_counts if counts) % size
        return self.total_dataset_length % size if hasattr(self.dataset, "__len__") else -1

    @property
    def iteration(self) -> Any:
        """The epoch that is running, or else the next. Setting it is `set_epoch`."""
        if hasattr(self._original, "iteration"):  # A subclass's own.
            return self._original.iteration
        return self._cursor.resumes_at().epoch

    @iteration.setter
    def iteration(self, epoch: Any) -> None:
        if hasattr(self._original, "iteration"):
            self._original.iteration = epoch
        else:
            self.set_epoch(epoch)

    def get_sampler(self) -> Any:
        """Look through the batch samplers. No other rank has to call this.

        Returns:
            The sampler of single indices.
        """
        return getattr(sampling.sampler_holder(self), "sampler", self.batch_sampler)

    def set_sampler(self, sampler: Any) -> None:
        """Take the indices from another sampler, from the next iteration on. Every rank must call this.

        Args:
            sampler: It gives single indices, for all ranks together.

        Raises:
            ConfigurationError: The loader reads a stream, or its batch sampler has no `sampler`.
        """
        holder = sampling.sampler_holder(self)
        if isinstance(self.dataset, IterableDataset) or not hasattr(holder, "sampler"):
            raise ConfigurationError("This loader takes its samples from no sampler. Build and prepare another loader.")
        if self.sampler is holder.sampler:
            vars(self)["sampler"] = vars(self._original)["sampler"] = sampler
        vars(holder)["sampler"] = sampler

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch, and with it the order. Without this, the epochs count up by themselves.

        Every rank must call this with the same epoch. A position that was restored in that epoch is kept.

        Args:
            epoch: From 0. It is passed on to the `set_epoch` of the sampler and the dataset.

        Raises:
            ConfigurationError: `epoch` is no whole number, or is negative.
        """
        self._cursor.set_epoch(self._cursor.refresh(self), checks.integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over. It is right at any moment.

        No other rank has to call this. For a dispatched stream, only the main rank's state has the position.

        Returns:
            Plain values, with the states of your sampler and dataset among them.
        """
        return self._cursor.capture(self).to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next iteration go on from a saved position. Every rank must call this.

        Args:
            state_dict: What a prepared loader's `state_dict()` gave, on any number of processes.

        Raises:
            ResumeError: The state does not fit this loader, which stays where it was.
        """
        saved = SavedLoader(LoaderState.from_dict(state_dict))
        may_refuse = saved.check(self._cursor, self)
        undo = self._cursor.back_up(self) if may_refuse else None
        try:
            saved.restore(self._cursor, self)
        except Exception:
            if undo is not None:
                undo()
            raise


def cursor_of(loader: PreparedLoader) -> Cursor:
    """What holds the loader's position. Its views share that."""
    return loader._cursor


def skipping(loader: PreparedLoader, batches: int) -> PreparedLoader:
    """A view that shares its cursor with `loader`."""
    view = object.__new__(type(loader))
    vars(view).update(vars(loader), _skip=batches, _viewed=unskipped(loader))
    return view


def unskipped(loader: PreparedLoader) -> PreparedLoader:
    """The loader of which this is a view, or else itself."""
    return loader if loader._viewed is None else loader._viewed


def batches_behind(loader: PreparedLoader) -> int:
    """How many of the `len(loader)` batches lie before the next iteration."""
    spec = loader._cursor.refresh(loader)
    return max(spec.source.count_steps_before(loader._cursor.next_start()) - loader._skip, 0)
