"""`Storage` on a file system. `staged_directory` has the commit protocol. Only files of tensors need torch."""

import glob
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paceline.core import threads
from paceline.core.errors import CheckpointError, ConfigurationError, DamagedCheckpointError
from paceline.storage import local_files
from paceline.storage.base import Draft, JobClaim, Status, Storage, Stored
from paceline.storage.local_claim import FolderLock
from paceline.storage.local_files import is_there, names_in
from paceline.storage.manifest import CHANGED, MANIFEST, Entry, Manifest
from paceline.storage.staged_directory import StagedDirectory

_MARKER = ".main"
_WORTH_A_THREAD = 8 << 20


class LocalStorage(Storage):
    """Each checkpoint is a directory."""

    def check(self, location: str) -> None:
        path = Path(location).absolute()
        probe = next(filter(os.path.isdir, (path, *path.parents))) / f".paceline.probe-{uuid.uuid4().hex}"
        try:
            try:
                local_files.write(probe, [b"probe"])
            finally:
                probe.unlink(missing_ok=True)
        except OSError as error:
            # A folder that is merely full or not ours to write may still be loaded from.
            if error.errno in local_files.UNSUPPORTED:
                raise ConfigurationError(
                    f"The file system of {location} cannot write, sync and delete a file ({error.strerror}), so no "
                    "save there would be safe. Use another directory or, for a mounted bucket, its URL."
                ) from error

    def claim(self, location: str, is_project: bool) -> JobClaim:
        path = Path(location)
        folder = path if is_project or is_there(path) else StagedDirectory(path).beside
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise CheckpointError(f"This process may not write to {location}. Save to another directory.")
        return FolderLock(folder, location)

    def join(self, location: str, *names: str) -> str:
        return str(Path(location, *names))

    def absolute(self, location: str) -> str:
        return str(Path(location).absolute())

    def above(self, location: str, levels: int) -> str:
        return str(Path(location, *[".."] * levels).resolve())

    def exists(self, location: str) -> bool:
        return is_there(Path(location))

    def folders(self, location: str) -> list[str]:
        try:
            with os.scandir(location) as entries:
                return sorted(entry.name for entry in entries if entry.is_dir())
        except (FileNotFoundError, NotADirectoryError):
            return []

    def has_file(self, location: str, pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in names_in(Path(location)))

    def modified(self, location: str) -> int:
        return os.stat(location).st_mtime_ns

    def status(self, checkpoint: str, manifest_name: str = MANIFEST) -> Status:
        return StagedDirectory(Path(checkpoint), manifest_name).status()

    def open(self, checkpoint: str, manifest_name: str = MANIFEST) -> Stored:
        return LocalStored(StagedDirectory(Path(checkpoint), manifest_name))

    def begin(self, checkpoint: str, token: str, manifest_name: str = MANIFEST) -> Draft:
        return LocalDraft(StagedDirectory(Path(checkpoint), manifest_name), token)

    def clear_leftovers(self, checkpoint: str) -> None:
        StagedDirectory(Path(checkpoint)).clear_leftovers()

    def remove(self, checkpoint: str, manifest_name: str = MANIFEST) -> None:
        StagedDirectory(Path(checkpoint), manifest_name).remove()


class LocalStored(Stored):
    """A kept file is mapped, which holds its bytes also if another job replaces or deletes it."""

    def __init__(self, directory: StagedDirectory) -> None:
        self._directory = directory
        self._committed = directory.committed()
        try:
            self.manifest = Manifest.read(self._manifest_path())
        except DamagedCheckpointError:  # It may have been on its way out of the committed folder.
            self._committed = directory.committed()
            self.manifest = Manifest.read(self._manifest_path())
        self._kept: dict[str, Any] = {}

    def copy_id(self) -> str:
        # The device's number differs between the clients of one network file system. No copy keeps these two.
        try:
            status = self._manifest_path().stat()
        except FileNotFoundError:  # Another job is removing it, which the checksums will show.
            return ""
        return f"{status.st_ino} {status.st_ctime_ns}"

    def faults(self, files: Iterable[str], keeps: Callable[[str], bool]) -> dict[str, str]:
        names = list(files)
        large = [name for name in names if self.manifest.files[name].size > _WORTH_A_THREAD]
        found = dict(zip(large, threads.in_parallel(lambda name: self._fault(name, keeps(name)), large), strict=True))
        found |= {name: self._fault(name, keeps(name)) for name in names if name not in found}
        return {name: fault for name, fault in found.items() if fault}

    def read(self, file: str, in_part: bool = False) -> Mapping[str, Any]:
        from paceline.storage import tensor_files

        if file in self._kept:
            return tensor_files.tensors_in(self._kept[file])
        path = self._find(file)
        if fault := self._directory.fault(path, self.manifest.files[file]):
            raise DamagedCheckpointError(f"{path} {fault}.")
        return tensor_files.read_tensors(path, is_torchs=file.endswith(".bin"))

    @contextmanager
    def local_folder(self) -> Iterator[Path]:
        paths = {name: self._find(name) for name in self.manifest.files}
        if all(path == self._directory.path / name for name, path in paths.items()):
            yield self._directory.path
            return
        with TemporaryDirectory() as folder:  # The commit was cut short, or some file was set aside.
            for name, path in paths.items():
                link = Path(folder, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.absolute())
            yield Path(folder)

    def copy_to(self, folder: Path) -> None:
        for name, entry in self.manifest.files.items():
            path = self._find(name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            fault = self._directory.fault(path, entry)
            if fault or local_files.write(folder / name, local_files.chunks_of(path)) != entry:
                raise DamagedCheckpointError(f"{path} {fault or CHANGED}.")

    def close(self) -> None:
        self._kept = {}

    def _manifest_path(self) -> Path:
        return self._directory.locate(self._directory.manifest_name, self._committed)

    def _place_of(self, name: str) -> Path:
        return self._directory.locate(self.manifest.path_of(name), self._committed)

    def _asides(self, name: str) -> list[Path]:
        """`save_model` into the same directory sets the weights aside."""
        path = self._place_of(name)
        return sorted(path.parent.glob(f"{glob.escape(path.name)}.replaced-*"))

    def _find(self, name: str) -> Path:
        path = self._place_of(name)
        entry = self.manifest.files[name]
        if is_there(path) and (local_files.is_signed(path, entry) or not is_there(Path(f"{path}.replaced-1"))):
            return path
        return next((one for one in (path, *self._asides(name)) if not self._check(one, name, keeps=False)), path)

    def _fault(self, name: str, keeps: bool) -> str | None:
        fault = self._check(self._place_of(name), name, keeps)
        if fault and self._committed:  # It may have been moved meanwhile.
            fault = self._check(self._place_of(name), name, keeps)
        return fault if fault and all(self._check(path, name, keeps) for path in self._asides(name)) else None

    def _check(self, path: Path, name: str, keeps: bool) -> str | None:
        entry = self.manifest.files[name]
        try:
            if fault := self._directory.fault(path, entry):
                return fault
            with path.open("rb", buffering=0) as file:
                if Entry.of_file(file) != entry:
                    return CHANGED
                if keeps:
                    from paceline.storage import tensor_files

                    self._kept[name] = tensor_files.mapped(file)
        except FileNotFoundError:
            return "is missing"
        return None


class LocalDraft(Draft):
    """A staging folder in the checkpoint's directory, or beside it."""

    def __init__(self, directory: StagedDirectory, token: str) -> None:
        self._directory = directory
        self._places = directory.stagings(token)
        self._chosen: Path | None = None

    def reserve(self) -> None:
        self._directory.path.mkdir(parents=True, exist_ok=True)

    def open(self) -> None:
        self._directory.clear_leftovers(keep=self._places)
        if self.local_folder().parent == self._directory.beside:
            self._directory.clear_abandoned_neighbours()

    def put(self, file: str, tensors: Mapping[str, Any]) -> Entry:
        from paceline.storage import tensor_files

        return tensor_files.write_tensors(dict(tensors), self._staging() / file)

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> Entry:
        if "/" in file:
            (self._staging() / file).parent.mkdir(parents=True, exist_ok=True)
        return local_files.write(self._staging() / file, chunks)

    def local_folder(self) -> Path:
        self._staging().mkdir(parents=True, exist_ok=True)
        return self._staging()

    def set_marker(self, is_set: bool) -> None:
        if is_set:
            (self._staging() / _MARKER).write_bytes(b"")
        else:
            (self._staging() / _MARKER).unlink()

    def has_marker(self) -> bool:
        self._chosen = next((place for place in self._places if os.path.exists(place / _MARKER)), self._chosen)
        return self._chosen is not None and os.path.exists(self._chosen / _MARKER)

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        staging = self._staging()
        # The directory may have come to be between the hooks of two ranks.
        for other in (place for place in self._places if place != staging and is_there(place)):
            shutil.copytree(other, staging, symlinks=True, copy_function=shutil.copyfile, dirs_exist_ok=True)
            shutil.rmtree(other)
        self._directory.commit(staging, info, written, replaces)
        self._tidy_beside()

    def abort(self) -> None:
        with suppress(OSError):
            for place in set(self._places) - {self._directory.committed()}:
                shutil.rmtree(place, ignore_errors=True)
        self._tidy_beside()

    def _tidy_beside(self) -> None:
        """What is left there is a hook's, which has written beside its folder."""
        beside = self._directory.beside
        with suppress(OSError):
            for stray in beside.glob(f"{self._places[1].name}?*") if self._directory.path.is_dir() else ():
                shutil.move(stray, self._directory.path / stray.name)
            beside.rmdir()

    def _staging(self) -> Path:
        if self._chosen is None:
            inside, beside = self._places
            self._chosen = inside if is_there(self._directory.path) and not is_there(beside) else beside
        return self._chosen
