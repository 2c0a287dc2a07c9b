"""Saying where every rank is when one has waited long for the others. With a hang limit, it then ends the job.

Each rank has a thread that watches the thread which joined the job:

1. At every tick it reads torch's counts of collectives. While they change, it does nothing else.
2. While they stand still, it adds up how long its rank has been waiting. A rank waits if a collective is unfinished, if
   it is inside `waiting()`, or if it is inside `torch.distributed`, which covers the script's own receives.
3. Once they have stood still for half the limit, it listens for questions in the job's store.
4. The first rank whose wait reaches the limit asks the next numbered question. Every rank answers with its stack.
5. The asker prints the answers. A rank asks again only when its wait has doubled.
6. A rank that has made no collective call and got no batch for the hang limit asks too, unless one just has. It then
   sounds the `alarm`.

The thread makes no collective call, and a healthy job never uses the store for it.
"""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from paceline.config import environment
from paceline.core import torch_private
from paceline.distributed import alarm
from paceline.launch import error_file

DEFAULT_WAIT = 120
_GRACE_SECONDS = 6
"""What a rank on a busy machine gets for its answer."""
_POLL_SECONDS = 0.05
_SHOWN_FRAMES = 8
_DECORATORS = ("wrapper", "__enter__", "__exit__", "_wrapped_call_impl", "_call_impl")
_NO_ANSWER = "no answer: ended, stopped, in a long call that holds the GIL, or active in another group\n"

Stack = list[tuple[FrameType, int]]
"""Frames with their current lines, the outermost first."""

_watched: weakref.WeakSet[Any] = weakref.WeakSet()
_waiting_threads: list[int] = []
"""A thread's id, once for each `waiting()` that it is in. `append` and `remove` need no lock."""
_progress = [0]
"""Counts what shows that this rank gets on, without any collective."""
_watched_alone: set[int] = set()


class _Waited(threading.local):
    seconds = 0.0


_waited = _Waited()


def seconds_waited() -> float:
    """How long this thread has waited for other ranks in all. It must not be waiting now."""
    return _waited.seconds


def note_wait(seconds: float) -> None:
    """This thread has waited inside a call of torch's, which `waiting()` could not tell from the work around it."""
    _waited.seconds += seconds


def note_progress() -> None:
    """This rank has got a batch, or has made an update."""
    _progress[0] += 1


class _Waiting:
    """A class with one instance, because a generator would cost several times as much in each collective."""

    def __enter__(self) -> None:
        thread = threading.get_ident()
        if thread not in _waiting_threads:
            _waited.seconds -= time.perf_counter()
        _waiting_threads.append(thread)

    def __exit__(self, *error: object) -> None:
        thread = threading.get_ident()
        _waiting_threads.remove(thread)
        if thread not in _waiting_threads:
            _waited.seconds += time.perf_counter()


_WAITING = _Waiting()


def waiting() -> contextlib.AbstractContextManager[None]:
    """Mark a block in which this thread waits for other ranks, so that a long stay in it leads to a report.

    A wait in another thread, such as that of a background save, does not make the rank count as waiting.
    """
    # A script may compile a step that calls `reduce`, and the mark would break its graph.
    return contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else _WAITING


def watch(prefix: str) -> None:
    """Start the watchdog of the present process group, unless it has one. Its keys in the store get `prefix`."""
    world = dist.group.WORLD
    limit = environment.number(environment.HANG_REPORT, DEFAULT_WAIT)
    hang_limit = environment.number(environment.HANG_LIMIT, 0)
    is_wanted = (limit or hang_limit) and world not in _watched
    if is_wanted and any(name in dist.get_backend() for name in ("gloo", "nccl")):
        _watched.add(world)
        _Watchdog(prefix, limit or math.inf, hang_limit or math.inf).start()


def watch_alone() -> None:
    """In a job of one process, nobody waits for another. Only the hang limit applies."""
    limit = environment.number(environment.HANG_LIMIT, 0)
    if limit and os.getpid() not in _watched_alone:
        _watched_alone.add(os.getpid())
        arguments = limit, threading.current_thread()
        threading.Thread(target=_watch_alone, args=arguments, name="paceline-watchdog", daemon=True).start()


def _watch_alone(limit: int, watched: threading.Thread) -> None:
    tick = min(limit / 8, 5)
    stood_still = 0.0
    while stood_still < limit:
        before = _progress[0]
        time.sleep(tick)
        stood_still = stood_still + tick if _progress[0] == before else 0.0
    if watched.is_alive():
        place = _describe(_stack_from(sys._current_frames()[watched.ident or 0]), "busy")
        sys.stderr.write(f"Paceline: this is where the process is.\nProcess 0: {place}")
        _give_up(0, limit)


def _give_up(rank: int, limit: float) -> None:
    sentence = f"the job hangs: process {rank} has stood still for the hang limit of {limit:g} s."
    print(f"Paceline: {sentence}", file=sys.stderr, flush=True)
    error_file.record_hang(sentence)
    alarm.sound(ends=True, hang=sentence.removesuffix("."))


@contextlib.contextmanager
def while_joining(rank: int, size: int) -> Iterator[None]:
    """Before the group exists the ranks cannot ask each other, so each speaks for itself."""
    limit = environment.number(environment.HANG_REPORT, DEFAULT_WAIT)
    message = (
        f"Paceline: process {rank} of {size} has waited {limit} s for the others to join the job, at {calling_line()}. "
        "Every process must create an Accelerator or a PartialState.\n"
    )
    timer = threading.Timer(limit, sys.stderr.write, [message])
    timer.daemon = True
    if limit:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def calling_line() -> str:
    """The file and line outside Paceline and torch that led here.

    Unlike `core.call_site`, this stops at a library such as transformers: its lines tell collective calls apart.
    """
    # With this frame in it, the list would be a cycle that keeps the callers' variables, such as the process group.
    stack = _stack_from(sys._getframe(1))
    callers = _callers(stack)
    frame, line = stack[callers[-1] if callers else 0]
    return f"{frame.f_code.co_filename}:{line}"


class _Watchdog(threading.Thread):
    """One rank's thread. The module's docstring lists its steps."""

    def __init__(self, prefix: str, limit: float, hang_limit: float) -> None:
        super().__init__(name="paceline-watchdog", daemon=True)
        self._prefix = prefix
        self._limit = min(limit, hang_limit)
        self._hang_limit = hang_limit
        self._tick = min(self._limit / 8, 5)
        self._store: Any = None
        self._rank = dist.get_rank()
        self._size = dist.get_world_size()
        self._world: weakref.ref[Any] = weakref.ref(dist.group.WORLD)
        self._joining_thread = threading.get_ident()
        self._exiting = threading.Event()
        self._answered = 0
        self._restart_clocks()
        # A thread that comes back from torch while the interpreter shuts down aborts the process.
        atexit.register(self._end)

    def run(self) -> None:
        with contextlib.suppress(dist.DistError):  # The store's host has ended, and the job is ending with it.
            self._watch()
        self._store = None

    def _end(self) -> None:
        self._exiting.set()
        self.join(1)

    def _restart_clocks(self) -> None:
        self._stood_still = 0.0
        self._waited = 0.0
        self._report_due = self._limit
        self._is_reported = False
        """Some rank has asked since this one last got on."""

    def _watch(self) -> None:
        last_counts = None
        while not self._exiting.wait(self._tick) and (counts := self._counts()) is not None:
            if counts != last_counts:
                last_counts = counts
                self._restart_clocks()
                continue
            *_, unfinished = counts
            is_waiting = unfinished > 0 or self._is_in_an_uncounted_wait()
            self._stood_still += self._tick
            self._waited = self._waited + self._tick if is_waiting else 0.0
            if self._stood_still >= self._limit / 2:
                self._ask_or_answer(is_waiting)
            if self._stood_still >= self._hang_limit and not alarm.has_sounded():
                self._end_job(is_waiting)
                return

    def _end_job(self, is_waiting: bool) -> None:
        """One rank does this. The others go on answering, and follow it if no launcher has ended them by then."""
        if self._store.add("given up", 1) == 1:
            if not self._is_reported:
                self._ask(is_waiting)
            self._wait_for_report()
        else:
            for _ in range(int((2 * self._tick + _GRACE_SECONDS) / _POLL_SECONDS) + 20):
                if self._store.add("asked", 0) > self._answered:
                    self._answer(self._store.add("asked", 0), is_waiting)
                if self._exiting.wait(_POLL_SECONDS) or alarm.has_sounded():
                    return
        _give_up(self._rank, self._hang_limit)

    def _wait_for_report(self) -> None:
        """Another rank may be collecting the answers."""
        for _ in range(int((2 * self._tick + _GRACE_SECONDS) / _POLL_SECONDS) + 20):
            if self._store.add("reported", 0) >= self._answered or self._exiting.wait(_POLL_SECONDS):
                return

    def _counts(self) -> tuple[int, ...] | None:
        """Batches, the calls in the default group, and the begun and unfinished ones of all. None after the job."""
        world = self._world()
        if world is None or world is not dist.group.WORLD:
            return None
        return _progress[0], torch_private.sequence_number(world), *torch_private.collective_counts()

    def _watched_thread(self) -> tuple[int, FrameType]:
        """The id and innermost frame of the thread that joined the job, or of the main one if that has ended."""
        frames = sys._current_frames()
        thread = self._joining_thread if self._joining_thread in frames else threading.main_thread().ident or 0
        return thread, frames[thread]

    def _is_in_an_uncounted_wait(self) -> bool:
        """torch counts neither receives, nor joint saves, nor the comparisons of debug mode."""
        thread, innermost = self._watched_thread()
        if thread in _waiting_threads or _belongs_to(innermost, "torch.distributed"):
            return True
        return environment.switch(environment.DEBUG_MODE) and _belongs_to(innermost, "torch.autograd")

    def _ask_or_answer(self, is_waiting: bool) -> None:
        if self._store is None:  # The training thread may be holding the shared connection.
            self._store = dist.PrefixStore(self._prefix, torch_private.default_store().clone())  # type: ignore[attr-defined]
        asked = self._store.add("asked", 0)
        if asked > self._answered:
            self._answer(asked, is_waiting)
            self._report_due = max(self._report_due, 2 * self._waited)
        elif self._waited >= self._report_due and self._store.add(f"asker/{asked}", 1) == 1:
            self._ask(is_waiting)

    def _ask(self, is_waiting: bool) -> None:
        self._answer(self._store.add("asked", 1), is_waiting)
        self._report(self._collect_answers())
        self._store.add("reported", 1)
        self._report_due = 2 * self._waited

    def _answer(self, question: int, is_waiting: bool) -> None:
        _, innermost = self._watched_thread()
        answer = _describe(_stack_from(innermost), "waiting" if is_waiting else "busy")
        for number in range(self._answered + 1, question + 1):  # An earlier asker may still be listening.
            self._store.set(f"{number}/{self._rank}", answer)
        self._answered = question
        self._is_reported = True

    def _collect_answers(self) -> list[str]:
        keys = [f"{self._answered}/{rank}" for rank in range(self._size)]
        # Counted in looks, so that a pause of the whole machine uses none of it.
        for _ in range(int((2 * self._tick + _GRACE_SECONDS) / _POLL_SECONDS)):
            if self._store.check(keys) or self._exiting.wait(_POLL_SECONDS):
                break
        return [self._store.get(key).decode() if self._store.check([key]) else _NO_ANSWER for key in keys]

    def _report(self, answers: list[str]) -> None:
        ranks_by_answer: dict[str, list[str]] = {}
        for rank, answer in enumerate(answers):
            ranks_by_answer.setdefault(answer, []).append(str(rank))
        places = "".join(
            f"{'Processes' if len(ranks) > 1 else 'Process'} {', '.join(ranks)}: {answer}"
            for answer, ranks in ranks_by_answer.items()
        )
        state = f"waited {self._waited:.0f} s for the others" if self._waited else "stood still"
        outlook = "The job goes on" if self._stood_still < self._hang_limit else "The job ends"
        sys.stderr.write(
            f"Paceline: process {self._rank} has {state}. This is where each one is.\n{places}"
            f"{outlook}. If a process has skipped or reordered a collective call, `paceline launch --debug` "
            "stops at that call.\n"
        )
        sys.stderr.flush()


def _describe(stack: Stack, status: str) -> str:
    """The status, the function of Paceline's or torch's that the script called, and the script's last frames."""
    callers = _callers(stack) or [len(stack) - 1]
    called = [frame.f_code.co_name for frame, _ in stack[callers[-1] + 1 :]]
    function = next((f" in {name}()" for name in called if name not in _DECORATORS), "")
    lines = traceback.StackSummary.extract(stack[depth] for depth in callers[-_SHOWN_FRAMES:]).format()
    return f"{status}{function}\n{''.join(lines)}"


def _stack_from(innermost: FrameType) -> Stack:
    return list(traceback.walk_stack(innermost))[::-1]


def _callers(stack: Stack) -> list[int]:
    """The depths of the frames that are not Paceline's, torch's or the interpreter's own."""
    return [depth for depth, (frame, _) in enumerate(stack) if not _is_library(frame)]


def _is_library(frame: FrameType) -> bool:
    if _belongs_to(frame, "paceline"):
        return not _belongs_to(frame, "paceline.examples")
    is_frozen = frame.f_code.co_filename.startswith("<frozen ")
    return is_frozen or _belongs_to(frame, "torch") or _belongs_to(frame, "contextlib")


def _belongs_to(frame: FrameType, package: str) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module == package or module.startswith(f"{package}.")
