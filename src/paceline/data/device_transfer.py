"""Putting batches on the device. On CUDA they go through pinned memory, and the host never waits.

A batch crosses in two steps, and the loop may compute on the batch before it between them:

1. `_start`: its large tensors are sent on a side stream, into memory of that stream's own.
2. `_finish`: the loop's stream waits for the side stream, clones those tensors, and sends the small ones itself. Then
   the side stream waits for the loop's, so that it cannot overwrite what is still being cloned.

The loop never gets a tensor that was allocated on the side stream.
"""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import cache, partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from paceline.core import nested, raw_memory
from paceline.data import huggingface
from paceline.data.state import Step

WORTH_OVERLAPPING = 1 << 20
"""A tensor of fewer bytes crosses in less time than it takes to change streams."""

Staged = dict[int, tuple[Tensor, Tensor]]
"""Tensors and their copies on the device, by identity. Holding the original keeps any other from taking that."""


def overlaps(device: torch.device) -> bool:
    """Whether batches for this device go through a `Copier`."""
    return device.type == "cuda"


def is_on_host(batch: Any) -> bool:
    """Whether this is a CPU tensor, or a flat list or dict of them. For any other batch it is false, to be quick."""
    kind = type(batch)
    values: Iterable[Any]
    if kind is list or kind is dict:
        values = batch if kind is list else batch.values()
    else:
        values = batch.data.values() if huggingface.is_plain_batch(batch) else (batch,)
    for value in values:  # noqa: SIM110 (`all` takes twice as long)
        if type(value) is not Tensor or not value.is_cpu:
            return False
    return True


class Copier:
    """Large tensors cross on a side stream into memory of the copier's own, and the loop gets a copy of that.

    Handing out the side stream's tensors would need `record_stream`, and any forked process that frees such a tensor
    aborts. The device's memory would also fill up whenever the host runs ahead.
    """

    def __init__(self, device: torch.device, rank: int, owns_pinned: bool, pins: bool, non_blocking: bool) -> None:
        self._device = device
        self._rank = rank
        self._owns_pinned = owns_pinned
        """Pinned tensors come from the loader, not from the user, so nothing writes to them any more."""
        self._pins = pins
        """Objects that have a `pin_memory` method are still to be pinned by it."""
        self._non_blocking = non_blocking
        self._module = torch.get_device_module(device)
        self._side = _side_stream(device, self._module.current_device())

    def copied(self, steps: Generator[Step, None, None], ahead: bool) -> Generator[Step, None, None]:
        """The steps, with this rank's batch on the device. With `ahead`, each is copied during the one before."""
        with closing(steps):
            started = map(self._start, steps)
            if not ahead:
                yield from starmap(self._finish, started)
                return
            current = next(started, None)
            while current is not None:
                step = self._finish(*current)
                try:
                    current = next(started, None)
                except Exception:
                    yield step  # The error belongs to the next batch.
                    raise
                yield step

    def _start(self, step: Step) -> tuple[Step, Staged]:
        if self._pins:
            step = step._replace(batches={self._rank: _with_objects_pinned(step.batches.get(self._rank))})
        if not (large := self._large_tensors(step.batches.get(self._rank))):
            return step, {}
        with self._module.stream(self._side):
            return step, {id(tensor): (tensor, self._send(tensor)) for tensor in large}

    def _finish(self, step: Step, staged: Staged) -> Step:
        computing = self._module.current_stream(self._device) if staged else None
        if computing is not None:
            computing.wait_stream(self._side)
        try:
            return step._replace(batches={self._rank: self._move(staged, step.batches.get(self._rank))})
        finally:
            if computing is not None:
                self._side.wait_stream(computing)  # The next batch may be given the same memory.
                staged.clear()

    def _large_tensors(self, value: Any) -> list[Tensor]:
        if isinstance(value, Tensor):
            return [value] if raw_memory.is_dense(value) and value.nbytes >= WORTH_OVERLAPPING else []
        if _moves_itself(value):
            return []
        return [tensor for child in nested.children(value) for tensor in self._large_tensors(child)]

    def _move(self, staged: Staged, value: Any) -> Any:
        if raw_memory.is_dense(value):
            return staged[id(value)][1].clone() if id(value) in staged else self._send(value)
        if _moves_itself(value):
            return nested.send_to_device(value, self._device, self._non_blocking)
        return nested.map_to_equals(partial(self._move, staged), value)

    def _send(self, tensor: Tensor) -> Tensor:
        # torch keeps a pool of pinned memory, and reuses a block only once the copies from it have ended.
        # The user's own pinned memory has no such guard, so it is copied as well unless the loader has made it.
        is_ready = self._owns_pinned and tensor.is_pinned() and tensor.is_contiguous()
        pinned = tensor if is_ready else _pinned_copy(tensor)
        return pinned.to(self._device, non_blocking=True)


def _with_objects_pinned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    return value.pin_memory() if hasattr(value, "pin_memory") else nested.map_to_equals(_with_objects_pinned, value)


def _moves_itself(value: Any) -> bool:
    """What has a `to` of its own, such as a PackedSequence, may keep some tensors on the host."""
    return callable(getattr(value, "to", None)) and not huggingface.is_plain_batch(value)


@cache
def _side_stream(device: torch.device, current: Any) -> Any:
    """One for all passes, because the device's allocator keeps its free memory apart for each stream.

    A `device` without a number means the `current` one, which a script may change.
    """
    return torch.get_device_module(device).Stream(device)


def _pinned_copy(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
