"""The messages of one save. They go through the job's key-value store, so they can run beside its collectives.

1. Each rank calls `arrive`.
2. The main rank calls `admit`, and decides for all: the save is "joint", or it saves "alone". The others learn which
   from `is_admitted`.
3. In a joint save the ranks `post` and `read` small values, and `send` and `receive` files.
4. Each rank ends with `leave` or `fail`, and so counts the save. After a `fail`, every wait on any rank raises.

A save that the main rank made alone is not counted, so that the ranks' next calls still belong together. From
the same line of the script it does not wait again, unless some rank has since turned out to be merely late.
"""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime, first_to_say

_CHUNK = 4 << 20  # The store takes values of up to 8 MB.
_WRITE_SECONDS = 3600


class SaveCoordinator:
    """Calls on different ranks belong together if they have one `subject`, and equally many joint saves before."""

    def __init__(self, runtime: Runtime, subject: str, caller: str = "") -> None:
        """`caller` names the line of the script that saves."""
        self.rank = runtime.rank
        self.size = runtime.size
        name = xxhash.xxh3_64_hexdigest(ascii(subject).encode())
        self._at_step = runtime.store(f"save/{name}")
        number = self._at_step.add(f"saves/{self.rank}", 0)
        self._store = runtime.store(f"save/{name}/{number}")
        self._habits = runtime.store("save/habits")
        self._caller = xxhash.xxh3_64_hexdigest(ascii(caller).encode())
        self._patience = max(runtime.timeout, _WRITE_SECONDS)
        self._timeout = runtime.timeout
        self._posted: list[str] = []
        self.token = f"{runtime.token('job')}-{name}-{number}"
        """Names this save, alike on all ranks."""

    def arrive(self) -> None:
        """Say that this rank has come."""
        self.post(f"here/{self.rank}", True)

    def admit(self, deadline: float | None) -> bool:
        """On the main rank: whether all the others came. Without a deadline they must."""
        keys = [f"here/{rank}" for rank in range(self.size)]
        seconds = self._timeout if deadline is None else deadline - time.monotonic()
        # A rank that comes late changes the key, so the main rank then waits again.
        habit = f"alone/{self._caller}/{self._habits.add('late', 0)}"
        if deadline is not None and self._habits.check([habit]):
            seconds = 0
        if self._until(lambda: self._store.check(keys), seconds):
            self.post("joint", True)
            return True
        if deadline is None:
            raise CheckpointError(
                f"Not every process called checkpoint() within {self._timeout:g} s. All of them must."
            )
        self._store.set("alone", "")
        self._habits.set(habit, "")
        return False

    def is_admitted(self, wait: float) -> bool:
        """On the other ranks: whether this one came in time."""
        self._wait_for_main(lambda: self._has("joint") or self._has("alone"))
        if not self._has("joint"):
            self._habits.add("late", 1)
        # The save that the main rank made alone may have been another call than this one.
        if self._until(lambda: self._has("joint"), wait):
            return True
        self._store.delete_key(f"here/{self.rank}")
        return self._until(lambda: self._has("joint"), 0.2)

    def of_main_rank(self, key: str, value: Any) -> Any:
        """The main rank posts its value, and the others wait for that."""
        if self.rank == 0:
            self.post(f"main/{key}", value)
            return value
        self._wait_for_main(lambda: self._has(f"main/{key}"))
        return self.read(f"main/{key}")

    def post(self, key: str, value: Any) -> None:
        """Publish a value that JSON can hold."""
        self._store.set(key, json.dumps(value))
        self._posted.append(key)

    def read(self, key: str) -> Any:
        """Wait for a value that some rank posts."""
        self._wait(lambda: self._has(key))
        return json.loads(self._store.get(key))

    def send(self, name: str, data: bytes, writer: int) -> None:
        """One chunk at a time, so that the store never holds more than that for each rank."""
        self.post(f"size/{writer}/{name}", len(data))
        key = f"data/{writer}/{name}"
        for start in range(0, len(data), _CHUNK):
            self._wait(lambda: not self._has(key))
            self._store.set(key, data[start : start + _CHUNK])

    def receive(self, name: str) -> Iterator[bytes]:
        """The chunks of a file that some rank sends to this one."""
        key = f"data/{self.rank}/{name}"
        for _ in range(0, self.read(f"size/{self.rank}/{name}"), _CHUNK):
            self._wait(lambda: self._has(key))
            chunk = self._store.get(key)
            self._store.delete_key(key)
            yield chunk

    def fail(self, error: BaseException) -> None:
        """Make every rank that waits, or comes later, raise."""
        first_to_say(self._store, "failed", f"The save failed on process {self.rank}: {type(error).__name__}: {error}")
        self._at_step.add(f"saves/{self.rank}", 1)

    def leave(self, seconds: float) -> None:
        """End a joint save. The main rank may be the store's host, so it is the last to go."""
        self._at_step.add(f"saves/{self.rank}", 1)
        self._store.add("left", 1)
        if self.rank == 0 and self._until(lambda: self._store.add("left", 0) == self.size, seconds):
            for key in self._posted:
                self._store.delete_key(key)

    def raise_if_failed(self) -> None:
        """Raise the error of the first rank that has failed, if one has."""
        if self._has("failed"):
            raise CheckpointError(self.failure())

    def failure(self) -> str:
        """What the first rank to `fail` said."""
        return str(self._store.get("failed"), "utf-8")

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _wait_for_main(self, condition: Callable[[], bool]) -> None:
        if not self._until(condition, self._timeout):
            raise CheckpointError(
                f"The main process did not join this save within {self._timeout:g} s. It must call it too, at the same "
                "step and with the same directory."
            )

    def _wait(self, condition: Callable[[], bool]) -> None:
        if not self._until(condition, self._patience):
            raise CheckpointError(f"Another process has not answered during a save for {self._patience:g} s.")

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        # The store's own wait would hold its connection, which the training thread uses too.
        deadline = time.monotonic() + seconds
        pause = 0.0002
        with watchdog.waiting():
            while not condition():
                self.raise_if_failed()
                if time.monotonic() > deadline:
                    return False
                time.sleep(pause)
                pause = min(pause * 1.5, 0.02)
        return True
