"""The prepared loader."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from paceline.core import checks, torch_private
from paceline.data import resuming, spec
from paceline.data.cursor import Cursor
from paceline.data.iterator import Batches, steps_taken
from paceline.data.state import LoaderState


class PreparedLoader(DataLoader[Any]):
    """Shows the user's dataset, sampler and collate function, and gives this process's batches."""

    _total_batch_size: int | None = None
    """Where the loader's own sampler has divided the data among processes."""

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
        self._progress = progress
        self._places_batches = places_batches
        self._rng_types = tuple(rng_types)
        self._skip = 0
        self._viewed: PreparedLoader | None = None

    def __getattr__(self, name: str) -> Any:
        """What a subclass of `DataLoader` had added."""
        if name.startswith("_") or "_original" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._original, name)

    def __getstate__(self) -> dict[str, Any]:
        self._progress.before_copy(lambda: resuming.capture(self._progress, self))
        return vars(self)

    def __iter__(self) -> Batches:  # type: ignore[override]
        return Batches(self)

    def __len__(self) -> int:
        progress = self._progress
        layout = spec.describe(self, progress.options, progress.runtime)
        if not (layout.split and layout.even):
            return max(layout.count_steps(self, progress.options) - self._skip, 0)
        if progress.longest is None:
            raise TypeError("This loader has no length, because its data has none.")
        return max(progress.longest - self._skip, 0)

    @property
    def total_batch_size(self) -> int | None:
        """The samples that all processes together take in a full step."""
        if self._total_batch_size:
            return self._total_batch_size
        progress = self._progress
        size = self.batch_size or getattr(self.batch_sampler, "batch_size", None)
        layout = spec.describe(self, progress.options, progress.runtime)
        return size if size is None or layout.split_batches else size * progress.runtime.size

    @property
    def total_dataset_length(self) -> int:
        dataset: Any = self.dataset
        return int(dataset.total_length) if hasattr(dataset, "total_length") else len(dataset)

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch that was last handed over ends its pass."""
        record = self._progress.last_pass
        return bool(record and record.batch_info and record.batch_info.last)

    @property
    def remainder(self) -> int:
        """The real samples in a last step that is short or filled up, 0 if it is full, or -1 if that is not known."""
        record, size = self._progress.last_pass, self.total_batch_size
        if self.drop_last or not size:
            return -1
        if record and record.batch_info and record.batch_info.last:
            return sum(share.real for share in record.batch_info.row_counts if share) % size
        return self.total_dataset_length % size if hasattr(self.dataset, "__len__") else -1

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was restored in that epoch is kept."""
        self._progress.set_epoch(self._progress.pipeline(self), checks.integer("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over."""
        return resuming.capture(self._progress, self).to_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position. Raises `ResumeError` if that does not fit this loader."""
        state = LoaderState.from_dict(state_dict)
        resuming.check(self._progress, self, state, seek=True)
        resuming.restore(self._progress, self, state, seek=True)


def skipping(loader: PreparedLoader, batches: int) -> PreparedLoader:
    """A view that shares its progress with `loader`."""
    view = object.__new__(type(loader))
    vars(view).update(vars(loader), _skip=batches, _viewed=loader if loader._viewed is None else loader._viewed)
    return view


def batches_behind(loader: PreparedLoader) -> int:
    """How many of the `len(loader)` batches lie before the next pass."""
    progress = loader._progress
    pipeline = progress.pipeline(loader)
    run = progress.run
    position = run.start if run is not None and run.record.is_peek else progress.upcoming
    return max(steps_taken(pipeline, position) - loader._skip, 0)
