"""Training with sharded models, by FSDP2 and tensor parallelism.

What holds from step to step:

- Gradients are reduced after each backward pass, and so always lie in shards.
- FSDP pairs up the ranks' tensors by their order. So after each forward and backward pass the ranks compare which
  units ran, and raise if those differ.
- FSDP leaves a gradient unreduced if a unit runs twice under reentrant checkpointing. `backward` reduces that too.
- Parameters that FSDP does not manage, such as scalars, are averaged here, before anything uses their gradients.
- Models that are not sharded, such as one for evaluation, are left to the strategy for whole models.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import dtensor, nested, torch_private
from paceline.core.errors import ConfigurationError, DataError, TrainingWarning, warn
from paceline.distributed import watchdog
from paceline.distributed.topology import Topology
from paceline.loop.batch_info import BatchInfo
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import hidden_state, loss_weighting, master_weights, wrappers
from paceline.training.optimizer import has_shards, parameters_of
from paceline.training.precision import DTYPES
from paceline.training.prepared import Prepared
from paceline.training.strategies import fsdp_checks
from paceline.training.strategies.base import TRAINED_MARK, ModelSettings, Strategy, with_precision_and_compiler
from paceline.training.strategies.ddp import average_gradients


def is_to_be_sharded(model: Module, topology: Topology, evaluation_mode: bool) -> bool:
    """Whether a model came in shards, or the topology cuts it."""
    if wrappers.ddp_of(model) is not None:
        return False
    parameters = list(model.parameters())
    is_cut_here = bool(parameters) and topology.splits_models and not evaluation_mode
    return is_cut_here or any(map(dtensor.is_sharded, parameters))


class FSDPStrategy(Strategy):
    """The sharded models of one accelerator."""

    has_shards = True

    def __init__(
        self, loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared, for_whole_models: Strategy
    ) -> None:
        self._loop = loop
        self._topology = topology
        self._settings = settings
        self._prepared = prepared
        self._whole = for_whole_models
        self._models: list[Module] = []
        self._units: list[Any] = []
        """The modules that FSDP gathers as one."""
        self._parameters: list[Parameter] = []
        self._numbers: dict[int, int] = {}
        """Each parameter's place in that list, by its id."""
        self._successors: Any = WeakIdKeyDictionary()
        """For each parameter that sharding has replaced, the one in its place."""
        self._unmanaged: list[Parameter] = []
        self._owes_average = False
        """The unmanaged parameters have gradients that are not averaged yet."""
        self._entered_at = 0.0
        self._units_run = 0
        """A digest of the units that have run since the ranks last compared it, in order."""
        self._hooked: dict[int, Tensor] = {}
        self._used: set[int] = set()
        """The numbers of the parameters that this backward pass has reached."""
        self._reached_shard = False
        """This backward pass has come to a shard itself, and not through the unit that gathers it."""
        self._has_looked_for_stale = False

    @property
    def saves_shards(self) -> bool:  # type: ignore[override]
        """Unless the plugin asks for a full state dict."""
        plugin = self._settings.fsdp
        return plugin is None or bool(plugin.state_dict_type.name != "FULL_STATE_DICT")

    # Preparing

    def prepare(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        module = wrappers.bare(model)
        if module not in self._models:
            if not is_to_be_sharded(model, self._topology, evaluation_mode):
                return self._whole.prepare(model, place, evaluation_mode)
            self._shard(module, evaluation_mode)
        for optimizer in self._prepared.optimizers:
            self.adopt(optimizer.optimizer)
        return with_precision_and_compiler(model, self._settings, self._topology.world)

    def adopt(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for index, old in enumerate(group["params"]):
                group["params"][index] = new = self._successors.get(old, old)
                if new is not old and old in optimizer.state:
                    optimizer.state[new] = nested.map_tensors(partial(_cut_like, new), optimizer.state.pop(old))
            self._fit_kernels(group)
        for part in (optimizer, *hidden_state.inner_optimizers(optimizer).values()):
            if isinstance(part, Optimizer) and has_shards(part):
                part.register_step_pre_hook(lambda *_: self._settle())
                break

    def _fit_kernels(self, group: dict[str, Any]) -> None:
        """torch's kernels for lists of tensors want all of them on one mesh."""
        if len({getattr(parameter, "device_mesh", None) for parameter in group["params"]}) > 1:
            group.update({name: False for name in ("foreach", "fused") if name in group})

    def can_pickle(self, model: Module) -> bool:
        return wrappers.bare(model) not in self._models

    def _shard(self, model: Module, evaluation_mode: bool) -> None:
        from paceline.training.strategies import fsdp_wrap  # It imports parts of torch that take a second.

        if any(parameter in self._successors or id(parameter) in self._numbers for parameter in model.parameters()):
            raise ConfigurationError(
                "This model shares weights with one that is sharded already. Put both in one module, and prepare that."
            )
        fsdp_wrap.check_mesh(model, self._topology)
        if not (fsdp_wrap.has_units(model) or evaluation_mode):
            plugin = self._settings.fsdp or FullyShardedDataParallelPlugin()
            mode = self._settings.precision.mode
            for old, new in fsdp_wrap.shard(model, self._topology, plugin, mode, self._precision_policy()):
                self._successors[old] = new
        elif self._settings.precision.mode != "no" and not evaluation_mode:
            master_weights.warn_if_missing(model)
        vars(model).pop(TRAINED_MARK, None)  # It may be a copy of a model that DDP averages.
        self._watch(model)
        self._topology.level_rngs()

    def _precision_policy(self) -> Any:
        """The types in which FSDP gathers weights and sums gradients."""
        from torch.distributed.fsdp import MixedPrecisionPolicy

        plugin = self._settings.fsdp
        if plugin is not None and plugin.mixed_precision_policy is not None:
            return plugin.mixed_precision_policy
        mode = self._settings.precision.mode
        return MixedPrecisionPolicy() if mode == "no" else MixedPrecisionPolicy(DTYPES[mode], torch.float32)

    def _watch(self, model: Module) -> None:
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in units:
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._before_unit, len(self._units))))
            self._units.append(unit)
            # FSDP makes its buffers on first use, and those made under inference_mode could never be trained.
            unit.unshard()
            unit.reshard()
        self._models.append(model)
        managed = {id(shard) for unit in units for shard, _ in torch_private.gathered_parameters(unit)}
        self._unmanaged += [parameter for parameter in model.parameters() if id(parameter) not in managed]
        self._parameters += model.parameters()
        self._numbers = {id(parameter): number for number, parameter in enumerate(self._parameters)}
        model.register_forward_pre_hook(torch.compiler.disable(self._before_model), prepend=True)
        model.register_forward_hook(torch.compiler.disable(partial(self._after_model, units)))
        model.register_load_state_dict_pre_hook(_cut_whole_weights)
        if units and hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
            for module in model.modules():
                if hasattr(module, "generate"):  # transformers then keeps every rank generating until all are done.
                    vars(module)["_is_fsdp_managed_module"] = True

    # The forward pass

    def begin_micro_batch(self, iteration: Iteration | None, is_reentry: bool, models: Sequence[Any]) -> None:
        self._topology.level_rngs()
        self._whole.begin_micro_batch(iteration, is_reentry, models)

    def end_block(self) -> None:
        self._whole.end_block()

    def defer_sync(self, models: Sequence[Any]) -> AbstractContextManager[None] | None:
        return self._whole.defer_sync(models)

    def _before_model(self, *_: Any) -> None:
        batch = self._loop.current_batch()
        if batch and batch.uneven:
            raise DataError(
                "A sharded model needs every process, and some have no batch in this step. Use even_batches=True."
            )
        self._topology.level_rngs()
        self._owes_average |= torch.is_grad_enabled() and self._has_unmanaged_to_average()
        self._entered_at = time.perf_counter()

    def _before_unit(self, number: int, *_: Any) -> None:
        if self._entered_at:  # The first unit's weights come once every rank has arrived.
            watchdog.note_wait(time.perf_counter() - self._entered_at)
            self._entered_at = 0.0
        self._units_run = hash((self._units_run, number))

    def _after_model(self, units: list[Any], *_: Any) -> None:
        units_run = self._units_run
        self._units_run = 0
        self._entered_at = 0.0
        fsdp_checks.check_same_units(self._topology.loss, units_run)
        if not torch.is_grad_enabled():
            for unit in units:
                unit.reshard()

    # The backward pass

    def loss_factor(self, weight: float, batch: BatchInfo | None) -> float:
        return self._whole.loss_factor(weight, batch)

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        gathered = self._gathered()
        self._note_use_of(gathered)
        without_gradient = {number for number in gathered if self._parameters[number].grad is None}
        fills = all(hasattr(unit, "set_reduce_scatter_unused_params") for unit in self._units)
        discarded = gathered.values() if weight == 0 else ()
        with loss_weighting.gradients_discarded(discarded), _filling_unused(self._units if fills else ()):
            self._whole.backward(loss, weight, options)
        used, left = self._on_any_rank(gathered, may_differ=fills)
        if left:
            self._reduce_left(left, fills)
        for number in without_gradient - used:
            self._parameters[number].grad = None
        if self._reached_shard and weight is not None and self._topology.loss.size > 1:
            warn(
                "The loss uses a sharded parameter outside the model's forward pass, as through full_tensor(). That "
                "gradient is not averaged over the processes, so it is wrong whenever their batches have different "
                "weights. Compute that term inside the forward pass of the module that has the parameter.",
                TrainingWarning,
            )
        self._owes_average = self._has_unmanaged_to_average()
        if self._owes_average and self._loop.sync_gradients:
            self._settle()
        if not self._has_looked_for_stale:
            self._warn_of_stale()

    def _gathered(self) -> dict[int, Any]:
        """What gets the gradient in each trained shard's place, by the shard's number."""
        pairs = (pair for unit in self._units for pair in torch_private.gathered_parameters(unit))
        return {self._numbers[id(shard)]: gathered for shard, gathered in pairs if gathered.requires_grad}

    def _note_use_of(self, gathered: dict[int, Any]) -> None:
        self._used.clear()
        self._reached_shard = False
        new = {number: one for number, one in gathered.items() if self._hooked.get(number) is not one}
        for number, parameter in new.items():
            self._hooked[number] = parameter
            parameter.register_post_accumulate_grad_hook(lambda _, number=number: self._used.add(number))
            if self._parameters[number].requires_grad:
                self._parameters[number].register_hook(partial(self._note_reached_shard, number))
        for unit in self._units if new else ():
            torch_private.reread_trained_types(unit)

    def _note_reached_shard(self, number: int, _: Tensor) -> None:
        self._used.add(number)
        self._reached_shard = True

    def _on_any_rank(self, gathered: dict[int, Any], may_differ: bool) -> tuple[set[int], set[int]]:
        """The used parameters, and those whose gradient is left unreduced. Raises if FSDP has mixed up two layers."""
        count = len(self._parameters)
        own = self._used | {count + number for number, one in gathered.items() if one.grad is not None}
        found = fsdp_checks.used_on_any_rank(self._topology.loss, self._units_run, own, 2 * count, may_differ)
        return {number for number in found if number < count}, {number - count for number in found if number >= count}

    def _reduce_left(self, left: set[int], fills: bool) -> None:
        units = [
            unit
            for unit in self._units
            if any(self._numbers[id(shard)] in left for shard, _ in torch_private.gathered_parameters(unit))
        ]
        # One call covers a model's units, and the ranks may have gradients left in different ones.
        for model in self._models:
            modules = set(model.modules())
            if own := [unit for unit in units if unit in modules]:
                with _filling_unused(own if fills else ()):
                    torch_private.reduce_left_gradients(own[0])

    def _has_unmanaged_to_average(self) -> bool:
        return bool(self._unmanaged) and self._topology.loss.size > 1

    def _warn_of_stale(self) -> None:
        self._has_looked_for_stale = True
        trained = {id(parameter) for optimizer in self._prepared.optimizers for parameter in parameters_of(optimizer)}
        if stale := sum(new.requires_grad and id(new) not in trained for new in self._successors.values()):
            warn(
                f"Something still holds {stale} parameters that sharding has replaced. If that is an optimizer, it "
                "trains nothing: pass it to prepare().",
                TrainingWarning,
            )

    # Using the gradients

    def settle_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        self._settle()
        # A list that was made before `prepare` holds what the shards have replaced.
        return [self._successors.get(parameter, parameter) for parameter in parameters]

    def _settle(self) -> None:
        """A script that calls `loss.backward()` itself has not had the unmanaged gradients averaged."""
        self.settle_weights()
        if self._owes_average and self._loop.sync_gradients:
            self._owes_average = False
            average_gradients(self._topology.loss, self._unmanaged)

    def gradient_norm(self, parameters: list[Tensor], order: float) -> Tensor:
        # Each rank adds what it holds, divided by the ranks that hold the same.
        world = self._topology.world
        order = float(order)
        if not order > 0:
            raise ConfigurationError(f"norm_type={order:g} is not valid for a sharded model. Use a positive one.")
        terms = [torch.zeros((), device=world.device)]
        for gradient in _summed_gradients(parameters):
            if (shard := dtensor.local(gradient)).numel():
                norm = torch.linalg.vector_norm(shard, order, dtype=torch.promote_types(shard.dtype, torch.float32))
                share = dtensor.count(gradient) / world.size
                terms.append((norm if order == math.inf else norm.double() ** order * share).to(world.device))
        stacked = torch.stack(terms).double()
        if order == math.inf:
            largest = stacked.max().nan_to_num(math.inf, math.inf)  # A maximum over the ranks may drop a NaN.
            dist.all_reduce(largest, dist.ReduceOp.MAX, world.group_for(largest))
            return largest.float()
        total = stacked.sum()
        dist.all_reduce(total, dist.ReduceOp.SUM, world.group_for(total))
        return (total ** (1 / order)).float()

    def clip_norm(self, parameters: list[Tensor], max_norm: float, order: float) -> Tensor:
        norm = self.gradient_norm(parameters, order)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        factors = {norm.device: factor}
        for shard in map(dtensor.local, _summed_gradients(parameters)):
            if shard.device not in factors:
                factors[shard.device] = factor.to(shard.device)
            shard.detach().mul_(factors[shard.device])
        return norm

    def clip_value(self, parameters: list[Tensor], limit: float) -> None:
        for gradient in _summed_gradients(parameters):
            dtensor.local(gradient).detach().clamp_(-limit, limit)

    def join_uneven_inputs(self, joinables: Sequence[Any]) -> AbstractContextManager[None]:
        if self._topology.data.size > 1:
            raise ConfigurationError("A sharded model needs every process in every step. Use even_batches=True.")
        return self._whole.join_uneven_inputs(joinables)

    # Checkpoints

    def settle_weights(self) -> None:
        # With `reshard_after_forward=False`, a forward pass leaves copies in place that a step would not reach.
        for unit in self._units:
            unit.reshard()

    def replicated_parameters(self) -> dict[str, Parameter]:
        return self._whole.replicated_parameters()

    def window_state(self) -> dict[str, Any]:
        return self._whole.window_state()

    def load_window_state(self, state: dict[str, Any]) -> None:
        self._whole.load_window_state(state)

    def wrapper_state(self, model: Module) -> dict[str, Any] | None:
        return self._whole.wrapper_state(model)

    def load_wrapper_state(self, model: Module, state: dict[str, Any] | None) -> None:
        self._whole.load_wrapper_state(model, state)


@contextmanager
def _filling_unused(units: Sequence[Any]) -> Iterator[None]:
    """A rank then sends zeros for a parameter that only others have used."""
    for unit in units:
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_reduce_scatter_unused_params(False, recurse=False)


def _summed_gradients(parameters: list[Tensor]) -> Iterator[Tensor]:
    """The gradients, with the sums that tensor parallelism has left pending done in place."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad = gradient = dtensor.summed(parameter.grad)
            yield gradient


def _cut_whole_weights(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`load_state_dict` then takes unsharded weights too, if every process has them."""
    from torch.distributed.tensor import distribute_tensor

    for name, own in model.state_dict(prefix=prefix).items():
        given: Any = state.get(name)
        if dtensor.is_sharded(own) and type(given) in (Tensor, Parameter) and given.shape == own.shape:
            state[name] = distribute_tensor(given.detach(), own.device_mesh, own.placements, src_data_rank=None)


def _cut_like(parameter: Any, state: Tensor) -> Tensor:
    if state.shape != parameter.shape or not dtensor.is_sharded(parameter):
        return state
    from torch.distributed.tensor import distribute_tensor

    unsharded = torch.zeros_like(state, device="cpu") if state.is_meta else state
    return distribute_tensor(unsharded, parameter.device_mesh, parameter.placements).to(parameter.device)
