"""A `Trainer`'s checkpoint folders. Other tools take any `checkpoint-N` for whole, so one appears by a single rename.

| In the run's folder | Holds |
|---|---|
| `checkpoint-N` | `Trainer`'s files, the manifest, and Paceline's parts in `paceline/` |
| `.paceline-staging/checkpoint-N` | A save that is being written |
| `.paceline-replaced/checkpoint-N` | An earlier save of that step, between the two renames that replace it |
| `.paceline-discarded` | Folders that are being deleted |
| `paceline-failure` | A project with the one checkpoint that the survivors of a failure have saved |
| `damaged-checkpoint-N` | One that a resume has passed over |
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from paceline.checkpoint import find
from paceline.core.errors import CheckpointError, DamagedCheckpointError
from paceline.core.system import sync
from paceline.distributed.process import Runtime
from paceline.storage import catalog, local_files, tensor_files
from paceline.storage.base import Draft
from paceline.storage.choose import storage_for
from paceline.storage.local_files import seal, sync_folder
from paceline.storage.manifest import MANIFEST, Entry, Manifest
from paceline.storage.opened import OpenCheckpoint
from paceline.storage.reader import CheckpointReader

STATE_FILE = "trainer_state.json"
_PARTS = "paceline"
_STAGING = ".paceline-staging"
_REPLACED = ".paceline-replaced"
_DISCARDED = ".paceline-discarded"


class FolderDraft(Draft):
    """A save to `folder`. `write_files` writes those of `Trainer`'s that were put off."""

    def __init__(self, folder: Path, write_files: Callable[[], None]) -> None:
        self._folder = folder
        self._write_files = write_files
        self.staging = folder.parent / _STAGING / folder.name

    def reserve(self) -> None:
        pass

    def open(self) -> None:
        (self.staging / _PARTS).mkdir(parents=True, exist_ok=True)
        self._write_files()

    def put(self, file: str, tensors: Mapping[str, Any]) -> Entry:
        return tensor_files.write_tensors(dict(tensors), self.staging / _PARTS / file)

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> Entry:
        return local_files.write(self.staging / _PARTS / file, chunks)

    def local_folder(self) -> Path:
        return self.staging

    def set_marker(self, is_set: bool) -> None:
        if is_set:
            (self.staging / ".main").touch()
        else:
            (self.staging / ".main").unlink()

    def has_marker(self) -> bool:
        return (self.staging / ".main").exists()

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        known = {f"{_PARTS}/{name}": entry for name, entry in written.items()}
        files = {name: known.get(name) or seal(path) for name, path in _files_in(self.staging).items()}
        _write_manifest(self.staging, Manifest(files, info))
        for path in (*filter(Path.is_dir, self.staging.rglob("*")), self.staging):
            sync_folder(path)
        replaced = self._folder.parent / _REPLACED / self._folder.name
        if self._folder.exists():
            self._keep_others_files()
            replaced.parent.mkdir(exist_ok=True)
            _move(self._folder, replaced)
        _move(self.staging, self._folder)
        sync_folder(self._folder.parent)
        clear_leftovers(self._folder.parent)

    def abort(self) -> None:
        shutil.rmtree(self.staging.parent, ignore_errors=True)

    def _keep_others_files(self) -> None:
        """As when `Trainer` writes into a folder that exists. Those of an earlier save go."""
        earlier = Manifest.read(self._folder / MANIFEST).files if _is_readable(self._folder) else {}
        for name, path in _files_in(self._folder).items():
            if name not in earlier and not (self.staging / name).exists():
                (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, self.staging / name)


def clear_leftovers(run: Path) -> None:
    """Finish or undo what killed saves have left. One rank of each file system calls this."""
    for replaced in (run / _REPLACED).glob("*"):
        if not (run / replaced.name).exists():
            _move(replaced, run / replaced.name)
    for name in (_STAGING, _REPLACED, _DISCARDED):
        shutil.rmtree(run / name, ignore_errors=True)


def by_step(names: Iterable[str]) -> list[str]:
    """Those names that are a checkpoint's, the latest step first."""
    checkpoints = [name for name in names if re.fullmatch("checkpoint-[0-9]+", name)]
    return sorted(checkpoints, key=lambda name: int(name.partition("-")[2]), reverse=True)


def newest_first(run: Path) -> list[Path]:
    """The checkpoint folders, by their steps."""
    return [run / name for name in by_step(local_files.names_in(run)) if (run / name).is_dir()]


def verified(folder: Path, ranks: Runtime) -> OpenCheckpoint | None:
    """Raise `DamagedCheckpointError` unless a checkpoint is intact. None for a stock `Trainer`'s, which has no sums."""
    if (folder / MANIFEST).exists() or (folder / _PARTS).exists():
        return find.verified(str(folder), ranks, ranks.rank)
    try:
        json.loads((folder / STATE_FILE).read_bytes())  # `Trainer` writes it last.
    except (FileNotFoundError, ValueError) as error:
        raise DamagedCheckpointError(f"{folder / STATE_FILE} is missing or cut, so that save did not end.") from error
    return None


def reader(checkpoint: OpenCheckpoint, rank: int) -> CheckpointReader:
    """For Paceline's parts."""
    with checkpoint:  # Lets go of `Trainer`'s large files.
        return CheckpointReader(checkpoint, weights_only=True, rank=rank, folder=f"{_PARTS}/")


def failure_project(run: str) -> str:
    """Where the survivors of a failure save, in the run's folder or bucket."""
    storage = storage_for(run)
    return storage.absolute(storage.join(run, "paceline-failure"))


def remove_failure_saves(run: str) -> None:
    """They are of no more use."""
    project = failure_project(run)
    storage = storage_for(project)
    for name in catalog.numbered(project).values():
        storage.remove(storage.join(project, name))
    for folder in (Path(project, "checkpoints"), Path(project)):
        with suppress(OSError):  # It is in a bucket, or holds something else.
            folder.rmdir()


def stock_ranks(folder: Path) -> int | None:
    """How many ranks a stock `Trainer`'s checkpoint was saved on, if that shows."""
    numbers = [int(path.stem.rpartition("_")[2]) for path in folder.glob("rng_state_[0-9]*.pth")]
    return max(numbers) + 1 if numbers else 1 if (folder / "rng_state.pth").exists() else None


def set_aside(folder: Path) -> None:
    """Rename a damaged checkpoint, so that no tool takes it for the newest."""
    names = (f"damaged-{folder.name}" + (f"-{number}" if number else "") for number in count())
    if folder.exists():
        _move(folder, next(path for name in names if not (path := folder.with_name(name)).exists()))


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Delete the oldest checkpoints beyond `save_total_limit`, but never the newest or the best."""
    if not limit or limit < 0:
        return
    kept = {newest.name, *([Path(best).name] if best and Path(best).exists() else [])}
    others = [folder for folder in newest_first(newest.parent) if folder.name not in kept]
    others.sort(key=lambda folder: folder.stat().st_mtime_ns, reverse=True)
    discarded = newest.parent / _DISCARDED
    for folder in others[max(limit - len(kept), 0) :]:
        discarded.mkdir(exist_ok=True)
        _move(folder, discarded / folder.name)
    shutil.rmtree(discarded, ignore_errors=True)


def stamps(folder: Path) -> dict[str, tuple[int, int]]:
    """Each file's size and time, by which `accept_changes` finds what has changed."""
    return {name: (path.stat().st_size, path.stat().st_mtime_ns) for name, path in _files_in(folder).items()}


def accept_changes(folder: Path, before: Mapping[str, tuple[int, int]]) -> None:
    """Bring the manifest up to date with what a callback has added, changed or deleted."""
    now = stamps(folder)
    if now == before or not _is_readable(folder):
        return
    old = Manifest.read(folder / MANIFEST)
    unchanged = {name: entry for name, entry in old.files.items() if name in now and now[name] == before.get(name)}
    changed = {name: seal(folder / name) for name in now if now[name] != before.get(name)}
    _write_manifest(folder, Manifest(unchanged | changed, old.info))


def _move(source: Path, target: Path) -> None:
    """File by file, a folder counts as damaged from its first one until its manifest has come."""
    local_files.move_folder(source, target, order=lambda path: (path.parts[0] != _PARTS, path.name == MANIFEST))


def _files_in(folder: Path) -> dict[str, Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path for path in paths if path != folder / MANIFEST}


def _is_readable(folder: Path) -> bool:
    try:
        Manifest.read(folder / MANIFEST)
    except CheckpointError:
        return False
    return True


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    draft = folder / f".{MANIFEST}.draft"
    draft.write_text(manifest.text(), "utf-8")
    sync(draft)
    local_files.move(draft, folder / MANIFEST)
