"""Cutting a model into shards, one unit at a time, so that no device ever holds the whole of it."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import Module, Parameter

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import dtensor
from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.core.fingerprint import tensor_bytes
from paceline.distributed import objects
from paceline.distributed.topology import Topology
from paceline.training.precision import DTYPES
from paceline.training.strategies import units

Successors = list[tuple[Parameter, Parameter]]


def shard(model: Module, grid: Topology, plugin: FullyShardedDataParallelPlugin, precision: str) -> Successors:
    """Shard the main process's weights. Returns each replaced parameter, now empty, with the one in its place."""
    policy = plugin.mixed_precision_policy or MixedPrecisionPolicy(DTYPES[precision], torch.float32)
    if plugin.mixed_precision_policy is None and precision == "no":
        policy = MixedPrecisionPolicy()
    chosen = units.choose(model, plugin._policy_for(model))
    norms = units.batch_norms(model) if policy.param_dtype else []
    splits = _splits(model, grid)
    # FSDP cannot cut a scalar.
    whole = {name for name, it in model.named_parameters(remove_duplicate=False) if not it.ndim}
    ignored = {id(it) for module in plugin._ignored_in(model) for it in module.parameters()}
    whole |= {name for name, it in model.named_parameters(remove_duplicate=False) if id(it) in ignored}
    offload = plugin.cpu_offload
    if isinstance(offload, CPUOffloadPolicy) and grid.world.device.type == "cpu":
        offload = replace(offload, pin_memory=False)
    if precision == "fp16" and (
        grid.axes["tp"] > 1 or whole or (_offloads(plugin) and grid.world.device.type != "cpu")
    ):
        raise ConfigurationError(
            "fp16 loss scaling needs all gradients sharded alike, on the device. With tensor parallelism, CPU offload, "
            "ignored modules or scalar parameters, use mixed_precision='bf16'."
        )
    _agree(model, grid, plugin)
    if plugin.activation_checkpointing:
        units.recompute(model, chosen)
    before, done = dict(model.named_parameters()), set[Module]()
    prefixes = {module: f"{name}." * bool(name) for name, module in model.named_modules()}
    for unit in dict.fromkeys([*norms, *chosen, model]):
        own = [module for module in unit.modules() if module not in done]
        done.update(own)
        _receive(own, grid)
        for module in (it for it in own if it in splits):
            parallelize_module(module, grid.mesh["tp"], splits[module], src_data_rank=None)
        named = dict(unit.named_parameters(prefixes[unit][:-1]))
        if grid.data.size > 1:
            fully_shard(
                unit,
                mesh=grid.mesh[("dp_replicate", "dp_shard")[grid.axes["dp_replicate"] == 1 :]],
                reshard_after_forward=plugin.reshard_after_forward,
                mp_policy=MixedPrecisionPolicy() if unit in norms else policy,
                offload_policy=offload,
                ignored_params={it for name, it in named.items() if name in whole},
            )
        for name, parameter in unit.named_parameters(prefixes[unit][:-1]):
            if name in before and before[name] is not parameter and not dtensor.is_sharded(before[name]):
                before[name].data, before[name].grad = before[name].new_empty(0), None
    after = dict(model.named_parameters())
    return [(old, after[name]) for name, old in before.items() if after[name] is not old]


def is_sharded_already(model: Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def check_mesh(model: Module, grid: Topology) -> None:
    """A model that came in pieces must have them where the data is divided to match."""
    width = 1
    for parameter in filter(dtensor.is_sharded, model.parameters()):
        mesh = parameter.device_mesh  # type: ignore[attr-defined]
        if "tp" in (mesh.mesh_dim_names or ()) or not is_sharded_already(model):
            ranks = (mesh["tp"] if "tp" in (mesh.mesh_dim_names or ()) else mesh).mesh.flatten().tolist()
            width = max(width, len(ranks))
            first = grid.world.rank // grid.axes["tp"] * grid.axes["tp"]
            if ranks != list(range(first, first + grid.axes["tp"])):
                raise ConfigurationError(
                    f"This model's layers are split over the processes {ranks}, which must therefore get the same "
                    f"batch, but tp_size is {grid.axes['tp']}. Pass ParallelismConfig(tp_size={width}), and split the "
                    "model over accelerator.torch_device_mesh['tp']."
                )


def _offloads(plugin: FullyShardedDataParallelPlugin) -> bool:
    return isinstance(plugin.cpu_offload, CPUOffloadPolicy)


def _splits(model: Module, grid: Topology) -> dict[Module, Any]:
    if grid.axes["tp"] == 1 or any(map(dtensor.is_sharded, model.parameters())):
        return {}
    if not (splits := units.split_layers(model)):
        warn(
            f"tp_size is {grid.axes['tp']}, but no layer of {type(model).__name__} is split, so that many processes do the "
            "same work. Give it a tp_plan, or split it over accelerator.torch_device_mesh['tp'] before prepare().",
            TrainingWarning,
        )
    return splits


def _agree(model: Module, grid: Topology, plugin: FullyShardedDataParallelPlugin) -> None:
    if grid.world.rank == 0 and plugin.param_init_fn is not None:
        for module in model.modules():
            if any(it.is_meta for it in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
                plugin.param_init_fn(module)
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    own = {name: (tuple(it.shape), str(it.dtype), it.requires_grad) for name, it in tensors.items()}
    first, empty = objects.share(grid.world, (own, [name for name, it in tensors.items() if it.is_meta]))
    if empty:
        raise ConfigurationError(
            f"{empty[0]} is on the meta device on the main process, so it has no values to give the others. Load the "
            "weights there, or pass param_init_fn."
        )
    differing = next((name for name in (*first, *own) if first.get(name) != own.get(name)), None)
    fault = differing and f"{differing} is {first.get(differing)} on the main one, and {own.get(differing)}"
    for rank, report in enumerate(objects.exchange(grid.world, fault)):
        if report:
            raise ConfigurationError(
                f"The processes have different models: {report} on process {rank}. Build, tie and freeze it alike."
            )


def _receive(modules: list[Module], grid: Topology) -> None:
    """Put these modules' own tensors on the device, with the main process's values. Ties stay."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in modules:
        held = [*module.named_parameters(recurse=False, remove_duplicate=False)]
        for name, old in (*held, *module.named_buffers(recurse=False, remove_duplicate=False)):
            if old not in made:
                made[old] = _received(old, grid)
            setattr(module, name, made[old])


def _received(tensor: torch.Tensor, grid: Topology) -> torch.Tensor:
    runtime = grid.data if dtensor.is_sharded(tensor) else grid.world
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=runtime.device, memory_format=torch.contiguous_format)
        tensor = Parameter(empty, tensor.requires_grad) if isinstance(tensor, Parameter) else empty
    elif not dtensor.is_sharded(tensor):
        tensor.data = tensor.data.to(runtime.device).contiguous()
    if runtime.size > 1 and (part := dtensor.local(tensor)).numel():
        dist.broadcast(tensor_bytes(part), group=runtime.group_for(part), group_src=0)
    return tensor
