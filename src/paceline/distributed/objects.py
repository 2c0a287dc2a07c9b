"""Sending objects between ranks, over the host's group."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from paceline.distributed import watchdog, wire
from paceline.distributed.process import Runtime
from paceline.distributed.wire import Bytes

T = TypeVar("T")

# A message's first frame has a size that both sides know, so a short message needs no round that announces its length.
_FRAME = 4096


def exchange(runtime: Runtime, value: T, ranks: Sequence[int] | None = None) -> list[T]:
    """Every rank's value, in order of rank. With `ranks`, only those take part."""
    ranks = range(runtime.size) if ranks is None else ranks
    if len(ranks) == 1:
        return [value]
    if len(ranks) < runtime.size:
        return _exchange_through_first(runtime, value, ranks)
    message = wire.pack(value, _FRAME)
    parts = _all_gather(runtime, message[:_FRAME])
    if (longest := max(map(wire.size, parts))) > _FRAME:
        parts = _all_gather(runtime, np.pad(message, (0, longest - len(message))))
    return list(map(wire.unpack, parts))


def share(runtime: Runtime, value: T, source: int = 0, keeps_form: bool = False) -> T:
    """The value that rank `source` passed."""
    if runtime.size == 1:
        return value
    group, sends = runtime.host_group(), runtime.rank == source
    message = wire.pack(value if sends else None, _FRAME, keeps_form)
    with watchdog.waiting():
        dist.broadcast(torch.from_numpy(message[:_FRAME]), group=group, group_src=source)
    if wire.size(message) > _FRAME:
        message = message if sends else _lengthened(message)
        with watchdog.waiting():
            dist.broadcast(torch.from_numpy(message[_FRAME:]), group=group, group_src=source)
    return value if sends else wire.unpack(message)


class Channel:
    """Messages from one rank to another. Each first frame is as long as the last message, so one is mostly enough."""

    def __init__(self, runtime: Runtime, peer: int) -> None:
        self._group, self._peer = runtime.host_group(), peer
        self._frame = _FRAME
        self._sending: list[Any] = []

    def pack(self, value: Any) -> Bytes:
        return wire.pack(value, self._frame, keeps_form=True)

    def send(self, message: Bytes) -> None:
        """Start to send what `pack` last gave. The next `send` or `wait` sees it finished."""
        self.wait()
        parts = [part for part in (message[: self._frame], message[self._frame :]) if len(part)]
        self._sending = [self._group.send([torch.from_numpy(part)], self._peer, 0) for part in parts]
        self._expect_like(message)

    def wait(self) -> None:
        sending, self._sending = self._sending, []
        for work in sending:
            with watchdog.waiting():
                work.wait()

    def receive(self) -> Any:
        message = np.empty(self._frame, np.uint8)
        with watchdog.waiting():
            self._group.recv([torch.from_numpy(message)], self._peer, 0).wait()
        if wire.size(message) > self._frame:
            message = _lengthened(message)
            with watchdog.waiting():
                self._group.recv([torch.from_numpy(message[self._frame :])], self._peer, 0).wait()
        self._expect_like(message)
        return wire.unpack(message)

    def _expect_like(self, message: Bytes) -> None:
        self._frame = (wire.size(message) // _FRAME + 1) * _FRAME


def barrier(runtime: Runtime) -> None:
    if runtime.size > 1:
        with watchdog.waiting():
            dist.barrier(runtime.host_group())


def _exchange_through_first(runtime: Runtime, value: T, ranks: Sequence[int]) -> list[T]:
    first, *others = ranks
    if runtime.rank != first:
        _send(runtime, value, [first])
        return list(Channel(runtime, first).receive())
    values = [value, *(Channel(runtime, rank).receive() for rank in others)]
    _send(runtime, values, others)
    return list(wire.unpack(wire.pack(values)))


def _send(runtime: Runtime, value: Any, ranks: Sequence[int]) -> None:
    message, channels = wire.pack(value, _FRAME), [Channel(runtime, rank) for rank in ranks]
    for channel in channels:
        channel.send(message)
    for channel in channels:
        channel.wait()


def _lengthened(frame: Bytes) -> Bytes:
    message = np.empty(wire.size(frame), np.uint8)
    message[: len(frame)] = frame
    return message


def _all_gather(runtime: Runtime, part: Bytes) -> list[Bytes]:
    parts = list(np.empty((runtime.size, len(part)), np.uint8))
    with watchdog.waiting():
        dist.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(part), runtime.host_group())
    return parts
