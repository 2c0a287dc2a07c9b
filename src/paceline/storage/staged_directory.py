"""A directory whose Paceline files are replaced all at once, among other files that are left alone.

A save:

1. Files are written to a staging folder inside the directory, and synced. The manifest comes last.
2. That folder is renamed to `.paceline.committed`. This is the commit.
3. The files of the save before are deleted, and the new ones are moved out of the folder, the manifest last.

A removal renames the manifest to `.paceline.discarded`, deletes the files that it lists, and then deletes it.

A kill may come at any point. A reader looks in the committed folder first, so it sees one whole save. Whoever writes
next finishes step 3, or the removal. A file that is not as Paceline wrote it is set aside, and never deleted.
"""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.core.system import sync
from paceline.storage.base import Status
from paceline.storage.manifest import MANIFEST, Entry, Manifest

_SHARDS = re.compile(r"shards_[0-9]+\.safetensors")


class StagedDirectory:
    """The files at `path` that one manifest lists."""

    def __init__(self, path: Path, manifest_name: str = MANIFEST) -> None:
        self.path = path
        self._manifest_name = manifest_name
        self._prefix = f".{manifest_name.strip('.').removesuffix('.json')}"
        self._committed = path / f"{self._prefix}.committed"
        self._discarded = path / f"{self._prefix}.discarded"

    # Reading

    def status(self) -> Status:
        """How far a save or a removal has come."""
        if os.path.lexists(self.locate(self._manifest_name)):
            return Status.COMMITTED
        if self._discarded.exists():
            return Status.BEING_REMOVED
        return Status.UNCOMMITTED if any(self._stagings()) else Status.UNTOUCHED

    def locate(self, name: str) -> Path:
        """Where the newest committed file of this name is."""
        return self._committed / name if os.path.lexists(self._committed / name) else self.path / name

    def find(self, name: str, entry: Entry) -> Path:
        """Where a file's saved contents are. `save_model` into the same directory sets the weights aside."""
        path = self.locate(name)
        asides = sorted(path.parent.glob(f"{glob.escape(path.name)}.replaced-*"))
        if not asides:
            return path
        return next((candidate for candidate in (path, *asides) if not self._fault(candidate, entry)), path)

    def faults(self, files: Mapping[str, Entry]) -> dict[str, str]:
        """What is wrong with each of these files that is not as it was written."""
        found = {name: self._fault(self.find(name, entry), entry) for name, entry in files.items()}
        return {name: fault for name, fault in found.items() if fault}

    # Writing

    def staging(self, token: str) -> Path:
        """The folder for the files of the save that `token` names."""
        return self.path / f"{self._prefix}.staging-{xxhash.xxh3_64_hexdigest(token.encode())}"

    def clear_leftovers(self, keep: Path | None = None) -> None:
        """Finish what a kill cut short, and delete all staging folders but `keep`."""
        self._finish_commit()
        self._finish_removal()
        for folder in self._stagings():
            if folder != keep:
                shutil.rmtree(folder)

    def commit(self, staging: Path, info: dict[str, Any], sealed: Mapping[str, Entry], replaces: Iterable[str]) -> None:
        """Make the staged files the directory's. Those in `sealed` are synced already."""
        files = dict(sealed)
        for path in sorted(set(staging.rglob("*")) - {staging / name for name in files}):
            if path.is_symlink():
                raise CheckpointError(f"{path.name} is a link, and a checkpoint holds only files. Save a copy.")
            sync(path)
            if path.is_file():
                files[path.relative_to(staging).as_posix()] = Entry.of(path)
        manifest = Manifest(files, {**info, "replaces": sorted(replaces)})
        (staging / self._manifest_name).write_text(manifest.text(), "utf-8")
        sync(staging / self._manifest_name)
        sync(staging)
        staging.rename(self._committed)
        sync(self.path)
        sync(self.path.absolute().parent)
        self._finish_commit()

    def remove(self) -> None:
        """Delete the files that Paceline wrote, and the directory if nothing else is in it."""
        self._finish_commit()
        if self.status() is Status.COMMITTED:
            (self.path / self._manifest_name).rename(self._discarded)
        self.clear_leftovers()
        if not self.path.is_symlink() and not any(self.path.iterdir()):
            self.path.rmdir()

    def _stagings(self) -> Iterator[Path]:
        return self.path.glob(f"{self._prefix}.staging-{'[0-9a-f]' * 16}")

    def _finish_commit(self) -> None:
        if not self._committed.exists():
            return
        if (self._committed / self._manifest_name).exists():
            new = Manifest.read(self._committed / self._manifest_name)
            old_files = _files_of(self.path / self._manifest_name)
            waiting = sorted((name for name in new.files if (self._committed / name).exists()), key=_is_index)
            self._clear_the_way(new, old_files, waiting)
            self._move_in(new, old_files, waiting)
        shutil.rmtree(self._committed)

    def _clear_the_way(self, new: Manifest, old_files: dict[str, Entry], waiting: list[str]) -> None:
        obsolete = {*old_files, *new.info["replaces"]} - {*new.files}
        # An index goes first and comes back last, so that other tools never see shards of two saves as one model.
        for name in [*filter(_is_index, waiting), *sorted(obsolete, key=_is_index, reverse=True)]:
            if self._holds(name, old_files.get(name)):
                self._delete(name)
            elif name in new.files or name in new.info["replaces"]:
                self._set_aside(name)

    def _move_in(self, new: Manifest, old_files: dict[str, Entry], waiting: list[str]) -> None:
        for name in waiting:
            if not self._holds(name, old_files.get(name)) and not self._holds(name, new.files[name]):
                self._set_aside(name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._committed / name).replace(self.path / name)
        for folder in {(self.path / name).parent for name in waiting}:
            sync(folder)
        if not old_files:
            self._set_aside(self._manifest_name)
        (self._committed / self._manifest_name).replace(self.path / self._manifest_name)
        sync(self.path)

    def _finish_removal(self) -> None:
        if self._discarded.exists():
            for name, entry in _files_of(self._discarded).items():
                if self._holds(name, entry):
                    self._delete(name)
            self._discarded.unlink()

    def _holds(self, name: str, entry: Entry | None) -> bool:
        """Whether a file is the one that Paceline wrote.

        In general size and time would not do: other weights of the same model, moved into place, have both. But no
        other tool writes shards, and one rank must not have to read those of all.
        """
        if entry is None:
            return False
        return self._fault(self.path / name, entry, reads=not _SHARDS.fullmatch(name)) is None

    def _delete(self, name: str) -> None:
        (self.path / name).unlink()
        for folder in Path(name).parents[:-1]:
            if not any((self.path / folder).iterdir()):
                (self.path / folder).rmdir()

    def _set_aside(self, name: str) -> None:
        path = self.path / name
        if not os.path.lexists(path):
            return
        candidates = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
        aside = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        path.rename(aside)
        warn(
            f"{path} was in the way of this save, and is not a file that the last such save wrote. It is now "
            f"{aside.name}.",
            CheckpointWarning,
        )

    def _fault(self, path: Path, entry: Entry, reads: bool = True) -> str | None:
        if not self._is_inside(path):
            return "is a link that leads outside the checkpoint; put a copy in its place"
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != entry.size:
            return f"is {'cut' if size < entry.size else 'changed'}: it has {size:,} bytes, and had {entry.size:,}"
        if reads and Entry.of(path) != entry:
            return "is changed: its checksum does not match"
        return None

    def _is_inside(self, path: Path) -> bool:
        if path.parent == self.path and not path.is_symlink():  # Resolving takes longer than a small checksum.
            return True
        return path.resolve().is_relative_to(self.path.resolve())


def _files_of(manifest: Path) -> dict[str, Entry]:
    """If a manifest is unreadable, no file is known to be Paceline's."""
    try:
        return Manifest.read(manifest).files
    except CheckpointError:
        return {}


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")
