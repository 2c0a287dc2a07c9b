"""Training with sharded models. Their gradients are reduced after each backward pass, and so always lie in shards."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from paceline.core import nested, shards
from paceline.core.errors import ConfigurationError, DataError, warn
from paceline.core.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.core.step import StepState
from paceline.runtime import mesh, messages
from paceline.runtime.mesh import Grid
from paceline.training import ddp, units


class Sharding:
    """The sharded models of one accelerator."""

    def __init__(self, grid: Grid, plugin: FullyShardedDataParallelPlugin | None, step: StepState) -> None:
        self.grid, self.plugin, self._step = grid, plugin, step
        self.models: list[Module] = []
        self._successors: Any = WeakIdKeyDictionary()
        self._units: list[Any] = []
        self._shards: list[Parameter] = []
        self._gathered: dict[int, Parameter] = {}
        """What FSDP puts in a shard's place while its unit runs, by the shard's number."""
        self._unsharded: list[Parameter] = []
        self._ran = 0
        """A digest of the units that have run since the last backward pass, in order."""
        self._used: set[int] = set()
        self._checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self.grid, None, self._step)

    def prepare(self, model: Module, precision: str, evaluation_mode: bool) -> bool:
        """Shard a model if it is to be. Returns whether it is sharded now."""
        parameters, plugin = list(model.parameters()), self.plugin
        came_in_pieces = any(map(shards.is_sharded, parameters))
        if model in self.models:
            return True
        if not came_in_pieces and (evaluation_mode or not parameters or not self.grid.splits_models):
            if plugin and plugin.activation_checkpointing and parameters and not evaluation_mode:
                units.recompute(model, units.choose(model, plugin._policy_for(model)))
            return False
        from paceline.training import fsdp

        if any(it in self._successors for it in parameters) or set(map(id, parameters)) & set(map(id, self._shards)):
            raise ConfigurationError(
                "This model shares weights with one that is sharded already. Put both in one module, and prepare that."
            )
        fsdp.check_mesh(model, self.grid)
        if not (fsdp.is_sharded_already(model) or evaluation_mode):
            for old, new in fsdp.shard(model, self.grid, plugin or FullyShardedDataParallelPlugin(), precision):
                self._successors[old] = new
        self._watch(model)
        mesh.level_generators(self.grid.data)
        return True

    def relink(self, optimizer: Optimizer) -> None:
        """Give an optimizer that was built before its model was sharded the shards, and its state likewise."""
        for group in optimizer.param_groups if self.models else ():
            for at, old in enumerate(group["params"]):
                group["params"][at] = new = self._successors.get(old, old)
                if new is not old and old in optimizer.state:
                    optimizer.state[new] = nested.map_tensors(partial(_cut_like, new), optimizer.state.pop(old))
            if len({getattr(it, "device_mesh", None) for it in group["params"]}) > 1:
                # torch's kernels for lists of tensors want all of them on one mesh.
                group.update({name: False for name in ("foreach", "fused") if name in group})
        if self.owns(optimizer):
            optimizer.register_step_pre_hook(lambda *_: self.reshard())

    def current(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """A list that was made before `prepare` holds what the shards have replaced."""
        return [self._successors.get(it, it) for it in parameters] if self.models else parameters

    def gathered(self) -> list[Parameter]:
        return list(self._gathered.values())

    def owns(self, optimizer: Optimizer) -> bool:
        return any(shards.is_sharded(it) for group in optimizer.param_groups for it in group["params"])

    def reshard(self) -> None:
        """With `reshard_after_forward=False`, a forward pass leaves copies in place that a step would not reach."""
        _reshard(self._units)

    @contextmanager
    def backward(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """FSDP pairs up the ranks' tensors by their order, and would add one layer's gradient to another's."""
        fills = all(hasattr(unit, "set_reduce_scatter_unused_params") for unit in self._units)
        without = [at for at, it in enumerate(self._shards) if it.grad is None]
        self._used.clear()
        self._fill_unused(fills, True)
        try:
            yield
        finally:
            self._fill_unused(fills, False)
        reports, self._ran = messages.exchange(self.grid.data, (self._ran, self._used)), 0
        if any(ran != reports[0][0] or not (fills or used == reports[0][1]) for ran, used in reports):
            raise DataError(
                "The processes ran different parts of a sharded model, so its weights and gradients are mixed up. Take "
                "the same path on each, or wrap only modules that all of them run."
            )
        for at in set(without).difference(*(used for _, used in reports)):
            self._shards[at].grad = None
        if self._step.sync_gradients and self._unsharded and self.grid.data.size > 1:
            ddp.average_gradients(self.grid.data, self._unsharded)
        if not self._checked:
            self._warn_of_stale(optimizers)

    def norm(self, parameters: list[torch.Tensor], order: float) -> torch.Tensor:
        """The norm of the whole gradient. Each rank adds what it holds, divided by the ranks that hold the same."""
        world, order = self.grid.world, float(order)
        if not order > 0:
            raise ConfigurationError(f"norm_type={order:g} is not valid for a sharded model. Use a positive one.")
        terms = [torch.zeros((), device=world.device)]
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = gradient = shards.summed(parameter.grad)
                if (part := shards.local(gradient)).numel():
                    norm = torch.linalg.vector_norm(part, order, dtype=torch.promote_types(part.dtype, torch.float32))
                    share = shards.count(gradient) / world.size
                    terms.append((norm if order == math.inf else norm.double() ** order * share).to(world.device))
        stacked = torch.stack(terms).double()
        total = stacked.max() if order == math.inf else stacked.sum()
        # A maximum over the ranks may drop a NaN.
        total = total.nan_to_num(math.inf, math.inf) if order == math.inf else total
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, world.group_for(total))
        return (total if order == math.inf else total ** (1 / order)).float()

    def _watch(self, model: Module) -> None:
        from torch.distributed.fsdp import FSDPModule

        own = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._units += own
        self.reshard()
        self.models.append(model)
        managed = {id(it) for unit in own for it in unit.parameters() if shards.is_sharded(it)}
        self._unsharded += [it for it in model.parameters() if id(it) not in managed]
        numbers = {id(it): at for at, it in enumerate(model.parameters(), len(self._shards))}
        self._shards += model.parameters()
        for number, unit in enumerate(own, len(self._units) - len(own)):
            places = [numbers[id(it)] for it in unit.parameters()]
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._unit_runs, number, places)))
        for at, parameter in ((numbers[id(it)], it) for it in model.parameters() if id(it) not in managed):
            self._note_gathered(at, parameter)
        model.register_forward_pre_hook(torch.compiler.disable(self._model_runs), prepend=True)
        model.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else _reshard(own))

    def _model_runs(self, *_: Any) -> None:
        current = self._step.current_pass()
        if current and current.receipt and current.receipt.uneven:
            raise DataError(
                "A sharded model needs every process, and some have no batch in this step. Use even_batches=True."
            )
        mesh.level_generators(self.grid.data)

    def _unit_runs(self, number: int, places: list[int], unit: Module, _: Any) -> None:
        if torch.is_grad_enabled():
            self._ran = hash((self._ran, number))
            for at, parameter in zip(places, unit.parameters(), strict=True):
                if parameter is not self._shards[at]:
                    self._note_gathered(at, parameter)

    def _note_gathered(self, at: int, parameter: Parameter) -> None:
        if parameter.requires_grad and self._gathered.get(at) is not parameter:
            self._gathered[at] = parameter
            parameter.register_post_accumulate_grad_hook(lambda _: self._used.add(at))

    def _fill_unused(self, possible: bool, on: bool) -> None:
        for unit in self._units if possible else ():
            unit.set_reduce_scatter_unused_params(on, recurse=False)

    def _warn_of_stale(self, optimizers: Sequence[Optimizer]) -> None:
        self._checked = True
        trained = {id(it) for optimizer in optimizers for group in optimizer.param_groups for it in group["params"]}
        if stale := sum(new.requires_grad and id(new) not in trained for new in self._successors.values()):
            warn(
                f"Something still holds {stale} parameters that sharding has replaced. If that is an optimizer, it "
                "trains nothing: pass it to prepare()."
            )


class LeftOut(Module):
    """Stands for a sharded model in a pickled accelerator."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigurationError(
            "This accelerator is a copy, and sharded models and their optimizers cannot be copied. Build and prepare "
            "them again on a new one, and load a checkpoint."
        )

    state_dict = load_state_dict = forward


def clip(parameters: list[torch.Tensor], norm: torch.Tensor, max_norm: float) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    factors = {norm.device: factor}
    for part in (shards.local(it.grad) for it in parameters if it.grad is not None):
        if part.device not in factors:
            factors[part.device] = factor.to(part.device)
        part.detach().mul_(factors[part.device])


def clamp(parameters: list[torch.Tensor], limit: float) -> None:
    for parameter in (it for it in parameters if it.grad is not None):
        parameter.grad = shards.summed(parameter.grad)
        shards.local(parameter.grad).detach().clamp_(-limit, limit)


def _reshard(chosen: list[Any]) -> None:
    for unit in chosen:
        unit.reshard()


def _cut_like(parameter: Any, state: torch.Tensor) -> torch.Tensor:
    if state.shape != parameter.shape or not shards.is_sharded(parameter):
        return state
    from torch.distributed.tensor import distribute_tensor

    whole = torch.zeros_like(state, device="cpu") if state.is_meta else state
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements).to(parameter.device)
