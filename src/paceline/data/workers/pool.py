"""Having tickets answered in order: by torch's worker processes, or in this one."""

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
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from paceline.core import torch_private
from paceline.core.errors import DataError
from paceline.data.state import Step
from paceline.data.workers import queues
from paceline.data.workers.shared_memory import SPARE_SLOTS, Arena, Receiver, Sender, inherited_loans
from paceline.data.workers.task import Bundle, Source

_BUNDLE, _BUNDLE_BYTES = 8, 1 << 20
_SHIELDED = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}


class InProcess:
    def __init__(self, source: Source, pin: bool) -> None:
        self._source = source
        self._pin = pin and torch.accelerator.is_available()

    def answers(self, tickets: Iterator[Any]) -> Iterator[Any]:
        for ticket in tickets:
            answer = self._source.answer_unnoticed(ticket)
            yield torch_private.pin(answer) if self._pin else answer

    def together(self, steps: Iterator[Step]) -> Iterator[Step]:
        """Change generators once for all the batches of a step, unless a user's `pin_memory` runs between them."""
        return steps if self._pin else iter(partial(self._source.unnoticed, next, steps, None), None)

    def close(self) -> None:
        pass


class ClosedWhenDropped:
    """Except in a forked child, which owns nothing that it inherits, and at exit, when modules are already gone."""

    _process: int | None = None

    def close(self) -> None:
        raise NotImplementedError

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._process == os.getpid():
            self.close()


class Pool(ClosedWhenDropped):
    """A stock loader over tickets. It gives ticket i to worker i modulo the number of workers."""

    def __init__(
        self, source: Source, loader: DataLoader[Any], workers: int, key: int, persistent: bool, pin: bool
    ) -> None:
        self._job = source.collate, workers
        self._feed = _Feed()
        # A timeout is meant for one batch, and a worker_init_fn may make the workers differ.
        self._bundles = source.is_pure and not loader.timeout and loader.worker_init_fn is None
        self._bundler = _Bundler()
        self._released = multiprocessing.RawValue(ctypes.c_bool, False)
        # At exit, multiprocessing sends its children SIGTERM, which these ignore, and then waits for them.
        self._release = multiprocessing.util.Finalize(self, setattr, (self._released, "value", True), exitpriority=0)
        self._answers: Iterator[Any] | None = None
        self._receiver: Receiver | None = None
        self._inherited: list[Any] = []
        answerer: Any = source
        if Arena.is_possible():
            in_flight = workers * (loader.prefetch_factor or 2) + 1
            arena = Arena(in_flight + SPARE_SLOTS)
            arena.pins_everything = loader.pin_memory
            answerer, self._receiver = Sender(source, arena), Receiver(arena, in_flight)
        self._loader: DataLoader[Any] | None = DataLoader(
            answerer,
            batch_size=None,
            sampler=self._feed,
            num_workers=workers,
            collate_fn=unchanged,
            pin_memory=loader.pin_memory or (pin and self._receiver is not None),
            timeout=loader.timeout,
            worker_init_fn=_WorkerStart(source, loader.worker_init_fn, self._released),
            multiprocessing_context=queues.context_for(loader.multiprocessing_context),
            generator=torch.Generator().manual_seed(key),
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=persistent,
        )
        self._process = os.getpid()
        if (loader.multiprocessing_context or multiprocessing).get_start_method() == "forkserver":
            multiprocessing.forkserver.ensure_running()  # Later it would pass the workers' mask on to all its children.

    def serves(self, source: Source, workers: int) -> bool:
        return self._job == (source.collate, workers)

    def answers(self, tickets: Iterator[Any]) -> Iterator[Any]:
        assert self._loader is not None
        receiver = self._receiver
        if receiver and self._bundles:
            tickets = self._bundler.bundled(tickets)
        self._feed.tickets = receiver.orders(tickets) if receiver else tickets
        # Workers inherit the mask, so a signal cannot kill one before it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SHIELDED)
        token, collects = inherited_loans.set(self._inherited), gc.isenabled()
        gc.disable()  # Until a worker has frozen what it inherits.
        try:
            self._answers = iter(self._loader)
        finally:
            if collects:
                gc.enable()
            inherited_loans.reset(token)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        answers = _received(self._answers)
        return self._bundler.unbundled(answers, receiver) if receiver else answers

    def close(self) -> None:
        if self._answers is not None:
            torch_private.stop_workers(self._answers)
        if self._receiver is not None:
            self._receiver.close()
        self._answers = self._loader = self._receiver = None
        self._inherited.clear()
        self._release()


class _Bundler:
    """A message to a worker and back costs more than a small batch does, so such batches travel several at a time."""

    _batch_bytes = 0
    """The size of the largest batch so far."""

    def bundled(self, tickets: Iterator[Any]) -> Iterator[Any]:
        for ticket in tickets:
            count = min(_BUNDLE_BYTES // self._batch_bytes, _BUNDLE) if self._batch_bytes else 1
            yield [ticket, *islice(tickets, count - 1)] if count > 1 and type(ticket) is dict else ticket

    def unbundled(self, parcels: Iterator[Any], receiver: Receiver) -> Iterator[Any]:
        for parcel in parcels:
            answer = receiver.open(parcel)
            answers = answer.answers if type(answer) is Bundle else [answer]
            if answer is not None:
                self._batch_bytes = max(self._batch_bytes, parcel.size // len(answers))
            for one in answers:
                if isinstance(one, Exception):
                    raise one
                yield one


def _received(answers: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from torch_private.batches_of(answers)
    except (EOFError, ConnectionError) as error:  # torch may lose a worker in the middle of receiving its batch.
        for number, pid, code in torch_private.dead_workers(answers):
            raise DataError(f"Loader worker (pid {pid}), number {number}, died with exit code {code}.") from error
        raise


def unchanged(value: Any) -> Any:
    return value


class _Feed:
    """A sampler that goes on where it was, because torch calls `iter` on it twice."""

    tickets: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.tickets


class _WorkerStart:
    def __init__(self, source: Source, users_function: Callable[[int], None] | None, released: Any) -> None:
        self._source, self._users_function, self._released = source, users_function, released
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
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SHIELDED)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        torch_private.show_to_worker(dataset=self._source.dataset)
        if self._users_function is not None:
            self._users_function(worker)

    def _watch(self, parent: int) -> None:
        owner = multiprocessing.parent_process()
        while os.getppid() == parent and not self._released.value and (owner is None or owner.is_alive()):
            time.sleep(0.2)
        os._exit(0)
