"""One rank's part in writing an attempt's history.

- At each update the main rank overwrites the tip, which is all that the loop's thread writes.
- At each of the first updates, and then whenever the attempt has grown by a fiftieth, a thread of the main rank appends
  a line of progress. So a million updates make some 550 lines. The other ranks leave their totals for it in the store.
- Saves are thinned in the same way. The rank that knows why the attempt stops appends that.

If the history cannot be written, a message says so once, and the training goes on.
"""

import atexit
import logging
import math
import os
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from paceline.config import environment
from paceline.core import system
from paceline.distributed import alarm
from paceline.distributed.process import Runtime, first_to_say
from paceline.history import log
from paceline.history.log import TIP, Totals
from paceline.launch.error_file import tells_of_lost_peer
from paceline.storage import small_files
from paceline.storage.small_files import SmallFile

_log = logging.getLogger("paceline")
_FLUSH_SECONDS = 3
_LONGEST_TEXT = 300


def following(count: int) -> int:
    """The count of updates or saves at which the next line is due."""
    return count + 1 + count // log.GROWTH


class HistoryWriter:
    """`totals` gives the meter's, and `metrics` is its dict of the latest logged values."""

    def __init__(
        self,
        world: Runtime,
        project: str,
        totals: Callable[[], tuple[float, ...]],
        metrics: dict[str, Any],
        trains: bool,
    ) -> None:
        self._world = world
        self._folder = log.folder_of(project)
        self._present_totals = totals
        self._metrics = metrics
        self._unit = "update" if trains else "batch"
        self._totals = totals()
        self._store: Any = None
        self._attempt = os.urandom(8).hex()
        self._file: SmallFile | None = None
        self._tip: SmallFile | None = None
        self._lock = threading.Lock()
        self._lines: queue.SimpleQueue[tuple[Totals, dict[str, Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._written: dict[str, Any] = {}
        """Each metric's entry that a line has had."""
        self._updates = self._next_line = self._saves = self._next_save = 0
        self._is_closed = self._has_complained = False
        self._process = os.getpid()

    def start(self, began_at: float, update: int, workers: int | None) -> None:
        """Every rank calls this. It waits for no other."""
        world = self._world
        if world.size > 1:
            number = world.store("history").add(f"attempts/{world.rank}", 1)
            self._store = world.store(f"history/{number}")
            self._attempt = first_to_say(self._store, "name", self._attempt)
        alarm.add_listener(self._on_alarm)
        atexit.register(self._at_exit)
        if world.rank > 0:
            return
        start = {"time": began_at, "update": update, "processes": world.size, "workers": workers, "unit": self._unit}
        after = environment.take(environment.LAST_FAILURE)
        self._thread = threading.Thread(target=self._run, name="paceline-history", daemon=True)
        self._append(log.line("start", **start, after=after, process=system.identity()))
        with self._tolerating_errors():
            self._tip = small_files.create(self._folder, f"{self._attempt}.tip")
        self._thread.start()

    def note_update(self, totals: tuple[float, ...]) -> None:
        """The loop's thread calls this."""
        self._totals = totals
        if self._tip is not None:
            try:
                self._tip.replace(TIP.pack(*totals))
            except OSError:  # Some file systems only append. The lines still tell most.
                self._tip = None
        self._updates += 1
        if self._updates >= self._next_line:
            self._next_line = following(self._updates)
            self._hand_on(totals)

    def note_save(self, update: int, seconds: float, kind: str) -> None:
        """The rank that has committed a checkpoint calls this, in any thread."""
        self._saves += 1
        if self._saves >= self._next_save or kind != "checkpoint":
            self._next_save = following(self._saves)
            self._append(log.line("save", time=time.time(), update=update, seconds=float(seconds), kind=kind))

    def freeze(self) -> None:
        """A load has taken the run to another update. Why the attempt ends is not known yet."""
        totals = Totals(*self._present_totals())._replace(update=Totals(*self._totals).update)
        self._present_totals = lambda: totals

    def close(self, cause: str) -> bool:
        """Returns False, and stays open, if the script's exception is on its way out. That may yet be caught."""
        if cause == "finished" and isinstance(error := sys.exception(), Exception):
            self._note_stop(error)
            return False
        self._totals = self._present_totals()
        self._finish(cause)
        return True

    def _finish(self, cause: str | None) -> None:
        alarm.remove_listener(self._on_alarm)
        atexit.unregister(self._at_exit)
        self._hand_on(self._totals)
        if self._thread is not None:
            self._lines.put(None)
            self._thread.join()
            if cause is not None:
                self._append_stop(cause, "")
        with self._lock, self._tolerating_errors():
            for file in filter(None, (self._file, self._tip)):
                file.close()
            self._is_closed = True

    def _at_exit(self) -> None:
        if self._process != os.getpid():
            return
        alarm.wait_for_answer()
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        self._finish(None if alarm.has_sounded() else "interrupt" if is_interrupted else "exit")

    def _on_alarm(self, error: BaseException | None) -> None:
        self._note_stop(error)
        with self._tolerating_errors():
            if self._tip is not None:
                self._tip.flush()

    def _note_stop(self, error: BaseException | None) -> None:
        """Of many ranks that raise, or that hear of a failure, the first speaks."""
        is_own = error is not None and not tells_of_lost_peer(error)
        with suppress(dist.DistError):  # It has died with the main rank.
            is_shared = self._store is not None and not alarm.has_lost_store()
            if is_shared and self._store.add(f"stops/{is_own}", 1) > 1:
                return
        if is_own:
            self._append_stop("exception", f"{type(error).__name__} on process {self._world.rank}: {error}")
        else:
            self._append_stop("failure", alarm.what_is_known())

    def _append_stop(self, cause: str, detail: str) -> None:
        update = int(Totals(*self._totals).update)
        self._append(log.line("stop", time=time.time(), update=update, cause=cause, detail=detail[:_LONGEST_TEXT]))

    def _hand_on(self, totals: tuple[float, ...]) -> None:
        if self._world.rank == 0:
            self._lines.put((Totals(*totals), dict(self._metrics)))
            return
        with suppress(dist.DistError):  # The main rank has ended, and the store with it.
            self._store.set(f"totals/{self._world.rank}", TIP.pack(*totals))

    # The main rank's thread

    def _run(self) -> None:
        while True:
            try:
                item = self._lines.get(timeout=_FLUSH_SECONDS)
            except queue.Empty:
                self._flush_tip()
                continue
            items = [item]
            while items[-1] is not None and not self._lines.empty():
                items.append(self._lines.get())
            lines = [
                self._progress_line(*item, is_latest=item is items[-1] or items[-1] is None) for item in items if item
            ]
            self._append(b"".join(lines))
            if items[-1] is None:
                return

    def _flush_tip(self) -> None:
        with suppress(OSError):  # The next time may succeed.
            if (tip := self._tip) is not None:
                tip.flush()

    def _progress_line(self, totals: Totals, metrics: dict[str, Any], is_latest: bool) -> bytes:
        new = {name: entry for name, entry in metrics.items() if entry is not self._written.get(name)}
        self._written = metrics
        values = {name[:_LONGEST_TEXT]: [update, _finite(value)] for name, (update, value) in new.items()}
        ranks = self._of_all_ranks(totals) if is_latest else None
        return log.line("progress", totals=[round(total, 4) for total in totals], metrics=values, ranks=ranks)

    def _of_all_ranks(self, own: Totals) -> dict[str, Any] | None:
        """The mean shares, and the rank with the most work of its own, from the totals that each has last left."""
        if self._store is None or alarm.has_sounded() or not own.elapsed:
            return None
        keys = [f"totals/{rank}" for rank in range(1, self._world.size)]
        try:
            if not self._store.check(keys):
                return None
            values = [
                value for first in range(0, len(keys), 256) for value in self._store.multi_get(keys[first:][:256])
            ]
        except dist.DistError:
            return None
        ranks = [own, *(Totals(*TIP.unpack(value)) for value in values)]
        shares = {name: [getattr(one, name) / one.elapsed for one in ranks] for name in ("data", "waiting", "saving")}
        busy = [1 - waiting - saving for waiting, saving in zip(shares["waiting"], shares["saving"], strict=True)]
        slowest = max(range(len(ranks)), key=busy.__getitem__)
        others = statistics.median(busy[:slowest] + busy[slowest + 1 :])
        figures = {name: statistics.fmean(of_ranks) for name, of_ranks in shares.items()}
        figures |= {"slowest_busy": busy[slowest], "slowest_data": shares["data"][slowest], "others_busy": others}
        return {"slowest": slowest} | {name: round(figure, 4) for name, figure in figures.items()}

    def _append(self, data: bytes) -> None:
        with self._lock, self._tolerating_errors():
            if data and not self._is_closed:
                self._file = self._file or small_files.create(self._folder, f"{self._attempt}-{self._world.rank}.log")
                self._file.append(data)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                _log.warning("Paceline: the run's history in %s is not written in full (%s).", self._folder, error)


def _finite(value: Any) -> float | None:
    """JSON has no NaN."""
    number = float(value.real)
    return number if math.isfinite(number) else None
