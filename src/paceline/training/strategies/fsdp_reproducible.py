"""`reproducible=True` for sharded models: the bits of an unsharded run, on any number of ranks.

`ReproducibleStrategy` still leads each update, and sums the parameters that stay whole. What differs is in these files:

| Source of difference | File |
|---|---|
| FSDP's reduce-scatter | `ordered_scatter` |
| The norm for clipping | `whole_norm` |
| The optimizer's kernels | `exact_steps` |
| Weights that are gathered in half precision | `weight_casts` |
| FSDP's node at a unit's inputs | `unit_inputs` |
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from paceline.core import dtensor, torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, UnsupportedError, warn
from paceline.distributed import objects
from paceline.distributed.topology import Topology
from paceline.loop.batch_info import Window
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import wrappers
from paceline.training.optimizer import has_shards
from paceline.training.precision import DTYPES
from paceline.training.prepared import Prepared
from paceline.training.strategies import exact_steps, fsdp_checks, gradient_rows, reproducible, whole_norm
from paceline.training.strategies.base import ModelSettings
from paceline.training.strategies.fsdp import FSDPStrategy
from paceline.training.strategies.ordered_scatter import Leaves, OrderedScatter
from paceline.training.strategies.reproducible import OpenUpdate, ReproducibleStrategy, ShardSums
from paceline.training.strategies.weight_casts import WeightCasts


class ReproducibleFSDPStrategy(FSDPStrategy, ShardSums):
    """The sharded models of an accelerator that has `reproducible=True`."""

    def __init__(
        self, loop: Loop, topology: Topology, settings: ModelSettings, prepared: Prepared, whole: ReproducibleStrategy
    ) -> None:
        super().__init__(loop, topology, settings, prepared, whole)
        self._leader = whole
        self._shard_group = topology.along("dp_shard")
        self._replica_group = topology.along("dp_replicate")
        self._scatters: list[OrderedScatter] = []
        self._managed: set[int] = set()
        """The ids of the shards, and of the gathered parameters that stand in their place at times."""
        self._trained: list[Parameter] | None = None
        """The shards that the open update trains."""
        self._builds_graph = False
        """A model was called with gradients on. Reentrant checkpointing turns them off around its units."""
        self._sample: tuple[Parameter, Tensor] | None = None
        """The smallest shard that has a finished gradient, with a copy of that, until the gradients are first used."""

    # Preparing

    def prepare(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        is_new = wrappers.bare(model) not in self._models
        if is_new and any(map(dtensor.is_sharded, model.parameters())):
            raise ConfigurationError(reproducible.CAME_SHARDED)
        if is_new and not evaluation_mode:
            self._check_can_shard(model)
        return super().prepare(model, place, evaluation_mode)

    def adopt(self, optimizer: Optimizer) -> None:
        super().adopt(optimizer)
        self._whole.adopt(optimizer)
        if has_shards(optimizer):
            exact_steps.step_on_shards(optimizer, before_step=self._warn_if_changed)

    def _fit_kernels(self, group: dict[str, Any]) -> None:
        pass  # They must be those of an unsharded run.

    def _check_can_shard(self, model: Module) -> None:
        from torch.distributed.fsdp import FSDPModule

        if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UnsupportedError(
                f"reproducible=True cannot shard a model with torch {torch.__version__}, whose FSDP lacks "
                "set_reduce_scatter_unused_params. Use torch 2.13 or later."
            )
        is_compiled = any(torch_private.compiled_original(module) is not None for module in model.modules())
        if is_compiled or self._settings.dynamo.backend not in (None, "no"):
            raise ConfigurationError(
                "reproducible=True cannot shard a compiled model: FSDP divides its graph, so its kernels are not those "
                "of one process. Leave out torch.compile and dynamo_backend."
            )
        reproducible.check_no_sync_batch_norm(model)
        if self._settings.precision.mode == "no":
            _check_types([parameter for parameter in model.parameters() if parameter.requires_grad])

    def _precision_policy(self) -> Any:
        """Weights are gathered in their own type, and autocast converts them as it does in an unsharded run."""
        from torch.distributed.fsdp import MixedPrecisionPolicy

        plugin = self._settings.fsdp
        given = (plugin and plugin.mixed_precision_policy) or MixedPrecisionPolicy()
        mode = self._settings.precision.mode
        if given.param_dtype not in (None, torch.float32, DTYPES[mode]) or given.output_dtype is not None:
            raise ConfigurationError(
                f"With reproducible=True a sharded model computes as an unsharded one does under mixed_precision="
                f"{mode!r}, but mixed_precision_policy is {given}. Leave that out, and set mixed_precision."
            )
        return MixedPrecisionPolicy()

    def _watch(self, model: Module) -> None:
        known = len(self._units)
        super()._watch(model)
        for unit in self._units[known:]:
            self._scatters.append(OrderedScatter(unit, self._shard_group, self._replica_group))
            WeightCasts(unit)
            self._managed.update(id(one) for pair in torch_private.gathered_parameters(unit) for one in pair)
        self._leader.shards = self

    def _has_unmanaged_to_average(self) -> bool:
        return False  # They are summed with the whole models.

    # A micro-batch

    def begin_micro_batch(self, iteration: Iteration | None, is_reentry: bool, models: Sequence[Any]) -> None:
        if is_reentry:  # This block may be given other weights than those that are gathered.
            self.settle_weights()
        super().begin_micro_batch(iteration, is_reentry, models)

    def _before_model(self, *_: Any) -> None:
        super()._before_model()
        self._builds_graph = torch.is_grad_enabled()

    def _before_unit(self, number: int, *_: Any) -> None:
        super()._before_unit(number)
        if self._builds_graph or torch.is_grad_enabled():
            self._scatters[number].note_run()

    def _after_model(self, units: list[Any], *_: Any) -> None:
        self._builds_graph = False
        super()._after_model(units)

    def backward(self, loss: Tensor, weight: float | None, options: dict[str, Any]) -> None:
        self._whole.backward(loss, weight, options)
        if not self._has_looked_for_stale:
            self._warn_of_stale()

    def whole_among(self, parameters: list[Parameter]) -> list[Parameter]:
        return [parameter for parameter in parameters if id(parameter) not in self._managed]

    def trained_shards(self, begins_update: bool) -> list[Parameter]:
        now = [one for one in self._parameters if one.requires_grad and id(one) in self._managed]
        if begins_update or self._trained is None:
            _check_types(now)
            self._trained = now
            for scatter in self._scatters:
                scatter.begin_update()
        gradient_rows.check_same_are_trained(now, self._trained)
        return now

    def differentiate(
        self, loss: Tensor, options: dict[str, Any], update: OpenUpdate, window: Window, weight: float
    ) -> None:
        first = self._topology.data.rank - self._shard_group.rank
        leaves = Leaves(window.micro_batches[first : first + self._shard_group.size], window.size, bool(weight))
        for number, scatter in enumerate(self._scatters):
            scatter.begin_backward(update.shard_trees.setdefault(number, {}), leaves)
        try:
            loss.backward(**options)
        finally:
            for scatter in self._scatters:
                scatter.stop_listening()
        self.settle_weights()
        self._note_used(update, bool(weight))
        for scatter in self._scatters:
            scatter.end_backward(leaves)

    def _note_used(self, update: OpenUpdate, own_counts: bool) -> None:
        """The ranks also agree here that they ran the same units, and that no gradient has missed the tree."""
        used = {self._numbers[id(shard)] for scatter in self._scatters for shard in scatter.used if own_counts}
        too_late = len(self._parameters)
        if any(scatter.has_missed_gradients for scatter in self._scatters):
            used.add(too_late)
        direct = too_late + 1
        if any(scatter.has_reached_shard for scatter in self._scatters):
            used.add(direct)
        used = fsdp_checks.used_on_any_rank(self._topology.loss, self._units_run, used, direct + 1, may_differ=True)
        if direct in used:
            raise ConfigurationError(
                "The loss uses a sharded parameter outside the model's forward pass, as through full_tensor(), and "
                "reproducible=True cannot add that gradient in order. Compute that term inside the forward pass of the "
                "module that has the parameter, or use the optimizer's weight_decay."
            )
        if too_late in used:
            raise ConfigurationError(
                "A sharded module's weights got a gradient after FSDP had reduced that module's, so reproducible=True "
                "cannot add it in order. Use a wrapped module's weights only by calling that module, and checkpoint "
                "one that runs twice with use_reentrant=False."
            )
        update.used_shards |= used

    def give_means(self, update: OpenUpdate, window: Window, factor: float) -> None:
        own_nodes = next((list(tree) for tree in update.shard_trees.values() if tree), [])
        nodes = objects.exchange(self._replica_group, own_nodes)
        for number, scatter in enumerate(self._scatters):
            tree = update.shard_trees.pop(number)
            are_used = [self._numbers[id(shard)] in update.used_shards for shard in scatter.trained]
            if any(are_used):
                means = scatter.means(tree, nodes, window.size, factor)
                for shard, mean, is_used in zip(scatter.trained, means, are_used, strict=True):
                    shard.grad = mean if is_used else None
        smallest = min((one for one in self._trained or () if one.grad is not None), key=Tensor.numel, default=None)
        if smallest is not None and not self._loop.scaling:  # Unscaling changes the gradients too.
            self._sample = smallest, dtensor.local(smallest.grad).clone()

    # Using the gradients

    def settle_gradients(self, parameters: list[Tensor]) -> list[Tensor]:
        self._warn_if_changed()
        return super().settle_gradients(parameters)

    def _warn_if_changed(self) -> None:
        if self._sample is None:
            return
        shard, given = self._sample
        self._sample = None
        # Values are compared, since torch's kernels for lists do not count as a version of a DTensor.
        now = given if shard.grad is None else dtensor.local(shard.grad)
        if not torch.allclose(now, given, rtol=0, atol=0, equal_nan=True) and now.any():
            warn(
                "Something has changed a sharded model's gradients in place. If it took their norm, as "
                "torch.nn.utils.clip_grad_norm_ does, the bits depend on the number of processes in spite of "
                "reproducible=True. Use accelerator.clip_grad_norm_.",
                TrainingWarning,
            )

    def gradient_norm(self, parameters: list[Tensor], order: float) -> Tensor:
        # In an unsharded run, the gradients of each type lie in one row.
        offsets = {}
        lengths: Counter[torch.dtype] = Counter()
        for parameter in self._prepared.parameters():
            offsets[id(parameter)] = lengths[parameter.dtype]
            lengths[parameter.dtype] += parameter.numel()
        gradients = [(one.grad, offsets.get(id(one), 0)) for one in parameters if one.grad is not None]
        return whole_norm.total_norm(self._shard_group, gradients, order)


def _check_types(trained: list[Parameter]) -> None:
    for parameter in trained:
        if parameter.dtype not in (torch.float32, torch.float64):
            raise ConfigurationError(
                f"reproducible=True cannot step sharded weights in {parameter.dtype}, whose rounding depends on where "
                "they are cut. Set mixed_precision, which keeps them in fp32."
            )
