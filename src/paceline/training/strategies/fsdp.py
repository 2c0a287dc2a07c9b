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

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import dtensor, nested, torch_private
from paceline.core.errors import ConfigurationError, DataError, TrainingWarning, warn
from paceline.distributed import objects
from paceline.distributed.topology import Topology
from paceline.loop.state import Loop
from paceline.training.strategies import ddp, units

_MIXED_UP = (
    "The processes ran different parts of a sharded model, so its weights and gradients are mixed up. Take the same "
    "path on each, or wrap only modules that all of them run."
)


class Sharding:
    """The sharded models of one accelerator."""

    def __init__(self, grid: Topology, plugin: FullyShardedDataParallelPlugin | None, step: Loop) -> None:
        self.grid, self.plugin, self._step = grid, plugin, step
        self.models: list[Module] = []
        self._successors: Any = WeakIdKeyDictionary()
        self._units: list[Any] = []
        self._shards: list[Parameter] = []
        self._numbers: dict[int, int] = {}
        self._hooked: dict[int, torch.Tensor] = {}
        self._unsharded: list[Parameter] = []
        """What FSDP does not manage."""
        self._owes_average = False
        self._ran = 0
        """A digest of the units that have run since the ranks last compared it, in order."""
        self._used: set[int] = set()
        self._checked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self.grid, None, self._step)

    def prepare(self, model: Module, precision: str, evaluation_mode: bool) -> bool:
        """Shard a model if it is to be. Returns whether it is sharded now."""
        parameters, plugin = list(model.parameters()), self.plugin
        came_in_pieces = any(map(dtensor.is_sharded, parameters))
        if model in self.models:
            return True
        if not came_in_pieces and (evaluation_mode or not parameters or not self.grid.splits_models):
            if plugin and plugin.activation_checkpointing and parameters and not evaluation_mode:
                units.recompute(model, units.choose(model, plugin._policy_for(model)))
            return False
        from paceline.training.strategies import fsdp_wrap

        if any(it in self._successors for it in parameters) or set(map(id, parameters)) & set(map(id, self._shards)):
            raise ConfigurationError(
                "This model shares weights with one that is sharded already. Put both in one module, and prepare that."
            )
        fsdp_wrap.check_mesh(model, self.grid)
        if not (fsdp_wrap.is_sharded_already(model) or evaluation_mode):
            for old, new in fsdp_wrap.shard(model, self.grid, plugin or FullyShardedDataParallelPlugin(), precision):
                self._successors[old] = new
        self._watch(model)
        self.grid.level_rngs()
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
            optimizer.register_step_pre_hook(lambda *_: self.settle())

    def current(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """A list that was made before `prepare` holds what the shards have replaced."""
        return [self._successors.get(it, it) for it in parameters] if self.models else parameters

    def gathered(self) -> dict[int, Any]:
        """What gets the gradient in each trained shard's place, by the shard's number."""
        pairs = (pair for unit in self._units for pair in torch_private.gathered_parameters(unit))
        return {self._numbers[id(part)]: whole for part, whole in pairs if whole.requires_grad}

    def owns(self, optimizer: Optimizer) -> bool:
        return any(dtensor.is_sharded(it) for group in optimizer.param_groups for it in group["params"])

    def reshard(self) -> None:
        """With `reshard_after_forward=False`, a forward pass leaves copies in place that a step would not reach."""
        _reshard(self._units)

    def settle(self) -> None:
        """Before gradients are used. A script that calls `loss.backward()` has not had the whole ones averaged."""
        self.reshard()
        if self._owes_average and self._step.sync_gradients:
            self._owes_average = False
            ddp.average_gradients(self.grid.data, self._unsharded)

    @contextmanager
    def backward(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """FSDP pairs up the ranks' tensors by their order, and would add one layer's gradient to another's."""
        fills = all(hasattr(unit, "set_reduce_scatter_unused_params") for unit in self._units)
        gathered = self.gathered()
        for at, whole in gathered.items():
            if self._hooked.get(at) is not whole:
                self._hooked[at] = whole
                whole.register_post_accumulate_grad_hook(lambda _, at=at: self._used.add(at))
        without = {at for at in gathered if self._shards[at].grad is None}
        self._used.clear()
        self._fill_unused(fills, True)
        try:
            yield
        finally:
            self._fill_unused(fills, False)
        ran, used = zip(*objects.exchange(self.grid.data, (self._ran, self._used)), strict=True)
        if len(set(ran)) > 1 or (not fills and any(it != used[0] for it in used)):
            raise DataError(_MIXED_UP)
        for at in without.difference(*used):
            self._shards[at].grad = None
        self._owes_average = bool(self._unsharded) and self.grid.data.size > 1
        if self._owes_average and self._step.sync_gradients:
            self.settle()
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
                parameter.grad = gradient = dtensor.summed(parameter.grad)
                if (part := dtensor.local(gradient)).numel():
                    norm = torch.linalg.vector_norm(part, order, dtype=torch.promote_types(part.dtype, torch.float32))
                    share = dtensor.count(gradient) / world.size
                    terms.append((norm if order == math.inf else norm.double() ** order * share).to(world.device))
        stacked = torch.stack(terms).double()
        total = stacked.max() if order == math.inf else stacked.sum()
        # A maximum over the ranks may drop a NaN.
        total = total.nan_to_num(math.inf, math.inf) if order == math.inf else total
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, world.group_for(total))
        return (total if order == math.inf else total ** (1 / order)).float()

    def _watch(self, model: Module) -> None:
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        own: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for unit in own:
            unit.register_forward_pre_hook(torch.compiler.disable(partial(self._unit_runs, len(self._units))))
            self._units.append(unit)
            # FSDP makes its buffers on first use, and those made under inference_mode could never be trained.
            unit.unshard()
            unit.reshard()
        self.models.append(model)
        managed = {id(part) for unit in own for part, _ in torch_private.gathered_parameters(unit)}
        self._unsharded += [it for it in model.parameters() if id(it) not in managed]
        self._shards += model.parameters()
        self._numbers = {id(it): at for at, it in enumerate(self._shards)}
        model.register_forward_pre_hook(torch.compiler.disable(self._model_runs), prepend=True)
        model.register_forward_hook(torch.compiler.disable(partial(self._model_ran, own)))
        model.register_load_state_dict_pre_hook(_cut_whole_weights)
        if own and hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
            for module in (it for it in model.modules() if hasattr(it, "generate")):
                # transformers then keeps every rank generating until all have finished.
                vars(module)["_is_fsdp_managed_module"] = True

    def _model_runs(self, *_: Any) -> None:
        current = self._step.current_iteration()
        if current and current.batch_info and current.batch_info.uneven:
            raise DataError(
                "A sharded model needs every process, and some have no batch in this step. Use even_batches=True."
            )
        self.grid.level_rngs()
        self._owes_average |= torch.is_grad_enabled() and bool(self._unsharded) and self.grid.data.size > 1

    def _unit_runs(self, number: int, *_: Any) -> None:
        self._ran = hash((self._ran, number))

    def _model_ran(self, own: list[Any], *_: Any) -> None:
        ran, self._ran = objects.exchange(self.grid.data, self._ran), 0
        if len(set(ran)) > 1:
            raise DataError(_MIXED_UP)
        if not torch.is_grad_enabled():
            _reshard(own)

    def _fill_unused(self, possible: bool, on: bool) -> None:
        for unit in self._units if possible else ():
            unit.set_reduce_scatter_unused_params(on, recurse=False)

    def _warn_of_stale(self, optimizers: Sequence[Optimizer]) -> None:
        self._checked = True
        trained = {id(it) for optimizer in optimizers for group in optimizer.param_groups for it in group["params"]}
        if stale := sum(new.requires_grad and id(new) not in trained for new in self._successors.values()):
            warn(
                f"Something still holds {stale} parameters that sharding has replaced. If that is an optimizer, it "
                "trains nothing: pass it to prepare().",
                TrainingWarning,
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
    for part in (dtensor.local(it.grad) for it in parameters if it.grad is not None):
        if part.device not in factors:
            factors[part.device] = factor.to(part.device)
        part.detach().mul_(factors[part.device])


def clamp(parameters: list[torch.Tensor], limit: float) -> None:
    for parameter in (it for it in parameters if it.grad is not None):
        parameter.grad = dtensor.summed(parameter.grad)
        dtensor.local(parameter.grad).detach().clamp_(-limit, limit)


def _reshard(chosen: list[Any]) -> None:
    for unit in chosen:
        unit.reshard()


def _cut_whole_weights(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """`load_state_dict` then takes whole weights too, if every process has them."""
    from torch.distributed.tensor import distribute_tensor

    for name, own in model.state_dict(prefix=prefix).items():
        given: Any = state.get(name)
        if dtensor.is_sharded(own) and type(given) in (torch.Tensor, Parameter) and given.shape == own.shape:
            state[name] = distribute_tensor(given.detach(), own.device_mesh, own.placements, src_data_rank=None)


def _cut_like(parameter: Any, state: torch.Tensor) -> torch.Tensor:
    if state.shape != parameter.shape or not dtensor.is_sharded(parameter):
        return state
    from torch.distributed.tensor import distribute_tensor

    whole = torch.zeros_like(state, device="cpu") if state.is_meta else state
    return distribute_tensor(whole, parameter.device_mesh, parameter.placements).to(parameter.device)
