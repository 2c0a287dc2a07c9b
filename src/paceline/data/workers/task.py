"""What a worker is asked, and what it gives back.

Task i goes to worker i modulo the number of workers, and the results come back in the tasks' order.

1. Each iteration begins with a `StartTask` for each worker.
2. `None` passes a worker's turn.
3. A list is several tasks, whose results come back in one `Bundle`.
4. Any other task is the `BatchReader`'s own.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from paceline.core import rng, torch_private
from paceline.core.errors import DataError
from paceline.data import held, huggingface
from paceline.data.batch_copy import with_own_memory
from paceline.data.state import PickledState, WorkerPosition
from paceline.data.user_state import DatasetState, tell_epoch

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class StartTask:
    """Puts a worker at its place in an epoch."""

    epoch: int
    key: int
    """Keys all randomness in this epoch."""
    origin: PickledState
    """The dataset's state at the start of the epoch, if the worker's copy is not in it."""
    position: WorkerPosition
    shared_key: int = 0
    """Like `key`, and the same on all ranks even if each has its own data."""
    held_key: int = 0
    """Keys the generators that the user's objects hold."""
    seeds_as_torch: bool = True
    """As in `WorkerPosition`."""


@dataclass(slots=True)
class Bundle:
    """The results of several tasks. An error comes in its task's place, so that those before it are not lost."""

    results: list[Any]

    def pin_memory(self) -> "Bundle":
        """For torch's pinning thread."""
        return Bundle(torch_private.pin(self.results))


class BatchReader:
    """Runs tasks, in a worker or in the loop's own process. To torch's loader it is a dataset indexed by tasks."""

    is_pure = False
    """Results depend on their tasks alone, so it does not matter which worker gives them, or how early."""

    copies = False
    """A batch may be read before the last is handed over, and the user's code may fill the same memory for both."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], seeded: bool) -> None:
        self.dataset = dataset
        self.collate = collate
        self.seeded = seeded
        self.state = DatasetState(dataset)
        self.collation_draws = not (torch_private.is_stock_collation(collate) or huggingface.only_pads(collate))
        self.key = 0
        self.epoch: int | None = None
        self.held_key = 0
        self._collators_rngs = held.Seeder()

    def __getitem__(self, task: Any) -> Any:
        self.look_again()
        return self._run(task)

    def run_unnoticed(self, task: Any) -> Any:
        """For the loop's own process, whose RNGs must stay where they are."""
        self.look_again()
        return self.unnoticed(self._run, task) if self.uses_rngs() else self._run(task)

    def unnoticed(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work`, and leave the global RNGs as they were."""
        with rng.RngSnapshot():
            return work(*arguments)

    def start_worker(self, users_function: Callable[[], None] | None, persists: bool) -> None:
        """In a new worker: run the `worker_init_fn`."""
        if users_function is not None:
            users_function()

    def start(self, task: StartTask) -> None:
        """Go to the task's place."""
        raise NotImplementedError

    def read(self, task: Any) -> Any:
        """The result of one of this reader's own tasks."""
        raise NotImplementedError

    def look_again(self) -> None:
        """The loop or a `worker_init_fn` may have changed the dataset since the last task."""

    def uses_rngs(self) -> bool:
        """Whether the next task may seed the global RNGs."""
        return self.seeded

    def seed(self, purpose: rng.Label, place: int) -> None:
        """Key the global RNGs by a place in the epoch."""
        if self.seeded:
            rng.seed_host(rng.derive(self.key, purpose, place))

    def collated(self, samples: Any, place: int, what: Callable[[], str]) -> Any:
        """The batch of these samples. `what` names them for an error."""
        if self.collation_draws:
            self.seed("collate", place)
        try:
            batch = (
                self._collate_with_own_rngs(samples, place)
                if self._collators_rngs.generators
                else self.collate(samples)
            )
        except Exception as error:
            raise located(error, f"collating {what()}")  # noqa: B904
        return with_own_memory(batch) if self.copies else batch

    def _collate_with_own_rngs(self, samples: Any, place: int) -> Any:
        with held.kept(self._collators_rngs.generators):  # The loop or a stream may draw from them too.
            self._collators_rngs.seed(rng.derive(self.held_key, "collate", place))
            return self.collate(samples)

    def _run(self, task: Any) -> Any:
        if task is None:
            return None
        if type(task) is list:
            return self._read_several(task)
        if not isinstance(task, StartTask):
            return self.read(task)
        # A worker that persists has a copy of the dataset that the loader's own set_epoch did not reach.
        if self.epoch is not None and get_worker_info() is not None and hasattr(self.dataset, "set_epoch"):
            tell_epoch(self.dataset, task.epoch)
        self.epoch = task.epoch
        self.key = task.key
        self.held_key = task.held_key
        if self.seeded and self.collation_draws:
            self._collators_rngs.follow(held.find(self.collate).values())
        self.start(task)
        return None

    def _read_several(self, tasks: list[Any]) -> Bundle:
        results = []
        try:
            for task in tasks:
                results.append(self.read(task))
        except Exception as error:
            error.add_note(f"The worker's traceback:\n{''.join(traceback.format_tb(error.__traceback__))}")
            results.append(error)
        return Bundle(results)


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
