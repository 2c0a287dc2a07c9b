"""Putting a verified checkpoint into a run. Everything is read and checked before anything changes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.checkpoint import fit, reshard, save
from paceline.checkpoint.save import Run
from paceline.core import rng
from paceline.core.errors import ResumeError, ResumeWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data.registry import LoadersRestore
from paceline.data.state import RESTART
from paceline.storage.manifest import Manifest
from paceline.storage.reader import Reader
from paceline.storage.writer import ALONE
from paceline.training import rank_state, wrappers


@dataclass(frozen=True, slots=True)
class Request:
    seek: bool
    everything: bool
    """The run must have all the objects that were saved. A script that only evaluates has no optimizer."""
    restart_epoch: bool
    weights_only: bool
    strict: bool = True


def restore(run: Run, directory: Path, manifest: Manifest, request: Request) -> None:
    engine, runtime, grid = run.engine, run.runtime, run.engine.sharding.grid
    reader, fitter = Reader(directory, manifest, request.weights_only, runtime.rank), reshard.Resharder()
    state, files = reader.part("state"), manifest.info["parts"]
    saved_grid = manifest.info.get("grid", [manifest.info["processes"], 1, 1])
    alone, resized = None in files["process"], saved_grid != grid.grid
    in_shards = bool(engine.sharding.models) or manifest.version > 1
    loop = _checked_loop(run, state["loop"], saved_grid, alone, request)
    registered = reader.of_rank("registered", runtime.rank)
    fit.check_registered([name.partition(".")[2] for name in registered], run.registered)
    for kind in ("optimizers", "schedulers"):
        fit.check_count(kind, len(state[kind]), len(getattr(engine, kind)), not request.everything)
    optimizers = [reader.part(save.optimizer_part(at), copy=not in_shards) for at in range(len(engine.optimizers))]
    for number, (optimizer, saved) in enumerate(zip(engine.optimizers, optimizers, strict=True)):
        fit.check_optimizer(number, optimizer.optimizer, saved, state["optimizers"][number])
    for number, (scheduler, saved) in enumerate(zip(engine.schedulers, state["schedulers"], strict=False)):
        fit.check_kind(f"Scheduler {number}", saved["kind"], scheduler.scheduler)
    if resized or alone:
        processes = {rank: reader.part("process", file) for rank, file in enumerate(files["process"]) if file}
    else:
        processes = {rank: reader.of_rank("process", rank) for rank in {0, runtime.rank}}
    # Of the ranks that shared a batch, one speaks for all.
    processes = {
        rank // saved_grid[2]: it for rank, it in sorted(processes.items(), key=lambda it: it[0] == runtime.rank)
    }
    by_rank = [processes[at]["loaders"] if at in processes else None for at in range(saved_grid[0] * saved_grid[1])]
    loaders = run.loaders.plan_restore(by_rank, request.seek, request.restart_epoch)
    for text in loaders.warnings:
        warn(text, ResumeWarning)
    own_replica = reader.of_rank("replica", 0 if resized else runtime.rank)
    weights = [reader.weights(described) for described in state["models"]]
    targets = list(engine.models)
    if run.load_hooks:
        with reader.store.whole(manifest) as folder:
            for hook in list(run.load_hooks.values()):
                hook(targets, str(folder))
    fit.check_count("models", len(weights), len(targets), not request.everything or bool(run.load_hooks))
    if in_shards:
        engine.sharding.reshard()
        for at, model in enumerate(targets):
            weights[at] = fitter.like(weights[at], wrappers.bare(model).state_dict())
        optimizers = list(map(fitter.optimizer_state, optimizers, engine.optimizers))
        registered = {
            name: fitter.like(saved, it.state_dict())
            for (name, saved), it in zip(registered.items(), run.registered, strict=True)
        }
        own_replica["gradients"] = fitter.like(own_replica["gradients"], dict(enumerate(engine.all_parameters())))
    for number, (model, saved) in enumerate(zip(targets, weights, strict=False)):
        fit.check_model(number, wrappers.bare(model), saved, request.strict)

    for model, saved in zip(targets, weights, strict=False):
        wrappers.bare(model).load_state_dict(saved, strict=request.strict)
    for optimizer, saved in zip(engine.optimizers, optimizers, strict=True):
        optimizer.load_state_dict(saved)
    for scheduler, saved in zip(engine.schedulers, state["schedulers"], strict=False):
        scheduler.load_saved_state(saved)
    for holder, saved in zip(run.registered, registered.values(), strict=True):
        holder.load_state_dict(saved)
    loaders.apply()
    _restore_step(run, loop, state["scaler"])
    if state["loop"]["window_is_open"] and not loop["window_is_open"]:
        own_replica.update(gradients={}, mean={}, weighted=None, reproducible={})
    complete = (len(own_replica["buffers"]), len(own_replica["optimizers"])) == (
        len(engine.models),
        len(engine.optimizers),
    )
    rank_state.restore(engine, own_replica, own=not (resized or alone), complete=complete and request.strict)
    generators = processes.get(grid.data.rank, processes[0])["generators"]
    _restore_generators(run, generators, own=grid.data.rank in processes)
    _restore_epochs(run, loop, loaders, request)
    run.created = max(run.created, manifest.info["created"])
    if request.everything or engine.optimizers:  # A script that only evaluates is not the job that saved.
        run.trackers.restore(manifest.info.get("trackers"), manifest.info["created"] / 1e9)
    run.unclaimed = {
        "models": len(weights),
        "optimizers": len(state["optimizers"]),
        "schedulers": len(state["schedulers"]),
    }
    _compare_settings(run, state["settings"])
    if request.everything:
        _warn_of_what_is_not_saved(run, loop, loaders)
    if loop["cut_short"] and run.engine.optimizers:
        warn(
            f"The checkpoint {directory} was saved while an exception was being handled. {save.CUT_SHORT}",
            ResumeWarning,
        )
    if alone and len(files["process"]) == runtime.size:
        warn(f"The checkpoint {directory} {ALONE}", ResumeWarning)
    if len(files["registered"]) != runtime.size and len(set(files["registered"])) > 1:
        warn(
            f"Registered objects had a different state on each of {len(files['registered'])} processes. On "
            f"{runtime.size}, each process gets the state of the same rank, or else the main process's.",
            ResumeWarning,
        )


def _checked_loop(run: Run, loop: dict[str, Any], grid: list[int], alone: bool, request: Request) -> dict[str, Any]:
    if not loop["window_is_open"]:
        return loop
    if request.restart_epoch or not (run.engine.optimizers or run.step.num_steps > 1 or request.everything):
        return {**loop, "window_is_open": False, "micro_step": 0, "sync_gradients": True}
    steps_differ = loop["num_steps"] != run.step.num_steps and not run.engine.global_batch_size
    if grid != (here := run.engine.sharding.grid.grid) or steps_differ:
        raise ResumeError(
            f"The checkpoint was saved inside an accumulation window, on {_described(grid)} processes with "
            f"{loop['num_steps']} accumulation steps, but this run has {_described(here)} and {run.step.num_steps}. "
            f"Use the same until the next checkpoint, or {RESTART}"
        )
    if alone:
        raise ResumeError(
            "The checkpoint was saved inside an accumulation window by the main process alone, so it lacks the other "
            f"processes' gradients. Use an earlier one, or {RESTART}"
        )
    return loop


def _described(grid: list[int]) -> str:
    return str(grid[0]) if grid[1:] == [1, 1] else "{} replicated x {} sharded x {} tensor-parallel".format(*grid)


def _restore_step(run: Run, loop: dict[str, Any], scaler: dict[str, Any] | None) -> None:
    step = run.step
    step.updates, step.micro_step, step.sync_gradients = loop["updates"], loop["micro_step"], loop["sync_gradients"]
    step.global_batch, step.counted = loop["global_batch"], False
    step.backwards_stepped = step.backwards_at_window = step.backwards
    step.backwards += loop["window_is_open"]
    if step.scaling and scaler:
        step.scaling.load_state_dict(scaler, run.runtime.device)


def _restore_generators(run: Run, state: dict[str, Any], own: bool) -> None:
    if own:
        rng.restore(state, run.runtime.device)
    else:  # A rank that is new must not repeat another's random numbers.
        rng.seed_all(rng.derive(fingerprint(state), run.step.updates, run.engine.runtime.rank))


def _restore_epochs(run: Run, loop: dict[str, Any], loaders: LoadersRestore, request: Request) -> None:
    positions = {ordinal: state.position for ordinal, state in loaders.states.items() if state.position.started}
    continues = request.seek and not request.restart_epoch
    finished = bool(positions) and all(position.finished for position in positions.values())
    # Without seeking, a loader that was on its last batch restores as the next epoch, and so does the counter.
    moves_on = (
        loop["in_epochs"] and not loop["between_epochs"] and finished and not (request.seek or request.restart_epoch)
    )
    epochs, device = run.step.epochs, run.runtime.device
    epochs.restore(loop["epoch"] + moves_on, {} if moves_on else loop["passes_done"])
    if continues and loop["in_epochs"] and (loop["between_epochs"] or positions or loop["repeated"]):
        # What the script does on its way back to the point of the save was done before the save too.
        generators, interrupted = (
            rng.capture(device),
            set() if loop["between_epochs"] else {*positions, *loop["repeated"]},
        )

        def rejoin(arrived: bool) -> None:
            loaders.apply_again_if_used()
            if arrived:
                rng.restore(generators, device)

        epochs.rejoin_at(interrupted, rejoin)


def _warn_of_what_is_not_saved(run: Run, loop: dict[str, Any], loaders: LoadersRestore) -> None:
    if run.registered:
        return  # These may hold anything.
    groups = [group for optimizer in run.engine.optimizers for group in optimizer.param_groups]
    if not run.engine.schedulers and any("initial_lr" in group for group in groups):
        warn(
            "The optimizer has a scheduler that no checkpoint holds, so its schedule starts again. Pass it to "
            "prepare().",
            ResumeWarning,
        )
    run.step.epochs.is_ignored = not loop["in_epochs"] and any(it.position.epoch for it in loaders.states.values())


def _compare_settings(run: Run, saved: dict[str, Any]) -> None:
    here = save.settings(run)
    if not run.engine.optimizers:
        return
    then, now = dict(saved), dict(here)
    for settings in (then, now):
        numerics = settings.pop("numerics")
        settings.update(numerics if saved["reproducible"] and here["reproducible"] else {})
    if changes := [f"{name} was {then[name]!r} and is {now[name]!r}" for name in now if then[name] != now[name]]:
        warn(
            "The run goes on with other settings, and so with other bits than if it had not stopped: "
            f"{'; '.join(changes)}.",
            ResumeWarning,
        )
