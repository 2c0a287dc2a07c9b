"""Reading and collating batches, in a worker or in the loop's own process."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import Subset, get_worker_info

from paceline.core import rng, torch_private
from paceline.core.errors import DataError
from paceline.data import huggingface
from paceline.data.batch_copy import with_own_memory
from paceline.data.map_style.batched_read import TableRows, TensorRows
from paceline.data.map_style.seedless import Proof, is_altered, is_data
from paceline.data.partition import Slot
from paceline.data.state import Frozen, Mark
from paceline.data.user_state import DatasetState

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Begin:
    """The ticket that puts a worker at its place in an epoch."""

    epoch: int
    key: int
    """Keys all randomness in this epoch."""
    origin: Frozen
    """The dataset's state at the start of the epoch, if the worker's copy is not in it."""
    mark: Mark


@dataclass(slots=True)
class Bundle:
    """The answers to several tickets. An error comes in its ticket's place, so that those before it are not lost."""

    answers: list[Any]

    def pin_memory(self) -> "Bundle":
        return Bundle(torch_private.pin(self.answers))


class Source:
    """Answers tickets. To torch's loader it is a map-style dataset whose indices are tickets."""

    is_pure = False
    """Answers depend on their tickets alone, so it does not matter which worker gives them, or how early."""

    copies = False
    """A batch may be read before the last is handed over, and the user's code may fill the same memory for both."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], seeded: bool) -> None:
        self.dataset, self.collate, self.seeded = dataset, collate, seeded
        self.state = DatasetState(dataset)
        self.collation_draws = not (torch_private.is_stock_collation(collate) or huggingface.only_pads(collate))
        self.key = 0
        self.epoch: int | None = None

    def __getitem__(self, ticket: Any) -> Any:
        self.look_again()
        return self._answer_any(ticket)

    def answer_unnoticed(self, ticket: Any) -> Any:
        """For the loop's own process, whose generators must stay where they are."""
        self.look_again()
        return self.unnoticed(self._answer_any, ticket) if self.uses_generators() else self._answer_any(ticket)

    def unnoticed(self, work: Callable[..., T], *arguments: Any) -> T:
        with rng.RngSnapshot():
            return work(*arguments)

    def _answer_any(self, ticket: Any) -> Any:
        if ticket is None:
            return None
        if type(ticket) is list:
            return self._answer_several(ticket)
        if isinstance(ticket, Begin):
            # A worker that persists has a copy of the dataset that the loader's own set_epoch did not reach.
            if self.epoch is not None and get_worker_info() is not None and hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(ticket.epoch)
            self.epoch, self.key = ticket.epoch, ticket.key
            return self.begin(ticket)
        return self.answer(ticket)

    def _answer_several(self, tickets: list[Any]) -> Bundle:
        answers = []
        try:
            for ticket in tickets:
                answers.append(self.answer(ticket))
        except Exception as error:
            error.add_note(f"The worker's traceback:\n{''.join(traceback.format_tb(error.__traceback__))}")
            answers.append(error)
        return Bundle(answers)

    def begin(self, ticket: Begin) -> Any:
        raise NotImplementedError

    def answer(self, ticket: Any) -> Any:
        raise NotImplementedError

    def look_again(self) -> None:
        """The loop or a `worker_init_fn` may have changed the dataset since the last ticket."""

    def uses_generators(self) -> bool:
        """Whether the next answer may seed the global generators."""
        return self.seeded

    def seed(self, purpose: rng.Label, place: int) -> None:
        if self.seeded:
            rng.seed_host(rng.derive(self.key, purpose, place))

    def collated(self, samples: Any, place: int, what: Callable[[], str]) -> Any:
        if self.collation_draws:
            self.seed("collate", place)
        try:
            batch = self.collate(samples)
        except Exception as error:
            raise located(error, f"collating {what()}")  # noqa: B904
        return with_own_memory(batch) if self.copies else batch


class Fetcher(Source):
    """Fetches slots of a map-style dataset."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], seeded: bool, marks_state: bool, batched: bool
    ) -> None:
        super().__init__(dataset, collate, seeded)
        self._marks_state, self._batched = marks_state, batched
        self._reads_batches = batched and _reads_batches(dataset)
        stock = not is_altered(dataset)
        self._rows = TensorRows.of(dataset, collate) if batched and stock else None
        self._table = TableRows.of(dataset) if batched and stock else None
        self._proof = self._rows or self._table or (Proof.of(dataset) if seeded and stock else None)
        self.is_pure = self._proof is not None and not (self.collation_draws or marks_state)

    def look_again(self) -> None:
        if self._proof is not None and not self._proof.holds():
            self._proof = self._rows = self._table = None

    def uses_generators(self) -> bool:
        return self.seeded and (self.collation_draws or self._proof is None)

    def begin(self, ticket: Begin) -> None:
        self.state.put(ticket.mark.state or ticket.origin)

    def answer(self, ticket: dict[int, Slot]) -> tuple[dict[int, Any], Frozen]:
        batches = {rank: self._fetch(slot) for rank, slot in ticket.items()}
        return batches, self.state.get() if self._marks_state else None

    def _fetch(self, slot: Slot) -> Any:
        indices: Sequence[Any] = slot.indices
        draws = self.seeded and self._proof is None
        if self._rows is not None and (batch := self._rows.read(indices)) is not None:
            return batch
        first = slot.positions[0] if indices else 0
        reading: Any = None
        samples: Any
        try:
            if self._reads_batches:
                reading = list(indices)
                if draws:
                    self.seed("read", first)
                samples = (self._table and self._table.read(indices)) or self.dataset.__getitems__(reading)
            else:
                samples, dataset = [], self.dataset
                for reading, place in zip(indices, slot.positions, strict=True):
                    if draws:
                        self.seed("read", place)
                    samples.append(dataset[reading])
        except Exception as error:
            raise located(error, f"reading sample{'s' * self._reads_batches} {reading!r}")  # noqa: B904
        arguments = samples if self._batched else samples[0], first, lambda: f"samples {list(indices)!r}"
        if type(self._proof) is Proof and self._proof.holds_anything and not (self.collation_draws or is_data(samples)):
            with rng.RngSnapshot():  # Even torch's collation runs the code of such samples.
                self.seed("collate", first)
                return self.collated(*arguments)
        return self.collated(*arguments)


def located(error: Exception, doing: str) -> Exception:
    """The error, saying where it happened. It keeps its type, unless that would end the epoch in silence."""
    worker = get_worker_info()
    where = f"while {doing}" + (f", in loader worker {worker.id}" if worker else "")
    if isinstance(error, StopIteration):
        replacement = DataError(
            f"StopIteration was raised {where}. That would end the epoch early: raise another error."
        )
        replacement.__cause__ = error
        return replacement
    error.add_note(f"This happened {where}.")
    return error


def _reads_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset) and torch_private.is_torchs(dataset.__getitems__):
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
