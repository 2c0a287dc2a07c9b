"""Choosing the checkpoint to load: the newest that is whole on every rank."""

from pathlib import Path

from paceline.core.errors import CheckpointError, DamagedCheckpointError, ResumeWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage import catalog
from paceline.storage.local import Store
from paceline.storage.manifest import Manifest


def verified(runtime: Runtime, directory: Path, together: bool) -> Manifest:
    """Check every file. `together` also checks, among the ranks, that they see the same checkpoint."""
    if not together or runtime.size == 1:
        return Store(directory).verified()
    outcome: Manifest | Exception
    try:
        # One reader on each machine is enough.
        outcome = Store(directory).verified() if runtime.local_rank == 0 else Store(directory).manifest()
    except (CheckpointError, OSError) as error:
        outcome = error
    reports = objects.exchange(runtime, outcome.info["id"] if isinstance(outcome, Manifest) else outcome)
    for rank, report in enumerate(reports):
        if isinstance(report, Exception):
            hint = (
                f" (On process {rank}. Machines that share no file system need save_on_each_node=True.)" if rank else ""
            )
            raise type(report)(f"{report}{hint}")
    if len(set(reports)) > 1:
        raise DamagedCheckpointError(f"{directory} holds different saves on different machines.")
    assert isinstance(outcome, Manifest)
    return outcome


def newest_whole(
    runtime: Runtime, project: Path, numbered_only: bool, together: bool, damaged: set[Path]
) -> tuple[Path, Manifest | None] | None:
    """None if there is no checkpoint at all. A directory that Accelerate wrote comes without a manifest."""
    own = [
        (it.relative_to(project), catalog.is_from_accelerate(it)) for it in catalog.newest_first(project, numbered_only)
    ]
    lists = objects.exchange(runtime, own) if together else [own]
    faults = []
    for name, foreign in dict.fromkeys(entry for entries in lists for entry in entries):
        directory = project / name
        try:
            manifest = None if foreign else verified(runtime, directory, together)
        except DamagedCheckpointError as error:
            faults.append(str(error))
            damaged.add(directory.absolute())
            continue
        if faults:
            warn(f"{' '.join(faults)} Loading the older checkpoint {directory}.", ResumeWarning)
        return directory, manifest
    if faults:
        raise DamagedCheckpointError(
            f"No checkpoint under {project} is whole. {' '.join(faults)} Restore the files, or move the checkpoints "
            "away to start afresh."
        )
    return None
