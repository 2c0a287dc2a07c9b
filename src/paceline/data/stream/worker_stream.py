"""One worker's copy of a stream.

To reach a saved position, it tries these in order:

1. Load the stream's saved state. That is right if the next sample, and the RNGs after it, have the saved fingerprints.
2. Read the epoch again from its start, up to the saved count. That is right if the next sample has the fingerprint.
3. With a saved state, go on from that and warn. Without one, raise `ResumeError`.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

from torch.utils.data import get_worker_info

from paceline.core import nested, rng, torch_private
from paceline.core.errors import ConfigurationError, ResumeError
from paceline.core.fingerprint import fingerprint
from paceline.data import held, huggingface, partition
from paceline.data.state import RESTART, PickledState, WorkerPosition
from paceline.data.stream import opening
from paceline.data.stream.worker_seeds import WorkerSeeds
from paceline.data.workers.task import BatchReader, StartTask, T, located

SEEK = "seek"
READ = "read"

_END = object()
_SEEK_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class SeekResult:
    """How far a worker is on its way to a saved position."""

    replayed: int
    arrived: bool
    caveat: str | None = None


@dataclass(frozen=True, slots=True)
class ReadResult:
    """What came with a worker's batch."""

    rows: tuple[int, ...]
    """Of each piece of the batch; empty if the worker had none left."""
    samples: int
    position: WorkerPosition


@dataclass(frozen=True, slots=True)
class Batching:
    """How samples become batches, and into how many `pieces` each is cut."""

    size: int | None
    drop_last: bool
    pieces: int
    slice_fn: Any


class WorkerStream(BatchReader):
    """Reads one sample ahead. That tells it of the stream's end in time, and lets a resume check where it arrived.

    The stream has the global RNGs to itself: they are seeded once, as it opens. Seeding them for each sample
    would override a stream that seeds them itself, to split its rows for instance.
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        seeded: bool,
        batching: Batching,
        part: tuple[int, int] = (0, 1),
    ) -> None:
        super().__init__(dataset, collate, seeded)
        self._batching = batching
        self._part = part
        """Which part of the data this rank has, and of how many."""
        self._seeds = WorkerSeeds()
        self._task: StartTask | None = None
        self._held: list[Any] = []
        """The generators in the stream."""
        self._held_at_start: list[Any] = []
        self.copies = self.collation_draws or batching.size is None
        self._count = 0
        self._samples: Iterator[Any] = iter(())
        self._ahead: Any = None
        self._way: Iterator[None] | None = None
        """The rest of the way to the saved position, a sample at a time."""
        self._caveat: str | None = None
        self._rngs: rng.RngSnapshot | None = None
        self._has_rngs = False

    def start_worker(self, users_function: Callable[[], None] | None, persists: bool) -> None:
        self._seeds.persists = persists
        if users_function is not None:
            self._seeds.initialise(users_function)

    def start(self, task: StartTask) -> None:
        self._task = task
        self._held = list(held.find(self.dataset).values()) if self.seeded else []
        if task.seeds_as_torch and not self.state.carries:
            self._seeds.apply_to_held(self._held, task.epoch)
            self._seeds.count_epochs(self.dataset, task.epoch)
        self._held_at_start = list(map(held.state_of, self._held))
        worker = get_worker_info()
        self.key = rng.derive(task.key, worker.id if worker else 0)
        if worker and self.seeded:
            torch_private.show_to_worker(seed=task.key + worker.id)
        self._way = self._go_to(task)
        self._caveat = None

    def read(self, task: str) -> Any:
        return self._seek() if task == SEEK else self._read()

    def unnoticed(self, work: Callable[..., T], *arguments: Any) -> T:
        """Lend the RNGs to the stream. That costs as much as a small batch, so one loan may cover several."""
        if self._has_rngs or not self.seeded:
            return work(*arguments)
        with rng.RngSnapshot():
            if self._rngs is not None:
                self._rngs.go_back()
            self._has_rngs = True
            try:
                return work(*arguments)
            finally:
                self._rngs = rng.RngSnapshot()
                self._has_rngs = False

    def _seek(self) -> SeekResult:
        """Work towards the position for a moment, so that those who wait hear from this worker before any timeout."""
        deadline = time.monotonic() + _SEEK_SECONDS
        if not any(time.monotonic() > deadline for _ in self._way or ()):
            self._way = None
        return SeekResult(self._count, self._way is None, self._caveat)

    def _go_to(self, task: StartTask) -> Iterator[None]:
        saved = task.position
        if saved.ended:
            self.state.put(saved.state if self.state.carries else None)
            self._count = saved.count
            self._ahead = _END
            return
        if saved.state is not None and self.state.seeks and self._arrives_by_state(saved):
            return
        self._open(task.origin, WorkerPosition())
        while self._count < saved.count and self._ahead is not _END:
            self._count += 1
            self._look_ahead()
            yield
        if saved.count > 0 and not self._is_at(saved):
            self._miss(saved)

    def _arrives_by_state(self, saved: WorkerPosition) -> bool:
        self._open(saved.state, saved)
        return self._is_at(saved) and (saved.drawn is None or self._drawn() in (None, saved.drawn))

    def _miss(self, saved: WorkerPosition) -> None:
        if saved.state is not None:
            self._open(saved.state, saved)
            self._caveat = (
                "The stream's next sample differs from the one at the save, both from its state_dict and when it is "
                "read again. It goes on from its state_dict, and the resume is not exact. Keep all of its randomness "
                "in that state, or draw it from the global generators."
            )
            return
        now = f"it ends after {self._count:,}" if self._ahead is _END else f"it has {fingerprint(self._ahead):016x}"
        raise ResumeError(
            f"The stream is not the one that was saved: after {saved.count:,} samples came one with the fingerprint "
            f"{saved.upcoming or 0:016x}, and now {now}. Make the stream repeatable or give it a state_dict. Or "
            f"{RESTART}"
        )

    def _is_at(self, saved: WorkerPosition) -> bool:
        if self._ahead is _END or self._count != saved.count:
            return False
        return saved.upcoming is None or not self.seeded or fingerprint(self._ahead) == saved.upcoming

    def _drawn(self) -> int | None:
        if not self.seeded:
            return None
        return fingerprint([rng.pack(rng.host_state()), *map(held.state_of, self._held)])

    def _open(self, state: PickledState, saved: WorkerPosition) -> None:
        for generator, its_state in zip(self._held, self._held_at_start, strict=True):
            held.set_state(generator, its_state)
        self.state.put(state)
        self._count = saved.count
        self._iterate(saved)
        if state is not None or self.state.carries:
            huggingface.forget_state(self.dataset)
        if self._ahead is _END and saved.count == 0 and self.state.carries:
            self._iterate(saved)  # It was given the state of a finished epoch, and has now run out that epoch.

    def _iterate(self, saved: WorkerPosition) -> None:
        task = self._task
        assert task is not None
        self.seed("open", 0)
        if self._seeds_as_torch and (worker := get_worker_info()):
            self._seeds.apply(worker.seed, task.epoch)
        opening.prepare(self.dataset, task.shared_key, self.key, *self._part)
        # Only `next` may be called on it: a stream that is its own iterator starts again at each `iter`.
        self._samples = map(next, repeat(iter(self.dataset)))
        if saved.generators is not None and self.seeded:
            rng.set_host_state(rng.unpack(saved.generators))
        self._look_ahead()

    @property
    def _seeds_as_torch(self) -> bool:
        return self.seeded and self._task is not None and self._task.seeds_as_torch and get_worker_info() is not None

    def _look_ahead(self) -> None:
        try:
            self._ahead = next(self._samples, _END)
        except Exception as error:
            raise _unread(error, self._count)  # noqa: B904

    def _take(self, size: int) -> list[Any]:
        """The next samples, without looking past them."""
        if self._ahead is _END:
            return []
        samples = [self._ahead]
        try:
            samples.extend(islice(self._samples, size - 1))
        except Exception as error:
            raise _unread(error, self._count + len(samples))  # noqa: B904
        self._count += len(samples)
        if len(samples) < size:
            self._ahead = _END
        return samples

    def _finish_way(self) -> None:
        for _ in self._way or ():
            pass
        self._way = None

    def _read(self) -> tuple[list[Any], ReadResult]:
        self._finish_way()
        size = self._batching.size or 1
        first = self._count
        samples = self._take(size)
        state = self.state.get() if self.state.seeks else None
        dropped = not samples or (self._batching.drop_last and len(samples) < size)
        draws = self.collation_draws or self._batching.slice_fn is not None
        rngs = rng.RngSnapshot() if self.seeded and (draws or state is not None) else None
        pieces = [] if dropped else self._pieces(samples, first)
        if rngs is not None and draws:
            rngs.go_back()
        if self._ahead is not _END:
            self._look_ahead()
        result = ReadResult(tuple([rows for _, rows in pieces]), len(samples), self._position(state, rngs))
        return [batch for batch, _ in pieces], result

    def _position(self, state: PickledState, rngs: rng.RngSnapshot | None) -> WorkerPosition:
        """The arguments are from before the look at the next sample."""
        as_torch = self._seeds_as_torch
        if self._ahead is _END:
            state = self.state.get() if self.state.carries else None
            return WorkerPosition(self._count, state, ended=True, seeds_as_torch=as_torch)
        if state is None or rngs is None:
            return WorkerPosition(self._count, state, fingerprint(self._ahead), seeds_as_torch=as_torch)
        packed = rng.pack(rngs.state())
        return WorkerPosition(self._count, state, fingerprint(self._ahead), False, packed, self._drawn(), as_torch)

    def _pieces(self, samples: list[Any], first: int) -> list[tuple[Any, int]]:
        def collated(part: Any, at: int) -> Any:
            return self.collated(part, first + at, lambda: f"the stream's samples from number {first + at:,} on")

        batching = self._batching
        if batching.size is not None:
            each = batching.size // batching.pieces
            parts = {at: samples[at : at + each] for at in range(0, len(samples), each)}
            return [(collated(part, at), len(part)) for at, part in parts.items()]
        batch = collated(samples[0], 0)
        return [(batch, 1)] if batching.pieces == 1 else _sliced(batch, batching)


def _unread(error: Exception, number: int) -> Exception:
    return located(error, f"reading the stream's sample number {number:,}")


def _sliced(batch: Any, batching: Batching) -> list[tuple[Any, int]]:
    """Cut a finished batch into one piece for each rank."""
    lengths = [len(tensor) if tensor.ndim else -1 for tensor in nested.tensors(batch)]
    plain = len(set(lengths)) == 1 and len(lengths) == len(nested.leaves(batch))
    if not lengths or lengths[0] < 1 or not (plain or batching.slice_fn):
        raise ConfigurationError(
            "split_batches=True cannot cut this stream's batches: they must be tensors with one number of rows. "
            "Pass slice_fn_for_dispatch to prepare_data_loader, or use split_batches=False."
        )
    rows = lengths[0]
    each = partition.ceil_div(rows, batching.pieces)

    def cut(rank: int, span: slice) -> Any:
        if batching.slice_fn:
            return batching.slice_fn(batch, span, process_index=rank, num_processes=batching.pieces)
        return nested.map_tensors(lambda tensor: tensor[span], batch)

    return [(cut(rank, slice(at, at + each)), min(each, rows - at)) for rank, at in enumerate(range(0, rows, each))]
