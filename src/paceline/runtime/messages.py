"""Sending objects between ranks, over the host's group."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.runtime import wire
from paceline.runtime.process import Runtime

T = TypeVar("T")

# A message's first frame has a fixed size, so a short message needs no round that announces its length.
_FRAME = 4096
_PREFIX = 16
_ROOM = _FRAME - _PREFIX


def exchange(runtime: Runtime, value: T, ranks: Sequence[int] | None = None) -> list[T]:
    """Every rank's value, in order of rank. With `ranks`, only those take part."""
    ranks = range(runtime.size) if ranks is None else ranks
    if len(ranks) == 1:
        return [value]
    if len(ranks) < runtime.size:
        return _exchange_through_first(runtime, value, ranks)
    message = wire.pack(value)
    frames = _all_gather(runtime, _frame(message))
    sizes = [_announced(frame) for frame in frames]
    parts = [frame[_PREFIX:] for frame in frames]
    if max(sizes) > _ROOM:
        padded = torch.empty(max(sizes), dtype=torch.uint8, device="cpu")
        padded[: len(message)] = message
        parts = _all_gather(runtime, padded)
    return [wire.unpack(part[:size]) for part, size in zip(parts, sizes, strict=True)]


def share(runtime: Runtime, value: T, source: int = 0) -> T:
    """The value that rank `source` passed."""
    if runtime.size == 1:
        return value
    group = runtime.host_group()
    message = wire.pack(value if runtime.rank == source else None)
    frame = _frame(message)
    dist.broadcast(frame, source, group)
    size = _announced(frame)
    if size <= _ROOM:
        message = frame[_PREFIX : _PREFIX + size]
    else:
        message = message if runtime.rank == source else torch.empty(size, dtype=torch.uint8, device="cpu")
        dist.broadcast(message, source, group)
    return value if runtime.rank == source else wire.unpack(message)


def send(runtime: Runtime, messages: dict[int, torch.Tensor]) -> None:
    """Send each rank its packed message, all at the same time."""
    group = runtime.host_group()
    parts = [(rank, _frame(message)) for rank, message in messages.items()]
    parts += [(rank, message) for rank, message in messages.items() if len(message) > _ROOM]
    works: list[Any] = [dist.isend(part, rank, group) for rank, part in parts]
    for work in works:
        work.wait()


def receive(runtime: Runtime, source: int) -> Any:
    group = runtime.host_group()
    frame = torch.empty(_FRAME, dtype=torch.uint8, device="cpu")
    dist.recv(frame, source, group)
    size = _announced(frame)
    if size <= _ROOM:
        return wire.unpack(frame[_PREFIX : _PREFIX + size])
    message = torch.empty(size, dtype=torch.uint8, device="cpu")
    dist.recv(message, source, group)
    return wire.unpack(message)


def barrier(runtime: Runtime) -> None:
    if runtime.size > 1:
        dist.barrier(runtime.host_group())


def _exchange_through_first(runtime: Runtime, value: T, ranks: Sequence[int]) -> list[T]:
    first, *others = ranks
    if runtime.rank != first:
        send(runtime, {first: wire.pack(value)})
        return list(receive(runtime, first))
    message = wire.pack([value, *(receive(runtime, rank) for rank in others)])
    send(runtime, dict.fromkeys(others, message))
    return list(wire.unpack(message))


def _frame(message: torch.Tensor) -> torch.Tensor:
    frame = torch.zeros(_FRAME, dtype=torch.uint8, device="cpu")
    data = frame.numpy()
    data[:8].view("<i8")[0] = len(message)
    if len(message) <= _ROOM:
        data[_PREFIX : _PREFIX + len(message)] = message.numpy()
    return frame


def _announced(frame: torch.Tensor) -> int:
    return int(frame.numpy()[:8].view("<i8")[0])


def _all_gather(runtime: Runtime, part: torch.Tensor) -> list[torch.Tensor]:
    parts = [torch.empty_like(part) for _ in range(runtime.size)]
    dist.all_gather(parts, part, runtime.host_group())
    return parts
