"""One attempt at a job, from the start of its ranks to a verdict that all machines share.

1. While ranks run, the attempt passes on signals, and looks for failures here and on the other machines.
2. After a failure, or to let another machine in, it stops the remaining ranks: SIGTERM, and at a deadline SIGKILL.
3. When its ranks have ended it reports that, and waits until each machine has reported or one is lost.
4. It kills what failed ranks have left behind, and only then sets `verdict`.

Once the launcher has been told to end, the ranks have the entire grace period, whatever becomes of the others.
Other threads only queue requests: all state belongs to the attempt's own thread.
"""

import math
import queue
import signal
import threading
import time
from concurrent.futures import Future

from paceline.core.errors import PREEMPTED
from paceline.launch.children import ENDING_SIGNALS, Children
from paceline.launch.job import Ending, Job, Verdict
from paceline.launch.peers import MachineReport, Peers

_SETTLE = 5
"""Seconds for the ranks to end by themselves, where the first to do so was not the cause."""
_AFTER_FAILURE = 30
"""Seconds from SIGTERM to SIGKILL once a rank has failed, when no joint save is possible any more."""
_REGROUP = 0
"""The one request that is not a signal's number."""


class Attempt:
    """It is watched from a thread of its own, because the agent's thread can be held up by a dead machine."""

    def __init__(self, job: Job, children: Children, peers: Peers | None, machines: int) -> None:
        self.verdict: Future[Verdict] = Future()
        self.machines = machines
        self._job = job
        self._children = children
        self._peers = peers
        self._requests: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._is_leaving = False
        """The launcher got a signal that ends the job."""
        self._is_impatient = False
        """It got a Ctrl-C after that."""
        self._is_regrouping = False
        self._has_stopped_ranks = False
        self._stop_at = math.inf
        self._kill_at = math.inf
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
            self._serve_request()
            self._escalate()
        own = MachineReport(tuple(self._children.endings.values()), self._is_leaving, self._is_regrouping)
        if self._peers is None:
            return Verdict(own.endings, leaving=int(own.leaving), regrouping=own.regrouping)
        return self._agree_on_verdict(self._peers, own)

    def _agree_on_verdict(self, peers: Peers, own: MachineReport) -> Verdict:
        peers.report(own)
        if any(ending.lost_peer for ending in own.endings):
            peers.silence = min(peers.silence, 2 * _SETTLE)
        while len(peers.reports) < self.machines and not peers.lost() and not self._is_impatient:
            self._serve_request()
        reports = self._reports()
        # This machine's own report is among those only if it has reached the store.
        by_rank = {ending.rank: ending for report in (*reports, own) for ending in report.endings}
        return Verdict(
            tuple(by_rank.values()),
            lost=peers.lost() if len(reports) < self.machines else None,
            leaving=sum(report.leaving for report in reports),
            regrouping=any(report.regrouping for report in reports),
        )

    def _serve_request(self) -> None:
        """Wait a moment for a request, and carry it out."""
        try:
            number = self._requests.get(timeout=min(self._job.monitor_interval, 0.05))
        except queue.Empty:
            return
        if number == _REGROUP:
            if not (self._is_leaving or self._has_stopped_ranks):
                self._is_regrouping = True
                self._stop_ranks(self._job.grace_period)
        elif number == signal.SIGINT and self._is_leaving:
            self._is_impatient = True
            self._children.signal(signal.SIGKILL)
        else:
            self._children.signal(number)
            if number in ENDING_SIGNALS and not self._is_leaving:
                self._is_leaving = True
                self._kill_at = time.monotonic() + self._job.grace_period

    def _escalate(self) -> None:
        """Stop or kill the ranks, if the time for that has come."""
        if time.monotonic() >= self._kill_at:
            self._children.signal(signal.SIGKILL, overdue=True)
        if self._is_leaving:
            return  # A rank may be saving.
        if self._peers and self._peers.lost():
            self._children.signal(signal.SIGKILL, was_stopped=True)
        if not self._has_stopped_ranks and (failures := self._failures()):
            self._stop_after(failures)

    def _stop_after(self, failures: list[Ending]) -> None:
        now = time.monotonic()
        cause_is_still_running = all(ending.lost_peer or ending.code == PREEMPTED for ending in failures)
        self._stop_at = min(self._stop_at, now + _SETTLE if cause_is_still_running else now)
        if now < self._stop_at:
            return
        one_has_saved = any(ending.code == PREEMPTED for ending in failures)
        may_be_saving = one_has_saved or any(report.leaving for report in self._reports())
        grace = self._job.grace_period
        self._stop_ranks(grace if may_be_saving else min(grace, _AFTER_FAILURE))

    def _stop_ranks(self, seconds: float) -> None:
        self._has_stopped_ranks = True
        self._kill_at = time.monotonic() + seconds
        self._children.signal(signal.SIGTERM, was_stopped=True)

    def _failures(self) -> list[Ending]:
        reported = [ending for report in self._reports() for ending in report.endings]
        return [ending for ending in (*self._children.endings.values(), *reported) if ending.code]

    def _reports(self) -> list[MachineReport]:
        return list(self._peers.reports.values()) if self._peers else []
