"""Finding and numbering the checkpoints under a project's directory. This module needs no torch."""

import os
import re
from collections.abc import Iterator
from typing import Any

from paceline.core.errors import CheckpointError
from paceline.storage.base import Status
from paceline.storage.choose import storage_for

_FOLDER = "checkpoints"
_NUMBERED = re.compile(r"checkpoint_([0-9]+)")
_OWN_PART = r"(process|replica|registered)_[0-9]+\.safetensors"
_ACCELERATE_PART = r"random_states_.*\.pkl"


def is_from_accelerate(location: str) -> bool:
    """Whether Accelerate's `save_state` wrote this directory, and Paceline has not saved over it."""
    storage = storage_for(location)
    if not storage.has_file(location, _ACCELERATE_PART):
        return False
    return storage.status(location) is not Status.COMMITTED and not storage.has_file(location, _OWN_PART)


def is_checkpoint(location: str) -> bool:
    """Whether a checkpoint was committed here, intact or not by now. One that has lost its manifest counts."""
    storage = storage_for(location)
    status = storage.status(location)
    if status in (Status.COMMITTED, Status.BEING_REMOVED):
        return status is Status.COMMITTED
    return storage.has_file(location, f"{_OWN_PART}|{_ACCELERATE_PART}")


def info(checkpoint: str) -> dict[str, Any]:
    """What a checkpoint's manifest says of it, or nothing if that cannot be read."""
    try:
        return storage_for(checkpoint).open(checkpoint).manifest.info
    except CheckpointError:
        return {}  # Whoever loads it is told why.


def next_numbered(project: str, at_least: int) -> int:
    """The number of the next checkpoint with an automatic name."""
    storage = storage_for(project)
    names = reversed(numbered(project).items())
    taken = (number for number, name in names if is_checkpoint(storage.join(project, name)))
    return max(at_least, next(taken, -1) + 1)


def numbered_location(project: str, number: int) -> str:
    """Where the checkpoint with this number goes."""
    return storage_for(project).join(project, _FOLDER, f"checkpoint_{number}")


def other_names(project: str) -> list[str]:
    """Checkpoints without a number, the newest first: `project` itself, its folders and those of its `checkpoints`.

    They come after the numbered ones even if they are newer. They may hold averaged weights, or be a backup. The names
    are relative to `project`, which may differ from machine to machine.
    """
    storage = storage_for(project)
    inner = _visible_folders(storage.join(project, _FOLDER))
    names = [".", *_visible_folders(project), *(f"{_FOLDER}/{one}" for one in inner if not _NUMBERED.fullmatch(one))]
    found = [name for name in names if is_checkpoint(storage.join(project, name))]
    return sorted(found, key=lambda name: _created(storage.join(project, name)), reverse=True)


def newest_first(project: str, numbered_only: bool = False) -> Iterator[str]:
    """The locations of the numbered checkpoints, and then of the others. Each is looked at when it is asked for."""
    join = storage_for(project).join
    yield from filter(is_checkpoint, (join(project, name) for name in reversed(numbered(project).values())))
    yield from () if numbered_only else (join(project, name) for name in other_names(project))


def at_or_under(location: str) -> list[str]:
    """The checkpoint at a location, or else those of the project there, the newest first. There must be one."""
    found = [location] if is_checkpoint(location) else list(newest_first(location))
    if not found:
        raise CheckpointError(why_none(location))
    return found


def why_none(location: str) -> str:
    """A sentence for a location that was expected to hold a checkpoint."""
    return f"{location} {'holds no checkpoint' if storage_for(location).exists(location) else 'does not exist'}."


def further_down(project: str) -> str | None:
    """A checkpoint just below the places that `newest_first` looks in."""
    storage = storage_for(project)
    level = [project]
    for depth in (1, 2, 3):
        level = [storage.join(parent, name) for parent in level for name in _visible_folders(parent)]
        for location in level if depth > 1 else ():
            if storage.status(location) is Status.COMMITTED:
                return location
    return None


def numbered(project: str) -> dict[int, str]:
    """The names of the numbered folders below `project`, in order. Not each need be a checkpoint."""
    storage = storage_for(project)
    matches = map(_NUMBERED.fullmatch, storage.folders(storage.join(project, _FOLDER)))
    found = {int(match[1]): f"{_FOLDER}/{match[0]}" for match in matches if match}
    return dict(sorted(found.items()))


def _visible_folders(location: str) -> list[str]:
    storage = storage_for(location)
    names = [name for name in storage.folders(location) if not name.startswith((".paceline", "paceline-save-"))]
    return [name for name in names if not _is_closed(storage.join(location, name))]


def _is_closed(location: str) -> bool:
    """A project may hold others' folders, such as `lost+found`."""
    return os.path.isdir(location) and not os.access(location, os.R_OK | os.X_OK)


def _created(checkpoint: str) -> int:
    created = info(checkpoint).get("created")
    return created if isinstance(created, int) else storage_for(checkpoint).modified(checkpoint)
