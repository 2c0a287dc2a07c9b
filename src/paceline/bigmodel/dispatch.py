"""Making a model run across devices and the disk.

transformers replaces `check_device_map` in the module that holds `dispatch_model`, so it stays a global of this one.
`compat` serves this very module as `accelerate.big_modeling`. So every function and class among its globals is public,
and helpers are reached through their modules.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import (
    align,
    attach,
    budgets,
    collect,
    cpu_fast_path,
    device_map as maps,
    dotted_names,
    hooks,
    load_checkpoint,
    offload,
    placement,
    sizes,
    tensors,
)
from paceline.bigmodel.attach import attach_layerwise_casting_hooks
from paceline.bigmodel.budgets import get_balanced_memory, get_max_memory
from paceline.bigmodel.device_map import DISK, DeviceMap, check_device_map
from paceline.bigmodel.empty import init_empty_weights, init_on_device
from paceline.bigmodel.hooks import CpuOffload, SkipKeys, UserCpuOffloadHook, add_hook_to_module
from paceline.bigmodel.load_checkpoint import load_checkpoint_in_model
from paceline.bigmodel.offload import Index, OffloadedWeightsLoader as OffloadedWeightsLoader
from paceline.bigmodel.placement import infer_auto_device_map
from paceline.bigmodel.sizes import Classes, compute_module_sizes
from paceline.bigmodel.tensors import CPU, Device
from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError

__all__ = [
    "attach_layerwise_casting_hooks",
    "check_device_map",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
    "why_not_wrappable",
]


def dispatch_model(
    model: Module,
    device_map: DeviceMap,
    main_device: Device | None = None,
    state_dict: Mapping[str, Tensor] | None = None,
    offload_dir: StrPath | None = None,
    offload_index: Index | None = None,
    offload_buffers: bool = False,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    force_hooks: bool = False,
) -> Module:
    """Place a model as a device map says, and add the hooks that move its inputs and fetch its offloaded weights.

    What is on the disk is offloaded, and so is what is on the CPU beside a GPU. No other rank takes part.

    Args:
        model: The model, which is changed in place. It may have been dispatched before.
        device_map: From names of modules or tensors to a GPU's number, a device or `"disk"`.
        main_device: Where the offloaded parts run. By default the map's first GPU, or else the CPU. It is ignored for
            a map with one device, unless `force_hooks` is set.
        state_dict: Values for the tensors that are offloaded, or on the meta device.
        offload_dir: The offload folder. Real weights that go to the disk are written there, and empty ones are looked
            for in its index.
        offload_index: The entries of the weights on disk, in place of the folder's index.
        offload_buffers: Also offload the offloaded parts' buffers that are in the state dict.
        skip_keys: The keyword arguments, and the keys in them and in the output, whose values are not moved.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.
        force_hooks: Add hooks even if the map has only one device.

    Returns:
        `model`, with the map in `hf_device_map`.

    Raises:
        ConfigurationError: The map leaves out a tensor or names a device that is not there, a tensor on the meta
            device has no value, or weights must be written and there is no `offload_dir`.
        CheckpointError: An offloaded weight's file is missing or damaged. `ResumeError` if it has another shape.
    """
    maps.check_devices(device_map)
    check_device_map(checks.instance("model", model, Module), device_map)
    preloaded = sizes.class_names(preload_module_classes)
    places = {maps.place(device) for device in device_map.values()}
    needs_hooks = force_hooks or len(places) > 1 or DISK in places
    if main_device is None or not needs_hooks:
        main_device = maps.main_device(device_map)
    maps.check_devices({"main_device": main_device})
    execution = maps.execution_map(device_map, main_device, offload_buffers)
    weights = collect.collect_weights(model, device_map, execution, state_dict, offload_dir, offload_index)
    if needs_hooks or hooks.hooks_of(model):
        attach.attach(model, execution, weights, skip_keys=skip_keys, preload_module_classes=preloaded)
        vars(model).update({method: hooks.MoveGuard(model, method) for method in ("to", "cuda")})
    else:
        _move_to_one_device(model, device_map, tensors.normalize_device(main_device))
    vars(model)["hf_device_map"] = dict(device_map)
    return model


def _move_to_one_device(model: Module, device_map: DeviceMap, device: torch.device) -> None:
    # The map can leave out tensors where `check_device_map` has been replaced.
    if device_map and not maps.left_out(model, device_map):
        model.to(device)
    else:
        tensors.move(
            (slot, device) for slot in tensors.slots(model) if maps.place_of(device_map, slot.name) is not None
        )


def _offload_all(
    model: Module,
    place: Device,
    device: Device | None,
    state_dict: Mapping[str, Tensor] | None,
    folder: StrPath | None,
    offload_buffers: bool,
    preload_module_classes: Classes,
) -> Module:
    checks.instance("model", model, Module)
    if device is None:
        device = next((parameter.device for parameter in model.parameters() if not parameter.is_meta), CPU)
    maps.check_devices({"the model": device})
    preloaded = sizes.class_names(preload_module_classes)
    execution = maps.ExecutionMap({"": device}, {"": True}, offload_buffers)
    weights = collect.collect_weights(model, {"": place}, execution, state_dict, folder, index=None)
    attach.attach(model, execution, weights, preload_module_classes=preloaded)
    return model


def cpu_offload(
    model: Module,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: Classes = None,
) -> Module:
    """Keep a model's weights on the CPU, and bring each module's to a device for its call.

    No other rank takes part.

    Args:
        model: The model, which is changed in place.
        execution_device: Where it runs. By default, where its first real parameter is, or else on the CPU.
        offload_buffers: Also offload the buffers that are in the state dict.
        state_dict: Values to use in place of the model's own.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.

    Returns:
        `model`.

    Raises:
        ConfigurationError: The device is not there, or a tensor on the meta device has no value.
    """
    return _offload_all(model, CPU, execution_device, state_dict, None, offload_buffers, preload_module_classes)


def disk_offload(
    model: Module,
    offload_dir: StrPath,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: Classes = None,
) -> Module:
    """Keep a model's weights on the disk, and bring each module's to a device for its call.

    No other rank takes part, so give each rank a folder of its own.

    Args:
        model: The model, which is changed in place.
        offload_dir: The offload folder. Real weights are written there, and empty ones are looked for in its index.
        execution_device: Where the model runs. By default, where its first real parameter is, or else on the CPU.
        offload_buffers: Also offload the buffers that are in the state dict.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.

    Returns:
        `model`.

    Raises:
        ConfigurationError: The device is not there, or a tensor on the meta device has no value.
        CheckpointError: A file in the folder is missing or damaged. `ResumeError` if it has another shape.
    """
    return _offload_all(model, DISK, execution_device, None, offload_dir, offload_buffers, preload_module_classes)


def cpu_offload_with_hook(
    model: Module, execution_device: Device | None = None, prev_module_hook: UserCpuOffloadHook | None = None
) -> tuple[Module, UserCpuOffloadHook]:
    """Keep a whole model on the CPU until it is called, and then on a device until it is told to leave.

    No other rank takes part.

    Args:
        model: The model, which is changed in place.
        execution_device: Where it runs. By default the current GPU, or the CPU if there is none.
        prev_module_hook: The handle of another model, which is offloaded before each call of this one.

    Returns:
        `model`, and a handle whose `offload()` moves it back to the CPU.

    Raises:
        ConfigurationError: `model` is no `Module`.
    """
    hook = CpuOffload(execution_device, prev_module_hook)
    add_hook_to_module(model, hook, append=True)
    return model, UserCpuOffloadHook(model, hook)


def load_checkpoint_and_dispatch(
    model: Module,
    checkpoint: StrPath,
    device_map: DeviceMap | str | None = None,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Classes = None,
    offload_folder: StrPath | None = None,
    offload_buffers: bool = False,
    dtype: torch.dtype | str | None = None,
    offload_state_dict: bool | None = None,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    force_hooks: bool = False,
    strict: bool = False,
    full_state_dict: bool = True,
    broadcast_from_rank0: bool = False,
) -> Module:
    """Load a checkpoint into a model and make it run: `load_checkpoint_in_model`, then `dispatch_model`.

    Every rank must call this if `broadcast_from_rank0` is set or the model is sharded. Otherwise no other rank takes
    part.

    Args:
        model: The model, which is changed in place. It is usually built under `init_empty_weights`.
        checkpoint: A safetensors or `.bin` file, the index of a sharded checkpoint, or a folder with either.
        device_map: From names of modules or tensors to a GPU's number, a device or `"disk"`. `"auto"` and `"balanced"`
            fill the GPUs evenly, `"balanced_low_0"` spares the first, and `"sequential"` fills one after the other.
            Without a map, the model is only loaded.
        max_memory: Each device's budget, as for `get_max_memory`. By default, what is free.
        no_split_module_classes: The names of the classes whose modules a computed map keeps on one device.
        offload_folder: Where weights for the disk are written. Those in safetensors files are read where they lie,
            and need no folder.
        offload_buffers: Also offload the offloaded parts' buffers that are in the state dict.
        dtype: The dtype for floating-point tensors. By default they keep the model's.
        offload_state_dict: Ignored: no shard is ever in memory as a whole.
        skip_keys: The keyword arguments, and the keys in them and in the output, whose values are not moved.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.
        force_hooks: Add hooks even if the map has only one device.
        strict: Refuse names that only the checkpoint or only the model has. Otherwise they give a `CheckpointWarning`.
        full_state_dict: For a sharded model, whether the checkpoint holds unsharded tensors.
        broadcast_from_rank0: Only rank 0 reads the checkpoint, and sends it to the others. It takes no `device_map`
            and no `dtype`.

    Returns:
        `model`.

    Raises:
        ConfigurationError: An argument is not valid, the budgets are too small, or `offload_folder` is needed.
        CheckpointError: A file is missing or damaged. `ResumeError` if the checkpoint does not fit the model, or lacks
            a tensor that is on the meta device.
    """
    if device_map is None or broadcast_from_rank0:
        load_checkpoint_in_model(
            model,
            checkpoint,
            device_map,  # type: ignore[arg-type]  # A broadcast refuses any.
            dtype=dtype,
            strict=strict,
            full_state_dict=full_state_dict,
            broadcast_from_rank0=broadcast_from_rank0,
        )
        return model
    if isinstance(device_map, str):
        rule = checks.choice("device_map", device_map, ("auto", "balanced", "balanced_low_0", "sequential"))
        device_map = _choose_map(model, rule, max_memory, no_split_module_classes, dtype, offload_buffers)
    preloaded = sizes.class_names(preload_module_classes)
    plan = load_checkpoint.LoadPlan(model, checkpoint, device_map, offload_folder, dtype, offload_buffers)
    plan.check_names(strict, must_run=True)
    plan.check_dispatch()
    cpu_budget = budgets.host_memory() if max_memory is None else get_max_memory(max_memory).get("cpu", 0)
    index = plan.run()
    if offload_folder is not None:
        copied = {name: entry for name, entry in index.items() if "safetensors_file" not in entry}
        offload.save_offload_index(copied, offload_folder)
    dispatch_model(
        model,
        device_map,
        offload_dir=offload_folder,
        offload_index=index,
        offload_buffers=offload_buffers,
        skip_keys=skip_keys,
        preload_module_classes=preloaded,
        force_hooks=force_hooks,
    )
    if compute_module_sizes(model)[""] <= cpu_budget:
        cpu_fast_path.keep_pages(model)
    return model


def _choose_map(
    model: Module,
    rule: str,
    max_memory: Mapping[Any, Any] | None,
    unsplit_classes: Classes,
    dtype: torch.dtype | str | None,
    offload_buffers: bool,
) -> DeviceMap:
    named = dict(tensors.every_name(checks.instance("model", model, Module)))
    cast = None if dtype is None else sizes.torch_dtype(dtype)
    # Sizes under `dtype` alone are never widened, and a wider load would then exceed the budgets.
    dtypes = {name: cast if cast and tensor.is_floating_point() else tensor.dtype for name, tensor in named.items()}
    if rule == "sequential":
        limits = get_max_memory(max_memory)
    else:
        low_zero = rule == "balanced_low_0"
        limits = get_balanced_memory(model, max_memory, unsplit_classes, special_dtypes=dtypes, low_zero=low_zero)
    device_map = infer_auto_device_map(
        model, limits, unsplit_classes, special_dtypes=dtypes, offload_buffers=offload_buffers
    )
    tensor_bytes = {name: tensor.numel() * dtypes[name].itemsize for name, tensor in named.items()}
    if fault := placement.overflow(model, device_map, get_max_memory(max_memory), tensor_bytes):
        raise ConfigurationError(fault)
    return device_map


def why_not_wrappable(model: Module) -> str | None:
    """Find out whether a model can be wrapped for data parallelism.

    Args:
        model: Any model.

    Returns:
        The reason why not, with the remedy, or `None` if it can.
    """
    remedy = "Load it whole on one device, or use it without prepare."
    if offloaded := align.offloaded_sources(model):
        names = dotted_names.abridged(offloaded)
        return f"This model has offloaded weights ({names}), so it cannot be replicated. {remedy}"
    for module in model.modules():
        devices = {str(maps.place(device)) for device in vars(module).get("hf_device_map", {}).values()}
        if len(devices) > 1:
            return f"This model is spread over the devices {sorted(devices)}, so it cannot be replicated. {remedy}"
    return None
