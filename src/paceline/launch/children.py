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

import torch
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from paceline.config import environment
from paceline.launch import error_file
from paceline.launch.job import Ending, Job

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

    def __init__(self, job: Job, places: dict[int, dict[str, str]], logs: LogsSpecs | None) -> None:
        self.endings: dict[int, Ending] = {}
        self._processes: dict[int, Any] = {}
        self._reasons: dict[int, dict[str, bool]] = {}
        """Why the launcher first signalled each rank, as fields of its `Ending`."""
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        self._guard = _Guard(self._folder)
        files = logs.reify(places) if logs else LogsDest()
        prefixes = {local_rank: _prefix(job, local_rank, place["RANK"]) for local_rank, place in places.items()}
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

    def signal(self, number: int, **reason: bool) -> None:
        """Signal the ranks that still run. The first `reason`, `was_stopped` or `overdue`, goes into each ending."""
        for rank, process in self._processes.items():
            if rank not in self.endings:
                self._reasons[rank] = self._reasons.get(rank) or reason
                # SIGUSR1 would end the workers, which have no handler for it.
                _send(process.pid, number, whole_group=number != signal.SIGUSR1)

    def close(self) -> None:
        """Kill what the ranks that failed have left behind."""
        for group in self._groups_to_kill():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It left nothing.
                os.killpg(group, signal.SIGKILL)
        self._guard.dismiss()
        for tail in self._tails:
            tail.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, job: Job, place: dict[str, str], log_files: _LogFiles) -> None:
        rank = int(place["RANK"])
        variables = {**job.variables, **place, environment.ERROR_FILE: str(self._error_file(rank))}
        if callable(job.work):
            self._processes[rank] = _ForkedRank(job.work, variables, log_files, self._guard.descriptor)
        else:
            self._processes[rank] = _start_command(job.work, variables, log_files)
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


def _send(pid: int, number: int, whole_group: bool) -> None:
    with contextlib.suppress(ProcessLookupError):  # It has just ended.
        if whole_group and os.getpgid(pid) == pid:  # A forked rank leads no group at its very start.
            os.killpg(pid, number)
        else:
            os.kill(pid, number)
