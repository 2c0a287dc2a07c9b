"""`resume()` and `load_state()`: which checkpoint is loaded. `apply` restores it."""

import logging

from paceline.checkpoint import apply, find, from_accelerate
from paceline.checkpoint.components.base import LoadOptions, SavedCheckpoint
from paceline.checkpoint.find import Found
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.schedule import Checkpointer
from paceline.config.options import StrPath
from paceline.core.errors import CheckpointError, ConfigurationError, ResumeError, ResumeWarning, warn
from paceline.distributed.process import Runtime
from paceline.storage import catalog
from paceline.storage.choose import checked_location
from paceline.storage.manifest import Manifest
from paceline.storage.reader import CheckpointReader

_log = logging.getLogger("paceline")


def resume(checkpointer: Checkpointer, options: LoadOptions) -> str | None:
    """`Accelerator.resume`."""
    checkpointer.wait()
    run = checkpointer.run
    world = run.engine.topology.world
    project = checkpointer.project_dir("resume()")
    project = run.engine.loop.observer.own_project() or project
    found = find.newest_intact(project, world, numbered_only=False, damaged=checkpointer.damaged)
    if found is None:
        _start_afresh(run, project)
        return None
    if found.manifest is None:
        raise ResumeError(
            f"{found.location} was written by Accelerate, and lacks the position that resume() needs. Load it once "
            "with load_state, and save."
        )
    _load(checkpointer, found, options, world)
    return found.location


def load_state(checkpointer: Checkpointer, input_dir: StrPath | None, options: LoadOptions) -> None:
    """`Accelerator.load_state`. It uses no collective unless each machine has its own copy."""
    checkpointer.wait()
    engine = checkpointer.run.engine
    ranks = engine.topology.world if checkpointer.project.save_on_each_node else None
    own_project = engine.loop.observer.own_project()
    if own_project and (saved := catalog.newest_first(own_project)):
        input_dir = saved[0]
    if input_dir is not None:
        found = find.at(checked_location("input_dir", input_dir), ranks)
    elif checkpointer.project.automatic_checkpoint_naming:
        project = checkpointer.project_dir("load_state")
        newest = find.newest_intact(project, ranks, numbered_only=True, damaged=checkpointer.damaged)
        if newest is None:
            raise CheckpointError(f"There is no checkpoint under {project}. resume() starts afresh in that case.")
        found = newest
    else:
        raise ConfigurationError("load_state needs an input_dir, or automatic_checkpoint_naming=True. Or use resume().")
    _load(checkpointer, found, options, ranks)


def _start_afresh(run: RunState, project: str) -> None:
    if (other := catalog.further_down(project)) is not None:
        warn(
            f"resume() starts afresh: it does not look as far down as {other}. Make that one's folder the project_dir.",
            ResumeWarning,
        )
    run.trackers.restore(None, 0)
    if not run.engine.loop.work:
        run.engine.loop.course.begin()
    if run.engine.topology.world.rank == 0:
        _log.info("No checkpoint under %s. Starting afresh.", project)


def _load(checkpointer: Checkpointer, found: Found, options: LoadOptions, ranks: Runtime | None) -> None:
    run = checkpointer.run
    loop = run.engine.loop
    run.engine.strategy.settle_weights()
    if found.manifest is None:
        from_accelerate.restore(run, found.location, options)
    else:
        _restore(run, found.location, found.manifest, options, ranks)
        checkpointer.note_saved()
    loop.observer.on_load()
    project = checkpointer.project
    if project.project_dir is not None:
        project.iteration, _ = catalog.next_numbered(checkpointer.project_dir("Loading"), project.iteration)
    if run.engine.topology.world.rank == 0:
        verb = "Resumed from" if options.is_resume else "Loaded"
        _log.info("%s %s at update %d, epoch %d.", verb, found.location, loop.updates, loop.epochs.epoch)


def _restore(run: RunState, location: str, manifest: Manifest, options: LoadOptions, ranks: Runtime | None) -> None:
    if manifest.info.get("series") == "trainer":
        raise ResumeError(f"{location} was saved by transformers' Trainer. Pass it to that one's train().")
    topology = run.engine.topology
    reader = CheckpointReader(location, manifest, options.weights_only, topology.world.rank)
    saved = SavedCheckpoint(reader, topology, run.engine.strategy.has_shards)
    apply.restore(run.components(), saved, options, ranks)
    run.created = max(run.created, manifest.info["created"])
    run.unclaimed = {kind: len(saved.state[kind]) for kind in ("models", "optimizers", "schedulers")}
