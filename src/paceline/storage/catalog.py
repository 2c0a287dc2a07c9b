"""Finding, numbering and rotating the checkpoints under a project's directory. This module needs no torch."""

import re
from collections.abc import Collection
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
        return storage_for(checkpoint).manifest(checkpoint).info
    except CheckpointError:
        return {}  # Whoever loads it is told why.


def next_numbered(project: str, at_least: int) -> tuple[int, str]:
    """The number and the location of the next checkpoint with an automatic name."""
    storage = storage_for(project)
    taken = [number for number, name in _numbered(project).items() if is_checkpoint(storage.join(project, name))]
    number = max(at_least, max(taken, default=-1) + 1)
    return number, storage.join(project, _FOLDER, f"checkpoint_{number}")


def names_newest_first(project: str, numbered_only: bool = False) -> list[str]:
    """The numbered checkpoints, then any others in `project` itself, in its folders and in its `checkpoints` folder.

    The others come last even if they are newer. They may hold averaged weights, or be a backup. The names are relative
    to `project`, which may differ from machine to machine.
    """
    storage = storage_for(project)
    numbered = [name for name in reversed(_numbered(project).values()) if is_checkpoint(storage.join(project, name))]
    if numbered_only:
        return numbered
    candidates = [".", *_visible_folders(project)]
    candidates += [f"{_FOLDER}/{name}" for name in _visible_folders(storage.join(project, _FOLDER))]
    others = [name for name in candidates if name not in numbered and is_checkpoint(storage.join(project, name))]
    return numbered + sorted(others, key=lambda name: _created(storage.join(project, name)), reverse=True)


def newest_first(project: str, numbered_only: bool = False) -> list[str]:
    """The locations of `names_newest_first`."""
    return [storage_for(project).join(project, name) for name in names_newest_first(project, numbered_only)]


def at_or_under(location: str) -> list[str]:
    """The checkpoint at a location, or else those of the project there, the newest first. There must be one."""
    found = [location] if is_checkpoint(location) else newest_first(location)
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


def rotate(project: str, newest: str, series: str, keep: int | None, damaged: Collection[str]) -> None:
    """Clear what killed saves left before `newest`, and remove all but `keep` checkpoints of its series."""
    storage = storage_for(project)
    older = []
    for name in _numbered(project).values():
        location = storage.join(project, name)
        if location == newest:
            break
        if storage.status(location) is not Status.UNTOUCHED and not is_checkpoint(location):
            storage.remove(location)
        elif keep is not None and info(location).get("series") == series:
            older.append(location)
        elif info(location):
            storage.clear_leftovers(location)
    older.sort(key=lambda location: location not in damaged)
    surplus = len(older) + 1 - (keep or 0)
    for location in older[: max(surplus, 0)]:
        storage.remove(location)


def _numbered(project: str) -> dict[int, str]:
    storage = storage_for(project)
    matches = map(_NUMBERED.fullmatch, storage.folders(storage.join(project, _FOLDER)))
    found = {int(match[1]): f"{_FOLDER}/{match[0]}" for match in matches if match}
    return dict(sorted(found.items()))


def _visible_folders(location: str) -> list[str]:
    return [name for name in storage_for(location).folders(location) if not name.startswith(".paceline")]


def _created(checkpoint: str) -> int:
    created = info(checkpoint).get("created")
    return created if isinstance(created, int) else storage_for(checkpoint).modified(checkpoint)
