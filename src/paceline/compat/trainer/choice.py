"""Which checkpoint a call of `Trainer.train` resumes from."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from paceline.checkpoint import apply, find, from_accelerate
from paceline.compat.trainer import folders
from paceline.compat.trainer.mirror import Mirror, fetch
from paceline.config import environment
from paceline.core.errors import CheckpointError, DamagedCheckpointError, ResumeWarning, warn
from paceline.core.files import is_url
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage import catalog
from paceline.storage.base import Status
from paceline.storage.choose import checked_location, storage_for
from paceline.storage.manifest import MANIFEST
from paceline.storage.opened import OpenCheckpoint


class Chosen(NamedTuple):
    """An intact checkpoint."""

    folder: Path | None
    """None if the survivors of a failure saved it, in Paceline's own format."""
    checkpoint: OpenCheckpoint | None
    """None if a stock `Trainer` wrote it."""


_calls: Counter[Path] = Counter()


def count_call(run: Path) -> int:
    """Number a call of `train` among those that this process has made for the folder, with whichever trainer."""
    _calls[run.absolute()] += 1
    return _calls[run.absolute()]


def job_facts(call: int) -> dict[str, Any]:
    """For the manifest: what tells a restarted job its own checkpoints."""
    return {"call": call, "slurm_job": environment.text("SLURM_JOB_ID")}


def choose(asked: Any, run: Path, world: Runtime, writes: bool, call: int, mirror: Mirror | None) -> Chosen | None:
    """`asked` is `resume_from_checkpoint`. A rank that `writes` also tidies the folder. Every rank calls this."""
    if writes:
        _tidy(run)
    restarts = environment.number("TORCHELASTIC_RESTART_COUNT", 0) + environment.number("SLURM_RESTART_COUNT", 0)
    reports = objects.exchange(world, (restarts, environment.number(environment.LAUNCHED_AT, 0)))
    is_restart = any(count for count, _ in reports)
    asked = _downloaded(asked, run, world, mirror if asked is True or is_restart else None)
    candidates = folders.newest_first(run) if world.rank == 0 else []
    since = min(launched for _, launched in reports)

    def is_wanted(location: str | Path) -> bool:
        return asked is True or (is_restart and _is_this_jobs(str(location), since, call))

    candidates = list(filter(is_wanted, candidates))
    if rescued := _rescued(mirror.location if mirror else str(run), world, candidates, is_wanted):
        return rescued
    if candidates := objects.share(world, candidates):
        return _newest_intact(candidates, world, writes)
    return _as_asked(asked, run, world, is_restart)


def _as_asked(asked: Any, run: Path, world: Runtime, is_restart: bool) -> Chosen | None:
    if isinstance(asked, str | os.PathLike):
        return _named(Path(asked), world)
    if asked and not is_restart:
        raise ValueError(f"No valid checkpoint found in output directory ({run})")  # Scripts match `Trainer`'s words.
    return None


def _rescued(run: str, world: Runtime, candidates: list[Path], is_wanted: Callable[[str], bool]) -> Chosen | None:
    """The save of a failure, if it is later than the ordinary `candidates`, which only the main rank has."""
    newest = catalog.info(str(candidates[0])) if candidates else {}
    location = (
        next(catalog.newest_first(folders.failure_project(run), numbered_only=True), None) if world.rank == 0 else None
    )
    info = catalog.info(location) if location else {}
    is_later = bool(info) and all(info[key] > newest.get(key, 0) for key in ("updates", "created"))
    if not (location := objects.share(world, location if is_later and is_wanted(str(location)) else None)):
        return None
    try:
        return Chosen(None, find.verified(location, world, world.rank))
    except DamagedCheckpointError as error:
        warn(f"{error} Going back to the last ordinary checkpoint.", ResumeWarning)
        return None


def _tidy(run: Path) -> None:
    if run.exists():
        with suppress(CheckpointError):  # A save here is another job's, and this one will be refused if it saves too.
            claim = storage_for(str(run)).claim(str(run), is_project=True)
            folders.clear_leftovers(run)
            claim.release()


def _downloaded(asked: Any, run: Path, world: Runtime, mirror: Mirror | None) -> Any:
    """Get the checkpoint at a URL that is `asked` for, and the mirror's newest. Returns `asked`, as a local folder."""
    if is_url(asked):
        location = checked_location("resume_from_checkpoint", asked)
        above = Mirror(storage_for(location).above(location, 1))
        _on_each_machine(world, lambda: above.fetch_best(fetch(location, run)))
        asked = run / Path(location).name
    if mirror is not None:
        _on_each_machine(world, lambda: mirror.fetch_newest(run))
    return asked


def _on_each_machine(world: Runtime, download: Callable[[], None]) -> None:
    """The main rank goes first, so that machines which share its folder find the work done."""
    for is_turn in (world.rank == 0, world.rank > 0 and world.local_rank == 0):
        apply.on_all_or_none(world, download if is_turn else lambda: None)


def _named(folder: Path, world: Runtime) -> Chosen:
    apply.on_all_or_none(world, partial(from_accelerate.refuse_deepspeeds, folder))
    if not ((folder / MANIFEST).exists() or (folder / folders.STATE_FILE).exists()):
        return Chosen(folder, None)  # `Trainer` says what it lacks.
    try:
        return Chosen(folder, folders.verified(folder, world))
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(f"{error} {_IF_EDITED}") from None


_IF_EDITED = "If you have edited a checkpoint on purpose, delete its paceline.json and its folder paceline."


def _newest_intact(candidates: list[Path], world: Runtime, writes: bool) -> Chosen:
    faults: dict[Path, str] = {}
    for folder in candidates:
        apply.on_all_or_none(world, partial(from_accelerate.refuse_deepspeeds, folder))
        try:
            checkpoint = folders.verified(folder, world)
        except DamagedCheckpointError as error:
            faults[folder] = str(error)
            continue
        if faults:
            warn(
                f"{' '.join(faults.values())} Loading the older checkpoint {folder}, and renaming the others to "
                "damaged-checkpoint-N.",
                ResumeWarning,
            )
            objects.barrier(world)
            for damaged in faults if writes else ():
                folders.set_aside(damaged)
        return Chosen(folder, checkpoint)
    raise DamagedCheckpointError(
        f"No checkpoint under {candidates[0].parent} is whole. {' '.join(faults.values())} Restore the files, or move "
        f"the checkpoints away to start afresh. {_IF_EDITED}"
    )


def _is_this_jobs(location: str, since: int, call: int) -> bool:
    """An earlier experiment may have left checkpoints in the same folder."""
    storage = storage_for(location)
    if storage.status(location) is not Status.COMMITTED:
        return False
    try:
        info = storage.open(location).manifest.info
    except DamagedCheckpointError:
        return True  # It is then passed over, with a warning.
    is_requeued = environment.number("SLURM_RESTART_COUNT", 0) > 0
    is_recent = info["slurm_job"] == environment.text("SLURM_JOB_ID") if is_requeued else info["created"] >= since
    return bool(is_recent and info["call"] == call)
