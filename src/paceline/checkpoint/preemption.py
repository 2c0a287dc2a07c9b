"""Agreeing among the ranks to save, without any of them waiting at each step.

1. `SignalTrap` notes a signal on whichever rank gets it, and lets the step finish.
2. In each `checkpoint()` a rank starts an all-reduce of its `Votes`, and counts the one that it started a call before.
3. So all ranks learn of a signal in the same call, and save the same update.
"""

import os
import signal
import threading
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.core import system
from paceline.core.errors import CheckpointWarning, warn
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime

_SIGNALS = system.signals("SIGTERM", "SIGUSR1")


class Votes(NamedTuple):
    """Each is true if it is on any rank."""

    stop: bool = False
    due: bool = False
    failed: bool = False


class Poll:
    """Votes are cast at one step and counted at the next, by when they have long arrived."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._cast: tuple[Any, torch.Tensor] | None = None

    def turn(self, own: Votes) -> Votes:
        """Cast votes, and return the count of the earlier ones."""
        if self._runtime.size == 1:
            return own
        counted = self._count()
        self._send(own)
        return counted

    def now(self, own: Votes) -> Votes:
        """Count at once. For a step that is about to stall for a save anyway."""
        if self._runtime.size == 1:
            return own
        self.turn(own)
        return self._count()

    def _count(self) -> Votes:
        if self._cast is None:
            return Votes()
        work, ballot = self._cast
        self._cast = None
        with watchdog.waiting():
            work.wait()
        return Votes(*map(bool, ballot.tolist()))

    def _send(self, own: Votes) -> None:
        ballot = torch.tensor(own, dtype=torch.uint8, device="cpu")
        work = dist.all_reduce(ballot, dist.ReduceOp.MAX, self._runtime.host_group(), async_op=True)
        self._cast = work, ballot


class SignalTrap:
    """Notes SIGTERM and SIGUSR1 for as long as it exists, in place of the handlers that were there."""

    def __init__(self) -> None:
        self._caught: list[int] = []
        self._handler = _SignalHandler(self._caught)
        if threading.current_thread() is not threading.main_thread():
            warn(
                "checkpoint() runs outside the main thread, where it cannot catch SIGTERM and save before the exit.",
                CheckpointWarning,
            )
        else:
            self._handler.previous = {number: signal.signal(number, self._handler) for number in _SIGNALS}
        self._release = weakref.finalize(self, self._handler.release)
        self._release.atexit = False

    @property
    def caught(self) -> bool:
        """Whether a signal has come."""
        return bool(self._caught)

    def forget(self) -> None:
        """A save has answered the signals so far, and the process is on its way out. It must not die of another."""
        self._caught = []
        self._release.detach()

    def release(self) -> None:
        """Put the earlier handlers back, and give them a signal that no save has answered."""
        self._release()
        for number in self._caught[:1]:
            signal.raise_signal(number)


class _SignalHandler:
    def __init__(self, caught: list[int]) -> None:
        self._caught = caught
        self.previous: dict[signal.Signals, Any] = {}
        self._released = False
        self._process = os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        # A forked child inherits this handler, and must still end when its parent terminates it.
        if self._released or os.getpid() != self._process:
            signal.signal(number, self.previous[signal.Signals(number)] or signal.SIG_DFL)
            signal.raise_signal(number)
            return
        self._caught.append(number)
        if isinstance(earlier := self.previous.get(signal.Signals(number)), _SignalHandler) and not earlier._released:
            earlier(number, frame)

    def release(self) -> None:
        self._released = True
        if threading.current_thread() is threading.main_thread():
            for number, previous in self.previous.items():
                if signal.getsignal(number) is self:
                    signal.signal(number, previous or signal.SIG_DFL)
