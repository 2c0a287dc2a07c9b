"""Making a map-style dataset's batches from their indices: seed, read, collate."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import Subset, get_worker_info

from paceline.core import rng, torch_private
from paceline.data import held
from paceline.data.map_style.batched_read import TableRows, TensorRows
from paceline.data.map_style.index_batch import IndexBatch
from paceline.data.map_style.seedless import Proof, is_altered, is_data
from paceline.data.partition import Slot
from paceline.data.state import PickledState
from paceline.data.user_state import has_state
from paceline.data.workers.task import BatchReader, StartTask, located


class Fetcher(BatchReader):
    """From a `Slot` for each rank to their batches and, with `reports_state`, the dataset's state."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], seeded: bool, reports_state: bool, batched: bool
    ) -> None:
        super().__init__(dataset, collate, seeded)
        self._reports_state = reports_state
        self._batched = batched
        self._reads_batches = batched and _reads_batches(dataset)
        stock = not is_altered(dataset)
        self._rows = TensorRows.of(dataset, collate) if batched and stock else None
        self._table = TableRows.of(dataset) if batched and stock else None
        self._proof = self._rows or self._table or (Proof.of(dataset) if seeded and stock else None)
        """That reading draws no random number, and so needs no seed."""
        self.is_pure = self._proof is not None and not (self.collation_draws or reports_state)
        self._held = held.Seeder()
        """The generators in the dataset, but for those of a part that has a `state_dict`."""
        self._has_read = False

    def look_again(self) -> None:
        if self._proof is not None and not self._proof.holds():
            self._proof = self._rows = self._table = None
            self._find_held()

    def uses_rngs(self) -> bool:
        return self.seeded and (self.collation_draws or self._proof is None)

    def start(self, task: StartTask) -> None:
        self.state.put(task.position.state or task.origin)
        self._find_held()
        self._has_read = False

    def seed(self, purpose: rng.Label, place: int) -> None:
        super().seed(purpose, place)
        if self._held.generators and purpose == "read":
            self._held.seed(rng.derive(self.held_key, purpose, place))

    def read(self, task: dict[int, Slot]) -> tuple[dict[int, Any], PickledState]:
        batches = self._fetch_all(task)
        if not self._has_read:
            self._has_read = True
            known = len(self._held.generators)
            self._find_held()
            if len(self._held.generators) > known and not self.state.carries:
                batches = self._fetch_all(task)  # The dataset has made a generator on first use, and drawn unseeded.
        return batches, self.state.get() if self._reports_state else None

    def _find_held(self) -> None:
        is_needed = self.seeded and self._proof is None
        self._held.follow(held.find(self.dataset, has_state).values() if is_needed else ())

    def _fetch_all(self, task: dict[int, Slot]) -> dict[int, Any]:
        if not self._held.generators or get_worker_info() is not None:
            return {rank: self._fetch(slot) for rank, slot in task.items()}
        with held.kept(self._held.generators):  # The loop or the sampler may draw from them too.
            return {rank: self._fetch(slot) for rank, slot in task.items()}

    def _fetch(self, slot: Slot) -> Any:
        indices: Sequence[Any] = slot.indices
        if self._rows is not None and (batch := self._rows.read(indices)) is not None:
            return batch
        first = slot.positions[0] if indices else 0
        samples = self._read_together(indices, first) if self._reads_batches else self._read_each(slot)
        arguments = samples if self._batched else samples[0], first, lambda: f"samples {list(indices)!r}"
        if type(self._proof) is Proof and self._proof.holds_anything and not (self.collation_draws or is_data(samples)):
            with rng.RngSnapshot():  # Even torch's collation runs the code of such samples.
                self.seed("collate", first)
                return self.collated(*arguments)
        return self.collated(*arguments)

    def _read_together(self, indices: Sequence[Any], first: int) -> Any:
        if self._proof is None:
            self.seed("read", first)
        try:
            return (self._table and self._table.read(indices)) or self.dataset.__getitems__(_as_given(indices))
        except Exception as error:
            raise located(error, f"reading samples {list(indices)!r}")  # noqa: B904

    def _read_each(self, slot: Slot) -> list[Any]:
        draws = self.seeded and self._proof is None
        dataset = self.dataset
        samples = []
        index = None
        try:
            for index, place in zip(_as_given(slot.indices), slot.positions, strict=True):
                if draws:
                    self.seed("read", place)
                samples.append(dataset[index])
        except Exception as error:
            raise located(error, f"reading sample {index!r}")  # noqa: B904
        return samples


def _as_given(indices: Sequence[Any]) -> Any:
    return indices.as_given() if type(indices) is IndexBatch else list(indices)


def _reads_batches(dataset: Any) -> bool:
    while isinstance(dataset, Subset) and torch_private.is_torchs(dataset.__getitems__):
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
