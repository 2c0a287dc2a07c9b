"""A job's claim on a folder: a lock, which the system takes back when the process dies."""

import os
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

from paceline.core import system
from paceline.storage.base import JobClaim, taken

_guard = threading.RLock()
_descriptors: dict[tuple[int, int], int] = {}
"""By device and inode. The accelerators of one process share a lock."""
_holders: Counter[tuple[int, int]] = Counter()


class FolderLock(JobClaim):
    """Where folders cannot be locked, it holds nothing. A save still notices another job's checkpoints then."""

    def __init__(self, folder: Path, location: str) -> None:
        status = folder.stat()
        self._key: tuple[int, int] | None = status.st_dev, status.st_ino
        self._process = os.getpid()
        with _guard:
            if self._key not in _descriptors:
                try:
                    _descriptors[self._key] = system.lock_folder(folder)
                except BlockingIOError:
                    raise taken(location) from None
                except OSError:
                    self._key = None
                    return
            _holders[self._key] += 1

    def confirm(self) -> None:
        pass

    def release(self) -> None:
        key = self._key
        self._key = None
        if key is None or self._process != os.getpid():
            return
        with _guard:
            _holders[key] -= 1
            if not _holders[key]:
                del _holders[key]
                with suppress(OSError):
                    os.close(_descriptors.pop(key))


def _forget() -> None:
    """A forked loader worker would otherwise hold its job's locks, and may outlive that."""
    global _guard
    _guard = threading.RLock()
    _holders.clear()
    while _descriptors:
        os.close(_descriptors.popitem()[1])


system.after_fork(_forget)
