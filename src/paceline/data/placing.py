"""Putting batches on the device. On CUDA they go from pinned memory over a side stream, and the host never waits."""

from collections.abc import Generator
from contextlib import closing
from functools import cache
from itertools import starmap
from typing import Any

import torch

from paceline.core import nested
from paceline.data.position import Step


def overlaps(device: torch.device) -> bool:
    return device.type == "cuda"


class Copier:
    def __init__(self, device: torch.device, rank: int, owns_pinned: bool) -> None:
        self._device, self._rank, self._owns_pinned = device, rank, owns_pinned
        self._module = torch.get_device_module(device)
        self._stream = _side_stream(device)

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

    def _start(self, step: Step) -> tuple[Step, list[torch.Tensor], Any]:
        copies: list[torch.Tensor] = []

        def move(value: Any) -> Any:
            if (
                type(value) is torch.Tensor
                and value.is_cpu
                and value.layout is torch.strided
                and not value.requires_grad
            ):
                copies.append(self._copy(value))
                return copies[-1]
            # What has a `to` of its own, such as a PackedSequence, may keep some tensors on the host.
            moves_itself = hasattr(value, "to") and type(value).__name__ not in ("BatchEncoding", "BatchFeature")
            return value if moves_itself else nested.map_children(move, value)

        with self._module.stream(self._stream):
            batch = move(step.batches.get(self._rank))
            done = self._module.Event()
            done.record(self._stream)
        return step._replace(batches={self._rank: batch}), copies, done

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        # torch keeps a pool of pinned memory, and reuses a block only once the copies from it have ended.
        # The user's own pinned memory has no such guard, so it is copied as well unless the loader has made it.
        pinned = tensor if self._owns_pinned and tensor.is_pinned() else _pinned_copy(tensor)
        return pinned.to(self._device, non_blocking=True)

    def _finish(self, step: Step, copies: list[torch.Tensor], done: Any) -> Step:
        computing = self._module.current_stream(self._device)
        computing.wait_event(done)
        for tensor in copies:
            tensor.record_stream(computing)
        return step


@cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, because the device's allocator keeps its free memory apart for each stream."""
    return torch.get_device_module(device).Stream(device)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
