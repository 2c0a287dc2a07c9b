"""Batches from workers through reused shared memory. Only a description goes through the queue.

torch makes a new shared-memory file for each tensor, and passes it over a socket. Here one memory file, the
`Arena`, has a slot for each task in flight and some to spare:

1. `Receiver.orders` gives each task a free slot.
2. In a worker, `Sender` computes the result and writes its tensors into that slot. It returns a `Parcel`: the result's
   pickle, in which a reference stands for each tensor.
3. `Receiver.open` rebuilds the result. Small tensors are copied out. Large ones are views of the slot, which is then
   lent to the batch. With pinning, torch's thread has already copied all of them out (`Parcel.pin_memory`).

Invariants:

- Parcels are opened in the order in which their tasks were sent.
- A slot is free only if it is neither in flight nor lent. A loan lasts while anything refers to the slot's memory.
- Enough slots stay unlent for the tasks in flight. Beyond that, batches are copied out.
- A forked child shares the lent slots. They are never reused, unless Paceline started the child and sees it end.
"""

import ctypes
import io
import math
import mmap
import multiprocessing.reduction
import os
import pickle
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

from paceline.core import raw_memory, system, torch_private

SLOT_BYTES = 1 << 30
"""Address space only: a slot takes the memory that has been written to it."""
SPARE_SLOTS = 4
"""For the batches that the loop still refers to."""
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1
_dtype_shape_and_grad = attrgetter("dtype", "shape", "requires_grad")
_WORTH_LENDING = 1 << 16
"""A tensor of fewer bytes is copied out of its slot."""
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
        self.slots = slots
        self.number = number or id(self)
        """Its key in `_arenas`, the same in every process."""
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
        """Whether the system has memory files, and no limit that the slots' address space could exceed."""
        return system.has_memory_files() and hasattr(mmap, "MADV_REMOVE")

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.slots, multiprocessing.reduction.DupFd(self._file), self.number)

    def slot(self, number: int) -> Any:
        """A new array over a slot's bytes."""
        return np.frombuffer(self._memory, np.uint8, SLOT_BYTES, number * SLOT_BYTES)

    def release(self, slot: int) -> None:
        """Give a slot's pages back to the system."""
        with suppress(OSError):  # Then the memory goes with the last batch.
            self._memory.madvise(mmap.MADV_REMOVE, slot * SLOT_BYTES, SLOT_BYTES)

    def address(self, slot: int, region: Region) -> int:
        """Where a region of a slot lies in this process."""
        return int(self._address + slot * SLOT_BYTES + region[0])


@dataclass(slots=True)
class Parcel:
    """What goes through the queue for one task's result."""

    arena: int
    """The arena's number."""
    slot: int
    size: int
    """The bytes of all that it holds, or a slot's if they are not known."""
    description: bytes
    """The result's pickle, with a `Reference` for each tensor."""
    others: list[torch.Tensor]
    """Tensors that torch's own transport carries."""

    def open(self, tensor: Callable[[Region], torch.Tensor]) -> Any:
        """The result, with each of its tensors made by `tensor` from its region of the slot."""
        made: dict[int, torch.Tensor] = {}

        def load(reference: Any) -> torch.Tensor:
            if isinstance(reference, int):
                return self.others[reference]
            start = reference[0]
            if start not in made:
                stored = tensor(reference[:3])
                layout = reference[3:]
                made[start] = stored.as_strided(*layout).detach() if layout else stored
            return made[start]

        return _Unpickler(self.description, load).load()

    def pin_memory(self) -> "PinnedParcel":
        """torch calls this in its pinning thread. The result goes from its slot straight into pinned memory."""
        arena = _arenas[self.arena]
        result = self.open(lambda region: _view(arena.slot(self.slot), region).pin_memory())
        return PinnedParcel(torch_private.pin(result) if arena.pins_everything else result, self.size)


@dataclass(slots=True)
class PinnedParcel:
    """A parcel that torch's pinning thread has opened. Its result no longer needs the slot."""

    result: Any
    size: int


class Sender:
    """In a worker: puts each task's result into the slot that came with it. To torch, it is the dataset."""

    def __init__(self, source: Any, arena: Arena) -> None:
        self._source = source
        self._arena = arena
        self._slot = 0
        self._used = 0
        """The bytes of the slot that this task has taken so far."""
        self._placed: dict[int, tuple[torch.Tensor, Reference]] = {}
        """By identity. Holding the tensor keeps any other from taking that."""
        self._cached_view: Callable[[int, Region], torch.Tensor] | None = None

    def __getitem__(self, order: tuple[int, Any]) -> Parcel:
        self._slot, task = order
        self._used = 0
        self._placed = {}
        source = self._source
        torch_private.collate_without_shared_memory()
        if torch_private.is_stock_collation(source.collate):
            # Any other function might keep a tensor after its slot has moved on.
            source.collate = torch_private.collation_into(self._stack)
        file = io.BytesIO()
        others: list[torch.Tensor] = []
        _Pickler(file, lambda tensor: self._describe(tensor, others)).dump(source[task])
        if shared := [tensor for tensor in others if tensor.is_cpu and tensor.numel()]:
            # The queue pickles these in a thread that only prints its errors, and the loop would wait for ever.
            pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(shared))
        size = SLOT_BYTES if others else self._used + file.tell()
        return Parcel(self._arena.number, self._slot, size, file.getvalue(), others)

    def _stack(self, samples: list[torch.Tensor]) -> torch.Tensor | None:
        """Stack samples straight into the slot. None leaves the stacking to torch."""
        first = samples[0]
        # From four dimensions on, stacking may choose another layout.
        if first.ndim > 3 or not raw_memory.is_dense(first):
            return None
        if set(map(type, samples)) != {torch.Tensor}:
            return None
        if len(kinds := set(map(_dtype_shape_and_grad, samples))) > 1:
            # torch's workers report different shapes as a storage that cannot be resized. This names them.
            return torch.stack(samples) if len({shape for _, shape, _ in kinds}) > 1 else None
        if (region := self._reserve((len(samples), *first.shape), first.dtype)) is None:
            return None
        if self._cached_view is None:  # Made in the worker, since it cannot be pickled.
            self._cached_view = lru_cache(256)(lambda slot, region: _view(self._arena.slot(slot), region))
        target = torch.stack(samples, out=self._cached_view(self._slot, region))
        self._placed[id(target)] = target, region
        return target

    def _describe(self, tensor: torch.Tensor, others: list[torch.Tensor]) -> Reference:
        if id(tensor) not in self._placed:
            reference = self._write(tensor) if raw_memory.is_dense(tensor) else None
            if reference is None:
                reference = len(others)
                others.append(tensor)
            self._placed[id(tensor)] = tensor, reference
        return self._placed[id(tensor)][1]

    def _write(self, tensor: torch.Tensor) -> Reference | None:
        """Copy a tensor into the slot. None if it is empty or does not fit."""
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
        self._arena = arena
        self._in_flight = in_flight
        """The most tasks that are ever sent and not yet opened."""
        self._lent: dict[int, weakref.ref[Any]] = {}
        """By slot, the array that its batch's tensors hold. The arena itself stands for a loan without an end."""
        self._sent: deque[int] = deque()
        """The slots of the tasks in flight, oldest first."""
        _receivers.add(self)

    def loans(self) -> list[Any]:
        """The arrays that are lent. To hold one of these is to hold its slot."""
        return [lent for loan in self._lent.values() if (lent := loan()) is not None]

    def close(self) -> None:
        """Once the workers have ended: release the free slots now, and each lent one when its batch is dropped."""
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
        """Never reuse the lent slots: a forked child shares them, and nothing tells when it is done with them."""
        self._lent = {slot: weakref.ref(self._arena) for slot, loan in self._lent.items() if loan() is not None}

    def orders(self, tasks: Iterator[Any]) -> Iterator[tuple[int, Any]]:
        """Each task with the slot for its result, as `Sender` takes them."""
        # torch has drained the workers of an earlier pass before it asks for this one's first task.
        self._sent.clear()
        for task in tasks:
            self._lent = {slot: loan for slot, loan in self._lent.items() if loan() is not None}
            # The lowest slot has been used before, so its pages are there.
            free = next(slot for slot in range(self._arena.slots) if slot not in self._lent and slot not in self._sent)
            self._sent.append(free)
            yield free, task

    def open(self, parcel: Parcel | PinnedParcel) -> Any:
        """The result of the oldest task in flight."""
        slot = self._sent.popleft()
        if isinstance(parcel, PinnedParcel):
            return parcel.result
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


if not system.IS_WINDOWS:
    os.register_at_fork(before=_before_fork)


def _memory_file() -> int:
    """conda builds Python without `os.memfd_create`, although the system has the call."""
    if (descriptor := system.c_library().memfd_create(b"paceline", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def _size(region: Region) -> int:
    _, shape, dtype = region
    return math.prod(shape) * dtype.itemsize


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
