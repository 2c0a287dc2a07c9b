"""Small files that grow while others read them, such as a run's history. They are no part of any checkpoint."""

import os
from pathlib import Path
from typing import Protocol

from paceline.core.files import is_url
from paceline.storage.buckets.client import Client
from paceline.storage.local_files import names_in


class SmallFile(Protocol):
    """One process writes it, with one of the first two methods."""

    def append(self, data: bytes) -> None:
        """Add bytes at the end. A kill may leave a part of them."""

    def replace(self, data: bytes) -> None:
        """Overwrite it with equally many bytes. This is quick enough for each step."""

    def flush(self) -> None:
        """Let readers see what `replace` was last given. This may wait for a server."""

    def close(self) -> None:
        """Nothing more will be written."""


class _LocalFile(SmallFile):
    def __init__(self, location: str) -> None:
        Path(location).parent.mkdir(parents=True, exist_ok=True)
        self._file = open(location, "wb", buffering=0)  # noqa: SIM115

    def append(self, data: bytes) -> None:
        self._file.write(data)

    def replace(self, data: bytes) -> None:
        self._file.seek(0)
        self._file.write(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self._file.close()


class _BucketFile(SmallFile):
    """An object cannot grow, so each write is of the whole."""

    def __init__(self, location: str) -> None:
        self._location = location
        self._data = self._sent = b""

    def append(self, data: bytes) -> None:
        self._data += data
        self.flush()

    def replace(self, data: bytes) -> None:
        self._data = data

    def flush(self) -> None:
        data = self._data
        if data != self._sent:
            Client(patience=0).put(self._location, len(data), lambda: [data])
            self._sent = data

    def close(self) -> None:
        self.flush()


def create(folder: str, name: str) -> SmallFile:
    """A new, empty one."""
    return _BucketFile(f"{folder}/{name}") if is_url(folder) else _LocalFile(os.path.join(folder, name))


def read_all(folder: str) -> dict[str, bytes]:
    """The files in a folder, which need not exist, by name."""
    if not is_url(folder):
        return {name: path.read_bytes() for name in names_in(Path(folder)) if (path := Path(folder, name)).is_file()}
    client = Client()
    return {name: client.get(f"{folder}/{name}")[0] or b"" for name in client.list(folder).modified}
