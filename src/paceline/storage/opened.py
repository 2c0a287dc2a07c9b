"""A checkpoint while it is verified and read, with the frozen weights that it refers to. This module needs no torch."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from paceline.core.errors import CheckpointError, DamagedCheckpointError
from paceline.storage import frozen_store
from paceline.storage.base import Stored
from paceline.storage.choose import storage_for


class SupersededError(CheckpointError):
    """Another job has replaced or removed the checkpoint while this one read it."""


class OpenCheckpoint:
    """As a context, it lets go of the files at the end."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._storage = storage_for(location)
        self._stored = self._storage.open(location)
        self.manifest = self._stored.manifest
        self.files = dict(self.manifest.files)
        self._frozen: Stored | None = None
        if "frozen" in self.manifest.info:
            self._frozen = frozen_store.open_for(location, self.manifest.info["frozen"])
            self.files[frozen_store.FILE] = self._frozen.manifest.files[frozen_store.FILE]
        self._kept: set[str] = set()
        self._has_read_others = False

    def __enter__(self) -> "OpenCheckpoint":
        return self

    def __exit__(self, *_: object) -> None:
        for stored in filter(None, (self._stored, self._frozen)):
            stored.close()

    def copy_id(self) -> str:
        """As in `Stored`."""
        return self._stored.copy_id()

    def faults(self, files: Iterable[str], keeps: Callable[[str], bool] = lambda name: False) -> dict[str, str]:
        """As in `Stored`."""
        names = list(files)
        self._kept.update(filter(keeps, names))
        faults = self._stored.faults([name for name in names if self._holder(name) is self._stored], keeps)
        if self._frozen is not None and frozen_store.FILE in names:
            for fault in self._frozen.faults([frozen_store.FILE], keeps).values():
                faults[frozen_store.FILE] = f"(in the project's {frozen_store.FOLDER}) {fault}"
        return faults

    def verify(self, files: Iterable[str], keeps: Callable[[str], bool] = lambda name: False) -> None:
        """Raise `DamagedCheckpointError` unless these files are as they were written."""
        faults = self.faults(files, keeps)
        if faults:
            self.raise_if_superseded(if_gone=True)
            described = [f"{self._storage.join(self.location, name)} {fault}." for name, fault in faults.items()]
            raise DamagedCheckpointError(" ".join(described))

    def read(self, file: str, in_part: bool = False) -> Mapping[str, Any]:
        """As in `Stored`."""
        if file not in self.files:
            raise DamagedCheckpointError(f"{self.location} refers to {file!r}, which its manifest does not list.")
        self._has_read_others |= file not in self._kept
        try:
            return self._holder(file).read(file, in_part)
        except (DamagedCheckpointError, FileNotFoundError):
            self.raise_if_superseded(if_gone=True)
        return self._holder(file).read(file, in_part)  # Another job may have been moving it into place.

    def local_folder(self) -> AbstractContextManager[Path]:
        """As in `Stored`."""
        self._has_read_others = True
        return self._stored.local_folder()

    def confirm(self) -> None:
        """Raise `SupersededError` unless all that was read is of the save that was verified."""
        if self._has_read_others:
            self.raise_if_superseded(if_gone=False)

    def _holder(self, file: str) -> Stored:
        return self._frozen if self._frozen is not None and file == frozen_store.FILE else self._stored

    def raise_if_superseded(self, if_gone: bool) -> None:
        """Raise `SupersededError` if the location has another save by now or, `if_gone`, none."""
        try:
            has_changed = self._storage.open(self.location).manifest.info.get("id") != self.manifest.info.get("id")
        except DamagedCheckpointError:
            has_changed = if_gone
        if has_changed:
            raise SupersededError(f"Another job has replaced or removed {self.location} while this one read it.")
