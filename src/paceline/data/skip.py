"""`skip_first_batches`, for prepared and unprepared loaders."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paceline.core import checks, torch_private
from paceline.data import spec
from paceline.data.loader import PreparedLoader, skipping


class SkippedLoader(DataLoader[Any]):
    """An unprepared loader without its first batches."""

    def __init__(self, loader: DataLoader[Any], batches: int) -> None:
        self.unskipped = torch_private.without_workers(loader)
        vars(self).update(vars(self.unskipped))
        self.skipped = batches

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        loader: DataLoader[Any] = torch_private.without_workers(self.unskipped)
        if isinstance(loader.dataset, IterableDataset) or not spec.behaves_like(loader, DataLoader):
            return islice(loader, self.skipped, None)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader)[name] = _Tail(getattr(loader, name), self.skipped)
        return iter(loader)

    def __len__(self) -> int:
        return max(len(self.unskipped) - self.skipped, 0)


class _Tail:
    def __init__(self, sampler: Iterable[Any], start: int) -> None:
        self._sampler, self._start = sampler, start

    def __iter__(self) -> Iterator[Any]:
        yield from islice(self._sampler, self._start, None)


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
    """A loader whose passes begin `num_batches` after the start of the epoch. Map-style data is not read for it."""
    batches = checks.integer("num_batches", num_batches, 0)
    if isinstance(checks.instance("dataloader", dataloader, DataLoader), PreparedLoader):
        assert isinstance(dataloader, PreparedLoader)
        return skipping(dataloader, batches)
    return SkippedLoader(dataloader.unskipped if isinstance(dataloader, SkippedLoader) else dataloader, batches)
