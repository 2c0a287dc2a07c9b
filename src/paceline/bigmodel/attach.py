"""Putting hooks on the modules of a whole model.

`attach` works in three steps, and refuses a model only in the first, before anything has changed:

1. It checks that each tensor to offload has a value, and plans the moves and the hooks.
2. It moves each tensor to its device, or puts a placeholder in its slot.
3. It installs the hooks, which share one `Prefetcher`, and gives each block that runs on the CPU a fast path.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module

from paceline.bigmodel import hooks
from paceline.bigmodel.align import AlignDevicesHook, offloading_hooks
from paceline.bigmodel.cpu_fast_path import HookedModule, add_fast_path
from paceline.bigmodel.device_map import ExecutionMap
from paceline.bigmodel.dotted_names import abridged, is_within, join, lineage, lookup
from paceline.bigmodel.hooks import LayerwiseCastingHook, SkipKeys, add_hook_to_module, hooks_of
from paceline.bigmodel.offload import OffloadedWeightsLoader, PrefixedDataset
from paceline.bigmodel.prefetch import Prefetcher
from paceline.bigmodel.sizes import Classes, class_names
from paceline.bigmodel.tensors import META, Device, TensorSlot, TiedParamsMap, move, normalize_device, slots
from paceline.bigmodel.ties import aliases
from paceline.core.errors import ConfigurationError

_CAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True, slots=True)
class _HookPlan:
    """What one module's hook is to do. Tensors go by their names in that module."""

    device: Device | None
    offloaded: list[str]
    original_devices: dict[str, torch.device]
    place_submodules: bool


def attach(
    model: Module,
    execution: ExecutionMap,
    weights: Mapping[str, Any] | None,
    *,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    root: str = "",
    returns_output: bool = True,
) -> None:
    """Place or offload every tensor, and hook the modules. This replaces earlier hooks of its kind, and no others.

    Args:
        model: The model, or a part of one.
        execution: Where its parts run, and which are offloaded.
        weights: The values of the offloaded tensors. By default the model's own, on the CPU.
        skip_keys: As for `AlignDevicesHook`.
        preload_module_classes: The classes whose modules get one hook for all the tensors inside them.
        root: The name of `model` in `execution` and `weights`.
        returns_output: Whether the model's output goes to the device of its input.

    Raises:
        ConfigurationError: A tensor to offload has no value.
    """
    every_slot = slots(model, prefix=root)
    offloaded = {slot.name: slot for slot in every_slot if execution.offloads(slot)}
    if weights is None:
        weights = _host_copies(model, offloaded, root)
    if absent := [name for name in offloaded if name not in weights]:
        raise ConfigurationError(f"There is no value for the offloaded {abridged(absent)}. Load the weights first.")
    plans = _plan_hooks(model, execution, offloaded, class_names(preload_module_classes), root)
    moves = _plan_moves(every_slot, execution, offloaded)

    for module in model.modules():
        for hook in offloading_hooks(module):
            hook._release(module)
    move(moves)

    new_hooks = {path: _make_hook(path, plan, execution, weights, skip_keys) for path, plan in plans.items()}
    new_hooks[root].io_same_device = returns_output
    _install(model, new_hooks, plans, root)


def _host_copies(model: Module, offloaded: Mapping[str, TensorSlot], root: str) -> OffloadedWeightsLoader:
    """The real tensors in these slots, on the CPU. Tied ones are copied once."""
    copies: dict[int, Tensor] = {}
    state = {}
    for name, slot in offloaded.items():
        if not slot.tensor.is_meta:
            if id(slot.tensor) not in copies:
                copies[id(slot.tensor)] = slot.tensor.detach().cpu()
            state[name] = copies[id(slot.tensor)]
    loader = OffloadedWeightsLoader(state)
    for name, tied_names in aliases(model).items():
        loader.aliases[join(root, name)] = [join(root, tied_name) for tied_name in tied_names]
    return loader


def _plan_hooks(
    model: Module, execution: ExecutionMap, offloaded: Collection[str], preloaded: list[str], root: str
) -> dict[str, _HookPlan]:
    """A plan for the root, the modules that the map names, and those that hold tensors and have a device."""
    with_tensors = _modules_around(slot.name for slot in slots(model, prefix=root))
    with_offloaded = _modules_around(offloaded)
    plans = {}
    preloading: str | None = None
    for path, module in model.named_modules(prefix=root):
        if preloading is not None and is_within(path, preloading):
            continue
        preloads = type(module).__name__ in preloaded
        own = {slot.name: slot.tensor.device for slot in slots(module, recurse=preloads)}
        own_offloaded = [name for name in own if join(path, name) in offloaded]
        device = _device_of_module(execution, path, own_offloaded or own, root)
        if own_offloaded:
            plans[path] = _HookPlan(device, own_offloaded, own, place_submodules=preloads)
            if preloads:
                preloading = path
        elif path in execution.devices:
            plans[path] = _HookPlan(device, [], {}, place_submodules=path not in with_offloaded)
        elif path == root or (path in with_tensors and device is not None):
            plans[path] = _HookPlan(device, [], {}, place_submodules=False)
    return plans


def _modules_around(names: Iterable[str]) -> set[str]:
    return {owner for name in names for owner in lineage(name)}


def _device_of_module(execution: ExecutionMap, path: str, tensor_names: Collection[str], root: str) -> Device | None:
    """The device that the map gives the module, or else the first of these tensors in it that has one."""
    for name in ("", *tensor_names):
        if (device := lookup(execution.devices, join(path, name))) is not None:
            return device
    return execution.main if path == root else None


def _plan_moves(
    every_slot: list[TensorSlot], execution: ExecutionMap, offloaded: Mapping[str, TensorSlot]
) -> list[tuple[TensorSlot, torch.device]]:
    # The offloaded ones go first, to make room for the others.
    moves = [(slot, META) for slot in offloaded.values()]
    for slot in every_slot:
        if slot.name not in offloaded and (device := execution.device_of(slot)) is not None:
            moves.append((slot, normalize_device(device)))
    return moves


def _make_hook(
    path: str, plan: _HookPlan, execution: ExecutionMap, weights: Mapping[str, Any], skip_keys: SkipKeys
) -> AlignDevicesHook:
    hook = AlignDevicesHook(plan.device, place_submodules=plan.place_submodules, skip_keys=skip_keys)
    if plan.offloaded:
        hook.offload = True
        hook.offload_buffers = execution.offload_buffers
        hook.weights_map = PrefixedDataset(weights, f"{path}." if path else "")
        hook.original_devices = plan.original_devices
    return hook


def _install(model: Module, new_hooks: dict[str, AlignDevicesHook], plans: dict[str, _HookPlan], root: str) -> None:
    prefetcher = Prefetcher()
    blocks = _blocks(model, root)
    members: dict[str, list[HookedModule]] = {}
    for path, module in model.named_modules(prefix=root):
        hook = new_hooks.get(path)
        if hook is not None:
            if hook.offload:
                hook._manage(module, plans[path].offloaded, path or type(module).__name__, prefetcher, blocks[path])
            if blocks[path] in new_hooks:  # It is the block's own hook that opens a fast path.
                members.setdefault(blocks[path], []).append((module, hook))
        _replace_align_hooks(module, hook)
    for block_members in members.values():
        add_fast_path(block_members, prefetcher)


def _replace_align_hooks(module: Module, new: AlignDevicesHook | None) -> None:
    others = [hook for hook in hooks_of(module) if not isinstance(hook, AlignDevicesHook)]
    if new is not None:
        hooks.install(module, new, *others)
    elif others:
        hooks.install(module, *others)
    else:
        hooks.uninstall(module)


def _blocks(model: Module, root: str) -> dict[str, str]:
    """Each module's block: the nearest repeated layer around it, such as `layers.3`, or else the module itself."""
    repeated: dict[str, str] = {}
    for path, module in model.named_modules(prefix=root):
        numbered = {name: type(child) for name, child in module.named_children() if name.isdecimal()}
        counts = Counter(numbered.values())
        repeated |= {join(path, name): join(path, name) for name, kind in numbered.items() if counts[kind] > 1}
    return {path: lookup(repeated, path) or path for path, _ in model.named_modules(prefix=root)}


def attach_execution_device_hook(
    module: Module,
    execution_device: Device,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    tied_params_map: TiedParamsMap | None = None,
) -> None:
    """Have every module that holds tensors, directly or not, and has no hook yet, run on one device.

    No other rank takes part.

    Args:
        module: The outermost module, which is changed in place.
        execution_device: Where those modules' own tensors go now, and their inputs at each call.
        skip_keys: The keyword arguments, and the keys in them, whose values are not moved.
        preload_module_classes: The names of the classes inside whose modules nothing is hooked.
        tied_params_map: For the `data_ptr()` of each tied tensor, its copies by device, which the hooks share.

    Raises:
        ConfigurationError: `execution_device` is no device, or a class is not given by its name.
    """
    if not hooks_of(module) and slots(module):
        hook = AlignDevicesHook(execution_device, skip_keys=skip_keys, tied_params_map=tied_params_map)
        add_hook_to_module(module, hook)
    if type(module).__name__ not in class_names(preload_module_classes):
        for child in module.children():
            attach_execution_device_hook(child, execution_device, skip_keys, preload_module_classes, tied_params_map)


def attach_align_device_hook(
    module: Module,
    execution_device: Device | None = None,
    offload: bool = False,
    weights_map: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    tied_params_map: TiedParamsMap | None = None,
) -> None:
    """Give an `AlignDevicesHook` to every module that holds tensors, in place of any that it has.

    No other rank takes part.

    Args:
        module: The outermost module, which is changed in place.
        execution_device: Where the modules run. By default nothing is moved, and offloaded weights are used on the CPU.
        offload: Have each module's parameters there only during its call.
        weights_map: The values of the offloaded tensors. By default the module's own, on the CPU.
        offload_buffers: With `offload`, also offload the buffers that are in the state dict.
        module_name: The name of `module` in the model whose names `weights_map` has.
        skip_keys: The keyword arguments, and the keys in them, whose values are not moved.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.
        tied_params_map: Ignored: tied tensors stay tied without it.

    Raises:
        ConfigurationError: A tensor to offload has no value, or a device or a class name is not valid.
    """
    attach(
        module,
        ExecutionMap({module_name: execution_device}, {module_name: offload}, offload_buffers),
        weights_map,
        skip_keys=skip_keys,
        preload_module_classes=preload_module_classes,
        root=module_name,
        returns_output=False,
    )


def attach_align_device_hook_on_blocks(
    module: Module,
    execution_device: Device | Mapping[str, Device] | None = None,
    offload: bool | Mapping[str, bool] = False,
    weights_map: Mapping[str, Any] | None = None,
    offload_buffers: bool = False,
    module_name: str = "",
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    tied_params_map: TiedParamsMap | None = None,
) -> None:
    """As `attach_align_device_hook`, with a device and an offload flag for each part of the model.

    No other rank takes part.

    Args:
        module: The outermost module, which is changed in place.
        execution_device: Where each part runs, by its name. One device stands for all the parts that `offload` names.
        offload: Whether each part is offloaded, by its name. One flag stands for all that `execution_device` names.
        weights_map: The values of the offloaded tensors. By default the module's own, on the CPU.
        offload_buffers: Also offload the offloaded parts' buffers that are in the state dict.
        module_name: The name of `module` in the model whose names the other arguments have. Without one, `module` is
            the model, and its output goes to the device of its input.
        skip_keys: The keyword arguments, and the keys in them and in the output, whose values are not moved.
        preload_module_classes: The names of the classes whose modules fetch all the weights inside them at once.
        tied_params_map: Ignored: tied tensors stay tied without it.

    Raises:
        ConfigurationError: A tensor to offload has no value, or a device or a class name is not valid.
    """
    parts = next((list(given) for given in (execution_device, offload) if isinstance(given, Mapping)), [module_name])
    devices = execution_device if isinstance(execution_device, Mapping) else dict.fromkeys(parts, execution_device)
    offloaded = offload if isinstance(offload, Mapping) else dict.fromkeys(parts, offload)
    attach(
        module,
        ExecutionMap(devices, offloaded, offload_buffers),
        weights_map,
        skip_keys=skip_keys,
        preload_module_classes=preload_module_classes,
        root=module_name,
        returns_output=not module_name,
    )


def attach_layerwise_casting_hooks(
    module: Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: str | Collection[str] | None = None,
    skip_modules_classes: tuple[type[Module], ...] | None = None,
    non_blocking: bool = False,
) -> None:
    """Store linear and convolution layers in a small dtype, and widen each for its call.

    No other rank takes part.

    Args:
        module: The model, which is changed in place.
        storage_dtype: The layers' dtype between calls.
        compute_dtype: Their dtype during a call.
        skip_modules_pattern: Regular expressions. A module whose name contains a match is left alone, with all in it.
        skip_modules_classes: Modules of these classes are left alone too.
        non_blocking: Passed to `Module.to`.
    """
    patterns = [skip_modules_pattern] if isinstance(skip_modules_pattern, str) else skip_modules_pattern or ()
    skipped_classes = tuple(skip_modules_classes or ())
    skipped: list[str] = []
    for name, layer in module.named_modules():
        if isinstance(layer, skipped_classes) or any(re.search(pattern, name) for pattern in patterns):
            skipped.append(name)
        elif isinstance(layer, _CAST_LAYERS) and not any(is_within(name, owner) for owner in skipped):
            add_hook_to_module(layer, LayerwiseCastingHook(storage_dtype, compute_dtype, non_blocking), append=True)
