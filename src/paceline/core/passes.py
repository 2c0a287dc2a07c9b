"""Passes over prepared loaders, as the rest of the library sees them."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from paceline.core.errors import DataError
from paceline.core.receipt import Receipt

if TYPE_CHECKING:
    from paceline.core.step import StepState


@dataclass(eq=False)
class Pass:
    """One iteration of a loader. It outlives its iterator, to say how that ended."""

    step: "StepState"
    ordinal: int
    batch_size: int = 0
    """The samples that all ranks together take in a full step."""
    receipt: Receipt | None = None
    receipts: deque[tuple[int, Receipt]] = field(default_factory=lambda: deque(maxlen=4096))
    """Each change of receipt, with the number of the first batch that had it."""
    gathered: int = 0
    """Calls of `gather_for_metrics` that named this pass's loader."""
    read_ahead: bool = False
    handed: int = 0
    rows: int = 0
    live: bool = True
    ran_out: bool = False
    trained: bool = False
    """A backward pass or an optimizer's step came while this was live."""
    work_before: int = 0
    work_at_batch: int = 0
    body: int | None = None
    """The turn of `epochs()` in which this began."""
    nested: bool = False
    companions: "weakref.WeakSet[Pass]" = field(default_factory=weakref.WeakSet)
    """Passes that began together with this one, as in `zip`."""
    companion_ran_out: bool = False
    key: int = 0
    """Keys the loop's randomness for the batch in hand, under `reproducible=True`."""
    governed: bool = False
    govern: "weakref.WeakMethod[Callable[[], None]] | None" = None
    loader: "weakref.ref[Any] | None" = None
    caveat: str | None = None
    """What to warn of if this pass's first batch is trained on."""
    start: str = ""
    """Where the pass began, if ranks that began elsewhere would lose samples."""
    on_training: Callable[[], None] | None = None
    """Called when the pass is first trained on."""

    @property
    def is_peek(self) -> bool:
        """A look at one batch, as in `next(iter(loader))`."""
        return self.handed <= 1 and not self.completed and self.step.work == self.work_before

    @property
    def completed(self) -> bool:
        return self.ran_out or self.companion_ran_out

    def next_to_gather(self) -> Receipt | None:
        """The receipt of the oldest batch that has not been gathered, or else of the newest."""
        if self.gathered == self.handed:
            if self.read_ahead and self.receipt and self.receipt.padded:
                raise DataError(
                    "gather_for_metrics(loader=...) was called more often than the loader gave batches, by a loop that "
                    "reads ahead, so it cannot tell which batch is meant. Gather all of a batch's values in one call."
                )
            return self.receipt
        self.gathered += 1
        self.read_ahead |= self.gathered < self.handed
        for first, receipt in reversed(self.receipts):
            if first <= self.gathered:
                return receipt
        raise DataError(
            "gather_for_metrics(loader=...) is thousands of batches behind the loader. Call it for each one."
        )


# Live passes, the one that last gave a batch on top. This is not kept in a step state, because a loader that was
# pickled by itself no longer shares one with the accelerator that gathers its batches.
_stack: list[Pass] = []


def live() -> tuple[Pass, ...]:
    return tuple(_stack)


def put_on_top(record: Pass) -> None:
    if not _stack or _stack[-1] is not record:
        remove(record)
        _stack.append(record)


def remove(record: Pass) -> None:
    if record in _stack:
        _stack.remove(record)
