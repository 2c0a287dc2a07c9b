"""Sending objects between ranks, over the host's group.

A receiver has to know a message's length beforehand, so a message travels in one or two parts:

1. The first frame has a length that both sides know, and starts with the length of the whole message.
2. Only if the message is longer does the rest follow. So a short one takes a single round.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from paceline.distributed import watchdog, wire
from paceline.distributed.process import Runtime
from paceline.distributed.wire import Bytes

T = TypeVar("T")

_FRAME = 4096
"""The bytes of a first frame. A `Channel` uses multiples of it."""


def exchange(runtime: Runtime, value: T, ranks: Sequence[int] | None = None) -> list[T]:
    """Every rank's value, in order of rank. With `ranks`, only those take part."""
    ranks = range(runtime.size) if ranks is None else ranks
    if len(ranks) == 1:
        return [value]
    if len(ranks) < runtime.size:
        return _exchange_through_first(runtime, value, ranks)
    message = wire.pack(value, _FRAME)
    parts = _all_gather(runtime, message[:_FRAME])
    longest = max(map(wire.size, parts))
    if longest > _FRAME:
        parts = _all_gather(runtime, np.pad(message, (0, longest - len(message))))
    return list(map(wire.unpack, parts))


def share(runtime: Runtime, value: T, source: int = 0, keeps_form: bool = False) -> T:
    """The value that rank `source` passed. `keeps_form` is as in `wire.pack`."""
    if runtime.size == 1:
        return value
    group = runtime.host_group()
    sends = runtime.rank == source
    message = wire.pack(value if sends else None, _FRAME, keeps_form)
    with watchdog.waiting():
        dist.broadcast(torch.from_numpy(message[:_FRAME]), group=group, group_src=source)
    if wire.size(message) > _FRAME:
        message = message if sends else _lengthened(message)
        with watchdog.waiting():
            dist.broadcast(torch.from_numpy(message[_FRAME:]), group=group, group_src=source)
    return value if sends else wire.unpack(message)


def of_those_with_one(runtime: Runtime, value: T | None) -> dict[int, T]:
    """The values that are not None, by rank. While all are None, a rank sends and gets no more than a byte or so."""
    if runtime.size > 1:
        flag = torch.tensor([value is not None], dtype=torch.uint8, device="cpu")
        with watchdog.waiting():
            dist.all_reduce(flag, dist.ReduceOp.MAX, runtime.host_group())
        if not flag.item():
            return {}
    return {rank: one for rank, one in enumerate(exchange(runtime, value)) if one is not None}


def distinct(runtime: Runtime, value: T) -> dict[int, T]:
    """The first rank's value, and those that differ from it, by rank."""
    first = share(runtime, value)
    others = of_those_with_one(runtime, None if value == first else [value])
    return {0: first} | {rank: one for rank, (one,) in others.items()}


class Channel:
    """Messages from one rank to another. Each first frame is as long as the last message, so one is mostly enough."""

    def __init__(self, runtime: Runtime, peer: int) -> None:
        self._group = runtime.host_group()
        self._peer = peer
        self._frame = _FRAME
        self._sending: list[Any] = []

    def pack(self, value: Any) -> Bytes:
        """The message for the next `send`. Packing is apart, so that a value that cannot be pickled sends nothing."""
        return wire.pack(value, self._frame, keeps_form=True)

    def send(self, message: Bytes) -> None:
        """Start to send what `pack` last gave. The next `send` or `wait` sees it finished."""
        self.wait()
        parts = [part for part in (message[: self._frame], message[self._frame :]) if len(part)]
        self._sending = [self._group.send([torch.from_numpy(part)], self._peer, 0) for part in parts]
        self._expect_like(message)

    def wait(self) -> None:
        """Return when the last message has been sent."""
        sending = self._sending
        self._sending = []
        with watchdog.waiting():
            for work in sending:
                work.wait()

    def receive(self) -> Any:
        """Wait for the peer's next value."""
        message = np.empty(self._frame, np.uint8)
        self._receive_into(message)
        if wire.size(message) > self._frame:
            message = _lengthened(message)
            self._receive_into(message[self._frame :])
        self._expect_like(message)
        return wire.unpack(message)

    def _receive_into(self, buffer: Bytes) -> None:
        with watchdog.waiting():
            self._group.recv([torch.from_numpy(buffer)], self._peer, 0).wait()

    def _expect_like(self, message: Bytes) -> None:
        self._frame = (wire.size(message) // _FRAME + 1) * _FRAME


def barrier(runtime: Runtime) -> None:
    """Return once every rank has called this."""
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
    return list(wire.unpack(wire.pack(values)))  # So this rank's own value has the form in which the others get it.


def _send(runtime: Runtime, value: Any, ranks: Sequence[int]) -> None:
    message = wire.pack(value, _FRAME)
    channels = [Channel(runtime, rank) for rank in ranks]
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
