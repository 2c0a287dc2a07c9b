"""The ranks of one attempt on this machine, as operating-system processes."""

import atexit
import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing import LogsDest, LogsSpecs
from torch.distributed.elastic.multiprocessing.tail_log import TailLog

from paceline.config import environment
from paceline.launch.job import Ending, Job
from paceline.launch.startup import sitecustomize

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

# A rank that outlived its launcher would go on writing checkpoints beside the job that replaces it. This shell reads
# lists of process groups until the launcher's end closes its pipe, and then kills those of the last list. It is no
# Python process and no child of the launcher, so what kills those by name or by descent leaves it to do its work.
_GUARD = """trap '' TERM INT HUP QUIT USR1; exec 3<&0
(while read -r line <&3; do groups=$line; done; for it in $groups; do kill -s KILL -- "-$it"; done; rm -rf -- "$0") &"""


class Children:
    """Each rank leads a process group, which holds its loader workers and whatever else it starts."""

    def __init__(self, job: Job, places: dict[int, dict[str, str]], logs: LogsSpecs | None) -> None:
        self.endings: dict[int, Ending] = {}
        self._ranks: dict[int, Any] = {}
        self._marks: dict[int, dict[str, bool]] = {}
        self._folder = Path(tempfile.mkdtemp(prefix="ranks-"))
        read, write = os.pipe()
        self._guard = open(write, "w", buffering=1)  # noqa: SIM115
        with open(read) as pipe:
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            subprocess.run(["/bin/sh", "-c", _GUARD, self._folder], stdin=pipe, start_new_session=True, **quiet)
        files = logs.reify(places) if logs else LogsDest()
        prefixes = {local: _prefix(job, local, place["RANK"]) for local, place in places.items()}
        self._tails = [
            TailLog(job.role, paths, screen, prefixes)
            for paths, screen in ((files.tee_stdouts, sys.stdout), (files.tee_stderrs, sys.stderr))
            if paths
        ]
        try:
            for local, place in places.items():
                rank = int(place["RANK"])
                outputs = files.stdouts.get(local), files.stderrs.get(local)
                self._ranks[rank] = self._start(job, {**job.variables, **place}, self._record(rank), outputs)
                self._tell_guard()
        except BaseException:
            self.close()
            raise
        for tail in self._tails:
            tail.start()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._ranks.values()]

    def poll(self) -> bool:
        """Note the ranks that have ended, and say whether all have."""
        for rank, process in self._ranks.items():
            if rank not in self.endings and (code := process.poll()) is not None:
                self.endings[rank] = self._ending(rank, code)
                self._tell_guard()
        return len(self.endings) == len(self._ranks)

    def signal(self, number: int, **marks: bool) -> None:
        for rank, process in self._ranks.items():
            if rank not in self.endings:
                self._marks[rank] = self._marks.get(rank) or marks
                # SIGUSR1 would end the workers, which have no handler for it.
                _send(process.pid, number, whole_group=number != signal.SIGUSR1)

    def close(self) -> None:
        """Kill what the ranks that failed have left behind."""
        for pid in self._groups():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # It left nothing.
                os.killpg(pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._guard:
            print(file=self._guard)
        for tail in self._tails:
            tail.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, job: Job, variables: dict[str, str], record: Path, outputs: Sequence[str | None]) -> Any:
        if callable(job.work):
            return _Forked(job.work, variables, record, outputs, self._guard.fileno())
        path = [str(Path(sitecustomize.__file__).parent), environment.text("PYTHONPATH")]
        variables |= {"PYTHONPATH": os.pathsep.join(filter(None, path)), sitecustomize.VARIABLE: str(record)}
        with contextlib.ExitStack() as files:
            stdout, stderr = (files.enter_context(open(it, "w")) if it else None for it in outputs)
            return subprocess.Popen(
                job.work,
                env=environment.for_children(**variables),
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    def _record(self, rank: int) -> Path:
        return self._folder / f"{rank}.json"

    def _ending(self, rank: int, code: int) -> Ending:
        facts: dict[str, Any] = {"time": time.time(), **self._marks.get(rank, {})}
        if code and self._record(rank).exists():
            facts |= json.loads(self._record(rank).read_text()) | {"overdue": False}
            code = code if code > 0 else 1  # It raised, and a signal merely cut its exit short.
        return Ending(rank, code, **facts)

    def _groups(self) -> list[int]:
        return [it.pid for rank, it in self._ranks.items() if rank not in self.endings or self.endings[rank].code]

    def _tell_guard(self) -> None:
        with contextlib.suppress(BrokenPipeError):  # Somebody killed it, which is no reason to end the job.
            print(*self._groups(), file=self._guard)


class _Forked:
    """A function in a forked process, behind the part of `Popen` that is used here."""

    def __init__(self, *arguments: Any) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=_call, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode


def _call(
    function: Callable[[], object], variables: dict[str, str], record: Path, outputs: Sequence[str | None], guard: int
) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), guard)  # The guard acts when the last writer of its pipe is gone.
    for number in (*ENDING_SIGNALS, signal.SIGUSR1):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for name, path in zip(("stdout", "stderr"), outputs, strict=True):
        if path:
            setattr(sys, name, open(path, "w", buffering=1))  # noqa: SIM115
    environment.update(variables)
    if "OMP_NUM_THREADS" in variables:
        torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    # multiprocessing skips the exit functions, one of which reports a failed save. The parent's must not run.
    atexit._clear()
    sys.excepthook = sys.__excepthook__
    sitecustomize.record_exceptions(str(record))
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
        (os.killpg if whole_group and os.getpgid(pid) == pid else os.kill)(pid, number)
