"""Batches from workers through reused shared memory. Only a description goes through the queue.

torch makes a new shared-memory file for each tensor, and passes it over a socket.
"""

import ctypes
import io
import math
import mmap
import multiprocessing.reduction
import os
import pickle
import resource
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from paceline.core import raw_memory, torch_private

SLOT_BYTES = 1 << 30
"""Address space only: a slot takes the memory that has been written to it."""
SPARE_SLOTS = 4
"""For the batches that the loop still refers to."""
_ALIGNMENT = 64
_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1
_KIND = attrgetter("dtype", "shape", "requires_grad")
_WORTH_LENDING = 1 << 16
_MOST_SPAN = 4
"""A view that is spread over more than this many times its own size travels without its gaps."""

Region = tuple[int, tuple[int, ...], torch.dtype]
"""Where a tensor starts in its slot, with its shape and type."""

Reference = int | tuple[Any, ...]
"""A place among a parcel's others, or a region. For a tensor that is not contiguous, its shape and strides follow."""

# torch's pinning thread hands a parcel nothing but the call, so the parcel has to find its arena by number.
_arenas: weakref.WeakValueDictionary[int, "Arena"] = weakref.WeakValueDictionary()


class Arena:
    """Slots in one memory file. It has no name, so it is not in /dev/shm and nothing is left of it after a kill."""

    def __init__(self, slots: int, descriptor: Any = None, number: int | None = None) -> None:
        self.slots, self.number = slots, number or id(self)
        self.pins_everything = False
        """The user set `pin_memory`, which also covers objects with a method of that name."""
        self._file = _memory_file() if descriptor is None else descriptor.detach()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, slots * SLOT_BYTES)
        self._memory = mmap.mmap(self._file, slots * SLOT_BYTES)
        self._address = self.slot(0).ctypes.data
        _arenas[self.number] = self

    @staticmethod
    def is_possible() -> bool:
        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
        return hasattr(_LIBC, "memfd_create") and all(limit == resource.RLIM_INFINITY for limit in limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.slots, multiprocessing.reduction.DupFd(self._file), self.number)

    def slot(self, number: int) -> Any:
        return np.frombuffer(self._memory, np.uint8, SLOT_BYTES, number * SLOT_BYTES)

    def release(self, slot: int) -> None:
        with suppress(OSError):  # Then the memory goes with the last batch.
            self._memory.madvise(mmap.MADV_REMOVE, slot * SLOT_BYTES, SLOT_BYTES)

    def address(self, slot: int, region: Region) -> int:
        return int(self._address + slot * SLOT_BYTES + region[0])


@dataclass(slots=True)
class Parcel:
    arena: int
    slot: int
    size: int
    """The bytes of all that it holds, or a slot's if they are not known."""
    description: bytes
    others: list[torch.Tensor]
    """Tensors that torch's own transport carries."""

    def open(self, tensor: Callable[[Region], torch.Tensor]) -> Any:
        made: dict[int, torch.Tensor] = {}

        def load(reference: Any) -> torch.Tensor:
            if isinstance(reference, int):
                return self.others[reference]
            if reference[0] not in made:
                stored = tensor(reference[:3])
                made[reference[0]] = stored.as_strided(*reference[3:]).detach() if reference[3:] else stored
            return made[reference[0]]

        return _Unpickler(self.description, load).load()

    def pin_memory(self) -> "Opened":
        """torch calls this in its pinning thread. The answer goes from its slot straight into pinned memory."""
        arena = _arenas[self.arena]
        answer = self.open(lambda region: _view(arena.slot(self.slot), region).pin_memory())
        return Opened(torch_private.pin(answer) if arena.pins_everything else answer, self.size)


@dataclass(slots=True)
class Opened:
    answer: Any
    size: int


class Sender:
    """In a worker: answers a ticket into the slot that came with it."""

    def __init__(self, source: Any, arena: Arena) -> None:
        self._source, self._arena = source, arena
        self._slot = self._used = 0
        self._placed: dict[int, tuple[torch.Tensor, Reference]] = {}
        self._target: Callable[[int, Region], torch.Tensor] | None = None

    def __getitem__(self, order: tuple[int, Any]) -> Parcel:
        self._slot, self._used, self._placed = order[0], 0, {}
        source = self._source
        torch_private.collate_without_shared_memory()
        if torch_private.is_stock_collation(source.collate):
            # Any other function might keep a tensor after its slot has moved on.
            source.collate = torch_private.collation_into(self._stack)
        file = io.BytesIO()
        others: list[torch.Tensor] = []
        _Pickler(file, lambda tensor: self._describe(tensor, others)).dump(source[order[1]])
        if shared := [tensor for tensor in others if tensor.is_cpu and tensor.numel()]:
            # The queue pickles these in a thread that only prints its errors, and the loop would wait for ever.
            pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(shared))
        size = SLOT_BYTES if others else self._used + file.tell()
        return Parcel(self._arena.number, self._slot, size, file.getvalue(), others)

    def _stack(self, samples: list[torch.Tensor]) -> torch.Tensor | None:
        first = samples[0]
        # From four dimensions on, stacking may choose another layout.
        if first.ndim > 3 or not raw_memory.is_dense(first):
            return None
        if set(map(type, samples)) != {torch.Tensor}:
            return None
        if len(kinds := set(map(_KIND, samples))) > 1:
            # torch's workers report different shapes as a storage that cannot be resized. This names them.
            return torch.stack(samples) if len({shape for _, shape, _ in kinds}) > 1 else None
        if (region := self._reserve((len(samples), *first.shape), first.dtype)) is None:
            return None
        self._target = self._target or lru_cache(256)(lambda slot, region: _view(self._arena.slot(slot), region))
        target = torch.stack(samples, out=self._target(self._slot, region))
        self._placed[id(target)] = target, region
        return target

    def _describe(self, tensor: torch.Tensor, others: list[torch.Tensor]) -> Reference:
        if id(tensor) not in self._placed:
            if (reference := self._write(tensor) if raw_memory.is_dense(tensor) else None) is None:
                others.append(tensor)
            self._placed[id(tensor)] = tensor, reference or len(others) - 1
        return self._placed[id(tensor)][1]

    def _write(self, tensor: torch.Tensor) -> Reference | None:
        layout = () if tensor.is_contiguous() else (tuple(tensor.shape), tensor.stride())
        if layout:
            span = 1 + sum((size - 1) * stride for size, stride in zip(*layout, strict=True))
            if span > _MOST_SPAN * tensor.numel():
                return self._write(tensor.clone())
            tensor = tensor.as_strided((span,), (1,))
        if (region := self._reserve(tuple(tensor.shape), tensor.dtype)) is None:
            return None
        raw_memory.write(tensor, self._arena.address(self._slot, region))
        return *region, *layout

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Region | None:
        region = self._used, shape, dtype
        end = self._used + _size(region)
        if not self._used < end <= SLOT_BYTES:
            return None
        self._used = -(-end // _ALIGNMENT) * _ALIGNMENT
        return region


class Receiver:
    """In the loop's process: lends each slot to its batch for as long as anything refers to that."""

    def __init__(self, arena: Arena, in_flight: int) -> None:
        self._arena, self._in_flight = arena, in_flight
        self._lent: dict[int, weakref.ref[Any]] = {}
        self._sent: deque[int] = deque()
        _receivers.add(self)

    def loans(self) -> list[Any]:
        """To hold one of these is to hold its slot."""
        return [lent for loan in self._lent.values() if (lent := loan()) is not None]

    def close(self) -> None:
        """The workers have ended, so a batch that is kept needs only its own slot's memory."""
        for slot in range(self._arena.slots):
            lent = self._lent[slot]() if slot in self._lent else None
            if lent is None:
                self._arena.release(slot)
            elif lent is not self._arena:
                weakref.finalize(lent, self._returned, slot, os.getpid()).atexit = False

    def _returned(self, slot: int, process: int) -> None:
        if process == os.getpid() and (slot not in self._lent or self._lent[slot]() is None):
            self._arena.release(slot)

    def give_up_loans(self) -> None:
        """A forked child shares the lent slots, and this process cannot see when it is done with them."""
        self._lent = {slot: weakref.ref(self._arena) for slot, loan in self._lent.items() if loan() is not None}

    def orders(self, tickets: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        # torch has drained the workers of an earlier pass before it asks for this one's first ticket.
        self._sent.clear()
        for ticket in tickets:
            self._lent = {slot: loan for slot, loan in self._lent.items() if loan() is not None}
            # The lowest slot has been used before, so its pages are there.
            self._sent.append(
                next(it for it in range(self._arena.slots) if it not in self._lent and it not in self._sent)
            )
            yield self._sent[-1], ticket

    def open(self, parcel: Parcel | Opened) -> Any:
        slot = self._sent.popleft()
        if isinstance(parcel, Opened):
            return parcel.answer
        may_lend = parcel.size >= _WORTH_LENDING and len(self._lent) + self._in_flight < self._arena.slots
        lent = self._arena.slot(slot) if may_lend else None

        def tensor(region: Region) -> torch.Tensor:
            if lent is None or _size(region) < _WORTH_LENDING:  # A kept label must not hold on to a whole slot.
                return raw_memory.read(self._arena.address(slot, region), *region[1:])
            self._lent[slot] = weakref.ref(lent)
            return _view(lent, region)

        return parcel.open(tensor)


_receivers: weakref.WeakSet[Receiver] = weakref.WeakSet()
inherited_loans: ContextVar[list[Any] | None] = ContextVar("inherited_loans", default=None)
"""Set while Paceline starts workers. It knows when these end, and holds the batches that they inherit until then."""


def _before_fork() -> None:
    for receiver in list(_receivers):
        if (held := inherited_loans.get()) is None:
            receiver.give_up_loans()
        else:
            held += receiver.loans()


os.register_at_fork(before=_before_fork)


def _memory_file() -> int:
    """conda builds Python without `os.memfd_create`, although the system has the call."""
    if (descriptor := _LIBC.memfd_create(b"paceline", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _size(region: Region) -> int:
    return math.prod(region[1]) * region[2].itemsize


def _view(slot: Any, region: Region) -> torch.Tensor:
    """Its storage holds a slice, which holds `slot`, for as long as any view of the tensor lives."""
    start, shape, dtype = region
    return torch.frombuffer(slot[start : start + _size(region)], dtype=dtype).view(shape).detach()


class _Pickler(multiprocessing.reduction.ForkingPickler):
    def __init__(self, file: io.BytesIO, describe: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(file)
        self._describe = describe

    def persistent_id(self, value: Any) -> Any:
        return self._describe(value) if isinstance(value, torch.Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, description: bytes, tensor: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(io.BytesIO(description))
        self._tensor = tensor

    def persistent_load(self, reference: Any) -> torch.Tensor:
        return self._tensor(reference)
