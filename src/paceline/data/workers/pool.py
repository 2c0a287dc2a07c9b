"""Having tasks run in order: by torch's worker processes, or in this one.

1. An iteration makes `Workers`, to which its cursor lends the loader's persistent `Pool`, if there is one.
2. `start` gives the start tasks, which must be run first. `task.py` describes the others.
3. In a `Pool`, small batches travel several to a message, and their tensors through shared memory.
4. `close` ends the workers, or hands the persistent ones back.

Invariants: results come in the order of their tasks, and a pool serves one iteration at a time.
"""

import ctypes
import gc
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from paceline.core import rng, system, torch_private
from paceline.core.errors import DataError
from paceline.data.state import PickledState, Position, Step, WorkerPosition
from paceline.data.workers import queues
from paceline.data.workers.shared_memory import SPARE_SLOTS, Arena, Receiver, Sender, inherited_loans
from paceline.data.workers.task import BatchReader, Bundle, StartTask

_BUNDLE = 8
_BUNDLE_BYTES = 1 << 20
_SHIELDED = system.signals("SIGTERM", "SIGINT", "SIGUSR1")


class StartedWorkers(NamedTuple):
    """What a source needs to have its tasks run."""

    start_tasks: list[StartTask]
    """One for each worker. They must be the first tasks."""
    run: Callable[[Iterator[Any]], Iterator[Any]]
    """From tasks to their results, in order."""


class Workers:
    """Those that read for one iteration: `count` worker processes or, if that is 0, this one.

    `pool` holds the loader's persistent workers, which it lends to the iteration. `is_copied` says that the batches go
    through a `Copier`, which pins what nothing else has; `pins` has the workers' memory pinned for that.
    """

    def __init__(self, loader: DataLoader[Any], count: int, pool: "Pool | None", is_copied: bool, pins: bool) -> None:
        self.count = count
        self._loader = loader
        self._pool = pool
        self._is_copied = is_copied
        self._pins = pins
        self._running: InProcess | Pool | None = None

    def start(
        self, reader: BatchReader, seed: int, held_seed: int | None, start: Position, part: int, seed_rank: int
    ) -> StartedWorkers:
        """`part` keys the samples' randomness, and `seed_rank` the seed that a `worker_init_fn` sees."""
        loader = self._loader
        persistent = loader.persistent_workers and self.count == loader.num_workers
        is_new = self._pool is None or not persistent or not self._pool.serves(reader, self.count)
        if not self.count:
            self._running = InProcess(reader, loader.pin_memory and not self._is_copied)
        elif is_new:
            # A persistent worker sees one seed, whichever epoch it was started in.
            pool_key = rng.derive(seed, "workers", seed_rank, 0 if persistent else start.epoch)
            self._running = Pool(reader, loader, self.count, pool_key, persistent, self._pins)
            if persistent:
                self._pool = self._running
        else:
            self._running = self._pool
        assert self._running is not None
        task = StartTask(
            start.epoch,
            rng.derive(seed, start.epoch, part),
            None,
            WorkerPosition(),
            shared_key=rng.derive(seed, start.epoch),
            held_key=rng.derive(seed if held_seed is None else held_seed, "held", start.epoch, part),
            seeds_as_torch=not start.started or any(worker.seeds_as_torch for worker in start.worker_positions),
        )
        needs_origins = reader.state.carries and (is_new or start.started)
        return StartedWorkers(self._start_tasks(start, task, needs_origins), self._running.run)

    def step_by_step(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The same steps. If this process reads, it swaps RNGs once for all the batches of a step."""
        assert self._running is not None
        return self._running.step_by_step(steps)

    def close(self, keeps_pool: bool) -> "Pool | None":
        """End the workers, except persistent ones that are to be kept. Returns those."""
        running = self._running
        self._running = None
        if running is not None and not (keeps_pool and running is self._pool):
            running.close()
            if running is self._pool:
                self._pool = None
        return self._pool

    def _start_tasks(self, start: Position, task: StartTask, needs_origins: bool) -> list[StartTask]:
        positions = start.worker_positions or (WorkerPosition(),) * (self.count or 1)
        origins: tuple[PickledState, ...] = (None,) * len(positions)
        if start.worker_positions and needs_origins:
            dataset = start.origin.dataset if start.started else None
            origins = start.origin.worker_datasets or (dataset,) * len(positions)
        pairs = zip(origins, positions, strict=True)
        return [replace(task, origin=origin, position=position) for origin, position in pairs]


class InProcess:
    """Runs tasks in the loop's own process."""

    def __init__(self, reader: BatchReader, pin: bool) -> None:
        self._reader = reader
        self._pin = pin and _can_pin()

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Each task's result, when it is asked for."""
        for task in tasks:
            result = self._reader.run_unnoticed(task)
            yield torch_private.pin(result) if self._pin else result

    def step_by_step(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Swap RNGs once for all the batches of a step, unless a user's `pin_memory` runs between them."""
        return steps if self._pin else iter(partial(self._reader.unnoticed, next, steps, None), None)

    def close(self) -> None:
        """There is nothing to end."""


def _can_pin() -> bool:
    """As torch's loader has it. Pinning raises on MPS."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type != "mps"


class ClosedWhenDropped:
    """Except in a forked child, which owns nothing that it inherits, and at exit, when modules are already gone."""

    _process: int | None = None

    def close(self) -> None:
        """Give up what this holds. It may be called more than once."""
        raise NotImplementedError

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._process == os.getpid():
            self.close()


class Pool(ClosedWhenDropped):
    """A stock loader over tasks. It gives task i to worker i modulo the number of workers."""

    def __init__(
        self, reader: BatchReader, loader: DataLoader[Any], workers: int, key: int, persistent: bool, pin: bool
    ) -> None:
        self._job = reader.collate, workers
        self._feed = _Feed()
        # A timeout is meant for one batch, and a worker_init_fn may make the workers differ.
        self._bundles = reader.is_pure and not loader.timeout and loader.worker_init_fn is None
        self._bundler = _Bundler()
        self._released = multiprocessing.RawValue(ctypes.c_bool, False)
        # At exit, multiprocessing sends its children SIGTERM, which these ignore, and then waits for them.
        self._release = multiprocessing.util.Finalize(self, setattr, (self._released, "value", True), exitpriority=0)
        self._results: Iterator[Any] | None = None
        self._receiver: Receiver | None = None
        self._inherited: list[Any] = []
        dataset: Any = reader
        if Arena.is_possible():
            in_flight = workers * (loader.prefetch_factor or 2) + 1
            arena = Arena(in_flight + SPARE_SLOTS)
            arena.pins_everything = loader.pin_memory
            dataset = Sender(reader, arena)
            self._receiver = Receiver(arena, in_flight)
        self._loader: DataLoader[Any] | None = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._feed,
            num_workers=workers,
            collate_fn=unchanged,
            pin_memory=loader.pin_memory or (pin and self._receiver is not None),
            timeout=loader.timeout,
            worker_init_fn=_WorkerStart(reader, loader.worker_init_fn, self._released, persistent),
            multiprocessing_context=queues.context_for(loader.multiprocessing_context),
            generator=torch.Generator().manual_seed(key),
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=persistent,
        )
        self._process = os.getpid()
        if (loader.multiprocessing_context or multiprocessing).get_start_method() == "forkserver":
            multiprocessing.forkserver.ensure_running()  # Later it would pass the workers' mask on to all its children.

    def serves(self, reader: BatchReader, workers: int) -> bool:
        """Whether these workers can run the tasks of another iteration's reader."""
        return self._job == (reader.collate, workers)

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        """Start the workers, unless they persist. They take tasks ahead of the results that are asked for."""
        assert self._loader is not None
        receiver = self._receiver
        if receiver and self._bundles:
            tasks = self._bundler.bundled(tasks)
        self._feed.tasks = receiver.orders(tasks) if receiver else tasks
        token = inherited_loans.set(self._inherited)
        collects = gc.isenabled()
        gc.disable()  # Until a worker has frozen what it inherits.
        try:
            # Workers inherit the mask, so a signal cannot kill one before it has its handlers.
            with system.blocked(_SHIELDED):
                self._results = iter(self._loader)
        finally:
            if collects:
                gc.enable()
            inherited_loans.reset(token)
        results = _received(self._results)
        return self._bundler.unbundled(results, receiver) if receiver else results

    def step_by_step(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Workers have RNGs of their own."""
        return steps

    def close(self) -> None:
        if self._results is not None:
            torch_private.stop_workers(self._results)
        if self._receiver is not None:
            self._receiver.close()
        self._results = self._loader = self._receiver = None
        self._inherited.clear()
        self._release()


class _Bundler:
    """A message to a worker and back costs more than a small batch does, so such batches travel several at a time."""

    _batch_bytes = 0
    """The size of the largest batch so far."""

    def bundled(self, tasks: Iterator[Any]) -> Iterator[Any]:
        for task in tasks:
            count = min(_BUNDLE_BYTES // self._batch_bytes, _BUNDLE) if self._batch_bytes else 1
            yield [task, *islice(tasks, count - 1)] if count > 1 and type(task) is dict else task

    def unbundled(self, parcels: Iterator[Any], receiver: Receiver) -> Iterator[Any]:
        for parcel in parcels:
            result = receiver.open(parcel)
            results = result.results if type(result) is Bundle else [result]
            if result is not None:
                self._batch_bytes = max(self._batch_bytes, parcel.size // len(results))
            for one in results:
                if isinstance(one, Exception):
                    raise one
                yield one


def _received(results: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from results
    except (EOFError, ConnectionError) as error:  # torch may lose a worker in the middle of receiving its batch.
        for number, pid, code in torch_private.dead_workers(results):
            raise DataError(f"Loader worker (pid {pid}), number {number}, died with exit code {code}.") from error
        raise


def unchanged(value: Any) -> Any:
    """A `collate_fn` for what is a batch already."""
    return value


class _Feed:
    """A sampler that goes on where it was, because torch calls `iter` on it twice."""

    tasks: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.tasks


class _WorkerStart:
    def __init__(
        self, reader: BatchReader, users_function: Callable[[int], None] | None, released: Any, persists: bool
    ) -> None:
        self._persists = persists
        self._reader = reader
        self._users_function = users_function
        self._released = released
        self._collects = gc.isenabled()

    def __call__(self, worker: int) -> None:
        # A forked worker that collected its parent's garbage would abort at the first pinned tensor in it.
        gc.freeze()
        if self._collects:
            gc.enable()
        # Schedulers and launchers signal whole process groups. A worker that died of it would fail its rank's save.
        # A handler, unlike SIG_IGN, is not passed on to the programs that a dataset starts.
        for number in _SHIELDED:
            signal.signal(number, lambda *_: None)
        system.unblock(_SHIELDED)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        torch_private.show_to_worker(dataset=self._reader.dataset)
        self._reader.start_worker(self._users_function and partial(self._users_function, worker), self._persists)

    def _watch(self, parent: int) -> None:
        owner = multiprocessing.parent_process()
        while os.getppid() == parent and not self._released.value and (owner is None or owner.is_alive()):
            time.sleep(0.2)
        os._exit(0)
