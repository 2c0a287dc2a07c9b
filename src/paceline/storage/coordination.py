"""The messages of one save. They go through the job's key-value store, so they can run beside its collectives.

1. Each rank calls `arrive`.
2. The main rank calls `admit`, and decides for all: the save is "joint", or it saves "alone". The others learn which
   from `is_admitted`.
3. In a joint save the ranks `post`, `read` and `report` small values, `count`, and `send` and `receive` files.
4. Each rank ends with `leave` or `fail`, and so counts the save. After a `fail`, every wait on any rank raises. So
   does a wait on a rank that has lost a peer.

A save that the main rank made alone is not counted, so that the ranks' next calls still belong together. From
the same line of the script it does not wait again, unless some rank has since turned out to be merely late.

The more ranks there are, the more seldom each looks for a key, so the store's load does not grow with them. A joint
save leaves no key, and only the last few of the others leave theirs.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError
from paceline.distributed import alarm, watchdog
from paceline.distributed.process import Runtime, first_to_say
from paceline.launch.error_file import LOST_PEER

_CHUNK = 4 << 20  # The store takes values of up to 8 MB.
_WRITE_SECONDS = 3600
LOOKS_IN_A_SECOND = 3200
"""Of all ranks together, once a wait has lasted."""
_REMEMBERED = 4096
_NEIGHBOUR_SECONDS = 1

_saves: Counter[tuple[str, int, str]] = Counter()
"""How many have ended, by job, rank and subject."""
_left_behind: dict[str, "SaveCoordinator"] = {}
"""Saves that the main rank made alone, by token. Their keys stay for ranks that may yet come."""


class SaveCoordinator:
    """Calls on different ranks belong together if they have one `subject`, and equally many joint saves before."""

    def __init__(self, runtime: Runtime, subject: str, caller: str = "") -> None:
        """`caller` names the line of the script that saves."""
        self.rank = runtime.rank
        self.size = runtime.size
        name = xxhash.xxh3_64_hexdigest(ascii(subject).encode())
        self._subject = runtime.token("job"), self.rank, name
        self._number = _saves[self._subject]
        self._store = runtime.store(f"save/{name}/{self._number}")
        self._habits = runtime.store("save/habits")
        self._processes = runtime.store("processes")
        self._caller = xxhash.xxh3_64_hexdigest(ascii(caller).encode())
        self._patience = max(runtime.timeout, _WRITE_SECONDS)
        self._timeout = runtime.timeout
        self._posted: list[str] = []
        self.token = f"{self._subject[0]}-{name}-{self._number}"
        """Names this save, alike on all ranks."""

    def arrive(self) -> None:
        """Say that this rank has come."""
        if self.rank == 0:
            self.post("main", True)
        else:
            self.count("here")

    def admit(self, deadline: float | None) -> bool:
        """On the main rank: whether all the others came. Without a deadline they must."""
        seconds = self._timeout if deadline is None else deadline - time.monotonic()
        # A rank that comes late changes the value, so the main rank then waits again.
        habit = f"alone/{self._caller}"
        lateness = str(self._habits.add("late", 0))
        if deadline is not None and self._habits.check([habit]) and self._habits.get(habit).decode() == lateness:
            seconds = 0
        self._posted += ["here", "alone"]
        if self._until(lambda: self._store.add("here", 0) >= self.size - 1, seconds):
            self.post("joint", True)
            return True
        if deadline is None:
            self._raise_if_peer_is_lost()
            raise CheckpointError(
                f"Not every process called checkpoint() within {self._timeout:g} s. All of them must."
            )
        self._store.set("alone", "")
        self._habits.set(habit, lateness)
        self._leave_keys_behind()
        return False

    def is_admitted(self, wait: float) -> bool:
        """On the other ranks: whether this one came in time."""
        self._wait_for_main(lambda: self._has("main"))
        self._wait(lambda: self._has("joint") or self._has("alone"))  # The main rank may be writing first.
        if self._has("joint"):
            return True
        self._habits.add("late", 1)
        # The save that the main rank made alone may have been another call than this one.
        if self._until(lambda: self._has("joint"), wait):
            return True
        self._store.add("here", -1)
        return self._until(lambda: self._has("joint"), 0.2)

    def of_main_rank(self, key: str, value: Any) -> Any:
        """The main rank posts its value, and the others wait for that."""
        if self.rank == 0:
            self.post(f"main/{key}", value)
            return value
        self._wait_for_main(lambda: self._has(f"main/{key}"))
        return json.loads(self._store.get(f"main/{key}"))

    def post(self, key: str, value: Any) -> None:
        """Publish a value that JSON can hold."""
        self._store.set(key, json.dumps(value))
        self._posted.append(key)

    def read(self, key: str) -> Any:
        """Wait for a value that some rank posts."""
        self._wait(lambda: self._has(key))
        return json.loads(self._store.get(key))

    def report(self, stage: str, value: Any) -> list[Any]:
        """Every rank calls this. The main one waits for all their values, and the others go on with nothing."""
        self.post(f"{stage}/{self.rank}", value)
        self.count(stage)
        if self.rank > 0:
            return []
        self.wait_for_count(stage, self.size)
        keys = [f"{stage}/{rank}" for rank in range(self.size)]
        batches = (self._store.multi_get(keys[start : start + 256]) for start in range(0, self.size, 256))
        return [json.loads(text) for batch in batches for text in batch]

    def count(self, key: str) -> None:
        """Add one to a counter."""
        self._store.add(key, 1)
        if self.rank == 0:
            self._posted.append(key)

    def wait_for_count(self, key: str, total: int) -> None:
        """Wait until so many ranks have counted."""
        self._wait(lambda: self._store.add(key, 0) >= total)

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
        self._count_save()

    def leave(self, seconds: float) -> None:
        """End a joint save, of which nothing more will be read. The main rank may be the store's host, so goes last."""
        self._count_save()
        if self.rank > 0:
            self._delete_keys()
        self.count("left")
        if self.rank == 0 and self._until(lambda: self._store.add("left", 0) == self.size, seconds):
            self._delete_keys()

    def raise_if_failed(self) -> None:
        """Raise the error of the first rank that has failed, if one has."""
        if self._has("failed"):
            raise CheckpointError(self.failure())

    def failure(self) -> str:
        """What the first rank to `fail` said."""
        return str(self._store.get("failed"), "utf-8")

    def _count_save(self) -> None:
        _saves[self._subject] = self._number + 1
        if len(_saves) > _REMEMBERED * self.size:
            del _saves[next(iter(_saves))]

    def _leave_keys_behind(self) -> None:
        _left_behind.pop(self.token, None)
        _left_behind[self.token] = self
        if len(_left_behind) > 8:
            _left_behind.pop(next(iter(_left_behind)))._delete_keys()

    def _delete_keys(self) -> None:
        for key in self._posted:
            self._store.delete_key(key)

    def _has(self, key: str) -> bool:
        return bool(self._store.check([key]))

    def _wait_for_main(self, condition: Callable[[], bool]) -> None:
        if not self._until(condition, self._timeout):
            self._raise_if_peer_is_lost()
            raise CheckpointError(
                f"The main process did not join this save within {self._timeout:g} s. It must call it too, at the same "
                "step and with the same directory."
            )

    def _wait(self, condition: Callable[[], bool]) -> None:
        if not self._until(condition, self._patience):
            self._raise_if_peer_is_lost()
            raise CheckpointError(f"Another process has not answered during a save for {self._patience:g} s.")

    def _is_peer_lost(self, looks_at_neighbours: bool) -> bool:
        """Without a launcher's word, each rank looks after the two beside it. One that finds a loss fails for all."""
        neighbours = {(self.rank + step) % self.size for step in (1, -1)} if looks_at_neighbours else ()
        return alarm.has_lost_peer() or any(alarm.has_ended(self._processes, rank) for rank in neighbours)

    def _raise_if_peer_is_lost(self) -> None:
        if self._is_peer_lost(looks_at_neighbours=True):
            raise CheckpointError(f"The save cannot be finished, because {LOST_PEER}. Earlier checkpoints are intact.")

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        # The store's own wait would hold its connection, which the training thread uses too.
        deadline = time.monotonic() + seconds
        next_look = time.monotonic() + _NEIGHBOUR_SECONDS
        longest = max(0.02, self.size / LOOKS_IN_A_SECOND if self.rank else 0)
        pause = longest / 100 if self.size <= 64 else longest / 8
        with watchdog.waiting():
            while not condition():
                self.raise_if_failed()
                now = time.monotonic()
                if now > deadline or self._is_peer_lost(looks_at_neighbours=now > next_look):
                    return condition()
                next_look = now + _NEIGHBOUR_SECONDS if now > next_look else next_look
                time.sleep(pause)
                pause = min(pause * 1.5, longest)
        return True
