"""Finding, numbering and rotating the checkpoints under a project's directory. This module does not import torch."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from paceline.core.errors import CheckpointError
from paceline.storage.local import MANIFEST, Store

_NUMBERED = re.compile(r"checkpoint_([0-9]+)")
_PART = re.compile(r"(process|replica|registered)_[0-9]+\.safetensors")


def is_from_accelerate(directory: Path) -> bool:
    return any(directory.glob("random_states_*.pkl")) and not Store(directory).exists() and not _has_parts(directory)


def is_checkpoint(directory: Path) -> bool:
    """Whether a checkpoint was committed here, whole or not by now."""
    store = Store(directory)
    return store.exists() or (not store.is_being_removed() and (_has_parts(directory) or is_from_accelerate(directory)))


def numbered(project: Path) -> dict[int, Path]:
    found = {
        int(match[1]): path for path in _folders(project / "checkpoints") if (match := _NUMBERED.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def next_numbered(project: Path, at_least: int) -> tuple[int, Path]:
    number = max([at_least, *(number + 1 for number, path in numbered(project).items() if is_checkpoint(path))])
    return number, project / "checkpoints" / f"checkpoint_{number}"


def newest_first(project: Path, numbered_only: bool = False) -> list[Path]:
    """The numbered checkpoints, then any others in `project` itself, in its folders and in its `checkpoints` folder.

    The others come last even if they are newer. They may hold averaged weights, or be a backup.
    """
    in_order = [path for path in reversed(numbered(project).values()) if is_checkpoint(path)]
    others = [] if numbered_only else [project, *_folders(project), *_folders(project / "checkpoints")]
    others = [it for it in others if it not in in_order and not it.name.startswith(".paceline") and is_checkpoint(it)]
    return in_order + sorted(others, key=_created, reverse=True)


def further_down(project: Path) -> Path | None:
    """A checkpoint just below the places that `newest_first` looks in."""
    return next((path.parent for depth in ("*/*", "*/*/*") for path in project.glob(f"{depth}/{MANIFEST}")), None)


def rotate(newest: Path, series: str, keep: int | None, damaged: Collection[Path]) -> None:
    """Clear what killed saves left beside `newest`, and remove all but `keep` checkpoints of its series."""
    older = []
    for path in numbered(newest.parent.parent).values():
        store = Store(path)
        if path == newest:
            break
        if store.is_leftover() and not is_checkpoint(path):
            store.remove()
        elif keep is not None and _info(store).get("series") == series:
            older.append(path)
        elif store.exists() and _info(store):
            store.clear_leftovers()
    older.sort(key=lambda path: path not in damaged)
    for path in older[: max(len(older) + 1 - (keep or 0), 0)]:
        Store(path).remove()


def info(directory: Path) -> dict[str, object]:
    """What a checkpoint's manifest says of it, or nothing if that cannot be read."""
    return _info(Store(directory))


def _has_parts(directory: Path) -> bool:
    return any(_PART.fullmatch(path.name) for path in directory.glob("*.safetensors"))


def _folders(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*") if path.is_dir() and os.access(path, os.X_OK))


def _info(store: Store) -> dict[str, object]:
    try:
        return store.manifest().info
    except CheckpointError:
        return {}  # Whoever loads it is told why.


def _created(directory: Path) -> int:
    created = _info(Store(directory)).get("created")
    return created if isinstance(created, int) else directory.stat().st_mtime_ns
