"""The components for objects with a `state_dict`: models, optimizers, schedulers and registered objects."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from paceline.checkpoint import fit, reshard
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint, Undo
from paceline.checkpoint.reshard import Resharder
from paceline.core import nested
from paceline.core.errors import CheckpointWarning, ResumeError, warn
from paceline.storage import codec, export
from paceline.training import wrappers
from paceline.training.engine import Engine

Hooks = dict[int, Callable[..., None]]


@dataclass
class Models(Component):
    """The prepared models' weights, and the files of the script's hooks."""

    engine: Engine
    save_hooks: Hooks
    load_hooks: Hooks

    def capture(self, capture: Capture) -> None:
        models = self.engine.prepared.models
        is_stored_here = _stores_shared_state(self.engine, capture)
        states = []
        if is_stored_here or self.save_hooks:
            states = [_as_stored(self.engine, wrappers.bare(model).state_dict(), capture) for model in models]
        if self.save_hooks:
            self._run_save_hooks(states, capture.hooks_folder())
        if is_stored_here:
            capture.state["models"] = [_add_weights(number, state, capture) for number, state in enumerate(states)]

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        weights = [saved.reader.weights(described) for described in saved.state["models"]]
        models = self.engine.prepared.models
        if self.load_hooks:
            with saved.reader.local_folder() as folder:
                models = self.run_load_hooks(folder)
        fewer_is_fine = not options.is_resume or bool(self.load_hooks)
        fit.check_count("models", len(weights), len(models), fewer_is_fine)
        return self.plan_for(models, weights[: len(models)], saved.resharder, options.strict)

    def run_load_hooks(self, folder: Path) -> list[Module]:
        """Returns the models that the hooks have left to Paceline."""
        models = list(self.engine.prepared.models)
        for hook in list(self.load_hooks.values()):
            hook(models, str(folder))
        self.engine.strategy.settle_weights()  # A hook may have run a model.
        return models

    def plan_for(
        self, models: Sequence[Module], weights: Sequence[Any], resharder: Resharder | None, strict: bool
    ) -> Restore:
        """Plan to load these weights, one state for each model."""
        modules = [wrappers.bare(model) for model in models]
        if resharder:
            pairs = zip(weights, modules, strict=True)
            weights = [resharder.like(state, module.state_dict()) for state, module in pairs]
        for number, module in enumerate(modules):
            fit.check_model(number, module, weights[number], strict)
        restore = loading(modules, weights, strict=strict)
        resized = list(chain.from_iterable(map(fit.resized_buffers, modules, weights)))
        if resized:
            return replace(restore, apply=partial(_try_to_resize, restore, resized), may_refuse=True)
        return restore

    def _run_save_hooks(self, states: list[Any], folder: Path) -> None:
        for hook in list(self.save_hooks.values()):
            hook(list(self.engine.prepared.models), states, str(folder))
        for stray in folder.parent.glob(f"{folder.name}?*"):
            warn(
                f"A save hook wrote {stray.name} beside its output_dir, so it is no part of the checkpoint. Write "
                "inside it.",
                CheckpointWarning,
            )


def _try_to_resize(restore: Restore, buffers: list[str]) -> None:
    try:
        restore.apply()
    except RuntimeError as error:
        raise ResumeError(
            f"The buffers {', '.join(buffers[:5])} were saved with other shapes than they have. Build the same model."
        ) from error


def _add_weights(number: int, state: Any, capture: Capture) -> dict[str, Any]:
    encoded = codec.encode(dict(state), f"Model {number}")
    # Other tools must not take what is left without the shards for the model.
    if encoded.sharded:
        file = f"unsharded_{number}.safetensors"
    else:
        file = export.weights_file(number, capture.safe_serialization)
    capture.snapshot.weights[file] = encoded
    # Modules read their version from `_metadata` when they load.
    return {"file": file, "structure": json.dumps(encoded.structure), "versions": getattr(state, "_metadata", None)}


@dataclass
class Optimizers(Component):
    """The prepared optimizers."""

    engine: Engine
    has_registered: bool

    def capture(self, capture: Capture) -> None:
        optimizers = self.engine.prepared.optimizers
        if any(stepped not in optimizers for stepped in self.engine.loop.stepped_optimizers):
            warn(
                "A copy of a prepared optimizer has been stepped, and is not saved. Pass it and its model to "
                "prepare().",
                CheckpointWarning,
            )
        if not _stores_shared_state(self.engine, capture):
            return
        for number, optimizer in enumerate(optimizers):
            state = _as_stored(self.engine, optimizer.state_dict(), capture)
            capture.snapshot.shared[_optimizer_part(number)] = codec.encode(state, f"Optimizer {number}")
        capture.state["optimizers"] = [type(optimizer.optimizer).__name__ for optimizer in optimizers]

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        prepared = self.engine.prepared
        kinds = saved.state["optimizers"]
        fit.check_count("optimizers", len(kinds), len(prepared.optimizers), fewer_is_fine=not options.is_resume)
        for number, optimizer in enumerate(prepared.optimizers):
            fit.check_kind(f"Optimizer {number}", kinds[number], optimizer.optimizer)
        parts = map(_optimizer_part, range(len(prepared.optimizers)))
        states = [saved.reader.part(part, copy=saved.resharder is None) for part in parts]
        restore = self.plan_for(states, saved.resharder)
        # A registered object may hold anything, a scheduler too.
        holds_no_scheduler = not prepared.schedulers and not self.has_registered
        if options.is_resume and holds_no_scheduler and any(map(_has_had_a_scheduler, states)):
            warning = (
                "The optimizer has a scheduler that no checkpoint holds, so its schedule starts again. Pass it to "
                "prepare()."
            )
            return replace(restore, warnings=[warning])
        return restore

    def plan_for(self, states: Sequence[Any], resharder: Resharder | None) -> Restore:
        """Plan to load these states, one for each optimizer."""
        optimizers = self.engine.prepared.optimizers
        for number, optimizer in enumerate(optimizers):
            fit.check_optimizer(number, optimizer.optimizer, states[number])
        if resharder:
            states = list(map(resharder.optimizer_state, states, optimizers))
        for number, optimizer in enumerate(optimizers):
            fit.check_moments(number, optimizer.optimizer, states[number])
        return loading(optimizers, states)


def _optimizer_part(number: int) -> str:
    return f"optimizer_{number}" if number else "optimizer"


def _has_had_a_scheduler(optimizer_state: dict[str, Any]) -> bool:
    return any("initial_lr" in group for group in optimizer_state["param_groups"])


@dataclass
class Schedulers(Component):
    """The prepared schedulers."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        if _stores_shared_state(self.engine, capture):
            capture.state["schedulers"] = [scheduler.saved_state() for scheduler in self.engine.prepared.schedulers]

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        schedulers = self.engine.prepared.schedulers
        states = saved.state["schedulers"]
        fit.check_count("schedulers", len(states), len(schedulers), fewer_is_fine=not options.is_resume)
        for number, scheduler in enumerate(schedulers):
            fit.check_kind(f"Scheduler {number}", states[number]["kind"], scheduler.scheduler)
            fit.check_scheduler(number, scheduler.state_dict(), states[number]["state"])

        def apply() -> None:
            for scheduler, state in zip(schedulers, states, strict=False):
                scheduler.load_saved_state(state)

        def back_up() -> Undo:
            return in_turn([scheduler.back_up() for scheduler in schedulers])

        return Restore(apply, back_up=back_up)


@dataclass
class Registered(Component):
    """What the script passed to `register_for_checkpointing`. Each rank has its own state."""

    engine: Engine
    holders: list[Any]

    def capture(self, capture: Capture) -> None:
        states = {f"{number}.{type(held).__name__}": held.state_dict() for number, held in enumerate(self.holders)}
        capture.snapshot.own["registered"] = codec.encode(states, "A registered object")

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        world = self.engine.topology.world
        by_name = saved.reader.of_rank("registered", world.rank)
        fit.check_registered([name.partition(".")[2] for name in by_name], self.holders)
        states = list(by_name.values())
        if saved.resharder:
            pairs = zip(states, self.holders, strict=True)
            states = [saved.resharder.like(state, holder.state_dict()) for state, holder in pairs]
        restore = loading(self.holders, states)
        files = saved.info["parts"]["registered"]
        if len(files) != world.size and len(set(files)) > 1:
            warning = (
                f"Registered objects had a different state on each of {len(files)} processes. On {world.size}, each "
                "process gets the state of the same rank, or else the main process's."
            )
            return replace(restore, warnings=[warning])
        return restore


def loading(holders: Sequence[Any], states: Sequence[Any], **options: Any) -> Restore:
    """The plan to call each holder's `load_state_dict` with its state and the `options`."""

    def load(these: Sequence[Any]) -> None:
        for holder, state in zip(holders, these, strict=True):
            holder.load_state_dict(state, **options)

    def back_up() -> Undo:
        copies = [_copy_of(holder) for holder in holders]
        return lambda: load(copies)

    return Restore(lambda: load(states), back_up=back_up)


def in_turn(actions: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """One action that does all of these."""

    def run_all() -> None:
        for action in actions:
            action()

    return run_all


def _copy_of(holder: Any) -> Any:
    state = holder.state_dict()
    if not isinstance(holder, Module):
        return copy.deepcopy(state)
    # A module copies values into its own tensors, so these can wait in host memory.
    plain = [tensor for tensor in nested.tensors(state) if type(tensor) is torch.Tensor and not tensor.is_meta]
    return copy.deepcopy(state, {id(tensor): tensor.to("cpu", copy=True) for tensor in plain})


def _stores_shared_state(engine: Engine, capture: Capture) -> bool:
    """What all ranks have alike is left to those that write, unless each rank has its own shards of it."""
    return capture.writes or engine.strategy.has_shards


def _as_stored(engine: Engine, state: Any, capture: Capture) -> Any:
    must_gather = engine.strategy.has_shards and not engine.strategy.saves_shards
    return reshard.gathered(state, keeps=capture.writes) if must_gather else state
