"""How a launcher tells a rank that the job has failed, whatever that rank's training thread is doing.

1. The launcher makes a named pipe for each rank, and gives it the path in `PACELINE_ALARM_PIPE`.
2. The rank calls `listen` when it makes its first `Accelerator` or `PartialState`. A thread then waits on the pipe.
3. The launcher writes a line for each `Word`. The rank answers the first by deleting the pipe's companion file.

A rank that listens and does not answer is stopped, or sits in a call that holds the interpreter's lock.
"""

import json
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.config import environment


class Word(NamedTuple):
    """The job has failed."""

    ended: Sequence[int] = ()
    """The ranks that have failed and exited so far."""
    is_machine_lost: bool = False
    is_store_lost: bool = False
    cause: str = ""
    """A sentence on the rank of this machine that failed first, once it has exited."""


class AlarmPipe:
    """The launcher's end of one rank's pipe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_told = False
        os.mkfifo(path)
        _companion(path).touch()

    def tell(self, word: Word) -> None:
        """Write to the rank, if it listens. This never waits."""
        try:
            with open(os.open(self.path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
                print(json.dumps(word), file=pipe)
        except BlockingIOError:  # It is full, so the rank has stopped reading.
            self._is_told = True
        except OSError:  # Nobody has it open.
            return
        self._is_told = True

    @property
    def has_answered(self) -> bool:
        """Whether the rank knows, and so will end by itself."""
        return not _companion(self.path).exists()

    @property
    def owes_answer(self) -> bool:
        """Whether the rank listens, has been told, and has not answered."""
        return self._is_told and not self.has_answered


def listen(hear: Callable[[Word], None]) -> bool:
    """Have a thread call `hear` with each word. Returns whether a launcher has given this process a pipe."""
    name = environment.take(environment.ALARM_PIPE)
    if name is None or not Path(name).is_fifo():  # The rank may run in a container that does not see it.
        return False
    descriptor = os.open(name, os.O_RDWR)  # Also for writing, so that it has no end.

    def read() -> None:
        unread = b""
        while True:
            *lines, unread = (unread + os.read(descriptor, 1 << 16)).split(b"\n")
            for line in lines:
                hear(Word(*json.loads(line)))
                _companion(Path(name)).unlink(missing_ok=True)

    threading.Thread(target=read, name="paceline-listener", daemon=True).start()
    return True


def _companion(path: Path) -> Path:
    return path.with_suffix(".unheard")
