"""What the launchers of one attempt tell each other: that they live, and how their ranks ended.

torch's agent looks at its own ranks only. It would leave them waiting for a dead machine until their collective times
out, and would show each machine's own failure, which on all but one is a lost connection.

The launchers talk through the ranks' store, which is on machine 0. At each tick, each of them:

1. raises its own pulse, a counter;
2. reads the pulse of the next machine that has not reported, and declares it lost if that has stood still too long;
3. appends its news to one log, and reads all of that log.

So a tick takes a few requests however many machines there are, and all read the same news in the same order. If the
store itself does not answer, machine 0 is the lost one. Machine 0 leaves last, because the store goes with it.
"""

import json
import threading
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, TCPStore  # type: ignore[attr-defined]

from paceline.launch.alarm_pipe import Word
from paceline.launch.job import Ending

_TICK = 0.2
_LINGER = 3
"""Seconds that machine 0 waits for the others to leave."""


@dataclass(frozen=True, slots=True)
class MachineReport:
    """What a launcher says once all of its ranks have ended."""

    endings: tuple[Ending, ...]
    leaving: bool
    """It was told to end."""
    regrouping: bool
    """It stopped its ranks to let another machine in."""


class Peers:
    """This launcher's side of the exchange, which runs in a thread of its own."""

    def __init__(self, address: str, port: int, machine: int, names: list[str], silence: float) -> None:
        self.reports: dict[int, MachineReport] = {}
        """By machine. The thread replaces the dict, and never changes one."""
        self._failed_ranks: frozenset[int] | None = None
        """Once any machine has announced a failure: the ranks that have ended with one so far."""
        self._announced: set[int] | None = None
        self.silence = silence
        """Seconds without a sign of life after which a machine is lost."""
        self._machine = machine
        self._names = names
        self._lost: int | None = None
        self._outbox: list[dict[str, Any]] = []
        self._last_pulse: tuple[int, int] | None = None
        """The watched machine, and its counter."""
        self._missed_ticks = 0
        self._answered_at = time.monotonic()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(address, port), name="paceline-peers", daemon=True)
        self._thread.start()

    def lost(self) -> str | None:
        """The name of a machine that has stopped answering."""
        if self._lost is None and time.monotonic() - self._answered_at > self.silence:
            answered_at = self._answered_at
            self._thread.join(5 * _TICK)  # It may be this machine that stood still, as under a scheduler's suspend.
            if self._answered_at == answered_at and self._machine != 0:
                self._lost = 0  # The store is there.
        return None if self._lost is None else self._names[self._lost]

    def exchange_word(self, own: Word | None) -> Word | None:
        """Announce a failure here, long before the `report`. Returns the word for the whole job, once it has failed."""
        if own is not None and (self._announced is None or not self._announced.issuperset(own.ended)):
            self._announced = set(own.ended)
            if own.ended or self._failed_ranks is None:
                self._outbox.append({"machine": self._machine, "failed": list(own.ended)})
        is_machine_lost = self.lost() is not None
        if own is None and self._failed_ranks is None and not is_machine_lost:
            return None
        ended = {*(own.ended if own else ()), *(self._failed_ranks or ())}
        return Word(sorted(ended), is_machine_lost, is_store_lost=self._lost == 0, cause=own.cause if own else "")

    def report(self, report: MachineReport) -> None:
        """Tell all machines, this one too, at the next tick."""
        self._outbox.append({"machine": self._machine, **asdict(report)})

    def close(self) -> None:
        """End the exchange."""
        self._closing.set()
        if self._lost != 0:  # Otherwise the thread is waiting for a store that is gone.
            self._thread.join(_LINGER + 1)

    def _run(self, address: str, port: int) -> None:
        try:
            client = TCPStore(address, port, timeout=timedelta(seconds=max(self.silence, 60)))
            store: Any = PrefixStore("paceline/launchers", client)
            store.append("log", "")
            while not self._closing.wait(_TICK):
                store.add(f"pulse/{self._machine}", 1)
                self._check_next_machine(store)
                self._exchange_news(store)
                self._answered_at = time.monotonic()
            self._leave(store)
        except DistError:
            if self._lost is None:
                self._lost = 0

    def _check_next_machine(self, store: Any) -> None:
        count = len(self._names)
        following = [(self._machine + step) % count for step in range(1, count)]
        watched = next((machine for machine in following if machine not in self.reports), None)
        if watched is None:
            return
        pulse = watched, store.add(f"pulse/{watched}", 0)
        self._missed_ticks = self._missed_ticks + 1 if pulse == self._last_pulse else 0
        self._last_pulse = pulse
        if self._missed_ticks * _TICK > self.silence and self._lost is None:
            self._outbox.append({"machine": self._machine, "lost": watched})

    def _exchange_news(self, store: Any) -> None:
        while self._outbox:
            store.append("log", json.dumps(self._outbox.pop(0)) + "\n")
        entries = [json.loads(line) for line in store.get("log").splitlines()]
        self.reports = {entry["machine"]: _report_in(entry) for entry in entries if "endings" in entry}
        if failures := [entry["failed"] for entry in entries if "failed" in entry]:
            self._failed_ranks = frozenset().union(*failures)
        self._lost = next((entry["lost"] for entry in entries if "lost" in entry), self._lost)

    def _leave(self, store: Any) -> None:
        store.add("left", 1)
        if self._machine != 0:
            return
        alive = len(self._names) if self._lost is None else len(self._names) - 1
        deadline = time.monotonic() + _LINGER
        while store.add("left", 0) < alive and time.monotonic() <= deadline:
            time.sleep(_TICK / 4)


def _report_in(entry: dict[str, Any]) -> MachineReport:
    endings = tuple(Ending(**fields) for fields in entry["endings"])
    return MachineReport(endings, entry["leaving"], entry["regrouping"])
