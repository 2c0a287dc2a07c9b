"""What comes with each batch: which rows of the step are real, and where the step lies in its update."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Any

from paceline.core.errors import DataError


@dataclass(frozen=True, slots=True)
class RowCounts:
    """One rank's batch in a step. Its `real` samples come first, and the rest repeat other samples."""

    rows: int
    real: int

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCounts, (self.rows, self.real)  # A dataclass's own way is slow, and each dispatched batch has these.


Runs = tuple[tuple[RowCounts | None, int], ...]
"""Row counts, each with the number of neighbouring ranks that have it."""


class StepCounts(tuple[RowCounts | None, ...]):
    """The row counts of all ranks. Equal ones are one object, so a step neither builds nor scans nor sends them all."""

    runs: Runs
    real: int
    """The samples of all ranks, without the filling."""

    @staticmethod
    @lru_cache(64)
    def of_runs(runs: Runs) -> "StepCounts":
        """Those that these runs describe."""
        counts = StepCounts(one for one, ranks in runs for _ in range(ranks))
        counts.runs = runs
        counts.real = sum(one.real * ranks for one, ranks in runs if one is not None)
        return counts

    @staticmethod
    def of(counts: Iterable[RowCounts | None]) -> "StepCounts":
        """From one for each rank."""
        if isinstance(counts, StepCounts):
            return counts
        return StepCounts.of_runs(tuple([(one, len(list(alike))) for one, alike in groupby(counts)]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StepCounts.of_runs, (self.runs,)


@dataclass(frozen=True, slots=True)
class Window:
    """Where a step lies in an update that `global_batch_size` has laid out."""

    size: int
    """The update's real micro-batches."""
    step: int
    closes: bool
    micro_batches: Sequence[int | None]
    """Which of them each rank has in this step; None for filling."""


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """Which samples of a step count. It is the same on every rank."""

    row_counts: tuple[RowCounts | None, ...]
    """One for each rank; None for a rank that has no batch in this step."""
    last: bool = False
    """Some rank has no batch after this one."""
    strided: bool = False
    """The samples were dealt one at a time, as `DistributedSampler` does, and not one batch at a time."""
    places: Sequence[int] | Mapping[int, int] = field(default=(), compare=False)
    """The place in the epoch of each rank's first sample. A rank that is sent its batch has only its own."""
    window: Window | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        places = self.places if isinstance(self.places, dict) else tuple(self.places)
        return BatchInfo, (self.row_counts, self.last, self.strided, places, self.window)

    @property
    def ranks(self) -> list[int]:
        """The ranks that have a batch."""
        return [rank for rank, counts in enumerate(self.row_counts) if counts is not None]

    @property
    def padded(self) -> bool:
        """Whether some rank's batch is filled up with repeated samples."""
        return any(
            counts is not None and counts.real < counts.rows for counts, _ in StepCounts.of(self.row_counts).runs
        )

    @property
    def uneven(self) -> bool:
        """Whether some rank has no batch."""
        return any(counts is None for counts, _ in StepCounts.of(self.row_counts).runs)

    def for_rank(self, rank: int) -> "BatchInfo":
        """What one rank needs of it. Its size does not depend on the number of ranks."""
        places = {rank: self.places[rank]} if rank < len(self.places) else {}
        return BatchInfo(self.row_counts, self.last, self.strided, places, self.window)


def require_one_start(starts: list[str]) -> None:
    """Raise unless the ranks began their iteration at the same place."""
    if len(set(starts)) > 1:
        raise DataError(
            f"The processes are at different places in a loader: {' and '.join(sorted(set(starts)))}. Samples would be "
            "lost and repeated. Iterate a prepared loader on every process alike, and an unprepared one on a single "
            "one."
        )
