"""The seam for where batches come from: `map_style.source` and `stream.source` implement it.

A source turns a position into the steps after it. It knows nothing of how they reach the other ranks, beyond which
ranks' batches its `Distribution` wants from this process.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from paceline.core.lazy import Computed, runs
from paceline.data import partition
from paceline.data.state import LoaderSignature, LoaderState, Order, Position, Step
from paceline.data.user_objects import UserObjects
from paceline.data.workers.pool import Workers
from paceline.loop.batch_info import BatchInfo, RowCounts, StepCounts


@dataclass(frozen=True, slots=True)
class BatchPlan:
    """The numbers by which an epoch is cut into steps."""

    batch_size: int | None
    """Of the user's loader; None where it takes whole batches from elsewhere."""
    drop_last: bool
    even: bool
    """The last step is filled up."""
    split_batches: bool
    ranks: int
    """How many ranks the plan deals to."""
    rank: int
    window: int | None
    """The micro-batches that it deals for each update, for the training loader under `global_batch_size`."""
    dropped_batches: int = 0
    """The user's batches that are left out at the start of each epoch."""
    as_on: int | None = None
    sharing: int = 1
    """These two are as in `LoaderOptions`."""

    @property
    def size(self) -> int:
        """The samples in one rank's full batch."""
        if self.batch_size is None:
            return 1
        return self.batch_size // self.ranks if self.split_batches else self.batch_size

    def count_steps_of(self, batches: int) -> int:
        """This rank's steps in an epoch in which the user's loader has this many batches."""
        batches = max(batches - self.dropped_batches, 0)
        if self.window is not None:
            batches = partition.count_steps(batches, self.as_on or 1, 1, self.drop_last, True, 0) * (self.as_on or 1)
            return partition.count_window_steps(batches, self.window, self.ranks)
        if self.split_batches:
            return batches
        return partition.count_steps(batches, self.ranks, 1, self.drop_last, self.even, self.rank)

    def count_batches_of(self, samples: int) -> int:
        """The batches that the user's loader makes of this many samples."""
        return partition.count_steps(samples, 1, self.batch_size or 1, self.drop_last, True, 0)


class BatchSource(Protocol):
    """One kind of data, as one loader is set up to read it at this moment."""

    order: Order
    is_sequential: bool
    """Every epoch has the same order."""
    order_is_computed: bool
    """The order depends on the seed and the epoch alone, so the ranks cannot disagree about it."""
    skips_unread: bool
    """`steps` can leave out its first steps without reading them."""

    @property
    def user(self) -> UserObjects:
        """The sampler and the dataset, as holders of state."""

    def length(self) -> int | None:
        """The number of samples that a position refers to, if there is one."""

    def has_length(self) -> bool:
        """Whether `count_steps` will give the steps that this process reads."""

    def count_steps(self) -> int:
        """The steps in an epoch. Raises TypeError, as `len` does, if that is not known."""

    def count_steps_before(self, position: Position) -> int:
        """How many of this run's steps lie before a position, which another batch size may have reached."""

    def facts(self) -> dict[str, Any]:
        """What must be equal on ranks that share this data, each under a name for the error."""

    def tracks_workers(self, workers: int) -> bool:
        """Whether a position has to hold one for each worker, with this many."""

    def validate(self, saved: LoaderState, here: LoaderSignature) -> None:
        """Raise `MismatchError` if the source cannot go on from this position inside an epoch."""

    def seek_may_refuse(self) -> bool:
        """Whether `seek` runs the user's code, and so may raise `ResumeError`."""

    def seek(self, seed: int, start: Position, draws_first: bool) -> Any:
        """Find `start`, if that needs no worker and no other rank. The result, which may be None, is for `steps`.

        `draws_first` says that torch's own loader would now draw its workers' seed from the loader's RNG.
        """

    def steps(self, seed: int, start: Position, sought: Any, skip: int, workers: Workers) -> Iterator[Step]:
        """The steps after `start` and `skip` more. Every rank calls this, also one that reads nothing."""

    def report_other_order(self, own: str, other: str) -> None:
        """Raise or warn: ranks that share this data have seen it in the orders with these fingerprints."""

    def may_lose_read_ahead(self, start: Position) -> bool:
        """Whether samples that were read ahead are gone if the loop leaves an iteration that began at `start`."""


class MicroBatch(NamedTuple):
    """One of the user's batches, or its indices."""

    content: Any
    rows: int
    place: int
    """That of its first sample in the epoch."""


def steps_of_update(
    micro_batches: Sequence[MicroBatch], plan: BatchPlan, before: Position, after: Position
) -> Iterator[tuple[Sequence[Any], BatchInfo, Position]]:
    """The remaining steps of one update under `global_batch_size`: each rank's content, the info and the position.

    A rank that has no micro-batch in a step repeats the update's first, with no real row. Micro-batches that are
    `Computed` must all be of one size but for the last.
    """
    for window in partition.lay_out_window(len(micro_batches), plan.ranks, before.late, plan.sharing)[before.offset :]:
        step = _StepOfUpdate(micro_batches, window.micro_batches)
        if isinstance(micro_batches, Computed):
            row_counts = StepCounts.of_runs(runs(step.row_counts, plan.ranks))
        else:
            row_counts = StepCounts.of(map(step.row_counts, range(plan.ranks)))
        info = BatchInfo(row_counts, window.closes and after.finished, False, Computed(step.place, plan.ranks), window)
        position = after if window.closes else before.moved(offset=window.step + 1)
        yield Computed(step.content, plan.ranks), info, position


class _StepOfUpdate(NamedTuple):
    """Each method takes a rank."""

    micro_batches: Sequence[MicroBatch]
    numbers: Sequence[int | None]

    def content(self, rank: int) -> Any:
        return self.micro_batches[self.numbers[rank] or 0].content

    def place(self, rank: int) -> int:
        return self.micro_batches[self.numbers[rank] or 0].place

    def row_counts(self, rank: int) -> RowCounts:
        number = self.numbers[rank]
        rows = self.micro_batches[number or 0].rows
        return RowCounts(rows, 0 if number is None else rows)
