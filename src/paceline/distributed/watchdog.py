"""Saying where every rank is when one has waited long for the others. It reports, and never stops a job."""

import atexit
import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline.config import environment
from paceline.core import torch_private

DEFAULT_WAIT = 120
_PACELINE, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
_WAITING_PLACES = (_TORCH / "distributed", _PACELINE / "distributed", _PACELINE / "storage" / "coordination.py")
_GRACE, _POLL = 6, 0.05
"""Seconds that a rank on a busy machine gets for its answer, and between looks for it."""
_OWN_FRAMES = 8
_DECORATORS = ("wrapper", "__enter__", "__exit__", "_wrapped_call_impl", "_call_impl")

_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(prefix: str) -> None:
    """Start the watchdog of the present process group, unless it has one. Its keys in the store get `prefix`."""
    world, wait = dist.group.WORLD, environment.number(environment.HANG_REPORT, DEFAULT_WAIT)
    if wait and world not in _watched and any(name in dist.get_backend() for name in ("gloo", "nccl")):
        _watched.add(world)
        _Watchdog(prefix, wait).start()


@contextlib.contextmanager
def while_joining(rank: int, size: int) -> Iterator[None]:
    """Before the group exists the ranks cannot ask each other, so each speaks for itself."""
    wait = environment.number(environment.HANG_REPORT, DEFAULT_WAIT)
    message = (
        f"Paceline: process {rank} of {size} has waited {wait} s for the others to join the job, at {call_site()}. "
        "Every process must create an Accelerator or a PartialState.\n"
    )
    timer = threading.Timer(wait, sys.stderr.write, [message])
    timer.daemon = True
    if wait:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def call_site() -> str:
    """The file and line of the script's call that led here."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    return "{}:{}".format(*next((it for it in frames if not _is_library(it[0])), frames[-1]))


class _Watchdog(threading.Thread):
    """While collectives go on, it reads two counters every few seconds and talks to nobody."""

    def __init__(self, prefix: str, wait: int) -> None:
        super().__init__(name="paceline-watchdog", daemon=True)
        self._prefix, self._wait, self._tick = prefix, float(wait), min(wait / 8, 5)
        self._store: Any = None
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._world: weakref.ref[Any] = weakref.ref(dist.group.WORLD)
        self._thread = threading.get_ident()
        self._exiting = threading.Event()
        self._answered = 0
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        atexit.register(self._end)

    def run(self) -> None:
        with contextlib.suppress(dist.DistError):  # The store's host has ended, and the job is ending with it.
            self._watch()
        self._store = None

    def _end(self) -> None:
        self._exiting.set()
        self.join(1)

    def _watch(self) -> None:
        counts, idle, waited, due = None, 0.0, 0.0, self._wait
        while not self._exiting.wait(self._tick) and (now := self._counts()) is not None:
            if now != counts:
                counts, idle, waited, due = now, 0.0, 0.0, self._wait
                continue
            waiting = bool(now[-1]) or self._is_in_a_waiting_place()
            idle, waited = idle + self._tick, (waited + self._tick) * waiting
            if idle < self._wait / 2:
                continue
            if self._store is None:  # The training thread may be holding the shared connection.
                self._store = dist.PrefixStore(self._prefix, torch_private.default_store().clone())  # type: ignore[attr-defined]
            store = self._store
            asked = store.add("asked", 0)
            if asked == self._answered and waited >= due and store.add(f"asker/{asked}", 1) == 1:
                self._answer(store.add("asked", 1), waiting)
                self._report(waited)
                due = 2 * waited
            elif asked > self._answered:
                self._answer(asked, waiting)
                due = max(due, 2 * waited)

    def _counts(self) -> tuple[int, ...] | None:
        world = self._world()
        if world is None or world is not dist.group.WORLD:
            return None
        return torch_private.sequence_number(world), *torch_private.collective_counts()

    def _stack(self) -> traceback.StackSummary:
        frames = sys._current_frames()
        return traceback.extract_stack(frames.get(self._thread) or frames[threading.main_thread().ident or 0])

    def _is_in_a_waiting_place(self) -> bool:
        """For the waits that torch does not count: receives, joint saves, and the comparisons of debug mode."""
        innermost = Path(self._stack()[-1].filename)
        compared = environment.switch(environment.DEBUG_MODE) and innermost.is_relative_to(_TORCH / "autograd")
        return compared or any(map(innermost.is_relative_to, _WAITING_PLACES))

    def _answer(self, question: int, waiting: bool) -> None:
        stack = self._stack()
        own = [at for at, frame in enumerate(stack) if not _is_library(frame.filename)] or [len(stack) - 1]
        called = next((f" in {it.name}()" for it in stack[own[-1] + 1 :] if it.name not in _DECORATORS), "")
        lines = traceback.format_list([stack[at] for at in own[-_OWN_FRAMES:]])
        answer = f"{'waiting' if waiting else 'busy'}{called}\n{''.join(lines)}"
        for number in range(self._answered + 1, question + 1):  # An earlier asker may still be listening.
            self._store.set(f"{number}/{self._rank}", answer)
        self._answered = question

    def _report(self, waited: float) -> None:
        keys = [f"{self._answered}/{rank}" for rank in range(self._size)]
        # Counted in looks, so that a pause of the whole machine uses none of it.
        for _ in range(int((2 * self._tick + _GRACE) / _POLL)):
            if self._store.check(keys) or self._exiting.wait(_POLL):
                break
        silent = "no answer: ended, stopped, in a long call that holds the GIL, or active in another group\n"
        places: dict[str, list[int]] = {}
        for rank, key in enumerate(keys):
            places.setdefault(self._store.get(key).decode() if self._store.check([key]) else silent, []).append(rank)
        sys.stderr.write(
            f"Paceline: process {self._rank} has waited {waited:.0f} s for the others. This is where each one is.\n"
            + "".join(
                f"Process{'es' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {place}"
                for place, ranks in places.items()
            )
            + "The job goes on. If a process has skipped or reordered a collective call, `paceline launch --debug` "
            "stops at that call.\n"
        )
        sys.stderr.flush()


def _is_library(filename: str) -> bool:
    path = Path(filename)
    inside = path.is_relative_to(_PACELINE) and not path.is_relative_to(_PACELINE / "examples")
    return inside or path.is_relative_to(_TORCH) or filename == contextlib.__file__ or filename.startswith("<frozen ")
