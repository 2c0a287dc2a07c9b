"""Running a job on torch's elastic agent, which has the machines meet, numbers the ranks and starts them again."""

import contextlib
import logging
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist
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
from paceline.launch import rendezvous
from paceline.launch.attempt import Attempt
from paceline.launch.children import ENDING_SIGNALS, Children
from paceline.launch.job import Job, Verdict
from paceline.launch.peers import Peers

Say = Callable[[str, str], None]
"""Shows a traceback, which may be empty, and a sentence."""

_PATIENCE = 20


class _Over(Exception):
    """The way out of the agent's loop, which would start the ranks again after any failure."""


class _Agent(SimpleElasticAgent):
    """The four methods with an underscore are those that torch documents for an agent to implement."""

    def __init__(self, job: Job, say: Say, signals: list[int]) -> None:
        self.attempt: Attempt | None = None
        self._job, self._say, self._signals = job, say, signals
        self._attempts = self._restarts = 0
        self._ranks_store: Any = None
        wanted = job.tee != "0" or job.log_dir
        self._logs = DefaultLogsSpecs(job.log_dir, tee=Std.from_str(job.tee)) if wanted else None
        self.meeting = rendezvous.handler(job)
        super().__init__(
            WorkerSpec(
                job.role,
                job.processes,
                self.meeting,
                entrypoint="paceline",
                max_restarts=sys.maxsize,
                monitor_interval=job.monitor_interval,
            ),
            exit_barrier_timeout=10,
        )

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if self._signals:
            raise _Over
        job, group = self._job, worker_group
        machine, machines, store = group.group_rank, group.group_world_size, group.store
        assert machine is not None and machines is not None and store is not None
        address, port = str(group.master_addr), int(group.master_port or 0)
        self._ranks_store = None  # This frees the port.
        if machine == 0:
            self._ranks_store = dist.TCPStore(address, port, None, True, wait_for_workers=False, multi_tenant=True)
            port = self._ranks_store.port
            store.set("paceline/attempt", str(self._attempts))
        # The ranks put this number into the names of their keys, so a machine that came late must not count its own.
        number = int(store.get("paceline/attempt"))
        self._attempts = max(self._attempts, number) + 1
        store.set(f"paceline/name/{machine}", job.local_address or socket.gethostname())
        names = [f"machine {it} ({store.get(f'paceline/name/{it}').decode()})" for it in range(machines)]
        shared = {
            "LOCAL_WORLD_SIZE": job.processes,
            "GROUP_RANK": machine,
            "GROUP_WORLD_SIZE": machines,
            "ROLE_NAME": job.role,
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RESTART_COUNT": number,
            "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
            "TORCHELASTIC_RUN_ID": job.rdzv_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": environment.text("TORCH_NCCL_ASYNC_ERROR_HANDLING") or 1,
        }
        if job.processes > 1 and "OMP_NUM_THREADS" not in job.variables and not environment.text("OMP_NUM_THREADS"):
            shared["OMP_NUM_THREADS"] = 1
        if machines > 1 and not environment.text("GLOO_SOCKET_IFNAME") and (card := rendezvous.card_towards(address)):
            shared["GLOO_SOCKET_IFNAME"] = card
        places = {}
        for it in group.workers:
            own = {"RANK": it.global_rank, "WORLD_SIZE": it.world_size, "LOCAL_RANK": it.local_rank}
            own |= {"ROLE_RANK": it.role_rank, "ROLE_WORLD_SIZE": it.role_world_size}
            places[it.local_rank] = {name: str(value) for name, value in (shared | own).items()}
        if job.fewest_machines < job.most_machines:
            self._say("", f"starting {group.workers[0].world_size} process(es) on {machines} machine(s).")
        children = Children(job, places, self._logs)
        peers = Peers(address, port, machine, names, rendezvous.silence(job)) if machines > 1 else None
        self.attempt = Attempt(job, children, peers, machines)
        return dict(enumerate(children.pids))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        assert self.attempt is not None
        if not self.attempt.verdict.done():
            return RunResult(WorkerState.HEALTHY)
        verdict = self.attempt.verdict.result()
        if verdict.code == 0 and not (verdict.regrouping or verdict.leaving or self._signals):
            return RunResult(WorkerState.SUCCEEDED, dict.fromkeys(it.global_rank for it in worker_group.workers))
        return RunResult(WorkerState.FAILED)

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        """torch calls this before each new meeting: after a failure, or with healthy ranks when a machine waits."""
        assert self.attempt is not None
        self.attempt.regroup()
        verdict, job = self.attempt.verdict.result(), self._job
        if self._signals:
            raise _Over
        if verdict.leaving and self.attempt.machines - verdict.leaving >= job.fewest_machines:
            self._say("", "another machine has left the job. Going on without it.")
        elif verdict.regrouping and not verdict.leaving:
            self._say("", "another machine wants to join the job. Starting again with it.")
        elif verdict.code not in (0, PREEMPTED) and self._restarts < job.max_restarts:
            self._restarts += 1
            traceback, sentence = verdict.account()
            self._say(traceback, f"{sentence} Starting again (restart {self._restarts} of {job.max_restarts}).")
        else:
            raise _Over
        self.attempt = None

    def _shutdown(self, *arguments: Any, **options: Any) -> None:
        if self.attempt is not None:
            self.attempt.regroup()
            wait([self.attempt.verdict])
        self._ranks_store = None


def run(job: Job, say: Say) -> tuple[Verdict | None, int | None]:
    """How the last attempt ended, unless a signal came between two, and the signal that ended the job, if one did."""
    outcome: Future[None] = Future()
    agents: list[_Agent] = []
    ending: list[int] = []

    def work() -> None:
        try:
            agents.append(_Agent(job, say, ending))
            if agents[0].run() is not None:
                agents[0].meeting.shutdown()  # Only a job that is complete turns away the machines that still come.
            outcome.set_result(None)
        except _Over:
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    # In the main thread the agent would sit in calls during which Python handles no signal.
    with _caught_signals() as caught, _quiet_agent():
        threading.Thread(target=work, name="paceline-agent", daemon=True).start()
        idle_since, told = time.monotonic(), False
        while wait([outcome], 0.05).not_done:
            attempt = agents[0].attempt if agents else None
            while caught:
                number = caught.pop(0)
                ending += [number] * (number in ENDING_SIGNALS or attempt is None)
                if attempt is not None:
                    attempt.forward(number)
            if ending and (attempt is None or attempt.verdict.done()):
                wait([outcome], 0.5)
                break
            if attempt is not None:
                idle_since, told = time.monotonic(), False
            elif not told and job.most_machines > 1 and time.monotonic() - idle_since > _PATIENCE:
                told = True
                who = "this machine" if job.is_elastic else f"machine {job.machine_rank or 0} of {job.most_machines}"
                say("", f"{who} is waiting for the others at {rendezvous.place(job)}.")
    attempt = agents[0].attempt if agents else None
    if attempt is not None and not attempt.verdict.done():  # It began just as the signal came.
        attempt.forward(signal.SIGKILL)
    verdict = attempt.verdict.result() if attempt else None
    if not ending and (error := outcome.exception()) and (verdict is None or verdict.regrouping or verdict.lost):
        raise _explained(job, error)
    return verdict, next(iter(ending), None)


def _explained(job: Job, error: BaseException) -> BaseException:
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
