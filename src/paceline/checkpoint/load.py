"""`resume()` and `load_state()`: which checkpoint is loaded. `apply` restores it."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from paceline.checkpoint import apply, find, from_accelerate
from paceline.checkpoint.components.base import PARTS, LoadOptions, SavedCheckpoint
from paceline.checkpoint.find import Found
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.schedule import Checkpointer
from paceline.config import environment
from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import CheckpointError, ConfigurationError, ResumeError, ResumeWarning, warn
from paceline.distributed import watchdog
from paceline.distributed.process import Runtime, first_to_say
from paceline.storage import catalog
from paceline.storage.choose import checked_location
from paceline.storage.coordination import LOOKS_IN_A_SECOND
from paceline.storage.opened import OpenCheckpoint, SupersededError
from paceline.storage.reader import CheckpointReader

_log = logging.getLogger("paceline")
_ATTEMPTS = 100


def resume_options(
    parts: Iterable[str] | None, hyperparameters: str, skip_batches: int, restart_epoch: bool, weights_only: bool
) -> LoadOptions:
    """The checked arguments of `resume()`."""
    names = [parts] if isinstance(parts, str) else parts
    chosen = None if names is None else frozenset(checks.choice("parts", name, PARTS) for name in names)
    if chosen is not None and not chosen:
        raise ConfigurationError(f"parts is empty. Name some of {', '.join(PARTS)}, or leave it out.")
    options = LoadOptions(
        seek=True,
        is_resume=True,
        restart_epoch=restart_epoch,
        weights_only=weights_only,
        parts=None if chosen == frozenset(PARTS) else chosen,
        uses_scripts_hyperparameters=checks.choice("hyperparameters", hyperparameters, ("saved", "script")) == "script",
        skip_batches=checks.integer("skip_batches", skip_batches, 0),
    )
    if options.skip_batches and not options.restores("loaders"):
        raise ConfigurationError("skip_batches goes on from the loaders' saved place. Add 'loaders' to parts.")
    return options


def resume(checkpointer: Checkpointer, path: StrPath | None, options: LoadOptions) -> str | None:
    """`Accelerator.resume`."""
    checkpointer.wait()
    run = checkpointer.run
    world = run.engine.topology.world
    own_project = run.engine.loop.observer.own_project()
    named = None if path is None else checked_location("path", path)
    project = own_project or ("" if named else checkpointer.project_dir("resume()"))
    if own_project and next(catalog.newest_first(own_project), None):  # A rehearsal goes on from its own save.
        named = None
        options = LoadOptions(True, True, options.restart_epoch, options.weights_only) if path else options

    def look() -> Found | None:
        if named:
            found: Found | None = find.at(named, world, world.rank, checkpointer.damaged)
        else:
            found = find.newest_intact(project, world, world.rank, numbered_only=False, damaged=checkpointer.damaged)
        if found is not None and found.checkpoint is None:
            raise ResumeError(
                f"{found.location} was written by Accelerate, and lacks the position that resume() needs. Load it once "
                "with load_state, and save."
            )
        return found

    location = _load_what_is_found(checkpointer, look, options, world)
    if location is None and (other := catalog.further_down(project)) is not None:
        warn(
            f"resume() starts afresh: it does not look as far down as {other}. Make that one's folder the project_dir.",
            ResumeWarning,
        )
    if location is None or not options.restores("loaders"):
        _start_afresh(run)
    if location is None and world.rank == 0:
        _log.info("No checkpoint under %s. Starting afresh.", project)
    return location


def load_state(checkpointer: Checkpointer, input_dir: StrPath | None, options: LoadOptions) -> None:
    """`Accelerator.load_state`. It needs the other ranks only if each machine has its own copy.

    Those of a sharded run share the checksums if they all come in time.
    """
    checkpointer.wait()
    engine = checkpointer.run.engine
    world = engine.topology.world
    own_project = engine.loop.observer.own_project()
    input_dir = (own_project and next(catalog.newest_first(own_project), None)) or input_dir
    if input_dir is None and not checkpointer.project.automatic_checkpoint_naming:
        raise ConfigurationError("load_state needs an input_dir, or automatic_checkpoint_naming=True. Or use resume().")
    are_together = checkpointer.project.save_on_each_node or (engine.strategy.has_shards and _all_come(world))
    ranks = world if are_together else None

    def look() -> Found:
        if input_dir is not None:
            return find.at(checked_location("input_dir", input_dir), ranks, world.rank, checkpointer.damaged)
        project = checkpointer.project_dir("load_state")
        newest = find.newest_intact(project, ranks, world.rank, numbered_only=True, damaged=checkpointer.damaged)
        if newest is None:
            raise CheckpointError(f"There is no checkpoint under {project}. resume() starts afresh in that case.")
        return newest

    _load_what_is_found(checkpointer, look, options, ranks)


def _all_come(world: Runtime) -> bool:
    """Whether all ranks are in `load_state` at once, and so can share the checksums. All get the same answer."""
    store = world.store("load")
    number = store.add(f"loads/{world.rank}", 1)
    verdict = f"together/{number}"
    if store.add(f"here/{number}", 1) == world.size:
        first_to_say(store, verdict, "yes")
    deadline = time.monotonic() + environment.number(environment.SAVE_WAIT, 10) + world.size / 100
    with watchdog.waiting():
        while not store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(max(0.005, world.size / LOOKS_IN_A_SECOND))
    return first_to_say(store, verdict, "no") == "yes"


def _start_afresh(run: RunState) -> None:
    run.trackers.restore(None, 0)
    if not run.engine.loop.work:
        run.engine.loop.course.begin()


def _load_what_is_found(
    checkpointer: Checkpointer, look: Callable[[], Found | None], options: LoadOptions, ranks: Runtime | None
) -> str | None:
    """Beside a job that is saving, what has been found may be gone before it is read. Nothing has changed by then."""

    def attempt() -> str | None:
        if (found := look()) is None:
            return None
        _load(checkpointer, found, options, ranks)
        return found.location

    for _ in range(_ATTEMPTS):
        with suppress(SupersededError):
            return attempt()
    return attempt()


def _load(checkpointer: Checkpointer, found: Found, options: LoadOptions, ranks: Runtime | None) -> None:
    run = checkpointer.run
    loop = run.engine.loop
    run.engine.strategy.settle_weights()
    if found.checkpoint is None:
        from_accelerate.restore(run, found.location, options)
        checkpointer.note_changed()
    else:
        with found.checkpoint:
            _restore(run, found.checkpoint, options, ranks)
        checkpointer.note_changed()
        if options.restores("loaders"):
            checkpointer.note_loaded(found.location, found.checkpoint.manifest.info, is_as_saved=options.is_plain)
    loop.observer.on_load()
    project = checkpointer.project
    if project.project_dir is not None:
        project.iteration = catalog.next_numbered(checkpointer.project_dir("Loading"), project.iteration)
    if run.engine.topology.world.rank == 0:
        verb = "Resumed from" if options.is_resume else "Loaded"
        _log.info("%s %s at update %d, epoch %d.", verb, found.location, loop.updates, loop.epochs.epoch)


def _restore(run: RunState, checkpoint: OpenCheckpoint, options: LoadOptions, ranks: Runtime | None) -> None:
    info = checkpoint.manifest.info
    if info.get("series") == "trainer":
        raise ResumeError(f"{checkpoint.location} was saved by transformers' Trainer. Pass it to that one's train().")
    topology = run.engine.topology
    reader = CheckpointReader(checkpoint, options.weights_only, topology.world.rank)
    saved = apply.on_all_or_none(ranks, lambda: SavedCheckpoint(reader, topology, run.engine.strategy.has_shards))
    apply.restore(run.components(options), saved, options, ranks, checkpoint.confirm)
    run.created = max(run.created, info["created"])
    if options.parts is None:
        run.unclaimed = {kind: len(saved.state[kind]) for kind in ("models", "optimizers", "schedulers")}
