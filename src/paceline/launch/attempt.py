"""One attempt at a job, from the start of its ranks to a verdict that all machines share."""

import math
import queue
import signal
import threading
import time
from concurrent.futures import Future
from dataclasses import asdict

from paceline.core.errors import PREEMPTED
from paceline.launch.children import ENDING_SIGNALS, Children
from paceline.launch.job import Ending, Job, Verdict
from paceline.launch.peers import Peers

_SETTLE = 5
"""Seconds for the ranks to end by themselves, where the first to do so was not the cause."""
_AFTER_FAILURE = 30
"""Seconds from SIGTERM to SIGKILL once a rank has failed, when no joint save is possible any more."""
_REGROUP = 0


class Attempt:
    """It is watched from a thread of its own, because the agent's thread can be held up by a dead machine."""

    def __init__(self, job: Job, children: Children, peers: Peers | None, machines: int) -> None:
        self.verdict: Future[Verdict] = Future()
        self.machines = machines
        self._job, self._children, self._peers = job, children, peers
        self._requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._signalled = self._regrouping = self._stopped = self._impatient = False
        self._stop_at = self._kill_at = math.inf
        threading.Thread(target=self._run, name="paceline-attempt", daemon=True).start()

    def forward(self, number: int) -> None:
        """Pass on a signal that the launcher got."""
        self._requests.put(number)

    def regroup(self) -> None:
        """Have the ranks save and end, so that the machines can meet again."""
        self._requests.put(_REGROUP)

    def _run(self) -> None:
        try:
            try:
                verdict = self._watch()
            finally:
                self._children.close()
                if self._peers:
                    self._peers.close()
            self.verdict.set_result(verdict)
        except BaseException as error:
            self.verdict.set_exception(error)

    def _watch(self) -> Verdict:
        while not self._children.poll():
            self._serve()
            self._escalate()
        own = tuple(self._children.endings.values())
        peers = self._peers
        if peers is None:
            return Verdict(own, None, int(self._signalled), self._regrouping)
        peers.report(endings=list(map(asdict, own)), leaving=self._signalled, regrouping=self._regrouping)
        if any(ending.lost_peer for ending in own):
            peers.silence = min(peers.silence, 2 * _SETTLE)
        while len(peers.reports) < self.machines and not peers.lost() and not self._impatient:
            self._serve()
        reports = list(peers.reports.values())
        return Verdict(
            tuple({it.rank: it for it in (*self._remote_endings(), *own)}.values()),
            peers.lost() if len(reports) < self.machines else None,
            sum(report["leaving"] for report in reports),
            any(report["regrouping"] for report in reports),
        )

    def _serve(self) -> None:
        try:
            number = self._requests.get(timeout=min(self._job.monitor_interval, 0.05))
        except queue.Empty:
            return
        if number == _REGROUP:
            if not (self._signalled or self._stopped):
                self._regrouping = True
                self._stop(self._job.grace_period)
        elif number == signal.SIGINT and self._signalled:
            self._impatient = True
            self._children.signal(signal.SIGKILL)
        else:
            self._children.signal(number)
            if number in ENDING_SIGNALS and not self._signalled:
                self._signalled, self._kill_at = True, time.monotonic() + self._job.grace_period

    def _escalate(self) -> None:
        now, grace = time.monotonic(), self._job.grace_period
        if now >= self._kill_at:
            self._children.signal(signal.SIGKILL, overdue=True)
        if self._signalled:
            return  # A rank that is saving has the whole grace period, whatever becomes of the others.
        if self._peers and self._peers.lost():
            self._children.signal(signal.SIGKILL, was_stopped=True)
        failures = [it for it in (*self._children.endings.values(), *self._remote_endings()) if it.code]
        if failures and not self._stopped:
            settling = all(it.lost_peer or it.code == PREEMPTED for it in failures)
            self._stop_at = min(self._stop_at, now + _SETTLE * settling)
            if now >= self._stop_at:
                reports = self._peers.reports.values() if self._peers else ()
                orderly = any(it.code == PREEMPTED for it in failures) or any(it["leaving"] for it in reports)
                self._stop(grace if orderly else min(grace, _AFTER_FAILURE))

    def _stop(self, seconds: float) -> None:
        self._stopped, self._kill_at = True, time.monotonic() + seconds
        self._children.signal(signal.SIGTERM, was_stopped=True)

    def _remote_endings(self) -> list[Ending]:
        reports = self._peers.reports.values() if self._peers else ()
        return [Ending(**facts) for report in reports for facts in report["endings"]]
