"""Batches from workers through reused shared memory. Only a description goes through the queue.

torch makes a new shared-memory file for each tensor, and passes it over a socket.
"""

import io
import mmap
import multiprocessing.reduction
import os
import pickle
import resource
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.core import torch_private
from paceline.data.shortcut import is_plain

SLOT_BYTES = 1 << 30
"""Address space only: a slot takes the memory that has been written to it."""
SPARE_SLOTS = 4
"""For the batches that the loop still refers to."""
_ALIGNMENT = 64
_WORTH_LENDING = 1 << 16


class Parcel(NamedTuple):
    description: bytes
    others: list[torch.Tensor]
    """Tensors that torch's own transport carries."""


class Arena:
    """Slots in one memory file. It has no name, so it is not in /dev/shm and nothing is left of it after a kill."""

    def __init__(self, slots: int, descriptor: Any = None) -> None:
        self.slots = slots
        self._file = os.memfd_create("paceline") if descriptor is None else descriptor.detach()
        weakref.finalize(self, os.close, self._file)
        os.ftruncate(self._file, slots * SLOT_BYTES)
        self._memory = mmap.mmap(self._file, slots * SLOT_BYTES)

    @staticmethod
    def is_possible() -> bool:
        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE))
        return hasattr(os, "memfd_create") and all(limit == resource.RLIM_INFINITY for limit in limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return Arena, (self.slots, multiprocessing.reduction.DupFd(self._file))

    def slot(self, number: int) -> Any:
        return np.frombuffer(self._memory, np.uint8, SLOT_BYTES, number * SLOT_BYTES)


class Sender:
    """In a worker: answers a ticket into the slot that came with it."""

    def __init__(self, source: Any, arena: Arena) -> None:
        self._source, self._arena = source, arena
        self._memory: Any = None
        self._used = 0
        self._placed: dict[int, tuple[torch.Tensor, tuple[Any, ...]]] = {}

    def __getitem__(self, order: tuple[int, Any]) -> Parcel:
        self._memory, self._used, self._placed = self._arena.slot(order[0]), 0, {}
        source = self._source
        if torch_private.is_stock_collation(source.collate):
            # Any other function might keep a tensor after its slot has moved on.
            source.collate = torch_private.collation_into(self._stack)
        file = io.BytesIO()
        others: list[torch.Tensor] = []
        _Pickler(file, lambda tensor: self._describe(tensor, others)).dump(source[order[1]])
        return Parcel(file.getvalue(), others)

    def _stack(self, samples: list[torch.Tensor]) -> torch.Tensor | None:
        first = samples[0]
        shape, dtype = first.shape, first.dtype
        if first.ndim > 3 or not is_plain(first):  # From four dimensions on, stacking may choose another layout.
            return None
        if not all(
            type(it) is torch.Tensor and it.dtype is dtype and it.shape == shape and not it.requires_grad
            for it in samples
        ):
            return None
        target = self._reserve((len(samples), *shape), dtype)
        return None if target is None else torch.stack(samples, out=target)

    def _describe(self, tensor: torch.Tensor, others: list[torch.Tensor]) -> Any:
        if id(tensor) not in self._placed:
            target = self._reserve(tuple(tensor.shape), tensor.dtype) if is_plain(tensor) else None
            if target is None:
                others.append(tensor)
                self._placed[id(tensor)] = tensor, (len(others) - 1,)
            else:
                self._placed[id(tensor)] = tensor, self._placed[id(target.copy_(tensor))][1]
        return self._placed[id(tensor)][1]

    def _reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        start, size = self._used, torch.Size(shape).numel() * dtype.itemsize
        if not size or start + size > SLOT_BYTES:
            return None
        self._used = -(-(start + size) // _ALIGNMENT) * _ALIGNMENT
        tensor = torch.frombuffer(self._memory[start : start + size], dtype=dtype).view(shape)
        self._placed[id(tensor)] = tensor, (start, size, dtype, shape)
        return tensor


class Receiver:
    """In the loop's process: lends each slot to its batch for as long as anything refers to that."""

    def __init__(self, arena: Arena, in_flight: int) -> None:
        self._arena, self._in_flight = arena, in_flight
        self._lent: dict[int, weakref.ref[Any]] = {}
        self._sent: deque[int] = deque()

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

    def open(self, parcel: Parcel) -> Any:
        slot = self._sent.popleft()
        memory = self._arena.slot(slot)
        may_lend = len(self._lent) + self._in_flight < self._arena.slots
        made: dict[int, torch.Tensor] = {}

        def tensor(reference: tuple[Any, ...]) -> torch.Tensor:
            if len(reference) == 1:
                return parcel.others[reference[0]]  # type: ignore[no-any-return]
            start, size, dtype, shape = reference
            if start not in made:
                # The storage holds this slice, which holds `memory`, for as long as any view of the tensor lives.
                view = torch.frombuffer(memory[start : start + size], dtype=dtype).view(shape)
                if may_lend and size >= _WORTH_LENDING:
                    self._lent[slot], made[start] = weakref.ref(memory), view
                else:  # A kept label must not hold on to a whole slot.
                    made[start] = view.clone()
            return made[start]

        return _Unpickler(parcel.description, tensor).load()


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
