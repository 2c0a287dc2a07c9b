"""Saving in the background: host buffers for the copies, and a thread whose error is never lost."""

import atexit
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch

from paceline.core import call_site
from paceline.core.errors import CheckpointError
from paceline.distributed import alarm
from paceline.launch.error_file import tells_of_lost_peer
from paceline.storage.codec import Encoded


class Spares:
    """Buffers that a thread makes before the first save. The first touch of memory costs several times a copy."""

    def __init__(self) -> None:
        self._ready: dict[tuple[torch.Size, torch.dtype, bool], list[torch.Tensor]] = defaultdict(list)
        self._thread: threading.Thread | None = None

    def make(self, like: Iterable[torch.Tensor]) -> None:
        """Begin making one for each of these tensors."""
        kinds = [(tensor.shape, tensor.dtype, tensor.is_cuda) for tensor in like]

        def work() -> None:
            for shape, dtype, is_pinned in kinds:
                buffer = torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
                self._ready[shape, dtype, is_pinned].append(buffer)

        self._thread = threading.Thread(target=work, name="paceline-buffers")
        self._thread.start()

    def take(self, like: torch.Tensor) -> torch.Tensor:
        """A buffer for this tensor, which is a new one if none is left."""
        self._wait()
        if ready := self._ready.get((like.shape, like.dtype, like.is_cuda)):
            return ready.pop()
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)

    def free(self) -> None:
        """Drop those that no save has taken."""
        self._wait()
        self._ready.clear()

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()


class HostBuffers:
    """Host memory for the copies that a background save writes. It is reused from one save to the next."""

    def __init__(self, spares: Spares | None = None) -> None:
        self._spares = spares or Spares()
        self._held: dict[tuple[str, str], torch.Tensor] = {}

    def copy(self, parts: dict[str, Encoded]) -> None:
        """Replace the parts' tensors with copies."""
        wanted = {(name, key): tensor for name, part in parts.items() for key, tensor in part.tensors.items()}
        # Buffers that no longer fit are freed before new ones are made.
        self._held = {place: held for place, held in self._held.items() if _fits(held, wanted.get(place))}
        devices = set()
        with torch.inference_mode(False), torch.no_grad():
            for (name, key), tensor in wanted.items():
                if (buffer := self._held.get((name, key))) is None:
                    buffer = self._spares.take(tensor)
                    self._held[name, key] = buffer
                parts[name].tensors[key] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                if tensor.is_cuda:
                    devices.add(tensor.device)
        for device in devices:
            torch.accelerator.synchronize(device)


def _fits(buffer: torch.Tensor, tensor: torch.Tensor | None) -> bool:
    return tensor is not None and buffer.shape == tensor.shape and buffer.dtype == tensor.dtype


class BackgroundSave:
    """One save in flight. If it fails, `wait` raises its error, or else the process exits with 1."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: BaseException | None = None
        self._process = os.getpid()
        self._call_site = call_site.find()
        # Not a daemon, so the interpreter waits for it at exit.
        self._thread = threading.Thread(target=self._run, args=(work,), name="paceline-save", daemon=False)
        self._thread.start()

    @property
    def failed(self) -> bool:
        """Whether `wait` is going to raise."""
        return self._error is not None

    @property
    def is_running(self) -> bool:
        """Whether `wait` would have to."""
        return self._thread.is_alive()

    def join(self) -> None:
        """Return once the save has ended, however it has. Any thread may call this."""
        self._thread.join()

    def wait(self) -> None:
        """Return once the save has ended, or raise its error."""
        self._thread.join()
        atexit.unregister(self._report)
        if (error := self._error) is not None:
            self._error = None
            raise CheckpointError(f"A save in the background failed. {error}") from error

    def _run(self, work: Callable[[], None]) -> None:
        call_site.on_behalf_of.set(self._call_site)
        try:
            work()
        except BaseException as error:
            self._error = error
            atexit.register(self._report)

    def _report(self) -> None:
        """No call came that could raise the error. The process must still not look as if it had succeeded."""
        is_failing_anyway = alarm.has_sounded() and self._error is not None and tells_of_lost_peer(self._error)
        if self._error is not None and os.getpid() == self._process and not is_failing_anyway:
            traceback.print_exception(self._error)
            print("Paceline: the last save failed in the background.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # An exception in an exit handler leaves the exit code as it is.
