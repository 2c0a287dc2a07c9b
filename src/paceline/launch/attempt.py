"""One attempt at a job, from the start of its ranks to a verdict that all machines share.

1. While ranks run, the attempt passes on signals, and looks for failures here and on the other machines.
2. At a failure it sounds the alarm in the ranks that listen. They save what they can, and end by themselves. One that
   does not answer is killed. After a failure, or to let another machine in, all get SIGTERM, and at a deadline SIGKILL.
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
from paceline.launch.alarm_pipe import Word
from paceline.launch.children import ENDING_SIGNALS, Children
from paceline.launch.job import Ending, Job, Verdict
from paceline.launch.peers import MachineReport, Peers

_SETTLE = 5
"""Seconds for the ranks to end by themselves, where the first to do so was not the cause."""
_AFTER_FAILURE = 30
"""Seconds from SIGTERM to SIGKILL once a rank has failed, for a rank that knows nothing of the alarm."""
_TO_ANSWER = 5
"""Seconds that a rank gets to answer the alarm."""
_FOR_THE_REPORT = 30
"""Seconds past the hang limit in which the ranks that wait will have reported, and sounded the alarm."""
_LOOK_SECONDS = 0.02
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
        self._kill_unaware_at = math.inf
        self._word: Word | None = None
        """The last that the ranks were told."""
        self._alarm_at = math.inf
        self._suspended_since: dict[int, float] = {}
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
        if not self._is_leaving:
            self._sound_alarm()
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
            number = self._requests.get(timeout=min(self._job.monitor_interval, _LOOK_SECONDS))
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
            # mpirun passes SIGUSR1 on, and the ranks then save as they would at SIGTERM.
            self._children.signal(signal.SIGUSR1 if self._job.starts_ranks and number == signal.SIGTERM else number)
            if number in ENDING_SIGNALS and not self._is_leaving:
                self._is_leaving = True
                self._kill_at = time.monotonic() + self._job.grace_period

    def _escalate(self) -> None:
        """Stop or kill the ranks, if the time for that has come."""
        if time.monotonic() >= self._kill_at:
            self._children.signal(signal.SIGKILL, overdue=True)
        if self._is_leaving:
            return  # A rank may be saving.
        if time.monotonic() >= self._kill_unaware_at:
            self._children.signal(signal.SIGKILL, self._children.unaware(), overdue=True)
        if self._job.hang_limit:
            self._kill_suspended()
        self._sound_alarm()
        if self._word is not None:
            self._kill_those_that_will_not_end(self._word)
        if not self._has_stopped_ranks and (failures := self._failures()):
            self._stop_after(failures)

    def _sound_alarm(self) -> None:
        """Tell the ranks and the other machines of a failure, and of each further rank that has ended."""
        own = [ending for ending in self._children.endings.values() if ending.code not in (0, PREEMPTED)]
        has_failed = self._word is not None or not all(ending.lost_peer for ending in own)
        word = None
        if has_failed or self._children.has_one_raised():
            causes = tuple(ending for ending in own if not (ending.lost_peer or ending.was_stopped))
            word = Word(sorted(ending.rank for ending in own), cause=Verdict(causes).summary()[1])
        if self._peers:
            word = self._peers.exchange_word(word)
        if word is not None and word != self._word:
            self._word = word
            self._alarm_at = min(self._alarm_at, time.monotonic())
            self._children.tell(word)
            self._children.kill_leftovers()

    def _kill_those_that_will_not_end(self, word: Word) -> None:
        children = self._children
        now = time.monotonic()
        if word.is_machine_lost:
            self._kill_at = min(self._kill_at, now + self._job.grace_period)
            children.signal(signal.SIGKILL, set(children.unaware()) - set(children.silent()), was_stopped=True)
        children.signal(signal.SIGKILL, children.suspended(), was_stopped=True)
        if now >= self._alarm_at + _TO_ANSWER:
            children.signal(signal.SIGKILL, children.silent(), was_stopped=True)

    def _kill_suspended(self) -> None:
        """Ranks that wait for a suspended one report it and end the job. This is for a job in which none does."""
        now = time.monotonic()
        since = self._suspended_since = {
            rank: self._suspended_since.get(rank, now) for rank in self._children.suspended()
        }
        limit = self._job.hang_limit
        is_whole_job = self.machines == 1 and len(since) == len(self._children.running())
        for rank in since:
            if now - since[rank] > limit + (0 if is_whole_job else _FOR_THE_REPORT):
                sentence = f"process {rank} was suspended for longer than the hang limit of {limit} s."
                self._children.signal(signal.SIGKILL, [rank], hang=sentence)

    def _stop_after(self, failures: list[Ending]) -> None:
        now = time.monotonic()
        cause_is_still_running = all(ending.lost_peer or ending.code == PREEMPTED for ending in failures)
        self._stop_at = min(self._stop_at, now + _SETTLE if cause_is_still_running else now)
        if now < self._stop_at:
            return
        one_has_saved = any(ending.code == PREEMPTED for ending in failures)
        may_be_saving = one_has_saved or any(report.leaving for report in self._reports())
        if not may_be_saving:
            self._kill_unaware_at = now + _AFTER_FAILURE
        self._stop_ranks(self._job.grace_period)

    def _stop_ranks(self, seconds: float) -> None:
        self._has_stopped_ranks = True
        self._kill_at = time.monotonic() + seconds
        self._children.signal(signal.SIGTERM, was_stopped=True)

    def _failures(self) -> list[Ending]:
        reported = [ending for report in self._reports() for ending in report.endings]
        return [ending for ending in (*self._children.endings.values(), *reported) if ending.code]

    def _reports(self) -> list[MachineReport]:
        return list(self._peers.reports.values()) if self._peers else []
