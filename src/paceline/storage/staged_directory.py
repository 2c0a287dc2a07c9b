"""A directory whose Paceline files are replaced all at once, among other files that are left alone.

A save works in a *home*: the directory or, while that does not exist, a hidden folder beside it.

1. Files are written to a staging folder in the home, and synced. The manifest comes last.
2. The file `.paceline.commit` is written in the home, and names that folder. This is the commit.
3. A staging folder beside the directory is renamed to it. Failing that, the files of the save before are deleted, and
   the new ones are moved into the directory one by one, the manifest last.

A removal moves the manifest to `.paceline.discarded`, deletes the files that it lists, and then deletes it.

A kill may come at any point, also inside a rename. A reader looks in the committed folder first, so it sees one whole
save. Whoever writes next finishes step 3, or the removal. A file that is not as Paceline wrote it is set aside, and
never deleted.
"""

import os
import re
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.storage import local_files
from paceline.storage.base import Status
from paceline.storage.local_files import is_there, move, names_in, sync_folder
from paceline.storage.manifest import MANIFEST, Entry, Manifest, size_fault

_SHARDS = re.compile(r"shards_[0-9]+\.safetensors")
_BESIDE = ".paceline.new-"
_ABANDONED_SECONDS = 24 * 3600


class StagedDirectory:
    """The files at `path` that one manifest lists."""

    def __init__(self, path: Path, manifest_name: str = MANIFEST) -> None:
        self.path = path
        self.manifest_name = manifest_name
        self._prefix = f".{manifest_name.strip('.').removesuffix('.json')}"
        self._discarded = path / f"{self._prefix}.discarded"
        self._staging_name = re.compile(rf"{re.escape(self._prefix)}\.staging-[0-9a-f]{{16}}")
        self.beside = path.absolute().parent / f"{_BESIDE}{_digest(path.name + self._prefix)}"
        """The home while the directory does not exist."""

    # Reading

    def status(self) -> Status:
        """How far a save or a removal has come."""
        if is_there(self.locate(self.manifest_name, self.committed())):
            return Status.COMMITTED
        if is_there(self._discarded):
            return Status.BEING_REMOVED
        return Status.UNCOMMITTED if self._stagings(self.path) else Status.UNTOUCHED

    def committed(self) -> Path | None:
        """The folder of a commit that is still being finished."""
        for home in (self.path, self.beside):
            with suppress(FileNotFoundError, NotADirectoryError):
                name = self._commit_file(home).read_bytes().decode(errors="replace")
                if self._staging_name.fullmatch(name):
                    return home / name
        renamed = self.path / f"{self._prefix}.committed"  # Release 0.1.0 committed by this rename.
        return renamed if is_there(renamed) else None

    def locate(self, name: str, committed: Path | None) -> Path:
        """Where the newest committed file of this name is."""
        return committed / name if committed and is_there(committed / name) else self.path / name

    def fault(self, path: Path, entry: Entry) -> str | None:
        """What is wrong with a file, as far as that shows without reading it."""
        if not self._is_inside(path):
            return "is a link that leads outside the checkpoint; put a copy in its place"
        return size_fault(path.stat().st_size if is_there(path) and path.is_file() else None, entry)

    # Writing

    def stagings(self, token: str) -> list[Path]:
        """The two places for the files of the save that `token` names: in the directory, and beside it."""
        return [home / f"{self._prefix}.staging-{_digest(token)}" for home in (self.path, self.beside)]

    def clear_leftovers(self, keep: Iterable[Path] = ()) -> None:
        """Finish what a kill cut short, and delete all staging folders but those to `keep`."""
        self._finish_commit()
        self._finish_removal()
        for folder in {*self._stagings(self.path), *self._stagings(self.beside)} - {*keep}:
            shutil.rmtree(folder)
        with suppress(OSError):
            self.beside.rmdir()

    def clear_abandoned_neighbours(self) -> None:
        """Delete old first saves of other directories that never came to be. Newer ones may be another job's."""
        with suppress(OSError):
            for name in names_in(self.beside.parent):
                home = self.beside.with_name(name)
                if name.startswith(_BESIDE) and home != self.beside and not any(home.glob(".*.commit")):
                    changed = max(path.stat().st_mtime for path in (home, *home.rglob("*")))
                    if time.time() - changed > _ABANDONED_SECONDS:
                        shutil.rmtree(home)

    def commit(self, staging: Path, info: dict[str, Any], files: Mapping[str, Entry], replaces: Iterable[str]) -> None:
        """Make the staged files the directory's. Those in `files` are synced already."""
        files = dict(files)
        for path in sorted(set(staging.rglob("*")) - {staging / name for name in files}):
            if path.is_symlink():
                raise CheckpointError(f"{path.name} is a link, and a checkpoint holds only files. Save a copy.")
            if path.is_file():
                files[path.relative_to(staging).as_posix()] = local_files.seal(path)
            else:
                sync_folder(path)
        manifest = Manifest(dict(sorted(files.items())), {**info, "replaces": sorted(replaces)})
        local_files.write(staging / self.manifest_name, [manifest.text().encode()])
        sync_folder(staging)
        local_files.write(self._commit_file(staging.parent), [staging.name.encode()])
        sync_folder(staging.parent)
        sync_folder(self.beside.parent)
        self._finish_commit()

    def remove(self) -> None:
        """Delete the files that Paceline wrote, and the directory if nothing else is in it."""
        self._finish_commit()
        if self.status() is Status.COMMITTED:
            move(self.path / self.manifest_name, self._discarded)
        self.clear_leftovers()
        if is_there(self.path) and not self.path.is_symlink() and not names_in(self.path):
            self.path.rmdir()

    def _commit_file(self, home: Path) -> Path:
        return home / f"{self._prefix}.commit"

    def _stagings(self, home: Path) -> list[Path]:
        return [home / name for name in names_in(home) if self._staging_name.fullmatch(name)]

    def _finish_commit(self) -> None:
        if (committed := self.committed()) is not None and is_there(committed):
            if not is_there(self.path):
                with suppress(OSError):
                    committed.rename(self.path)
                self.path.mkdir(exist_ok=True)
                sync_folder(self.beside.parent)
            if is_there(committed):
                self._move_files_in(committed)
                shutil.rmtree(committed)
        for home in (self.path, self.beside):
            if is_there(self._commit_file(home)):
                self._commit_file(home).unlink()
                with suppress(OSError):
                    self.beside.rmdir()

    def _move_files_in(self, committed: Path) -> None:
        """A rename of the folder that was cut short may have moved any of them, the manifest too."""
        manifest = self.locate(self.manifest_name, committed)
        new = Manifest.read(manifest)
        old_files = _files_of(self.path / self.manifest_name)
        waiting = sorted((name for name in new.files if is_there(committed / name)), key=_is_index)
        self._clear_the_way(new, old_files, waiting)
        for name in waiting:
            if not self._holds(name, old_files.get(name)) and not self._holds(name, new.files[name]):
                self._set_aside(name)
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            move(committed / name, self.path / name)
        for folder in {(self.path / name).parent for name in waiting}:
            sync_folder(folder)
        if manifest.parent == committed:
            if _manifest_at(self.path / self.manifest_name) is None:
                self._set_aside(self.manifest_name)
            move(manifest, self.path / self.manifest_name)
            sync_folder(self.path)

    def _clear_the_way(self, new: Manifest, old_files: dict[str, Entry], waiting: list[str]) -> None:
        obsolete = {*old_files, *new.info["replaces"]} - {*new.files}
        # An index goes first and comes back last, so that other tools never see shards of two saves as one model.
        for name in [*filter(_is_index, waiting), *sorted(obsolete, key=_is_index, reverse=True)]:
            if self._holds(name, old_files.get(name)):
                self._delete(name)
            elif name in new.files or name in new.info["replaces"]:
                self._set_aside(name)

    def _finish_removal(self) -> None:
        if not is_there(self._discarded):
            return
        # While a manifest is there too, the move was cut short, and nothing has been deleted.
        for name, entry in {} if is_there(self.path / self.manifest_name) else _files_of(self._discarded).items():
            if self._holds(name, entry):
                self._delete(name)
        self._discarded.unlink()

    def _holds(self, name: str, entry: Entry | None) -> bool:
        """Whether a file is the one that Paceline wrote.

        Only one that has lost its signature is read, as after a copy. No other tool writes shards, and one rank must
        not have to read those of all.
        """
        path = self.path / name
        if entry is None or self.fault(path, entry):
            return False
        return bool(local_files.is_signed(path, entry) or _SHARDS.fullmatch(path.name) or Entry.of(path) == entry)

    def _delete(self, name: str) -> None:
        (self.path / name).unlink()
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # It is not empty.
                (self.path / folder).rmdir()

    def _set_aside(self, name: str) -> None:
        path = self.path / name
        if not is_there(path):
            return
        candidates = (path.with_name(f"{path.name}.replaced-{number}") for number in count(1))
        aside = next(candidate for candidate in candidates if not is_there(candidate))
        move(path, aside)
        warn(
            f"{path} was in the way of this save, and is not a file that the last such save wrote. It is now "
            f"{aside.name}.",
            CheckpointWarning,
        )

    def _is_inside(self, path: Path) -> bool:
        if path.parent == self.path and not path.is_symlink():  # Resolving takes longer than a small checksum.
            return True
        return any(path.resolve().is_relative_to(home.resolve()) for home in (self.path, self.beside))


def _manifest_at(path: Path) -> Manifest | None:
    try:
        return Manifest.read(path)
    except CheckpointError:
        return None


def _files_of(path: Path) -> dict[str, Entry]:
    """By their paths. If a manifest is unreadable, no file is known to be Paceline's."""
    manifest = _manifest_at(path)
    return {manifest.path_of(name): entry for name, entry in manifest.files.items()} if manifest else {}


def _is_index(name: str) -> bool:
    return name.endswith(".index.json")


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))
