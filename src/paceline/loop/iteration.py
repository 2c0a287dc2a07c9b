"""One `iter(loader)` as the rest of the library sees it, and the stack of those that are live.

An iteration is live from `iter()` until it runs out, fails or is dropped. It gives batches from its first `next()` on,
and only then has a `batch_info`.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from paceline.core.errors import DataError
from paceline.loop.backlog import Backlog
from paceline.loop.batch_info import BatchInfo
from paceline.loop.journal import SidePass
from paceline.loop.script import LoopKey, Maker, Reader


class LoopView(Protocol):
    """What an iteration knows of its `Loop`, which documents these."""

    work: int
    family: str
    is_private: bool

    @property
    def is_detached(self) -> bool:
        """The loop came without an accelerator."""


UNREAD = Reader()


@dataclass(eq=False)
class Iteration:
    """One pass over a prepared loader. It outlives its iterator, to say how that ended."""

    loop: LoopView
    ordinal: int
    """The loader's number among those of its accelerator."""
    number: int = field(default_factory=itertools.count().__next__)
    """Later iterations have higher ones."""
    loader: "weakref.ref[Any] | None" = None
    iterator: "weakref.ref[Any] | None" = None
    batch_size: int = 0
    """The samples that all ranks together take in a full step."""

    # The batches so far
    batch_info: BatchInfo | None = None
    """Of the batch in hand."""
    batch_infos: deque[tuple[int, BatchInfo]] = field(default_factory=lambda: deque(maxlen=4096))
    """Each change of `batch_info`, with the number of the first batch that had it."""
    asked: int = 0
    """The calls of `next`, with one that is under way."""
    delivered: int = 0
    """The batches that this rank's loop has got."""
    steps: int = 0
    """The same with the steps in which only other ranks had a batch."""
    rows: int = 0
    """The rows in those batches."""
    samples: int = 0
    """The real ones in all ranks' batches of those steps."""
    key: int = 0
    """Keys the loop's randomness for the batch in hand, under `reproducible=True`."""

    # What the loop has done with them
    live: bool = True
    ran_out: bool = False
    trained: bool = False
    """A backward pass or an optimizer's step came while this was live."""
    work_before: int = 0
    """The loop's `work` at the first batch."""
    work_at_batch: int = 0
    """The same at the batch in hand."""
    uses_at_batch: int = 0
    """The loop's `uses` at the batch in hand."""
    work_at_end: int = 0
    """The same when it ended."""
    backlog: Backlog | None = None
    """Until it is known that the loop does not read ahead."""
    gathered: int = 0
    """Calls of `gather_for_metrics` that named this iteration's loader."""
    read_ahead: bool = False
    """Those calls have been behind the batches."""

    # Its place among others
    body: int | None = None
    """The turn of `epochs()` in which this began."""
    nested: bool = False
    """It began inside the loop over another."""
    companions: "weakref.WeakSet[Iteration]" = field(default_factory=weakref.WeakSet)
    """Iterations that began together with this one, as in `zip`."""
    companion_ran_out: bool = False
    is_done_with: bool = False
    """It has not run out, but the loop has had all that it was to get of it."""

    # Its place in the journal
    reader: Reader = UNREAD
    maker: Maker | None = None
    """The instruction that called `iter`."""
    is_made_on_demand: bool = False
    """By the instruction that first read it, and no generator: so inside something like `itertools.chain`."""
    seen_at: object = None
    """The `Course.moment` at which it last reported a read."""
    side: SidePass | None = None
    """Its first entry as a side pass."""
    loops: dict[LoopKey, bool] = field(default_factory=dict)
    """If it has led: the script's loops around it, and whether each is a `while`."""
    has_led_from: int = 0
    """Its `steps` before it began to lead."""
    began_inside_epoch: bool = False
    is_counted: bool = False
    """The script counts its batches through `Accelerator.enumerate` or `steps`, so leaving it early is no accident."""
    is_empty: bool = False
    """The saved run had finished it."""
    takes_over: bool = False
    """It stands for a pass that was live at the save, also if it is never read."""
    counted_steps: int = 0
    """Those that `checkpoint()` has counted, in a loop without an optimizer."""

    # For when training on it begins
    is_training_loader: bool = False
    """It has entered `accumulate()` under `global_batch_size`."""
    make_training_loader: "weakref.WeakMethod[Callable[[], None]] | None" = None
    """Lays its batches out by `global_batch_size`, from the one in hand on."""
    caveat: str | None = None
    """What to warn of if its first batch is trained on."""
    start: str = ""
    """Where it began, if ranks that began elsewhere would lose samples."""
    on_training: Callable[[], None] | None = None
    """Called when it is first trained on."""

    @property
    def is_peek(self) -> bool:
        """A look at one batch, as in `next(iter(loader))`."""
        return self.delivered <= 1 and not (self.completed or self.trained) and self.loop.work == self.work_before

    @property
    def completed(self) -> bool:
        """It ran out, or one that it is zipped with did."""
        return self.ran_out or self.companion_ran_out or self.is_done_with

    def next_to_gather(self) -> BatchInfo | None:
        """The info of the oldest batch that has not been gathered, or else of the newest."""
        if self.gathered == self.delivered:
            if self.read_ahead and self.batch_info and self.batch_info.padded:
                raise DataError(
                    "gather_for_metrics(loader=...) was called more often than the loader gave batches, by a loop that "
                    "reads ahead, so it cannot tell which batch is meant. Gather all of a batch's values in one call."
                )
            return self.batch_info
        self.gathered += 1
        self.read_ahead |= self.gathered < self.delivered
        for first_batch, batch_info in reversed(self.batch_infos):
            if first_batch <= self.gathered:
                return batch_info
        raise DataError(
            "gather_for_metrics(loader=...) is thousands of batches behind the loader. Call it for each one."
        )


# This is not kept in a `Loop`, because a loader that was pickled by itself no longer shares one with the accelerator
# that gathers its batches.
_stack: list[Iteration] = []


def all_live() -> tuple[Iteration, ...]:
    """The live iterations of this process. The one that gave the latest batch is last."""
    return tuple(_stack)


def put_on_top(iteration: Iteration) -> None:
    """Make an iteration the latest."""
    if not _stack or _stack[-1] is not iteration:
        take_off_stack(iteration)
        _stack.append(iteration)


def take_off_stack(iteration: Iteration) -> None:
    """Make an iteration no part of any loop, even if its iterator is still around."""
    if iteration in _stack:
        _stack.remove(iteration)
