"""Reading a directory that Accelerate's `save_state` wrote into the components' plans, and applying those."""

import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.checkpoint import fit, loading
from paceline.checkpoint.components.base import LoadOptions, Restore
from paceline.checkpoint.components.models import Models
from paceline.checkpoint.components.optimizers import Optimizers
from paceline.checkpoint.reshard import Resharder
from paceline.checkpoint.run_state import RunState
from paceline.core import ties
from paceline.core.errors import CheckpointError, ResumeError, ResumeWarning, warn
from paceline.storage import export, tensor_files
from paceline.training import wrappers
from paceline.training.engine import Engine

# What numpy's generator state is made of. These build arrays, and run nothing else.
NUMPY: list[Any] = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype(np.uint32))]
NUMPY += [np.float64(0).__reduce__()[0], type(np.dtype(np.float64)), type(np.dtype(np.int64))]


def restore(run: RunState, location: str, options: LoadOptions) -> None:
    """Read and check everything, and then load it."""
    engine = run.engine
    prepared = engine.prepared
    directory = Path(location)
    refuse_deepspeeds(directory)
    resharder = Resharder() if engine.strategy.has_shards else None

    def known(members: list[Any]) -> list[Any]:
        """Without those that Accelerate's `prepare` passes through."""
        return [one for one in members if all(one is not other for other in prepared.once_passed_through)]

    optimizer_states = _read_numbered(directory, "optimizer", len(known(prepared.optimizers)), options)
    optimizers = Optimizers(engine, bool(run.registered)).plan_for(
        known(prepared.optimizers), optimizer_states, resharder
    )
    scheduler_states = _read_numbered(directory, "scheduler", len(known(prepared.schedulers)), options)
    schedulers = _plan_states(known(prepared.schedulers), scheduler_states)
    registered = _plan_registered(run.registered, directory, options)
    scaler = _plan_scaler(engine, directory, options)
    generators = _plan_generators(engine, directory, options)
    component = Models(engine, run.save_hooks, run.load_hooks)
    left = component.run_load_hooks(known(prepared.models), directory)
    weights = [_weights(directory, number, wrappers.bare(model), options) for number, model in enumerate(left)]
    models = component.plan_for(left, weights, resharder, options.strict)

    warning = (
        f"{directory} was written by Accelerate. That format has no checksums, count of updates or epochs, shuffle "
        "seed, exact data position or gradients of an open window, so the run will not repeat the uninterrupted one "
        "bit for bit. Loaders start at epoch 0: use set_epoch and skip_first_batches."
    )
    passed_through = [*prepared.once_passed_through, *run.carried]
    lacking = fit.lacking([one for one in passed_through if all(one is not held for held in run.registered)])
    warn(" ".join([warning, *generators.warnings, *lacking]), ResumeWarning)
    plans = [models, optimizers, schedulers, registered, scaler, generators]
    for plan in plans:
        plan.apply()
    for message in (message for plan in plans for message in plan.findings):
        warn(message, ResumeWarning)


def refuse_deepspeeds(directory: Path) -> None:
    """Raise if DeepSpeed wrote this checkpoint. `Trainer` would go on from it without the optimizer's state."""
    if (directory / "latest").is_file() and any(directory.glob("*/*_model_states.pt")):
        raise ResumeError(
            f"{directory} was written by DeepSpeed, whose checkpoints Paceline cannot resume. Export the weights with "
            "the zero_to_fp32.py that lies there, and start a new run from those."
        )


def _plan_states(holders: list[Any], states: list[Any]) -> Restore:
    return loading.plan([type(holder).__name__ for holder in holders], holders, states)


def _plan_registered(holders: list[Any], directory: Path, options: LoadOptions) -> Restore:
    count = len(list(directory.glob("custom_checkpoint_*.pkl")))
    fit.check_count("registered objects", count, len(holders), fewer_is_fine=False)
    return _plan_states(
        holders, [_read(directory / f"custom_checkpoint_{number}.pkl", options) for number in range(count)]
    )


def _plan_scaler(engine: Engine, directory: Path, options: LoadOptions) -> Restore:
    scaling = engine.loop.scaling
    file = directory / "scaler.pt"
    if not (scaling and file.exists() and (state := _read(file, options))):
        return Restore(lambda: None)
    return Restore(lambda: scaling.load_state_dict(state, engine.topology.world.device))


def _plan_generators(engine: Engine, directory: Path, options: LoadOptions) -> Restore:
    world = engine.topology.world
    file = directory / f"random_states_{world.rank}.pkl"
    if not file.exists():
        return Restore(lambda: None, [f"It has no random generators for process {world.rank}."])
    saved = _read(file, options)

    def apply() -> None:
        engine.loop.restore_micro_step(saved.get("step", 0))
        random.setstate(saved["random_state"])
        np.random.set_state(saved["numpy_random_seed"])
        torch.set_rng_state(saved["torch_manual_seed"])
        states = saved.get(f"torch_{world.device.type}_manual_seed", ())
        index = world.device.index or 0
        if index < len(states):
            torch.get_device_module(world.device).set_rng_state(states[index], world.device)

    return Restore(apply)


def _weights(directory: Path, number: int, module: torch.nn.Module, options: LoadOptions) -> dict[str, Any]:
    safe_file = directory / export.weights_file(number, safe=True)
    if safe_file.exists():
        stored = tensor_files.read_tensors(safe_file)
    else:
        stored = _read(directory / export.weights_file(number, safe=False), options)
    own = module.state_dict()
    # A compiled model was saved under its wrapper's names.
    state = {
        key if key in own else key.removeprefix("_orig_mod.").removeprefix("module."): value
        for key, value in stored.items()
    }
    # Of tied tensors, only one was saved.
    identities = {key: ties.identity(value) for key, value in own.items() if isinstance(value, torch.Tensor)}
    tied = {identities[key]: value for key, value in state.items() if key in identities}
    for key, identity in identities.items():
        if key not in state and identity in tied:
            state[key] = tied[identity]
    return state


def _read_numbered(directory: Path, stem: str, count: int, options: LoadOptions) -> list[Any]:
    names = [f"{stem}_{number}.bin" if number else f"{stem}.bin" for number in range(count)]
    return [_read(directory / name, options) for name in names]


def _read(path: Path, options: LoadOptions) -> Any:
    if not path.exists():
        raise CheckpointError(f"{path} is missing. Prepare the objects that the saving run had, and no others.")
    try:
        with torch.serialization.safe_globals(NUMPY):
            return torch.load(path, map_location="cpu", weights_only=options.weights_only)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or loading it runs code from the checkpoint. If you trust it, pass weights_only=False."
        ) from error
    except (EOFError, RuntimeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error
