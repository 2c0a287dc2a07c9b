"""`Strategy`, which is how models are trained across the ranks, and its form for one process.

The engine calls a strategy in this order:

1. `prepare` for each model, and `adopt` for each optimizer, in any order.
2. For each micro-batch: `begin_micro_batch`, `defer_sync` unless it closes the window, `loss_factor` if its loss has a
   weight, and `backward`.
3. Before the gradients are used: `settle_gradients`, then perhaps a clip.

Once the window's last `backward` has returned and the gradients are settled, each parameter holds its part of the
update's mean gradient over the `loss` group.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.options import DistributedDataParallelKwargs, TorchDynamoPlugin
from paceline.core import pickling
from paceline.core.errors import ConfigurationWarning, warn
from paceline.distributed.process import Runtime
from paceline.distributed.topology import Topology
from paceline.loop.batch_info import BatchInfo
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import loss_weighting, master_weights, precision, replicas, wrappers
from paceline.training.precision import Precision
from paceline.training.prepared import Prepared
from paceline.training.strategies import activation_checkpoint

TRAINED_MARK = "_paceline_is_trained"
"""An attribute of each module that was prepared for data parallelism. Copies and pickles of the module inherit it."""


@pickling.pickled("precision", "ddp", "dynamo", "reproducible")
@dataclass(frozen=True)
class ModelSettings:
    """What an `Accelerator`'s arguments say about its models."""

    precision: Precision
    ddp: DistributedDataParallelKwargs
    dynamo: TorchDynamoPlugin
    reproducible: bool
    fsdp: FullyShardedDataParallelPlugin | None = None
    """A pickle leaves this out, as it does the sharded models."""


class Strategy(Protocol):
    """How an accelerator's models are replicated or sharded, and how their gradients are combined."""

    has_shards: bool
    """Each rank holds only a part of some weights, so a save needs every rank."""
    saves_shards: bool
    """A checkpoint holds those parts as they are, and not gathered."""

    def prepare(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        """The model that the script is to call. `place` moves it to the device."""

    def adopt(self, optimizer: Optimizer) -> None:
        """Make an optimizer that was built for the unprepared models fit the prepared ones."""

    def can_pickle(self, model: Module) -> bool:
        """Whether a prepared model can go into a pickle."""

    def begin_micro_batch(self, iteration: Iteration | None, is_reentry: bool, models: Sequence[Any]) -> None:
        """The script enters `accumulate()`, with this iteration's batch, or once more with the same batch."""

    def end_block(self) -> None:
        """The script leaves `accumulate()`."""

    def defer_sync(self, models: Sequence[Any]) -> AbstractContextManager[None] | None:
        """A context in which these models keep their gradients on this rank, if that saves anything."""

    def loss_factor(self, weight: float, batch: BatchInfo | None) -> float:
        """What to multiply a loss by, so that the update is the mean over all weights."""

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        """`loss.backward(**options)`. With a `weight` of 0 it adds nothing, even if the loss is NaN."""

    def settle_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        """Finish what is owed to the gradients. Returns the parameters that now stand for these."""

    def gradient_norm(self, parameters: list[Tensor], order: float) -> Tensor:
        """The norm of the gradients so far."""

    def clip_norm(self, parameters: list[Tensor], max_norm: float, order: float) -> Tensor:
        """Scale the gradients down to `max_norm`. Returns the norm before that."""

    def clip_value(self, parameters: list[Tensor], limit: float) -> None:
        """Clamp each value of the gradients."""

    def join_uneven_inputs(self, joinables: Sequence[Any]) -> AbstractContextManager[None]:
        """A context in which ranks may train on different numbers of batches."""

    def settle_weights(self) -> None:
        """Make the models show the weights that the optimizers step, before a save or a load."""

    def replicated_parameters(self) -> dict[str, Parameter]:
        """The trained parameters that must be equal on all ranks, named as in `Prepared.named_parameters()`."""

    def window_state(self) -> dict[str, Any]:
        """What this rank has built up for the open window, besides the gradients, as `mean` and `reproducible`."""

    def load_window_state(self, state: dict[str, Any]) -> None:
        """Go on from what `window_state` gave. Empty entries stand for a closed window."""

    def wrapper_state(self, model: Module) -> dict[str, Any] | None:
        """What this rank's wrapper around a model carries from one step to the next."""

    def load_wrapper_state(self, model: Module, state: dict[str, Any] | None) -> None:
        """Go on from what `wrapper_state` gave on this very rank or, with None, from another rank's weights."""


class SingleProcessStrategy(Strategy):
    """Plain PyTorch. The strategies that keep a whole model on each rank build on it."""

    has_shards = saves_shards = False

    def __init__(self, loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared) -> None:
        self._loop = loop
        self._topology = topology
        self._settings = settings
        self._prepared = prepared
        self._mean = loss_weighting.WeightedMean()
        self._replica_check = replicas.ReplicaCheck(topology.loss)

    def prepare(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        module = wrappers.bare(model)
        plugin = self._settings.fsdp
        is_trained = not evaluation_mode and wrappers.ddp_of(model) is None
        if is_trained and plugin and plugin.activation_checkpointing and list(module.parameters()):
            activation_checkpoint.apply(module, plugin)
        if place and not hasattr(module, "hf_device_map"):
            model.to(self._topology.world.device)
        if is_trained and plugin and self._settings.precision.mode != "no":
            master_weights.widen(module.modules())  # As it would be if the job were large enough to shard it.
        # Inside DDP, not around it: there torch compiles nothing of a model that is made of its own modules only.
        model = with_precision_and_compiler(model, self._settings, self._topology.world)
        if evaluation_mode:
            vars(module).pop(TRAINED_MARK, None)  # It may be a copy of a trained one.
        return self._replicate(model) if is_trained else model

    def _replicate(self, model: Module) -> Module:
        """Keep a trained model equal on all ranks. Here a pickle of it may yet bring it to several."""
        vars(wrappers.bare(model))[TRAINED_MARK] = True
        return model

    def adopt(self, optimizer: Optimizer) -> None:
        pass

    def can_pickle(self, model: Module) -> bool:
        return True

    def begin_micro_batch(self, iteration: Iteration | None, is_reentry: bool, models: Sequence[Any]) -> None:
        pass

    def end_block(self) -> None:
        pass

    def defer_sync(self, models: Sequence[Any]) -> AbstractContextManager[None] | None:
        return None

    def loss_factor(self, weight: float, batch: BatchInfo | None) -> float:
        ranks = self._topology.loss_ranks_of(batch.ranks) if batch else None
        return self._mean.next_factor(weight, self._loop, self._topology.loss, self._prepared.parameters, ranks)

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        if weight == 0:
            with loss_weighting.gradients_discarded(self._prepared.parameters()):
                loss.backward(**options)
        else:
            loss.backward(**options)

    def settle_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        return parameters

    def gradient_norm(self, parameters: list[Tensor], order: float) -> Tensor:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return torch.nn.utils.get_total_norm(gradients, order)

    def clip_norm(self, parameters: list[Tensor], max_norm: float, order: float) -> Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, order)

    def clip_value(self, parameters: list[Tensor], limit: float) -> None:
        if any(parameter.grad is not None for parameter in parameters):
            torch.nn.utils.clip_grad_value_(parameters, limit)

    def join_uneven_inputs(self, joinables: Sequence[Any]) -> AbstractContextManager[None]:
        return nullcontext()

    def settle_weights(self) -> None:
        pass

    def replicated_parameters(self) -> dict[str, Parameter]:
        return {}

    def _trained_among(self, ids: set[int]) -> dict[str, Parameter]:
        if self._topology.loss.size == 1 or not replicas.is_checked():
            return {}
        named = self._prepared.named_parameters()
        return {
            name: parameter for name, parameter in named.items() if id(parameter) in ids and parameter.requires_grad
        }

    def window_state(self) -> dict[str, Any]:
        return {"mean": self._mean.state() if self._loop.micro_step or self._mean.is_open else {}, "reproducible": {}}

    def load_window_state(self, state: dict[str, Any]) -> None:
        self._mean = loss_weighting.WeightedMean.from_state(state["mean"])

    def wrapper_state(self, model: Module) -> dict[str, Any] | None:
        return None

    def load_wrapper_state(self, model: Module, state: dict[str, Any] | None) -> None:
        pass


def with_precision_and_compiler(model: Module, settings: ModelSettings, world: Runtime) -> Module:
    """What every strategy does to every model."""
    module = wrappers.bare(model)
    before = precision.applied(module)
    if before is not None and before != settings.precision:
        warn(
            f"This model was prepared with mixed_precision={before.mode!r}, and now uses {settings.precision.mode!r}.",
            ConfigurationWarning,
        )
    precision.apply(module, settings.precision, world)
    return wrappers.compiled(model, settings.dynamo)
