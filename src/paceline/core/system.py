"""What differs between Linux, macOS and Windows."""

import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

from paceline.core import threads
from paceline.core.errors import UnsupportedError

IS_WINDOWS = sys.platform == "win32"
_SET_CHILD_SUBREAPER = 36


@cache
def c_library() -> ctypes.CDLL:
    """The system's calls that Python lacks."""
    if IS_WINDOWS:
        raise UnsupportedError("Mapping a model's files needs Linux or macOS. Run this under WSL.")
    return ctypes.CDLL(None, use_errno=True)


def signals(*names: str) -> list[signal.Signals]:
    """Those of these signals that the system has."""
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def blocked(numbers: Collection[int]) -> Iterator[None]:
    """Hold signals back in this thread, and in the processes that it starts. Windows cannot."""
    mask = None if IS_WINDOWS else signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def unblock(numbers: Collection[int]) -> None:
    """In a process that was started under `blocked`."""
    if not IS_WINDOWS:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def sync(path: Path) -> None:
    """Wait until a file, or a directory's list of names, is on the disk. Windows does only files, open for writing."""
    if IS_WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_writing_back(descriptor: int, offset: int) -> None:
    """Have the disk begin with a file's bytes from this offset on, without waiting for it. Only Linux can."""
    if sys.platform == "linux":
        c_library().sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(0), 2)  # SYNC_FILE_RANGE_WRITE


@contextmanager
def freed_later(path: Path) -> Iterator[None]:
    """If the block replaces this file, a thread waits while its space is freed, which is slow for a large one."""
    descriptor = None
    with suppress(OSError):
        if sys.platform == "linux" and path.stat().st_size > 1 << 26:
            descriptor = os.open(path, os.O_PATH)
    try:
        yield
    finally:
        if descriptor is not None:
            threads.start(partial(os.close, descriptor), "paceline-freeing")


def path_of_open(file: IO[bytes]) -> str:
    """A path that leads to this very file, also if its name has been given to another. Windows lets none do that."""
    path = f"/dev/fd/{file.fileno()}"
    return path if os.path.exists(path) else file.name


def lock_folder(folder: Path) -> int:
    """A descriptor that holds a folder's lock. `BlockingIOError` if another does, and `OSError` if none can."""
    if IS_WINDOWS:
        raise OSError("Windows locks no folders.")
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def after_fork(action: Callable[[], None]) -> None:
    """Run a function in each child that this process forks. Windows forks none."""
    if not IS_WINDOWS:
        os.register_at_fork(after_in_child=action)


def process_space() -> str:
    """Equal for processes that know each other by the same numbers: those of one machine and container."""
    if sys.platform != "linux":
        return socket.gethostname()
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


def identity() -> tuple[str, int, float]:
    """What `is_known_dead` needs to know of this process."""
    import psutil  # Late, so that the command line starts quickly.

    return process_space(), os.getpid(), psutil.Process().create_time()


def is_known_dead(space: str | None, pid: int, started: float) -> bool:
    """Whether a process has ended. Of one in another `process_space`, nothing is known."""
    if space != process_space():
        return False
    import psutil

    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - started) >= 2
    except psutil.NoSuchProcess:
        return True


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """During the block, a descendant that loses its parent becomes this process's child. Only Linux can do that."""
    if c_library().prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "This system lets no process adopt another.")
    try:
        yield
    finally:
        c_library().prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def disk_reads() -> int:
    """A count that grows whenever this process has to read from a disk."""
    import resource  # Windows has none, and maps no files.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock


def has_memory_files() -> bool:
    """Whether the system has `memfd_create`, and no limit that a large sparse file in memory could exceed."""
    if IS_WINDOWS or not hasattr(c_library(), "memfd_create"):
        return False
    import resource

    return all(
        resource.getrlimit(kind)[0] == resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
    )
