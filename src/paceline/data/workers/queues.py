"""The queues between the loop and its workers, without the costs that multiprocessing's add to each small message.

They rest on private attributes of `multiprocessing.Queue`. With the stock queues, the row `transformed` of
`benchmarks/loaders.py` takes 12% longer.
"""

import multiprocessing.queues
import pickle
import queue
import select
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch.multiprocessing
from torch.utils.data import get_worker_info

_AT_ONCE = getattr(select, "PIPE_BUF", 512) - 4
"""A pipe that is writable takes this many bytes, and their length, without waiting."""


def context_for(chosen: BaseContext | None) -> BaseContext | None:
    """A loader's `multiprocessing_context` with these queues, unless it has a kind of its own, or on Windows."""
    if not hasattr(select, "poll") or (chosen is not None and type(chosen).Queue is not BaseContext.Queue):
        return chosen
    return _Context(chosen or torch.multiprocessing)


class Queue(multiprocessing.queues.Queue):  # type: ignore[type-arg]
    """For one reader. As with the stock queue, `put` never waits for it."""

    _reader: Any
    _writer: Any
    _wlock: Any
    _sem: Any
    _thread: Any

    def put(self, obj: Any, block: bool = True, timeout: float | None = None) -> None:
        """Write a small message at once. The stock queue's thread would take the GIL from the loop's next step."""
        # Once that thread has had a message, a later one must not overtake it.
        if self._thread is None and get_worker_info() is None:
            data = bytes(ForkingPickler.dumps(obj))
            if self._write(data):
                return
            obj = _Pickled(data)
        super().put(obj, block, timeout)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """The next message. It takes no lock, since there is no other reader."""
        if not _is_ready(self._reader, select.POLLIN, timeout if block else 0):
            raise queue.Empty
        data = self._reader.recv_bytes()
        self._sem.release()
        return pickle.loads(data)

    def _write(self, data: bytes) -> bool:
        """False if that might have meant waiting."""
        if len(data) > _AT_ONCE or not self._wlock.acquire(False):
            return False
        try:
            if has_room := _is_ready(self._writer, select.POLLOUT, 0):
                self._sem.acquire()
                self._writer.send_bytes(data)
            return has_room
        finally:
            self._wlock.release()


@dataclass(slots=True)
class _Pickled:
    """Pickling a tensor for a second time would leave a file descriptor open."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


class _Context(BaseContext):
    def __init__(self, base: Any) -> None:
        self._base = base
        self.Process = base.Process

    def get_context(self, method: str | None = None) -> Any:
        return self._base.get_context(method)

    def Queue(self, maxsize: int = 0) -> Queue:
        return Queue(maxsize, ctx=self.get_context())


def _is_ready(end: Any, event: int, seconds: float | None) -> bool:
    """`Connection.poll` builds a selector each time, which takes longer than reading the message."""
    poll = select.poll()
    poll.register(end, event)
    return bool(poll.poll(None if seconds is None else min(max(seconds, 0) * 1000, 2**31 - 1)))
