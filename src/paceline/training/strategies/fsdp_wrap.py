"""Cutting a model into shards, one unit at a time, so that no device ever holds all of it.

First the ranks check that they have built the same model. Then, for each unit from the innermost out:

1. Its tensors go to the device, with the main rank's values. Under mixed precision the trained ones become fp32.
2. Its layers are split over `tp`.
3. It is sharded over `dp_shard`.
4. The parameters that this replaced are emptied, since the script's optimizer may still refer to them.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import Module, Parameter

from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.core import bnb_private, dtensor
from paceline.core.errors import ConfigurationError
from paceline.core.fingerprint import tensor_bytes
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.distributed.topology import Topology
from paceline.training import master_weights
from paceline.training.strategies import activation_checkpoint, fsdp_units, tensor_parallel


def shard(
    model: Module,
    topology: Topology,
    plugin: FullyShardedDataParallelPlugin,
    precision: str,
    types: MixedPrecisionPolicy,
) -> list[tuple[Parameter, Parameter]]:
    """Shard the main rank's weights. Returns each replaced parameter, now empty, with the one in its place."""
    units = _units(model, plugin, types)
    styles = tensor_parallel.styles_for(model, topology.axes["tp"])
    unmanaged = _unmanaged_names(model, plugin)
    if precision == "fp16":
        _check_loss_scaling(topology, plugin, any(model.get_parameter(name).requires_grad for name in unmanaged))
    _initialize_on_main(model, topology.world, plugin)
    _check_ranks_agree(model, topology.world)
    if plugin.activation_checkpointing:
        activation_checkpoint.apply(model, plugin)
    before = dict(model.named_parameters())
    names = {module: name for name, module in model.named_modules()}
    needs_masters = master_weights.are_needed(model)
    done: set[Module] = set()
    for unit, policy in units.items():
        modules = [module for module in unit.modules() if module not in done]
        done.update(modules)
        _receive(modules, topology)
        if precision != "no":
            master_weights.widen(modules, with_vectors=needs_masters)
        for module in filter(styles.__contains__, modules):
            parallelize_module(module, topology.weight_mesh["tp"], styles[module], src_data_rank=None)
        ignored = {parameter for name, parameter in unit.named_parameters(names[unit]) if name in unmanaged}
        _shard_unit(unit, topology, plugin, policy, ignored)
        _empty_replaced(before, dict(unit.named_parameters(names[unit])))
    after = dict(model.named_parameters())
    return [(old, after[name]) for name, old in before.items() if after[name] is not old]


def has_units(model: Module) -> bool:
    """Whether the script has applied FSDP itself."""
    return any(isinstance(module, FSDPModule) for module in model.modules())


def check_mesh(model: Module, topology: Topology) -> None:
    """A model whose layers came split must have them on ranks that get the same batch."""
    same_batch = topology.ranks_along("tp")
    is_fsdp = has_units(model)
    for parameter in filter(dtensor.is_sharded, model.parameters()):
        mesh = parameter.device_mesh  # type: ignore[attr-defined]
        has_tp_axis = "tp" in (mesh.mesh_dim_names or ())
        if is_fsdp and not has_tp_axis:
            continue
        ranks = (mesh["tp"] if has_tp_axis else mesh).mesh.flatten().tolist()
        if ranks != same_batch:
            raise ConfigurationError(
                f"This model's layers are split over the processes {ranks}, which must therefore get the same "
                f"batch, but tp_size is {topology.axes['tp']}. Pass ParallelismConfig(tp_size={len(ranks)}), and split "
                "the model over accelerator.torch_device_mesh['tp']."
            )


def _units(
    model: Module, plugin: FullyShardedDataParallelPlugin, policy: MixedPrecisionPolicy
) -> dict[Module, MixedPrecisionPolicy]:
    """The units in the order of sharding, each with its precision."""
    units = dict.fromkeys(fsdp_units.batch_norms(model) if policy.param_dtype else [], MixedPrecisionPolicy())
    for unit in [*fsdp_units.choose(model, plugin._policy_for(model)), model]:
        units.setdefault(unit, policy)
    return units


def _unmanaged_names(model: Module, plugin: FullyShardedDataParallelPlugin) -> set[str]:
    """The parameters that stay unsharded: those of ignored and quantized modules, and scalars."""
    whole = [*plugin._ignored_in(model), *bnb_private.layers_in(model).values()]
    ignored = {id(parameter) for module in whole for parameter in module.parameters()}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, parameter in parameters if not parameter.ndim or id(parameter) in ignored}


def _check_loss_scaling(topology: Topology, plugin: FullyShardedDataParallelPlugin, has_unmanaged: bool) -> None:
    offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy) and topology.world.device.type != "cpu"
    if topology.axes["tp"] > 1 or has_unmanaged or offloads:
        raise ConfigurationError(
            "fp16 loss scaling needs all gradients sharded alike, on the device. With tensor parallelism, CPU offload, "
            "ignored modules or scalar parameters, use mixed_precision='bf16'."
        )


def _initialize_on_main(model: Module, world: Runtime, plugin: FullyShardedDataParallelPlugin) -> None:
    if world.rank == 0 and plugin.param_init_fn is not None:
        for module in model.modules():
            if any(tensor.is_meta for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))):
                plugin.param_init_fn(module)


def _check_ranks_agree(model: Module, world: Runtime) -> None:
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    own = {name: (tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad) for name, tensor in tensors.items()}
    main, empty = objects.share(world, (own, [name for name, tensor in tensors.items() if tensor.is_meta]))
    if empty:
        raise ConfigurationError(
            f"{empty[0]} is on the meta device on the main process, so it has no values to give the others. Load the "
            "weights there, or pass param_init_fn."
        )
    differing = next((name for name in (*main, *own) if main.get(name) != own.get(name)), None)
    fault = differing and f"{differing} is {main.get(differing)} on the main one, and {own.get(differing)}"
    for rank, report in enumerate(objects.exchange(world, fault)):
        if report:
            raise ConfigurationError(
                f"The processes have different models: {report} on process {rank}. Build, tie and freeze it alike."
            )


def _receive(modules: list[Module], topology: Topology) -> None:
    """Put these modules' own tensors on the device, with the main rank's values. Ties stay."""
    received: dict[torch.Tensor, torch.Tensor] = {}
    for module in modules:
        parameters = list(module.named_parameters(recurse=False, remove_duplicate=False))
        for name, old in (*parameters, *module.named_buffers(recurse=False, remove_duplicate=False)):
            if old not in received:
                received[old] = _received(old, topology)
            setattr(module, name, received[old])


def _received(tensor: torch.Tensor, topology: Topology) -> torch.Tensor:
    group = topology.loss if dtensor.is_sharded(tensor) else topology.world
    if tensor.is_meta:
        empty = torch.empty_like(tensor, device=group.device, memory_format=torch.contiguous_format)
        tensor = Parameter(empty, tensor.requires_grad) if isinstance(tensor, Parameter) else empty
    elif not dtensor.is_sharded(tensor):
        tensor.data = tensor.data.to(group.device).contiguous()
    if group.size > 1 and (values := dtensor.local(tensor)).numel():
        dist.broadcast(tensor_bytes(values), group=group.group_for(values), group_src=0)
    return tensor


def _shard_unit(
    unit: Module, topology: Topology, plugin: FullyShardedDataParallelPlugin, policy: Any, ignored: set[Parameter]
) -> None:
    if topology.loss.size == 1:
        return
    offload = plugin.cpu_offload
    if isinstance(offload, CPUOffloadPolicy) and topology.world.device.type == "cpu":
        offload = replace(offload, pin_memory=False)
    axes = tuple(axis for axis in topology.weight_mesh.mesh_dim_names if axis != "tp")
    fully_shard(
        unit,
        mesh=topology.weight_mesh[axes],
        reshard_after_forward=plugin.reshard_after_forward,
        mp_policy=policy,
        offload_policy=offload,
        ignored_params=ignored,
    )


def _empty_replaced(before: dict[str, Parameter], after: dict[str, Parameter]) -> None:
    for name, parameter in after.items():
        old = before.get(name, parameter)
        if old is not parameter and not dtensor.is_sharded(old):
            old.data = old.new_empty(0)
            old.grad = None
