"""Under `reproducible=True`: what one `accumulate()` block of a micro-batch hands on to the next model's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.core import dtensor
from paceline.core.errors import ConfigurationError
from paceline.loop.batch_info import Window
from paceline.training.prepared import Prepared


class Blocks:
    """The blocks of the micro-batch in progress."""

    def __init__(self, prepared: Prepared) -> None:
        self.buffers: list[Tensor] = []
        """Those with which the last block began."""
        self._prepared = prepared
        self._models: list[Any] = []
        self._other_weights: dict[Tensor, Tensor] = {}
        """For each parameter of a finished block: its old values or, while those are in use, its new ones."""
        self._uses_old_weights = False
        self._gradients: dict[Tensor, Tensor] = {}
        self._finished_buffers: list[Tensor] = []

    def admits(self, models: Sequence[Any], is_later: bool) -> bool:
        """Whether a block of these models may come now."""
        return not is_later or (
            bool(models) and not any(model is earlier for model in models for earlier in self._models)
        )

    def enter(self, models: Sequence[Any], is_later: bool, window: Window) -> None:
        """A block begins."""
        if not is_later:
            self._models = list(models)
            self._other_weights = {}
            self._finished_buffers = []
            return
        if window.size > 1 and not _parameters(self._models).isdisjoint(_parameters(models)):
            raise ConfigurationError(
                "With reproducible=True, models that have an accumulate() block each cannot share parameters. Add "
                "their losses, and train them in one block."
            )
        self._models += models
        self._swap_weights(uses_old=True)

    def has_more(self) -> bool:
        """Whether another optimizer has a model that has not had its block."""
        if len(self._prepared.optimizers) < 2 or not self._models:
            return False
        return any(not any(model is entered for entered in self._models) for model in self._prepared.models)

    def use_new_weights(self) -> None:
        """The block has computed what it needed the old ones for."""
        if self._uses_old_weights:
            self._swap_weights(uses_old=False)

    def set_gradients_aside(self, parameters: list[Any]) -> None:
        """Keep what earlier blocks have left in these, to add it to this block's mean."""
        self._gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}

    def merged_buffers(self, before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
        """Each buffer as the last block that changed it has left it."""
        if self._finished_buffers:
            triples = zip(self._finished_buffers, before, after, strict=True)
            after = [earlier if torch.equal(old, new.to(old.device)) else new for earlier, old, new in triples]
        self._finished_buffers = after
        return after

    def note_finished(self, window: Window) -> None:
        """The block has its mean gradients, and its optimizer may step."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad
        self._gradients = {}
        if window.size > 1 and self.has_more():
            for parameter in _parameters(self._models) - self._other_weights.keys():
                self._other_weights[parameter] = dtensor.local(parameter).detach().clone()

    def _swap_weights(self, uses_old: bool) -> None:
        self._uses_old_weights = uses_old
        for parameter, other in self._other_weights.items():
            if dtensor.is_sharded(parameter):  # FSDP gathers from the memory that the shard began with.
                shard = dtensor.local(parameter).detach()
                self._other_weights[parameter] = shard.clone()
                shard.copy_(other)
            else:
                self._other_weights[parameter] = parameter.data
                parameter.data = other


def _parameters(models: Sequence[Any]) -> set[Tensor]:
    return {parameter for model in models if isinstance(model, Module) for parameter in model.parameters()}
