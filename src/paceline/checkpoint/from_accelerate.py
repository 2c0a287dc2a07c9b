"""Loading a directory that Accelerate's `save_state` wrote."""

import pickle
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.checkpoint import fit, reshard
from paceline.checkpoint.restore import Request
from paceline.checkpoint.save import Run
from paceline.core.errors import CheckpointError, ResumeWarning, warn
from paceline.storage import codec, export, tensor_files
from paceline.training import wrappers

# What numpy's generator state is made of. These build arrays, and run nothing else.
NUMPY: list[Any] = [np.empty(0).__reduce__()[0], np.ndarray, np.dtype, type(np.dtype(np.uint32))]
NUMPY += [np.float64(0).__reduce__()[0], type(np.dtype(np.float64)), type(np.dtype(np.int64))]


def restore(run: Run, directory: Path, request: Request) -> None:
    engine, step, rank = run.engine, run.step, run.runtime.rank

    def numbered(stem: str, count: int) -> list[Any]:
        return [_read(directory / f"{stem}{f'_{at}' if at else ''}.bin", request) for at in range(count)]

    optimizers, schedulers = (
        numbered("optimizer", len(engine.optimizers)),
        numbered("scheduler", len(engine.schedulers)),
    )
    fit.check_count(
        "registered objects", len(list(directory.glob("custom_checkpoint_*.pkl"))), len(run.registered), False
    )
    registered = [_read(directory / f"custom_checkpoint_{at}.pkl", request) for at in range(len(run.registered))]
    scaler = _read(directory / "scaler.pt", request) if step.scaling and (directory / "scaler.pt").exists() else None
    own = directory / f"random_states_{rank}.pkl"
    generators = _read(own, request) if own.exists() else None
    targets = list(engine.models)
    for hook in list(run.load_hooks.values()):
        hook(targets, str(directory))
    states = [_weights(directory, number, wrappers.bare(model), request) for number, model in enumerate(targets)]
    for number, (optimizer, saved) in enumerate(zip(engine.optimizers, optimizers, strict=True)):
        fit.check_optimizer(number, optimizer.optimizer, saved, None)

    if engine.sharding.models:
        fitter = reshard.Resharder()
        states = [fitter.like(saved, wrappers.bare(it).state_dict()) for saved, it in zip(states, targets, strict=True)]
        optimizers = list(map(fitter.optimizer_state, optimizers, engine.optimizers))
    for model, saved in zip(targets, states, strict=True):
        wrappers.bare(model).load_state_dict(saved, strict=request.strict)
    holders: list[Any] = [*engine.optimizers, *engine.schedulers, *run.registered]
    for holder, saved in zip(holders, [*optimizers, *schedulers, *registered], strict=True):
        holder.load_state_dict(saved)
    if step.scaling and scaler:
        step.scaling.load_state_dict(scaler, run.runtime.device)
    if generators is not None:
        _restore_generators(run, generators)
    warn(
        f"{directory} was written by Accelerate. That format has no checksums, count of updates or epochs, shuffle "
        "seed, exact data position or gradients of an open window, so the run will not repeat the uninterrupted one "
        "bit for bit. Loaders start at epoch 0: use set_epoch and skip_first_batches."
        + ("" if generators else f" It has no random generators for process {rank}."),
        ResumeWarning,
    )


def _weights(directory: Path, number: int, module: torch.nn.Module, request: Request) -> dict[str, Any]:
    safe = directory / export.weights_file(number, safe=True)
    stored = (
        tensor_files.read_tensors(safe)
        if safe.exists()
        else _read(directory / export.weights_file(number, safe=False), request)
    )
    own = module.state_dict()
    # A compiled model was saved under its wrapper's names.
    state = {
        key if key in own else key.removeprefix("_orig_mod.").removeprefix("module."): it for key, it in stored.items()
    }
    tensors = {key: codec.identity(it) for key, it in own.items() if isinstance(it, torch.Tensor)}
    tied = {tensors[key]: value for key, value in state.items() if key in tensors}
    state.update({key: tied[identity] for key, identity in tensors.items() if key not in state and identity in tied})
    fit.check_model(number, module, state, request.strict)
    return state


def _restore_generators(run: Run, saved: dict[str, Any]) -> None:
    run.step.micro_step = saved.get("step", 0) % run.step.num_steps
    random.setstate(saved["random_state"])
    np.random.set_state(saved["numpy_random_seed"])
    torch.set_rng_state(saved["torch_manual_seed"])
    device = run.runtime.device
    states = saved.get(f"torch_{device.type}_manual_seed", ())
    if (device.index or 0) < len(states):
        torch.get_device_module(device).set_rng_state(states[device.index or 0], device)


def _read(path: Path, request: Request) -> Any:
    if not path.exists():
        raise CheckpointError(f"{path} is missing. Prepare the objects that the saving run had, and no others.")
    try:
        with torch.serialization.safe_globals(NUMPY):
            return torch.load(path, map_location="cpu", weights_only=request.weights_only)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or loading it runs code from the checkpoint. If you trust it, pass weights_only=False."
        ) from error
    except (EOFError, RuntimeError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error
