"""Finding the checkpoint to load: the newest that is intact on every rank.

In each function `ranks` are those that look together, or None if this rank may be loading by itself. Together, they:

1. Read the manifest, and check that all have the same save.
2. Divide the files among those that read the same copy, so that each file of each copy is checksummed once.
3. Tell each other what they found. All take the checkpoint, or all pass over it.

While the ranks agree, none gets a message from each of the others.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from paceline.core.errors import CheckpointError, DamagedCheckpointError, ResumeWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage import catalog, reader
from paceline.storage.choose import storage_for
from paceline.storage.manifest import Entry
from paceline.storage.opened import OpenCheckpoint, SupersededError

T = TypeVar("T")


class Found(NamedTuple):
    """A checkpoint that can be loaded."""

    location: str
    checkpoint: OpenCheckpoint | None
    """None if Accelerate wrote it."""


def at(location: str, ranks: Runtime | None, rank: int, damaged: set[str]) -> Found:
    """The checkpoint that the script names. `rank` is this one's, also where it looks by itself."""
    if not any(_of_all(ranks, partial(catalog.is_checkpoint, location))):
        inside = next(catalog.newest_first(location), None)
        remedy = f"Did you mean {inside}?" if inside else "Pass a directory that save_state wrote."
        raise CheckpointError(f"{catalog.why_none(location)} {remedy}")
    try:
        return _found(location, ranks, rank)
    except DamagedCheckpointError:
        damaged.add(storage_for(location).absolute(location))
        raise


def newest_intact(
    project: str, ranks: Runtime | None, rank: int, numbered_only: bool, damaged: set[str]
) -> Found | None:
    """None if there is no checkpoint at all. Those that are passed over are added to `damaged`."""
    faults = []
    for location in _candidates(project, ranks, numbered_only):
        try:
            found = _found(location, ranks, rank)
        except DamagedCheckpointError as error:
            if not any(_of_all(ranks, partial(catalog.is_checkpoint, location))):
                raise SupersededError(f"Another job has removed {location} while this one read it.") from error
            faults.append(str(error))
            damaged.add(storage_for(project).absolute(location))
            continue
        if faults:
            warn(f"{' '.join(faults)} Loading the older checkpoint {location}.", ResumeWarning)
        return found
    if faults:
        raise DamagedCheckpointError(
            f"No checkpoint under {project} is whole. {' '.join(faults)} Restore the files, or move the checkpoints "
            "away to start afresh."
        )
    return None


def _candidates(project: str, ranks: Runtime | None, numbered_only: bool) -> Iterator[str]:
    join = storage_for(project).join

    def numbered() -> Iterator[str]:
        listings = _of_all(ranks, partial(catalog.numbered, project))
        for _, name in sorted({entry for listing in listings for entry in listing.items()}, reverse=True):
            if any(_of_all(ranks, partial(catalog.is_checkpoint, join(project, name)))):
                yield join(project, name)

    seen = set()
    for location in numbered():
        seen.add(location)
        yield location
    if not seen.issuperset(numbered()):  # The ones that were there have gone, because newer ones have come.
        raise SupersededError(f"Another job has removed the checkpoints of {project} while this one read them.")
    for names in () if numbered_only else _of_all(ranks, partial(catalog.other_names, project)):
        yield from (join(project, name) for name in names)


def _found(location: str, ranks: Runtime | None, rank: int) -> Found:
    is_from_accelerate = all(_of_all(ranks, partial(catalog.is_from_accelerate, location)))
    return Found(location, None if is_from_accelerate else verified(location, ranks, rank))


def _of_all(ranks: Runtime | None, look: Callable[[], T]) -> list[T]:
    """The different things that the ranks see. If one of them cannot look, all raise."""
    own = _outcome(look)
    seen = {0: own} if ranks is None else objects.distinct(ranks, own)
    for rank, error in seen.items():
        if isinstance(error, Exception):
            raise _on_process(error, rank)
    return list(seen.values())


def share_of(files: Mapping[str, Entry], readers: Sequence[int], rank: int, parts: Mapping[str, Any]) -> list[str]:
    """The files that `rank` checks. Each reader takes its own parts, which it is about to read anyway."""
    owners = {f"{part}_{owner}.safetensors": owner for part in parts for owner in readers}
    others = sorted((name for name in files if name not in owners), key=lambda name: (-files[name].size, name))
    owners |= {name: readers[number % len(readers)] for number, name in enumerate(others)}
    return [name for name in files if owners[name] == rank]


def verified(location: str, ranks: Runtime | None, rank: int) -> OpenCheckpoint:
    """A checkpoint whose files have been checked."""
    if ranks is None or ranks.size == 1:
        checkpoint = OpenCheckpoint(location)
        checkpoint.verify(checkpoint.files, reader.needed_by(checkpoint, rank))
        return checkpoint
    opened = _outcome(lambda: OpenCheckpoint(location))
    report = (
        opened if isinstance(opened, Exception) else _outcome(lambda: (opened.manifest.info["id"], opened.copy_id()))
    )
    reports: dict[int, Any] = objects.distinct(ranks, report)
    for other, error in reports.items():
        if isinstance(error, Exception):
            hint = " Machines that share no file system need save_on_each_node=True."
            raise _on_process(error, other, hint)
    if len({save_id for save_id, _ in reports.values()}) > 1:
        _raise_faults(ranks, _outcome(partial(opened.raise_if_superseded, if_gone=True)), reports)
        raise DamagedCheckpointError(f"{location} holds different saves on different machines.")
    assert isinstance(opened, OpenCheckpoint)

    readers = [other for other in range(ranks.size) if reports.get(other, reports[0]) == report]
    own_files = share_of(opened.files, readers, rank, opened.manifest.info["parts"])
    _raise_faults(ranks, _outcome(lambda: opened.verify(own_files, reader.needed_by(opened, rank))), reports)
    return opened


def _outcome(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (CheckpointError, OSError) as error:
        return error


def _on_process(error: Exception, rank: int, hint: str = "") -> Exception:
    if isinstance(error, OSError):  # That is no reason to start afresh, or to go back to an older checkpoint.
        error = UnreadableError(f"The checkpoints could not be read ({error}). Try again when the storage answers.")
    return type(error)(f"{error} (On process {rank}.{hint})") if rank else error


class UnreadableError(CheckpointError, OSError):
    """The storage has failed, which says nothing of the checkpoints."""


def _raise_faults(ranks: Runtime, own: Exception | None, reports: Mapping[int, Any]) -> None:
    found = objects.of_those_with_one(ranks, own)
    for rank, error in found.items():
        if not isinstance(error, DamagedCheckpointError):
            raise _on_process(error, rank)
    if found:
        faults = [
            f"{error} (On process {rank}.)" if rank and rank in reports else f"{error}" for rank, error in found.items()
        ]
        raise DamagedCheckpointError(" ".join(faults))
