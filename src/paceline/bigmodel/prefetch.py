"""Fetching the next block's weights while the current block computes.

Each offloaded module has a *turn*: the number of its request. A block is a run of turns, such as those of `layers.3`.

1. A module takes its weights. That also records which turn followed which, for the next pass.
2. If it is the first of its block, one thread is given the rest of that block and the next one to fetch.
3. What the thread has fetched, or has begun to, is used. Anything else is fetched on the spot.

So a wrong guess costs time, and never gives a wrong weight. At most two blocks are fetched ahead, and none beyond the
end of a pass.
"""

import os
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.mapped import TensorInFile
from paceline.core import pickling, system

Fetched = dict[str, tuple[Tensor, torch.dtype]]
"""Tensors on their device, each with the dtype that it is yet to be given."""

_Staged = Future[tuple[Fetched, torch.cuda.Event | None]]
"""A fetch in the thread. On CUDA it comes with the event of its arrival."""


@pickling.pickled("weights", "names", "device", "is_lookup")
@dataclass(eq=False, slots=True)
class FetchRequest:
    """One module's offloaded weights, and where it needs them."""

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
        """Bring the weights to the device. `ahead` also reads mapped pages now, and does not wait for CUDA's copies."""
        fetched = {}
        for name in self.names:
            source, dtype = offload.locate(self.weights, name)
            tensor = mapped.view(source)
            if tensor.device != self.device:
                is_asynchronous = ahead and self.device.type == "cuda"
                if is_asynchronous and tensor.is_cpu and not tensor.is_pinned():
                    tensor = tensor.detach().pin_memory()
                tensor = tensor.detach().to(self.device, non_blocking=is_asynchronous)
            elif ahead and isinstance(source, TensorInFile) and not self.is_lookup:
                mapped.touch(tensor)
            fetched[name] = tensor, dtype
        return fetched


Request = FetchRequest  # The name in pickles of release 0.1.0.


class Prefetcher:
    """Serves the offloaded modules of one model. It expects them in the order of definition, and then as last seen."""

    _FIELDS = ("_requests", "_blocks", "_following", "keeps_pages")

    def __init__(self) -> None:
        # These three lists have an item for each turn.
        self._requests: list[FetchRequest] = []
        self._blocks: list[str] = []
        self._following: list[int] = []
        self.keeps_pages = False
        """Whether the CPU's fast path leaves cached pages mapped between calls."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        """Held while any of the model's offloaded slots changes."""
        self.generation = 0
        """How often a weight has changed."""
        self._process = os.getpid()
        self._worker: ThreadPoolExecutor | None = None
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._staged: dict[int, _Staged] = {}
        self._first_turn: int | None = None
        self._last_turn: int | None = None
        self._disk_reads = 0
        self._turns_since_disk_read = 0

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._FIELDS)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self._FIELDS)
        self._start_afresh()

    def add(self, request: FetchRequest, block: str) -> int:
        """Register a module, and return its turn."""
        turn = len(self._requests)
        self._requests.append(request)
        self._blocks.append(block)
        self._following.append(turn + 1)
        return turn

    def forget(self) -> None:
        """Drop what was fetched ahead, because a weight has changed."""
        self._staged = {}
        self.generation += 1

    def take(self, turn: int, request: FetchRequest) -> Fetched:
        """A module's weights, ready for use on the current stream. The caller holds `lock`."""
        if self._process != os.getpid():  # A forked child has no worker.
            self._process = os.getpid()
            self._worker = None
            self._staged = {}
        staged = self._staged.pop(turn, None)
        if self._requests[turn] is not request:
            self._requests[turn] = request
            staged = None
        self._advance(turn)
        if staged is None or staged.cancel():
            return request.fetch()
        fetched, arrival = staged.result()
        if arrival is not None:
            stream = torch.cuda.current_stream(request.device)
            stream.wait_event(arrival)
            for tensor, _ in fetched.values():
                tensor.record_stream(stream)
        return fetched

    def _advance(self, turn: int) -> None:
        previous = self._last_turn
        self._last_turn = turn
        if previous is None:
            self._first_turn = turn
        elif previous != turn:
            self._following[previous] = turn
        self._turns_since_disk_read += 1
        if previous is None or self._blocks[previous] != self._blocks[turn]:
            self._look_ahead(turn)

    def _look_ahead(self, turn: int) -> None:
        # The CPU uses cached files where they are, so a worker would only take its time.
        is_needless = self._requests[turn].is_in_place and self.finds_files_cached()
        # Once the main thread has ended, executors take no more work.
        wanted = [] if is_needless or not threading.main_thread().is_alive() else self._upcoming(turn)
        earlier = self._staged
        self._staged = {}
        for later in wanted:
            self._staged[later] = earlier.pop(later) if later in earlier else self._submit(self._requests[later])
        for future in earlier.values():
            future.cancel()

    def _upcoming(self, turn: int) -> list[int]:
        """The rest of this block, and the next. It ends with the pass, so that an idle model holds nothing."""
        upcoming: list[int] = []
        blocks = [self._blocks[turn]]
        later = self._following[turn]
        while later < len(self._requests) and later not in (turn, self._first_turn) and later not in upcoming:
            if self._blocks[later] != blocks[-1]:
                if len(blocks) == 2:
                    break
                blocks.append(self._blocks[later])
            upcoming.append(later)
            later = self._following[later]
        return upcoming

    def finds_files_cached(self) -> bool:
        """Look at the process's count of disk reads, and say whether it has stood still for a whole pass."""
        reads = system.disk_reads()
        if reads != self._disk_reads:
            self._disk_reads = reads
            self._turns_since_disk_read = 0
        return self._turns_since_disk_read >= len(self._requests)

    def _submit(self, request: FetchRequest) -> _Staged:
        self._worker = self._worker or ThreadPoolExecutor(1, "paceline-prefetch")
        if request.device.type != "cuda":
            return self._worker.submit(lambda: (request.fetch(ahead=True), None))
        if request.device not in self._streams:
            self._streams[request.device] = torch.cuda.Stream(request.device)
        queued = torch.cuda.current_stream(request.device).record_event()
        return self._worker.submit(_copy_aside, request, self._streams[request.device], queued)


def _copy_aside(request: FetchRequest, side: torch.cuda.Stream, queued: torch.cuda.Event) -> tuple[Fetched, Any]:
    # Python runs ahead of the GPU. Until the previous block is done, its weights' memory cannot be used again.
    queued.synchronize()
    with torch.cuda.stream(side):
        return request.fetch(ahead=True), side.record_event()
