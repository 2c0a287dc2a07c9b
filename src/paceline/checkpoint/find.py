"""Finding the checkpoint to load: the newest that is intact on every rank.

In each function `ranks` are those that look together, or None if this rank may be loading by itself. Together, they:

1. Read the manifest, and check that all have the same save.
2. Divide the files among those that read the same copy, so that each file of each copy is checksummed once.
3. Tell each other what they found. All take the checkpoint, or all pass over it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from paceline.core.errors import CheckpointError, DamagedCheckpointError, ResumeWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage import catalog, reader, sharded_tensors
from paceline.storage.choose import storage_for
from paceline.storage.manifest import Entry, Manifest


class Found(NamedTuple):
    """A checkpoint that can be loaded."""

    location: str
    manifest: Manifest | None
    """None if Accelerate wrote it."""


def at(location: str, ranks: Runtime | None) -> Found:
    """The checkpoint that the script names."""
    if ranks is None and not catalog.is_checkpoint(location):
        inside = catalog.newest_first(location)
        remedy = f"Did you mean {inside[0]}?" if inside else "Pass a directory that save_state wrote."
        raise CheckpointError(f"{catalog.why_none(location)} {remedy}")
    return Found(location, None if catalog.is_from_accelerate(location) else verified(location, ranks))


def newest_intact(project: str, ranks: Runtime | None, numbered_only: bool, damaged: set[str]) -> Found | None:
    """None if there is no checkpoint at all. Those that are passed over are added to `damaged`."""
    storage = storage_for(project)
    names = catalog.names_newest_first(project, numbered_only)
    own = [(name, catalog.is_from_accelerate(storage.join(project, name))) for name in names]
    of_all_ranks = [own] if ranks is None else objects.exchange(ranks, own)
    faults = []
    for name, is_from_accelerate in dict.fromkeys(entry for entries in of_all_ranks for entry in entries):
        location = storage.join(project, name)
        try:
            manifest = None if is_from_accelerate else verified(location, ranks)
        except DamagedCheckpointError as error:
            faults.append(str(error))
            damaged.add(storage.absolute(location))
            continue
        if faults:
            warn(f"{' '.join(faults)} Loading the older checkpoint {location}.", ResumeWarning)
        return Found(location, manifest)
    if faults:
        raise DamagedCheckpointError(
            f"No checkpoint under {project} is whole. {' '.join(faults)} Restore the files, or move the checkpoints "
            "away to start afresh."
        )
    return None


def share_of(files: Mapping[str, Entry], readers: Sequence[int], rank: int) -> dict[str, Entry]:
    """The files that `rank` checks. Each reader takes its own shards, which it is about to read anyway."""
    owners = {f"{sharded_tensors.PART}_{owner}.safetensors": owner for owner in readers}
    others = sorted((name for name in files if name not in owners), key=lambda name: (-files[name].size, name))
    owners |= {name: readers[number % len(readers)] for number, name in enumerate(others)}
    return {name: entry for name, entry in files.items() if owners[name] == rank}


def verified(location: str, ranks: Runtime | None) -> Manifest:
    """A checkpoint's manifest, once its files have been checked."""
    if ranks is None or ranks.size == 1:
        return reader.verified_manifest(location)
    storage = storage_for(location)
    manifest = _outcome(lambda: storage.manifest(location))
    report = manifest if isinstance(manifest, Exception) else (manifest.info["id"], storage.copy_id(location))
    reports: list[Any] = objects.exchange(ranks, report)
    for rank, other in enumerate(reports):
        if isinstance(other, Exception):
            hint = f" (On process {rank}. Machines that share no file system need save_on_each_node=True.)"
            raise type(other)(f"{other}{hint if rank else ''}")
    if len({save_id for save_id, _ in reports}) > 1:
        raise DamagedCheckpointError(f"{location} holds different saves on different machines.")
    assert isinstance(manifest, Manifest)

    copies = [copy_id for _, copy_id in reports]
    readers = [rank for rank, copy_id in enumerate(copies) if copy_id == copies[ranks.rank]]
    own_files = share_of(manifest.files, readers, ranks.rank)
    _raise_faults(objects.exchange(ranks, _outcome(lambda: reader.verify(location, own_files))), copies)
    return manifest


def _outcome(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (CheckpointError, OSError) as error:
        return error


def _raise_faults(errors: Sequence[Exception | None], copies: Sequence[str]) -> None:
    found = {rank: error for rank, error in enumerate(errors) if error is not None}
    for rank, error in found.items():
        # A file that cannot be read now is no reason to go back to an older checkpoint.
        if not isinstance(error, DamagedCheckpointError):
            raise type(error)(f"{error} (On process {rank}.)")
    if found:
        faults = [
            f"{error}" if copies[rank] == copies[0] else f"{error} (On process {rank}.)"
            for rank, error in found.items()
        ]
        raise DamagedCheckpointError(" ".join(faults))
