"""What the launchers of one attempt tell each other: that they live, and how their ranks ended.

torch's agent looks at its own ranks only. It would leave them waiting for a dead machine until their collective times
out, and would show each machine's own failure, which on all but one is a lost connection.
"""

import json
import threading
import time
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, PrefixStore, TCPStore  # type: ignore[attr-defined]

_TICK = 0.2
_LINGER = 3


class Peers:
    """Each launcher listens for the pulse of the next one, and all share one log."""

    def __init__(self, address: str, port: int, machine: int, names: list[str], silence: float) -> None:
        self.reports: dict[int, dict[str, Any]] = {}
        self.silence = silence
        self._machine, self._names = machine, names
        self._lost: int | None = None
        self._outbox: list[dict[str, Any]] = []
        self._answered = time.monotonic()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(address, port), name="paceline-peers", daemon=True)
        self._thread.start()

    def lost(self) -> str | None:
        """The name of a machine that has stopped answering."""
        if self._lost is None and time.monotonic() - self._answered > self.silence:
            answered = self._answered
            self._thread.join(5 * _TICK)  # It may be this machine that stood still, as under a scheduler's suspend.
            if self._answered == answered and self._machine:
                self._lost = 0  # The store is there.
        return None if self._lost is None else self._names[self._lost]

    def report(self, **facts: Any) -> None:
        self._outbox.append({"machine": self._machine, **facts})

    def close(self) -> None:
        self._leaving.set()
        if self._lost != 0:  # Otherwise the thread is waiting for a store that is gone.
            self._thread.join(_LINGER + 1)

    def _run(self, address: str, port: int) -> None:
        try:
            client = TCPStore(address, port, timeout=timedelta(seconds=max(self.silence, 60)))
            self._converse(PrefixStore("paceline/launchers", client))
        except DistError:
            self._lost = 0 if self._lost is None else self._lost

    def _converse(self, store: Any) -> None:
        count = len(self._names)
        pulse, missed = None, 0
        store.append("log", "")
        while not self._leaving.wait(_TICK):
            store.add(f"pulse/{self._machine}", 1)
            after = [(self._machine + step) % count for step in range(1, count)]
            watched = next((it for it in after if it not in self.reports), None)
            heard = watched, store.add(f"pulse/{watched}", 0)
            pulse, missed = heard, missed + 1 if heard == pulse and watched is not None else 0
            if missed * _TICK > self.silence and self._lost is None:
                self.report(lost=watched)
            while self._outbox:
                store.append("log", json.dumps(self._outbox.pop(0)) + "\n")
            entries = [json.loads(line) for line in store.get("log").splitlines()]
            self.reports = {it["machine"]: it for it in entries if "lost" not in it}
            self._lost = next((it["lost"] for it in entries if "lost" in it), self._lost)
            self._answered = time.monotonic()
        # The store goes with machine 0, which therefore leaves last.
        store.add("left", 1)
        deadline = time.monotonic() + _LINGER
        while self._machine == 0 and store.add("left", 0) < count - (self._lost is not None):
            if time.monotonic() > deadline:
                return
            time.sleep(_TICK / 4)
