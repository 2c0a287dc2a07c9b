"""Starting and killing the jobs that `demo` and `verify` compare."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def launched(
    processes: int, command: Sequence[str], flags: Sequence[str] = (), **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a script on this machine, as a job that does not outlive the block. `options` are those of `Popen`."""
    here = ["--no_config", "--num_machines=1", f"--num_processes={processes}"]
    launcher = [sys.executable, "-m", "paceline", "launch", *here, *flags, "--"]
    if processes == 1 and not flags:
        launcher = [sys.executable]  # That spares the launcher's import of torch.
    with subprocess.Popen([*launcher, *command], stdin=subprocess.DEVNULL, **options) as job:
        try:
            yield job
        finally:
            kill(job)


def last_rank(job: subprocess.Popen[bytes]) -> Any:
    """The process of a job's highest rank, in its first attempt. Only the standby starts after that."""
    import psutil

    children = sorted(psutil.Process(job.pid).children(), key=lambda child: (child.create_time(), child.pid))
    return children[-2] if sys.platform == "linux" else children[-1]


def kill(job: subprocess.Popen[bytes]) -> None:
    """SIGKILL to the launcher, its ranks and their workers, as when a machine is lost."""
    import psutil

    if job.poll() is None:
        members = psutil.Process(job.pid).children(recursive=True)
        job.kill()
        for member in reversed(members):
            with contextlib.suppress(psutil.NoSuchProcess):  # It has just ended.
                member.suspend()  # So that none lives to report the death of another.
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        job.wait()
