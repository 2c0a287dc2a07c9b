"""A directory whose Paceline files are replaced all at once, among other files that are left alone.

Files are written to a staging folder inside the directory. Renaming that folder is the commit. They are then moved
out of it, the manifest last, and until that is done a reader looks in the folder first. This module does not
import torch.
"""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError, CheckpointWarning, DamagedCheckpointError, warn
from paceline.storage.manifest import Entry, Manifest

MANIFEST = "paceline.json"


class Store:
    def __init__(self, directory: Path, manifest: str = MANIFEST) -> None:
        self.directory, self._name = directory, manifest
        self._prefix = f".{manifest.strip('.').removesuffix('.json')}"
        self._committed = directory / f"{self._prefix}.committed"
        self._discarded = directory / f"{self._prefix}.discarded"

    def exists(self) -> bool:
        return os.path.lexists(self.locate(self._name))

    def is_leftover(self) -> bool:
        """Whether a save began here and never committed, or a removal began and never ended."""
        return self._discarded.exists() or (not self.exists() and any(self._stagings()))

    def is_being_removed(self) -> bool:
        return self._discarded.exists()

    def locate(self, name: str) -> Path:
        return self._committed / name if os.path.lexists(self._committed / name) else self.directory / name

    def find(self, name: str, entry: Entry) -> Path:
        """Where a file's saved contents are. `save_model` into the same directory sets the weights aside."""
        path = self.locate(name)
        asides = sorted(path.parent.glob(f"{glob.escape(path.name)}.replaced-*"))
        return next((it for it in (path, *asides) if not self._fault(it, entry)), path) if asides else path

    def manifest(self) -> Manifest:
        return Manifest.read(self.locate(self._name))

    def faults(self, manifest: Manifest) -> dict[str, str]:
        """What is wrong with each file that is not as it was written."""
        found = {name: self._fault(self.find(name, entry), entry) for name, entry in manifest.files.items()}
        return {name: fault for name, fault in found.items() if fault}

    def verified(self) -> Manifest:
        manifest = self.manifest()
        if faults := self.faults(manifest):
            raise DamagedCheckpointError(
                " ".join(f"{self.directory / name} {fault}." for name, fault in faults.items())
            )
        return manifest

    @contextmanager
    def whole(self, manifest: Manifest) -> Iterator[Path]:
        """A directory that has all the files, for readers that know nothing of an unfinished commit."""
        paths = {name: self.find(name, entry) for name, entry in manifest.files.items()}
        if all(path == self.directory / name for name, path in paths.items()):
            yield self.directory
            return
        with TemporaryDirectory() as folder:
            for name, path in paths.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).symlink_to(path.absolute())
            yield Path(folder)

    def staging(self, token: str) -> Path:
        return self.directory / f"{self._prefix}.staging-{xxhash.xxh3_64_hexdigest(token.encode())}"

    def clear_leftovers(self, keep: Path | None = None) -> None:
        self._finish_commit()
        self._finish_removal()
        for folder in self._stagings():
            if folder != keep:
                shutil.rmtree(folder)

    def commit(
        self, staging: Path, info: dict[str, Any], replaces: Iterable[str] = (), sealed: dict[str, Entry] | None = None
    ) -> None:
        """Make the staged files the directory's. Files named in `replaces` would contradict them, and must go.

        `sealed` are those that other processes have written and passed to `seal`.
        """
        files = dict(sealed or {})
        for path in sorted(set(staging.rglob("*")) - {staging / name for name in files}):
            if path.is_symlink():
                raise CheckpointError(f"{path.name} is a link, and a checkpoint holds only files. Save a copy.")
            _sync(path)
            if path.is_file():
                files[path.relative_to(staging).as_posix()] = Entry.of(path)
        (staging / self._name).write_text(Manifest(files, {**info, "replaces": sorted(replaces)}).text(), "utf-8")
        _sync(staging / self._name)
        _sync(staging)
        staging.rename(self._committed)
        _sync(self.directory)
        _sync(self.directory.absolute().parent)
        self._finish_commit()

    def remove(self) -> None:
        """Delete the files that Paceline wrote, and the directory if nothing else is in it."""
        self._finish_commit()
        if self.exists():
            (self.directory / self._name).rename(self._discarded)
        self.clear_leftovers()
        if not self.directory.is_symlink() and not any(self.directory.iterdir()):
            self.directory.rmdir()

    def _stagings(self) -> Iterator[Path]:
        return self.directory.glob(f"{self._prefix}.staging-{'[0-9a-f]' * 16}")

    def _finish_commit(self) -> None:
        if not self._committed.exists():
            return
        if (self._committed / self._name).exists():
            new, old = Manifest.read(self._committed / self._name), self._files_of(self.directory / self._name)
            waiting = sorted((it for it in new.files if (self._committed / it).exists()), key=_is_index)
            obsolete = {*old, *new.info["replaces"]} - {*new.files}
            # An index goes first and comes back last, so that other tools never see shards of two saves as one model.
            for name in [*filter(_is_index, waiting), *sorted(obsolete, key=_is_index, reverse=True)]:
                if self._holds(name, old.get(name)):
                    self._delete(name)
                elif name in new.files or name in new.info["replaces"]:
                    self._set_aside(name)
            for name in waiting:
                if not self._holds(name, old.get(name)) and not self._holds(name, new.files[name]):
                    self._set_aside(name)
                (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
                (self._committed / name).replace(self.directory / name)
            for folder in {(self.directory / name).parent for name in waiting}:
                _sync(folder)
            if not old:
                self._set_aside(self._name)
            (self._committed / self._name).replace(self.directory / self._name)
            _sync(self.directory)
        shutil.rmtree(self._committed)

    def _finish_removal(self) -> None:
        if self._discarded.exists():
            for name, entry in self._files_of(self._discarded).items():
                if self._holds(name, entry):
                    self._delete(name)
            self._discarded.unlink()

    def _files_of(self, manifest: Path) -> dict[str, Entry]:
        """If a manifest is unreadable, no file is known to be Paceline's."""
        try:
            return Manifest.read(manifest).files
        except CheckpointError:
            return {}

    def _holds(self, name: str, entry: Entry | None) -> bool:
        """Size and time would not do: other weights of the same model, moved into place, have both."""
        return entry is not None and self._fault(self.directory / name, entry) is None

    def _delete(self, name: str) -> None:
        (self.directory / name).unlink()
        for folder in Path(name).parents[:-1]:
            if not any((self.directory / folder).iterdir()):
                (self.directory / folder).rmdir()

    def _set_aside(self, name: str) -> None:
        path = self.directory / name
        if os.path.lexists(path):
            names = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
            aside = next(it for it in names if not os.path.lexists(it))
            path.rename(aside)
            warn(
                f"{path} was in the way of this save, and is not a file that the last such save wrote. It is now "
                f"{aside.name}.",
                CheckpointWarning,
            )

    def _fault(self, path: Path, entry: Entry) -> str | None:
        if not self._is_inside(path):
            return "is a link that leads outside the checkpoint; put a copy in its place"
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != entry.size:
            return f"is {'cut' if size < entry.size else 'changed'}: it has {size:,} bytes, and had {entry.size:,}"
        return None if Entry.of(path) == entry else "is changed: its checksum does not match"

    def _is_inside(self, path: Path) -> bool:
        if path.parent == self.directory and not path.is_symlink():  # Resolving takes longer than a small checksum.
            return True
        return path.resolve().is_relative_to(self.directory.resolve())


def seal(path: Path) -> Entry:
    """Put a file on the disk for good."""
    _sync(path)
    return Entry.of(path)


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
