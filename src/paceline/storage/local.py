"""`Storage` on a file system. `staged_directory` has the commit protocol. Only files of tensors need torch."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paceline.core.system import sync
from paceline.storage.base import Draft, Status, Storage
from paceline.storage.manifest import MANIFEST, Entry, Manifest
from paceline.storage.staged_directory import StagedDirectory

_MARKER = ".main"


class LocalStorage(Storage):
    """Each checkpoint is a directory."""

    def join(self, location: str, *names: str) -> str:
        return str(Path(location, *names))

    def absolute(self, location: str) -> str:
        return str(Path(location).absolute())

    def exists(self, location: str) -> bool:
        return Path(location).exists()

    def folders(self, location: str) -> list[str]:
        return sorted(path.name for path in Path(location).glob("*") if path.is_dir() and os.access(path, os.X_OK))

    def has_file(self, location: str, pattern: str) -> bool:
        return any(re.fullmatch(pattern, path.name) for path in Path(location).glob("*"))

    def modified(self, location: str) -> int:
        return os.stat(location).st_mtime_ns

    def status(self, checkpoint: str) -> Status:
        return StagedDirectory(Path(checkpoint)).status()

    def manifest(self, checkpoint: str) -> Manifest:
        return Manifest.read(StagedDirectory(Path(checkpoint)).locate(MANIFEST))

    def copy_id(self, checkpoint: str) -> str:
        # The device's number differs between the clients of one network file system. No copy keeps these two.
        status = StagedDirectory(Path(checkpoint)).locate(MANIFEST).stat()
        return f"{status.st_ino} {status.st_ctime_ns}"

    def faults(self, checkpoint: str, files: Mapping[str, Entry]) -> dict[str, str]:
        return StagedDirectory(Path(checkpoint)).faults(files)

    def read(self, checkpoint: str, file: str, entry: Entry) -> dict[str, Any]:
        from paceline.storage import tensor_files

        return tensor_files.read_tensors(StagedDirectory(Path(checkpoint)).find(file, entry))

    @contextmanager
    def local_folder(self, checkpoint: str, manifest: Manifest) -> Iterator[Path]:
        directory = StagedDirectory(Path(checkpoint))
        paths = {name: directory.find(name, entry) for name, entry in manifest.files.items()}
        if all(path == directory.path / name for name, path in paths.items()):
            yield directory.path
            return
        with TemporaryDirectory() as folder:  # The commit was cut short, or some file was set aside.
            for name, path in paths.items():
                link = Path(folder, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.absolute())
            yield Path(folder)

    def begin(self, checkpoint: str, token: str, manifest_name: str = MANIFEST) -> Draft:
        return LocalDraft(StagedDirectory(Path(checkpoint), manifest_name), token)

    def clear_leftovers(self, checkpoint: str) -> None:
        StagedDirectory(Path(checkpoint)).clear_leftovers()

    def remove(self, checkpoint: str) -> None:
        StagedDirectory(Path(checkpoint)).remove()


class LocalDraft(Draft):
    """A staging folder inside the checkpoint's directory."""

    def __init__(self, directory: StagedDirectory, token: str) -> None:
        self._directory = directory
        self._staging = directory.staging(token)

    def reserve(self) -> None:
        self._directory.path.mkdir(parents=True, exist_ok=True)

    def open(self) -> None:
        self._directory.clear_leftovers(keep=self.local_folder())

    def put(self, file: str, tensors: Mapping[str, Any]) -> None:
        from paceline.storage import tensor_files

        tensor_files.write_tensors(dict(tensors), self._staging / file)

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> None:
        with (self._staging / file).open("wb") as target:
            target.writelines(chunks)

    def seal(self, file: str) -> Entry:
        return seal(self._staging / file)

    def local_folder(self) -> Path:
        self._staging.mkdir(parents=True, exist_ok=True)
        return self._staging

    def set_marker(self, is_set: bool) -> None:
        if is_set:
            (self._staging / _MARKER).touch()
        else:
            (self._staging / _MARKER).unlink()

    def has_marker(self) -> bool:
        return (self._staging / _MARKER).exists()

    def commit(self, info: dict[str, Any], sealed: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        self._directory.commit(self._staging, info, sealed, replaces)

    def abort(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)


def seal(path: Path) -> Entry:
    """Put a file on the disk for good."""
    sync(path)
    return Entry.of(path)
