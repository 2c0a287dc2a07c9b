"""What a rank does once its job has failed. It does not depend on the training thread, which may be stuck.

1. The alarm sounds: at this rank's uncaught exception, on word from the launcher, or when the job has hung.
2. A thread runs the *responders*, such as the save of `checkpoint(on_failure=True)`.
3. A rank that did not fail by itself then has a few seconds to end, and is ended if it has not. Only a checkpoint that
   is being written puts that off.

From the moment that a peer is known to be lost, no save waits for one. All of this belongs to the process, like its
job. A forked child starts without it.
"""

import atexit
import contextlib
import gc
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

from paceline.config import environment
from paceline.core import system, threads
from paceline.launch import alarm_pipe, error_file

DEFAULT_GRACE = 5
_GRACE_AFTER_SAVE = 1
"""Seconds for a training thread that shows no sign of having noticed, once the responders have saved the run."""
_FOR_THE_WORD = 1
"""Seconds for the launcher to say what became of a peer, whose loss a collective may notice first."""


@dataclass
class _State:
    is_installed: bool = False
    is_listening: bool = False
    sounded: threading.Event = field(default_factory=threading.Event)
    answered: threading.Event = field(default_factory=threading.Event)
    heard: threading.Event = field(default_factory=threading.Event)
    """The launcher's first word has come."""
    first: threading.Lock = field(default_factory=threading.Lock)
    has_raised: bool = False
    is_to_end: bool = False
    has_lost_peer: bool = False
    has_lost_store: bool = False
    ended: frozenset[int] = frozenset()
    responders: list[Callable[[], None]] = field(default_factory=list)
    listeners: list[Callable[[BaseException | None], None]] = field(default_factory=list)
    error: BaseException | None = None
    hang: str = ""
    cause: str = ""
    writers: list[None] = field(default_factory=list)
    """An entry for each save that is being written."""


_state = _State()


def _start_afresh() -> None:
    global _state
    _state = _State()


system.after_fork(_start_afresh)


def install() -> None:
    """Listen for the launcher's word and for uncaught exceptions. Later calls do nothing."""
    error_file.install()
    state = _state
    if state.is_installed:
        return
    state.is_installed = True
    state.is_listening = alarm_pipe.listen(_hear)
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        is_fatal = _state is state and isinstance(error, Exception) and not is_interactive
        if is_fatal:
            state.has_raised = True
            state.error = error
            state.has_lost_peer |= error_file.tells_of_lost_peer(error)
            sound(ends=state.has_lost_peer)
        previous_hook(kind, error, frames)
        if is_fatal:
            state.answered.wait()

    sys.excepthook = hook
    atexit.register(_before_exit, state)


def is_listening() -> bool:
    """Whether a launcher tells this rank of the others' failures."""
    return _state.is_listening


def has_sounded(within: float = 0) -> bool:
    """Whether the job is known to have failed, or comes to be within so many seconds."""
    return _state.sounded.wait(within) if within else _state.sounded.is_set()


def has_raised() -> bool:
    """Whether the script has ended with an exception."""
    return _state.has_raised


def has_lost_peer() -> bool:
    """Whether another rank is known to be gone."""
    return _state.has_lost_peer


def has_lost_store() -> bool:
    """Whether the machine with the job's store is known to be gone. A request to it might never be answered."""
    return _state.has_lost_store


def ended_ranks() -> frozenset[int]:
    """Those that the launcher has seen fail and exit."""
    return _state.ended


def add_responder(respond: Callable[[], None]) -> None:
    """Have a function called if the alarm sounds."""
    _state.responders.append(respond)


def add_listener(hear: Callable[[BaseException | None], None]) -> None:
    """Have a function told if the alarm sounds, after the responders, with this rank's exception if it has one."""
    _state.listeners.append(hear)


def remove_listener(hear: Callable[[BaseException | None], None]) -> None:
    """Undo `add_listener`."""
    with contextlib.suppress(ValueError):  # It was added before a fork.
        _state.listeners.remove(hear)


def what_is_known() -> str:
    """Of a failure that is not this rank's exception."""
    if _state.hang:
        return _state.hang
    if _state.is_listening:
        _state.heard.wait(_FOR_THE_WORD)
    if _state.cause:
        return _state.cause.removesuffix(".")
    return f"process {min(_state.ended)} died" if _state.ended else "another process or machine failed"


def wait_for_answer() -> None:
    """If the alarm has sounded, return once the responders and the listeners have."""
    if has_sounded():
        _state.answered.wait()


def is_responder(respond: Callable[[], None]) -> bool:
    """Whether this very process has added it, and not one from which it was forked."""
    return respond in _state.responders


def remove_responder(respond: Callable[[], None]) -> None:
    """Undo `add_responder`. If the alarm has sounded, this waits for the responders."""
    wait_for_answer()
    with contextlib.suppress(ValueError):  # It was added before a fork.
        _state.responders.remove(respond)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """The block writes a checkpoint, so the alarm does not end the process meanwhile."""
    writers = _state.writers
    writers.append(None)
    try:
        yield
    finally:
        writers.pop()


def sound(ends: bool, hang: str = "") -> None:
    """The job has failed, or has hung in this way. With `ends`, this process is ended if it does not end by itself."""
    state = _state
    state.hang = state.hang or hang
    if state.first.acquire(blocking=False):
        state.sounded.set()
        threads.start(lambda: _respond(state), "paceline-alarm", daemon=True)
    if ends and not state.is_to_end:
        state.is_to_end = True
        with contextlib.suppress(RuntimeError):  # The interpreter is ending already.
            threading.Thread(target=_end_if_stuck, args=(state,), name="paceline-ending", daemon=True).start()


def introduce(store: Any, rank: int) -> None:
    """Say in the job's store which process this rank is."""
    store.set(str(rank), json.dumps(system.identity()))


def has_ended(store: Any, rank: int) -> bool:
    """Whether a rank that has called `introduce` ran on this machine, and is gone. This needs no launcher."""
    return bool(store.check([str(rank)])) and system.is_known_dead(*json.loads(store.get(str(rank))))


def _hear(word: alarm_pipe.Word) -> None:
    state = _state
    state.ended |= frozenset(word.ended)
    state.has_lost_peer |= bool(word.ended) or word.is_machine_lost
    state.has_lost_store |= word.is_store_lost
    state.cause = state.cause or word.cause
    state.heard.set()
    sound(ends=not state.has_raised)


def _respond(state: _State) -> None:
    listeners = [lambda hear=hear: hear(state.error) for hear in state.listeners]
    for respond in (*state.responders, *listeners):
        try:
            respond()
        except Exception:  # The process is failing already, and nobody is left to catch this.
            traceback.print_exc()
    state.answered.set()


def _end_if_stuck(state: _State) -> None:
    grace = environment.number(environment.FAILURE_GRACE, DEFAULT_GRACE)
    is_hurried = bool(state.responders) and not environment.text(environment.FAILURE_GRACE)
    state.answered.wait()
    idle_since = time.monotonic()
    while time.monotonic() - idle_since < (_GRACE_AFTER_SAVE if is_hurried and not state.has_raised else grace):
        time.sleep(0.05)
        if state.writers and not state.has_lost_store:
            idle_since = time.monotonic()
    if not state.has_raised:
        error_file.record_lost_peer()
    with contextlib.suppress(OSError, ValueError):  # The script has closed it.
        print("Stopping, because the job has failed on another process.", file=sys.stderr, flush=True)
        sys.stdout.flush()
    os._exit(1)


def _before_exit(state: _State) -> None:
    if _state is state and state.sounded.is_set():
        state.answered.wait()
        gc.freeze()  # The interpreter would spend half a second on collecting torch's modules, while the job waits.
