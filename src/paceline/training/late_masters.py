"""Master weights for the half-precision parameters that a script unfreezes after `prepare`.

Each is converted in place:

- A shard that FSDP converts as it gathers it is no part of any graph. It is converted before the next forward or
  backward pass, because FSDP wants one type for all that a unit trains.
- A parameter that FSDP does not manage is converted after its first backward pass, with its gradient. A hook for the
  forward pass would go into the model's copies and pickles.
- Any other shard must keep the type that FSDP's buffers have, and a warning says so.

A load first converts those that the saving run had converted, so it rounds nothing.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.core import torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.training import master_weights, wrappers
from paceline.training.prepared import Prepared


class LateMasters:
    """The frozen half-precision parameters of one accelerator's models that have master weights."""

    def __init__(self, prepared: Prepared, reproducible: bool) -> None:
        self._prepared = prepared
        self._reproducible = reproducible
        self._waiting: dict[Module, dict[str, Tensor]] = {}

    def note_prepared(self, model: Module) -> None:
        """Watch what `prepare` has left in half precision."""
        if waiting := master_weights.left_in_half(model):
            if model not in self._waiting and torch_private.units_by_shard(model):
                model.register_forward_pre_hook(torch.compiler.disable(self.before_pass), prepend=True)
            self._waiting[model] = waiting

    def before_pass(self, *_: Any) -> None:
        """Convert the unfrozen shards."""
        if not self._waiting:
            return
        for model, due in self._due().items():
            if self._reproducible:
                raise self._refusal(model)
            managed = torch_private.units_by_shard(model)
            for unit in self._widen(model, {name: one for name, one in due.items() if one in managed}):
                torch_private.reread_trained_types(unit)

    def after_backward(self) -> None:
        """Convert the other unfrozen parameters."""
        if not self._waiting:
            return
        for model, due in self._due().items():
            self._widen(model, due)

    def repeat(self, model: Module, widened: Collection[str]) -> None:
        """Convert those that a checkpoint names as master weights. No value changes."""
        if due := {name: one for name, one in self._waiting.get(model, {}).items() if name in widened}:
            self._widen(model, due)

    def _due(self) -> dict[Module, dict[str, Tensor]]:
        """What is trained now and, as in `master_weights.widen`, the frozen vectors beside it."""
        return {
            model: {name: one for name, one in waiting.items() if one.requires_grad or one.ndim < 2}
            for model, waiting in self._waiting.items()
            if any(one.requires_grad for one in waiting.values())
        }

    @torch.inference_mode(False)  # An evaluation may be the first pass.
    def _widen(self, model: Module, due: dict[str, Tensor]) -> set[Any]:
        """Returns the units whose shards have changed."""
        units = torch_private.units_by_shard(model)
        changed = set()
        for name, tensor in due.items():
            del self._waiting[model][name]
            unit = units.get(tensor)
            if unit is None:
                master_weights.widen_in_place(tensor)
            elif torch_private.gathers_in_fixed_type(unit):
                unit.reshard()
                master_weights.widen_in_place(tensor)
                changed.add(unit)
            elif tensor.requires_grad:
                warn(
                    f"{name} was frozen when the model was prepared, and is stepped in {tensor.dtype}, which rounds "
                    "small updates away. Convert it to fp32 before prepare().",
                    TrainingWarning,
                )
        for unit in changed:
            torch_private.reread_shards(unit)
        for optimizer in self._prepared.optimizers:
            master_weights.widen_state(optimizer.optimizer, [model])
        return changed

    def _refusal(self, model: Module) -> ConfigurationError:
        name, parameter = next(entry for entry in self._waiting[model].items() if entry[1].requires_grad)
        number = list(map(wrappers.bare, self._prepared.models)).index(model)
        return ConfigurationError(
            f"{name} of model {number} was frozen when the model was prepared, so it has stayed in {parameter.dtype}, "
            "and reproducible=True needs fp32 master weights from the start. Freeze it only after prepare(), or "
            "convert it to fp32 before."
        )
