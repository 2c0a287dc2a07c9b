"""Single files on file systems that may lack chmod, utime, renames, or the syncing of folders."""

import errno
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.core import system
from paceline.storage.manifest import Checksum, Entry

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_NO_RENAME = {*UNSUPPORTED, errno.EPERM, errno.EXDEV}
_WRITE_BACK_BYTES = 16 << 20


def names_in(folder: Path) -> list[str]:
    """Nothing if the folder does not exist. Any other failure raises."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_there(path: Path) -> bool:
    """`os.path.lexists`, but a failure to look raises."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def write(path: Path, chunks: Iterable[Any]) -> Entry:
    """Put a file on the disk for good. The disk writes one stretch while the next is copied and checksummed."""
    checksum = Checksum()
    started = 0
    with path.open("wb") as file:
        for chunk in checksum.through(chunks):
            file.write(chunk)
            if checksum.size - started >= _WRITE_BACK_BYTES:
                system.start_writing_back(file.fileno(), started)
                started = checksum.size
        file.flush()
        os.fsync(file.fileno())
    _sign(path, checksum.entry())
    return checksum.entry()


def chunks_of(path: Path) -> Iterator[bytes]:
    """A file's bytes."""
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


def seal(path: Path) -> Entry:
    """Put a file that other code has written on the disk for good."""
    system.sync(path)
    entry = Entry.of(path)
    _sign(path, entry)
    return entry


def is_signed(path: Path, entry: Entry) -> bool:
    """Whether a file is surely as `write` or `seal` left it. This does not read it."""
    status = path.stat()
    return status.st_size == entry.size and status.st_mtime_ns % 10**9 == _signature(entry)


def _sign(path: Path, entry: Entry) -> None:
    """Put a part of a file's checksum into the fraction of a second of its time. Any other write undoes that."""
    moment = (time.time_ns() // 10**9 - 1) * 10**9 + _signature(entry)
    with suppress(OSError):
        os.utime(path, ns=(moment, moment))


def _signature(entry: Entry) -> int:
    return (int(entry.xxh3, 16) % (10**7 - 1) + 1) * 100  # CIFS counts in steps of 100 ns.


def sync_folder(folder: Path) -> None:
    """Put a folder's list of names on the disk, where the file system and the folder's permissions allow that."""
    try:
        system.sync(folder)
    except OSError as error:
        if error.errno not in {*UNSUPPORTED, errno.EACCES, errno.EPERM, errno.EBADF}:
            raise


def move(source: Path, target: Path) -> None:
    """Replace a file. The source stays until the target is whole, so whoever looks there first finds a whole one."""
    try:
        with system.freed_later(target):
            source.replace(target)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        target.unlink(missing_ok=True)
        shutil.copyfile(source, target)
        system.sync(target)
        source.unlink()


def move_folder(source: Path, target: Path, order: Callable[[Path], Any] = str) -> None:
    """Rename a folder or, where that cannot be done, move its files in this order of their relative paths."""
    try:
        source.rename(target)
    except OSError:
        paths = [path.relative_to(source) for path in source.rglob("*") if not path.is_dir()]
        target.mkdir()
        for path in sorted(paths, key=order):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            move(source / path, target / path)
        shutil.rmtree(source)
