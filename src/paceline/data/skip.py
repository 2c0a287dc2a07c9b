"""`skip_first_batches`, for prepared and unprepared loaders."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.core import checks, pickling, torch_private
from paceline.data.loader import PreparedLoader, skipping
from paceline.data.sampling import behaves_like


class SkippedLoader(DataLoader[Any]):
    """An unprepared loader without its first batches."""

    _PICKLED = ("unskipped", "skipped")

    def __init__(self, loader: DataLoader[Any], batches: int) -> None:
        self.unskipped = torch_private.without_workers(loader)
        vars(self).update(vars(self.unskipped))
        self.skipped = batches

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loader: DataLoader[Any] = torch_private.without_workers(self.unskipped)
        if isinstance(loader.dataset, IterableDataset) or not behaves_like(loader, DataLoader):
            return islice(loader, self.skipped, None)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _Tail(getattr(loader, name), self.skipped)
        return iter(loader)

    def __len__(self) -> int:
        return max(len(self.unskipped) - self.skipped, 0)


class _Tail:
    def __init__(self, sampler: Iterable[Any], start: int) -> None:
        self._sampler = sampler
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._sampler, self._start, None)


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
    """Make a loader that leaves out an epoch's first batches. Map-style data is not read for them.

    The count is from the start of the epoch, so a loader that has been resumed never skips twice. For a prepared
    loader, every rank must call this with the same count.

    Args:
        dataloader: A loader, prepared or not. It is not changed.
        num_batches: How many of its batches to leave out.

    Returns:
        A new loader. That of a prepared loader shares its position with it.

    Raises:
        ConfigurationError: `dataloader` is no `DataLoader`, or `num_batches` is negative or no whole number.
    """
    batches = checks.integer("num_batches", num_batches, 0)
    checks.instance("dataloader", dataloader, DataLoader)
    if isinstance(dataloader, PreparedLoader):
        return skipping(dataloader, batches)
    return SkippedLoader(dataloader.unskipped if isinstance(dataloader, SkippedLoader) else dataloader, batches)
