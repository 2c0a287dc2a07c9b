"""Running a job on torch's elastic agent, which has the machines meet, numbers the ranks and starts them again.

torch's agent loops over these steps, in a thread of its own:

1. The machines meet. `_start_workers` opens a new store for the ranks, and starts an `Attempt`.
2. `_monitor_workers` is asked until the attempt has a verdict. If all ranks succeeded, the job is complete.
3. After a failure, or when another machine waits to join, `_stop_workers` waits for the verdict. It returns to go back
   to step 1, or raises `_JobOver`. Only failures count against `max_restarts`.

The main thread only catches signals, and hands them to the attempt. After one that ends the job, no attempt starts.
"""

import contextlib
import logging
import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError, RendezvousTimeoutError

from paceline.config import environment
from paceline.core.errors import PREEMPTED, ConfigurationError, PacelineError
from paceline.launch import rank_variables, rendezvous
from paceline.launch.attempt import Attempt
from paceline.launch.children import ENDING_SIGNALS, Children
from paceline.launch.job import Job, Verdict
from paceline.launch.peers import Peers
from paceline.launch.standby import Standby, can_stand_in

Say = Callable[[str, str], None]
"""Shows a traceback, which may be empty, and a sentence."""

_PATIENCE = 20
"""Seconds of waiting for other machines after which the launcher says so."""


class _JobOver(Exception):
    """The way out of the agent's loop, which would start the ranks again after any failure."""


class _Agent(SimpleElasticAgent):
    """`_start_workers`, `_monitor_workers`, `_stop_workers` and `_shutdown` are what torch has an agent implement."""

    def __init__(self, job: Job, say: Say, ending_signals: list[int]) -> None:
        self.attempt: Attempt | None = None
        self._job = job
        self._say = say
        self._ending_signals = ending_signals
        self._next_attempt = 0
        self._restarts = 0
        self._last_failure = ""
        self._ranks_store: Any = None
        self._standby: Standby | None = None
        keeps_logs = job.tee != "0" or job.log_dir
        self._logs = DefaultLogsSpecs(job.log_dir, tee=Std.from_str(job.tee)) if keeps_logs else None
        self.rendezvous = rendezvous.handler(job)
        super().__init__(
            WorkerSpec(
                job.role,
                job.processes,
                self.rendezvous,
                entrypoint="paceline",
                max_restarts=sys.maxsize,
                monitor_interval=min(job.monitor_interval, 0.01),  # `_monitor_workers` does the waiting.
            ),
            exit_barrier_timeout=10,
        )

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self._ending_signals:
            raise _JobOver
        job = self._job
        machine = worker_group.group_rank
        machines = worker_group.group_world_size
        store = worker_group.store
        assert machine is not None and machines is not None and store is not None
        address = str(worker_group.master_addr)
        port = self._open_ranks_store(machine, address, int(worker_group.master_port or 0))
        number = self._agree_on_attempt_number(store, machine)
        names = self._exchange_names(store, machine, machines)
        variables = rank_variables.by_local_rank(job, worker_group, address, port, number)
        for own in variables.values():
            own[environment.LAST_FAILURE] = self._last_failure
        self._last_failure = ""
        if job.fewest_machines < job.most_machines:
            self._say("", f"starting {worker_group.workers[0].world_size} process(es) on {machines} machine(s).")
        children = Children(job, variables, self._logs, self._standby)
        self._keep_standby(variables[0])
        peers = Peers(address, port, machine, names, rendezvous.silence(job)) if machines > 1 else None
        self.attempt = Attempt(job, children, peers, machines)
        return dict(enumerate(children.pids))

    def _keep_standby(self, variables: dict[str, str]) -> None:
        """Start one if the job is to have one, with what all its ranks' `variables` have alike."""
        job = self._job
        if callable(job.work) or job.standby_imports is None or not can_stand_in(job.work):
            return
        if self._standby is None or self._standby.has_died:
            self.end_standby()
            common = {**job.variables, **rank_variables.without_place(variables)}
            self._standby = Standby(job.work, common, job.standby_imports, lambda sentence: self._say("", sentence))

    def end_standby(self) -> None:
        """No further attempt will start."""
        if self._standby is not None:
            self._standby.close()

    def _open_ranks_store(self, machine: int, address: str, port: int) -> int:
        """Machine 0 hosts a new store for each attempt. Returns its port, which the system chooses if given 0."""
        self._ranks_store = None  # This frees the port.
        if machine != 0:
            return port
        self._ranks_store = TCPStore(address, port, is_master=True, wait_for_workers=False, multi_tenant=True)
        return int(self._ranks_store.port)

    def _agree_on_attempt_number(self, store: Any, machine: int) -> int:
        """The ranks put this number into their keys' names, so a machine that came late must not count its own."""
        if machine == 0:
            store.set("paceline/attempt", str(self._next_attempt))
        number = int(store.get("paceline/attempt"))
        self._next_attempt = max(self._next_attempt, number) + 1
        return number

    def _exchange_names(self, store: Any, machine: int, machines: int) -> list[str]:
        store.set(f"paceline/name/{machine}", self._job.local_address or socket.gethostname())
        hosts = [store.get(f"paceline/name/{number}").decode() for number in range(machines)]
        return [f"machine {number} ({host})" for number, host in enumerate(hosts)]

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self.attempt is not None
        if wait([self.attempt.verdict], self._job.monitor_interval).not_done:
            return RunResult(WorkerState.HEALTHY)
        verdict = self.attempt.verdict.result()
        if verdict.code == 0 and not (verdict.regrouping or verdict.leaving or self._ending_signals):
            return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        assert self.attempt is not None
        job = self._job
        self.attempt.regroup()
        verdict = self.attempt.verdict.result()
        if self._ending_signals:
            raise _JobOver
        if verdict.leaving and self.attempt.machines - verdict.leaving >= job.fewest_machines:
            self._say("", "another machine has left the job. Going on without it.")
        elif verdict.regrouping and not verdict.leaving:
            self._say("", "another machine wants to join the job. Starting again with it.")
        elif verdict.code not in (0, PREEMPTED) and self._restarts < job.max_restarts:
            self._restarts += 1
            traceback, sentence = verdict.summary(job.starts_ranks)
            self._last_failure = sentence
            self._say(traceback, f"{sentence} Starting again (restart {self._restarts} of {job.max_restarts}).")
        else:
            raise _JobOver
        self.attempt = None

    def _shutdown(self, *arguments: Any, **options: Any) -> None:
        if self.attempt is not None:
            self.attempt.regroup()
            wait([self.attempt.verdict])
        self._ranks_store = None


class _AgentThread:
    """Runs the agent. In the main thread it would sit in calls during which Python handles no signal."""

    def __init__(self, job: Job, say: Say) -> None:
        self.outcome: Future[None] = Future()
        self.ending_signals: list[int] = []
        self._agent: _Agent | None = None
        threading.Thread(target=self._run, args=(job, say), name="paceline-agent", daemon=True).start()

    @property
    def attempt(self) -> Attempt | None:
        """The newest attempt, unless the machines are meeting."""
        return self._agent.attempt if self._agent else None

    def hand_over(self, number: int, attempt: Attempt | None) -> None:
        """Act on a signal that came during `attempt`. Between attempts, any signal ends the job."""
        if number in ENDING_SIGNALS or attempt is None:
            self.ending_signals.append(number)
        if attempt is not None:
            attempt.forward(number)

    def end_standby(self) -> None:
        """The job is over."""
        if self._agent is not None:
            self._agent.end_standby()

    def last_verdict(self) -> Verdict | None:
        """How the newest attempt ended, once the job is over."""
        attempt = self.attempt
        if attempt is None:
            return None
        if not attempt.verdict.done():  # It began just as the signal came.
            attempt.forward(signal.SIGKILL)
        return attempt.verdict.result()

    def _run(self, job: Job, say: Say) -> None:
        try:
            self._agent = _Agent(job, say, self.ending_signals)
            if self._agent.run() is not None:
                # Only a job that is complete turns away the machines that still come.
                self._agent.rendezvous.shutdown()
            self.outcome.set_result(None)
        except _JobOver:
            self.outcome.set_result(None)
        except BaseException as error:
            self.outcome.set_exception(error)


def run(job: Job, say: Say) -> tuple[Verdict | None, int | None]:
    """Run this machine's part of a job to its end.

    Returns:
        How the last attempt ended, unless a signal came between two; and the signal that ended the job, if one did.
    """
    with _caught_signals() as caught, _quiet_agent():
        thread = _AgentThread(job, say)
        _wait_for_end(thread, caught, job, say)
    thread.end_standby()
    verdict = thread.last_verdict()
    if thread.ending_signals:
        return verdict, thread.ending_signals[0]
    # If the ranks succeeded or failed by themselves, that matters more than what happened to the agent afterwards.
    if (error := thread.outcome.exception()) and (verdict is None or verdict.regrouping or verdict.lost):
        raise _explained(job, error)
    return verdict, None


def _wait_for_end(thread: _AgentThread, caught: list[int], job: Job, say: Say) -> None:
    """Hand signals over until the agent ends, or until one has ended the job and no ranks run."""
    speak_at = time.monotonic() + _PATIENCE
    while wait([thread.outcome], 0.05).not_done:
        attempt = thread.attempt
        while caught:
            thread.hand_over(caught.pop(0), attempt)
        if thread.ending_signals and (attempt is None or attempt.verdict.done()):
            wait([thread.outcome], 0.5)  # No longer, because it may be waiting for other machines.
            return
        if attempt is not None:
            speak_at = time.monotonic() + _PATIENCE
        elif job.most_machines > 1 and time.monotonic() > speak_at:
            speak_at = math.inf
            who = "this machine" if job.is_elastic else f"machine {job.machine_rank or 0} of {job.most_machines}"
            say("", f"{who} is waiting for the others at {rendezvous.place(job)}.")


def _explained(job: Job, error: BaseException) -> BaseException:
    """An error with a remedy, in place of one that torch raised while the machines met."""
    if not isinstance(error, RendezvousError | dist.DistError):
        return error
    detail = next(iter(str(error.__cause__ or error).splitlines()), "")
    if "EADDRINUSE" in detail:
        return ConfigurationError(f"The port is in use ({detail}). Choose another with --main_process_port.")
    if job.most_machines == 1:
        return error
    place = rendezvous.place(job)
    if isinstance(error, RendezvousClosedError):
        return PacelineError(f"The job that met at {place} is complete. Give a new job another --rdzv_id.")
    if isinstance(error, RendezvousTimeoutError | dist.DistStoreError) or "timed out after" in detail:
        return PacelineError(
            f"The job needs {job.fewest_machines} machines, and they did not all come to {place} in time. Check "
            "--machine_rank, --num_machines and the address on each, or wait longer with --rdzv_conf timeout=SECONDS."
        )
    return PacelineError(
        f"The connection to {place}, where the machines meet, is lost ({detail}). For a job that outlives any one "
        "machine, give --rdzv_endpoint the path of a file that all of them see."
    )


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect the signals for the ranks in a list, for the length of a block."""
    caught: list[int] = []
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (*ENDING_SIGNALS, signal.SIGUSR1):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                previous[number] = signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def _quiet_agent() -> Iterator[None]:
    """The agent's own account of a failure would bury the script's traceback."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic")]
    loggers = [logger for logger in map(logging.getLogger, names) if not logger.disabled]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in loggers:
            logger.disabled = False
