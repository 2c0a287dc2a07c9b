"""The ranks of one attempt on this machine, as operating-system processes.

Each rank leads a process group, which holds its loader workers and whatever else it starts. The group of a rank that
fails is killed at the attempt's end, and all running ranks' groups are killed if the launcher dies. What a rank that
succeeded has started may live on.
"""

import atexit
import contextlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import psutil
import torch
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from paceline.config import environment
from paceline.core.errors import PREEMPTED
from paceline.launch import error_file
from paceline.launch.alarm_pipe import AlarmPipe, Word
from paceline.launch.job import Ending, Job
from paceline.launch.standby import Standby

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

_GUARD_SCRIPT = """
trap '' TERM INT HUP QUIT USR1
exec 3<&0
(
    while read -r line <&3; do groups=$line; done
    for group in $groups; do kill -s KILL -- "-$group"; done
    rm -rf -- "$0"
) &
"""


class _Guard:
    """Kills the ranks of a launcher that has died. They would write checkpoints beside the job that replaces them.

    A shell reads lists of process groups until the launcher's end closes its pipe. It then kills those of the last
    list, and removes `folder`. It is no Python process and no child of the launcher, so what kills those by name or by
    descent leaves it to do its work.
    """

    def __init__(self, folder: Path) -> None:
        read_end, self.descriptor = os.pipe()
        self._pipe = open(self.descriptor, "w", buffering=1)  # noqa: SIM115
        with open(read_end) as lists:
            subprocess.run(
                ["/bin/sh", "-c", _GUARD_SCRIPT, folder],
                stdin=lists,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def watch(self, groups: Iterable[int]) -> None:
        """Replace the list of groups to kill."""
        with contextlib.suppress(BrokenPipeError):  # Somebody killed it, which is no reason to end the job.
            print(*groups, file=self._pipe)

    def dismiss(self) -> None:
        """Have the shell end without killing anything."""
        with contextlib.suppress(BrokenPipeError), self._pipe:
            print(file=self._pipe)


class _LogFiles(NamedTuple):
    """Where a rank's output goes. With `None` it goes where the launcher's does."""

    stdout: str | None
    stderr: str | None


class Children:
    """Starts a process for each local rank in `places`, with those variables."""

    def __init__(
        self, job: Job, places: dict[int, dict[str, str]], logs: LogsSpecs | None, standby: Standby | None = None
    ) -> None:
        self._standby = standby
        self._pipes: dict[int, AlarmPipe] = {}
        self.endings: dict[int, Ending] = {}
        self._processes: dict[int, Any] = {}
        self._reasons: dict[int, dict[str, Any]] = {}
        """Why the launcher first signalled each rank, as fields of its `Ending`."""
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        self._guard = _Guard(self._folder)
        files = logs.reify(places) if logs else LogsDest()
        prefixes = {
            local_rank: _prefix(job, local_rank, place.get("RANK", "0")) for local_rank, place in places.items()
        }
        self._tails = [
            TailLog(job.role, paths, screen, prefixes)
            for paths, screen in ((files.tee_stdouts, sys.stdout), (files.tee_stderrs, sys.stderr))
            if paths
        ]
        try:
            for local_rank, place in places.items():
                self._start(job, place, _LogFiles(files.stdouts.get(local_rank), files.stderrs.get(local_rank)))
        except BaseException:
            self.close()
            raise
        for tail in self._tails:
            tail.start()

    @property
    def pids(self) -> list[int]:
        """The ranks' process ids, which are their groups' too."""
        return [process.pid for process in self._processes.values()]

    def poll(self) -> bool:
        """Note the ranks that have ended, and say whether all have."""
        for rank, process in self._processes.items():
            if rank not in self.endings and (code := process.poll()) is not None:
                self.endings[rank] = self._ending(rank, code)
                self._guard.watch(self._groups_to_kill())
        return len(self.endings) == len(self._processes)

    def running(self) -> list[int]:
        """The ranks that have not ended."""
        return [rank for rank in self._processes if rank not in self.endings]

    def signal(self, number: int, ranks: Iterable[int] | None = None, **reason: Any) -> None:
        """Signal some or all of the ranks that still run. The first `reason` goes into the fields of each ending."""
        for rank in self.running() if ranks is None else ranks:
            self._reasons[rank] = self._reasons.get(rank) or reason
            # SIGUSR1 would end the workers, which have no handler for it.
            _send(self._processes[rank].pid, number, whole_group=number != signal.SIGUSR1)

    def has_one_raised(self) -> bool:
        """Whether a rank that still runs has recorded a failure of its own."""
        records = (error_file.read(self._error_file(rank)) for rank in self.running())
        return any(record and not record["lost_peer"] for record in records)

    def tell(self, word: Word) -> None:
        """Sound the alarm in the ranks that listen for it."""
        for rank in self.running():
            self._pipes[rank].tell(word)

    def unaware(self) -> list[int]:
        """The running ranks that have not answered the alarm, and so may never end by themselves."""
        return [rank for rank in self.running() if not self._pipes[rank].has_answered]

    def silent(self) -> list[int]:
        """Those of them that listen for it."""
        return [rank for rank in self.running() if self._pipes[rank].owes_answer]

    def suspended(self) -> list[int]:
        """The ranks that a signal such as SIGSTOP has halted."""
        return [rank for rank in self.running() if _is_suspended(self._processes[rank].pid)]

    def kill_leftovers(self) -> None:
        """The workers of a rank that has failed hold its connections open, and so hide its end from its peers."""
        for rank, ending in self.endings.items():
            if ending.code not in (0, PREEMPTED):
                _kill_group(self._processes[rank].pid)

    def close(self) -> None:
        """Kill what the ranks that failed have left behind."""
        for group in self._groups_to_kill():
            _kill_group(group)
        self._guard.dismiss()
        for tail in self._tails:
            tail.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, job: Job, place: dict[str, str], log_files: _LogFiles) -> None:
        rank = int(place.get("RANK", 0))
        self._pipes[rank] = AlarmPipe(self._folder / f"{rank}.alarm")
        files = {environment.ERROR_FILE: self._error_file(rank), environment.ALARM_PIPE: self._pipes[rank].path}
        variables = {**job.variables, **place}
        if not job.starts_ranks:
            variables |= {name: str(path) for name, path in files.items()}
        if callable(job.work):
            self._processes[rank] = _ForkedRank(job.work, variables, log_files, self._guard.descriptor)
        else:
            forked = self._standby and self._standby.fork(variables, *log_files)
            self._processes[rank] = forked or _start_command(job.work, variables, log_files)
        self._guard.watch(self._groups_to_kill())

    def _error_file(self, rank: int) -> Path:
        return self._folder / f"{rank}.json"

    def _ending(self, rank: int, code: int) -> Ending:
        fields: dict[str, Any] = {"time": time.time(), **self._reasons.get(rank, {})}
        exception = error_file.read(self._error_file(rank)) if code else {}
        if exception:
            fields |= exception | {"overdue": False}
            code = code if code > 0 else 1  # It raised, and a signal merely cut its exit short.
        return Ending(rank, code, unrecorded=exception is None, **fields)

    def _groups_to_kill(self) -> list[int]:
        succeeded = {rank for rank, ending in self.endings.items() if ending.code == 0}
        return [process.pid for rank, process in self._processes.items() if rank not in succeeded]


def _start_command(command: Sequence[str], variables: dict[str, str], log_files: _LogFiles) -> subprocess.Popen[bytes]:
    with contextlib.ExitStack() as files:
        stdout, stderr = (files.enter_context(open(path, "w")) if path else None for path in log_files)
        return subprocess.Popen(
            command, env=environment.for_children(**variables), stdout=stdout, stderr=stderr, start_new_session=True
        )


class _ForkedRank:
    """A function in a forked process, behind the part of `Popen` that is used here."""

    def __init__(
        self, function: Callable[[], object], variables: dict[str, str], log_files: _LogFiles, guard_pipe: int
    ) -> None:
        def main() -> None:
            _detach_from_launcher(guard_pipe)
            _become_rank(variables, log_files)
            _call_like_a_script(function)

        self._process = multiprocessing.get_context("fork").Process(target=main)
        self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode


def _detach_from_launcher(guard_pipe: int) -> None:
    """Drop what a fork inherits, and a new interpreter would not."""
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), guard_pipe)  # The guard acts when the last writer of its pipe is gone.
    for number in (*ENDING_SIGNALS, signal.SIGUSR1):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    atexit._clear()
    sys.excepthook = sys.__excepthook__


def _become_rank(variables: dict[str, str], log_files: _LogFiles) -> None:
    for stream, path in log_files._asdict().items():
        if path:
            setattr(sys, stream, open(path, "w", buffering=1))  # noqa: SIM115
    environment.update(variables)
    if "OMP_NUM_THREADS" in variables:  # torch has read the variable already.
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    error_file.install()


def _call_like_a_script(function: Callable[[], object]) -> None:
    """multiprocessing would skip the exception hook, and the exit functions, one of which reports a failed save."""
    try:
        function()
    except (Exception, KeyboardInterrupt) as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise SystemExit(1 if isinstance(error, Exception) else 128 + signal.SIGINT) from None
    finally:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()


def _prefix(job: Job, local_rank: int, rank: str) -> str:
    template = Template(job.line_prefix or "[${role_name}${local_rank}]:")
    return template.safe_substitute(role_name=job.role, local_rank=local_rank, rank=rank)


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # Nothing is left of it.
        os.killpg(group, signal.SIGKILL)


def _send(pid: int, number: int, whole_group: bool) -> None:
    with contextlib.suppress(ProcessLookupError):  # It has just ended.
        if whole_group and os.getpgid(pid) == pid:  # A forked rank leads no group at its very start.
            os.killpg(pid, number)
        else:
            os.kill(pid, number)
