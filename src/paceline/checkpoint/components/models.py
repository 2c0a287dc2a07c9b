"""The component for the prepared models."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.nn.parameter import is_lazy

from paceline.checkpoint import fit, loading, model_state, reshard
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint, Undo
from paceline.checkpoint.reshard import Resharder
from paceline.core import differences, ties
from paceline.core.errors import CheckpointWarning, ResumeError, warn
from paceline.storage import codec, export
from paceline.training import master_weights, wrappers
from paceline.training.engine import Engine

Hooks = dict[int, Callable[..., None]]


@dataclass
class Models(Component):
    """The prepared models' weights, and the files of the script's hooks."""

    engine: Engine
    save_hooks: Hooks
    load_hooks: Hooks

    def capture(self, capture: Capture) -> None:
        engine = self.engine
        modules = list(map(wrappers.bare, engine.prepared.models))
        states = []
        if capture.stores_shared_state or self.save_hooks:
            states = [reshard.as_stored(engine, model_state.plain(one.state_dict()), capture.writes) for one in modules]
        if self.save_hooks:
            self._run_save_hooks(states, capture.hooks_folder())
        if capture.stores_shared_state:
            add_states(engine, states, engine.prepared.freezing.changes(engine.prepared.named_parameters()), capture)

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        prepared = self.engine.prepared
        weights = [saved.reader.weights(described) for described in saved.state["models"]]
        models, lacking = saved.split(prepared.models, prepared)
        if self.load_hooks:
            with saved.reader.local_folder() as folder:
                models = self.run_load_hooks(models, folder)
        fewer_is_fine = not options.is_resume or bool(self.load_hooks)
        fit.check_count("models", len(weights), len(models), fewer_is_fine)
        for model, widened in zip(models, saved.state.get("own_dtypes", ()), strict=False):
            self.engine.late_masters.repeat(wrappers.bare(model), widened)
        restore = self.plan_for(models, weights[: len(models)], saved.resharder, options.strict)
        restore = replace(restore, warnings=fit.lacking(list(map(wrappers.bare, lacking))))
        if not prepared.optimizers or lacking or "freezing" not in saved.state:
            return restore
        return restore.then(
            lambda: prepared.freezing.repeat(saved.state["freezing"], prepared.named_parameters()),
            back_up=lambda: prepared.freezing.back_up(prepared.named_parameters()),
        )

    def run_load_hooks(self, models: Sequence[Module], folder: Path) -> list[Module]:
        """Returns those of the models that the hooks have left to Paceline."""
        left = list(map(wrappers.as_given, models))
        for hook in list(self.load_hooks.values()):
            hook(left, str(folder))
        self.engine.strategy.settle_weights()  # A hook may have run a model.
        return left

    def plan_for(
        self, models: Sequence[Module], weights: Sequence[Any], resharder: Resharder | None, strict: bool
    ) -> Restore:
        """Plan to load these weights, one state for each model."""
        modules = [wrappers.bare(model) for model in models]
        states = []
        for number, module in enumerate(modules):
            own = module.state_dict()
            state = model_state.named_for(module, weights[number], own)
            states.append(resharder.like(state, own) if resharder else state)
            fit.check_model(number, module, own, states[-1], strict)
        findings: list[str] = []

        def apply() -> None:
            for number, module in enumerate(modules):
                findings.extend(_load(number, module, states[number], strict))

        def back_up() -> Undo:
            return loading.in_turn([partial(model_state.load, one, loading.copy_of(one), strict) for one in modules])

        restore = Restore(apply, back_up=back_up, findings=findings)
        resized = list(chain.from_iterable(map(fit.resized_buffers, modules, states)))
        if resized:
            return replace(restore, apply=partial(_try_to_resize, restore, resized), may_refuse=True)
        return restore

    def _run_save_hooks(self, states: list[Any], folder: Path) -> None:
        for hook in list(self.save_hooks.values()):
            hook(list(map(wrappers.as_given, self.engine.prepared.models)), states, str(folder))
        for stray in folder.parent.glob(f"{folder.name}?*"):
            warn(
                f"A save hook wrote {stray.name} beside its output_dir, so it is no part of the checkpoint. Write "
                "inside it.",
                CheckpointWarning,
            )


def add_states(engine: Engine, states: list[Any], freezing: dict[str, bool], capture: Capture) -> None:
    """Add the prepared models' states, and what `Freezing.changes` gave with them."""
    modules = list(map(wrappers.bare, engine.prepared.models))
    frozen = _frozen_addresses(modules) if capture.sets_frozen_apart else set()
    capture.state["models"] = [_add_weights(n, state, capture, frozen) for n, state in enumerate(states)]
    if any(own_dtypes := list(map(master_weights.own_dtypes, modules))):  # For `merge-weights` and `LateMasters`.
        capture.state["own_dtypes"] = own_dtypes
    capture.state["freezing"] = freezing


def _load(number: int, module: Module, state: Any, strict: bool) -> list[str]:
    model_state.load(module, loading.with_new_containers(state), strict)
    live = module.state_dict()
    expected = state if strict else {key: value for key, value in state.items() if key in live}
    return loading.report(f"Model {number}", differences.between(expected, live))


def _try_to_resize(restore: Restore, buffers: list[str]) -> None:
    try:
        restore.apply()
    except RuntimeError as error:
        raise ResumeError(
            f"The buffers {', '.join(buffers[:5])} were saved with other shapes than they have. Build the same model."
        ) from error


def _frozen_addresses(modules: list[Module]) -> set[int]:
    parameters = [parameter for module in modules for parameter in module.parameters() if not parameter.requires_grad]
    return {parameter.data_ptr() for parameter in parameters if not is_lazy(parameter) and ties.is_plain(parameter)} - {
        0
    }


def _add_weights(number: int, state: Any, capture: Capture, frozen: set[int]) -> dict[str, Any]:
    encoded = codec.encode(dict(state), f"Model {number}")
    frozen_keys = [key for key, tensor in encoded.tensors.items() if tensor.data_ptr() in frozen] if frozen else []
    # Other tools must not take what is left without the shards or the frozen weights for the model.
    if encoded.sharded:
        file = f"unsharded_{number}.safetensors"
    elif frozen_keys:
        file = f"trained_{number}.safetensors"
        capture.snapshot.frozen[file] = frozen_keys
    else:
        file = export.weights_file(number, capture.safe_serialization)
    capture.snapshot.weights[file] = encoded
    # Modules read their version from `_metadata` when they load.
    return {"file": file, "structure": json.dumps(encoded.structure), "versions": getattr(state, "_metadata", None)}
