"""Fetching the next block's weights while the current block computes."""

import os
import resource
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.mapped import Stored

Fetched = dict[str, tuple[Tensor, torch.dtype]]
"""Tensors on their device, each with the dtype that it is yet to be given."""


@dataclass(eq=False, slots=True)
class Request:
    """One module's offloaded weights."""

    weights: Mapping[str, Any]
    names: list[str]
    device: torch.device
    is_lookup: bool
    """An embedding table, of which a call reads only a few rows."""

    @property
    def is_in_place(self) -> bool:
        """Whether fetching copies nothing and runs none of the user's code."""
        return self.device.type == "cpu" and offload.is_at_hand(self.weights, self.names)

    def fetch(self, ahead: bool = False) -> Fetched:
        fetched = {}
        for name in self.names:
            source, dtype = offload.locate(self.weights, name)
            tensor = mapped.view(source)
            if tensor.device != self.device:
                if ahead and self.device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned():
                    tensor = tensor.detach().pin_memory()
                tensor = tensor.detach().to(self.device, non_blocking=ahead and self.device.type == "cuda")
            elif ahead and isinstance(source, Stored) and not self.is_lookup:
                mapped.touch(tensor)
            fetched[name] = tensor, dtype
        return fetched


class Prefetcher:
    """Serves the offloaded modules of one model. It expects them in the order of definition, and then as last seen."""

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._blocks: list[str] = []
        self._following: list[int] = []
        self.keeps_pages = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        """Held while any of the model's offloaded slots changes."""
        self._process = os.getpid()
        self._worker: ThreadPoolExecutor | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._staged: dict[int, Future[tuple[Fetched, torch.cuda.Event | None]]] = {}
        self._first: int | None = None
        self._last: int | None = None
        self._disk_reads = self._quiet = self.generation = 0

    def __getstate__(self) -> Any:
        return self._requests, self._blocks, self._following, self.keeps_pages

    def __setstate__(self, state: Any) -> None:
        self._requests, self._blocks, self._following, self.keeps_pages = state
        self._start_afresh()

    def add(self, request: Request, block: str) -> int:
        self._requests.append(request)
        self._blocks.append(block)
        self._following.append(len(self._requests))
        return len(self._requests) - 1

    def forget(self) -> None:
        """Drop what was fetched ahead, because a weight has changed."""
        self._staged = {}
        self.generation += 1

    def take(self, at: int, request: Request) -> Fetched:
        if self._process != os.getpid():  # A forked child has no worker.
            self._process, self._worker, self._staged = os.getpid(), None, {}
        staged = self._staged.pop(at, None)
        if self._requests[at] is not request:
            self._requests[at], staged = request, None
        last, self._last = self._last, at
        if last is None:
            self._first = at
        elif last != at:
            self._following[last] = at
        self._quiet += 1
        if last is None or self._blocks[last] != self._blocks[at]:
            self._look_ahead(at)
        if staged is None or staged.cancel():
            return request.fetch()
        fetched, arrived = staged.result()
        if arrived is not None:
            stream = torch.cuda.current_stream(request.device)
            stream.wait_event(arrived)
            for tensor, _ in fetched.values():
                tensor.record_stream(stream)
        return fetched

    def _look_ahead(self, at: int) -> None:
        # The CPU uses cached files where they are, so a worker would only take its time.
        is_needless = self._requests[at].is_in_place and self.finds_files_cached()
        # Once the main thread has ended, executors take no more work.
        wanted = [] if is_needless or not threading.main_thread().is_alive() else self._window(at)
        staged, self._staged = self._staged, {}
        for it in wanted:
            self._staged[it] = staged.pop(it) if it in staged else self._submit(self._requests[it])
        for future in staged.values():
            future.cancel()

    def _window(self, at: int) -> list[int]:
        """The rest of this block, and the next. It ends with the pass, so that an idle model holds nothing."""
        window: list[int] = []
        blocks, it = [self._blocks[at]], self._following[at]
        while it < len(self._requests) and it not in (at, self._first) and it not in window:
            if self._blocks[it] != blocks[-1]:
                if len(blocks) == 2:
                    break
                blocks.append(self._blocks[it])
            window.append(it)
            it = self._following[it]
        return window

    def finds_files_cached(self) -> bool:
        """Whether the process has read nothing from a disk for a whole pass."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (reads := usage.ru_majflt + usage.ru_inblock) != self._disk_reads:
            self._disk_reads, self._quiet = reads, 0
        return self._quiet >= len(self._requests)

    def _submit(self, request: Request) -> Future[tuple[Fetched, torch.cuda.Event | None]]:
        self._worker = self._worker or ThreadPoolExecutor(1, "paceline-prefetch")
        if request.device.type != "cuda":
            return self._worker.submit(lambda: (request.fetch(ahead=True), None))
        if request.device not in self._streams:
            self._streams[request.device] = torch.cuda.Stream(request.device)
        queued = torch.cuda.current_stream(request.device).record_event()
        return self._worker.submit(_copy_aside, request, self._streams[request.device], queued)


def _copy_aside(request: Request, side: torch.cuda.Stream, queued: torch.cuda.Event) -> tuple[Fetched, Any]:
    # Python runs ahead of the GPU. Until the previous block is done, its weights' memory cannot be used again.
    queued.synchronize()
    with torch.cuda.stream(side):
        return request.fetch(ahead=True), side.record_event()
