"""Putting hooks on the modules of a whole model."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import hooks
from paceline.bigmodel.align import AlignDevicesHook, move, offloading_hooks
from paceline.bigmodel.cpu_fast_path import HOST, Shortcut
from paceline.bigmodel.device_map import is_within, lookup, some
from paceline.bigmodel.hooks import Inputs, ModelHook, add_hook_to_module, hooks_of
from paceline.bigmodel.offload import OffloadedWeightsLoader, PrefixedDataset
from paceline.bigmodel.prefetch import Prefetcher
from paceline.bigmodel.sizes import Classes, class_names, lineage
from paceline.bigmodel.tensors import META, Device, TiedParamsMap, join, normalize_device, slots
from paceline.bigmodel.ties import aliases
from paceline.core.errors import ConfigurationError

SkipKeys = str | Collection[str] | None


@dataclass(frozen=True, slots=True)
class Layout:
    """Where a model runs. Both tables go from module and tensor names, as a device map does."""

    devices: Mapping[str, Device | None]
    offloaded: Mapping[str, bool]
    main: Device | None = None
    """For a root, and for buffers that are not saved, where `devices` says nothing."""


def attach(
    model: Module,
    layout: Layout,
    weights: Mapping[str, Any] | None,
    offload_buffers: bool = False,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    root: str = "",
    returns_output: bool = True,
) -> None:
    """Place or offload every tensor, and hook the modules. This replaces earlier hooks of its kind, and no others."""
    every = slots(model, prefix=root)
    away = {it.name: it for it in every if lookup(layout.offloaded, it.name) and it.can_offload(offload_buffers)}
    if weights is None:
        weights = host_copies(model, away, root)
    if absent := [name for name in away if name not in weights]:
        raise ConfigurationError(f"There is no value for the offloaded {some(absent)}. Load the weights first.")
    homes = {it.name: it.tensor.device for it in every}
    for module in model.modules():
        for hook in offloading_hooks(module):
            hook._release(module)
    moves = [(it, META) for it in away.values()]
    for slot in every:
        device = lookup(layout.devices, slot.name)
        device = layout.main if device is None and not slot.is_saved else device
        if slot.name not in away and device is not None:
            moves.append((slot, normalize_device(device)))
    move(moves)

    prefetcher, preloaded = Prefetcher(), class_names(preload_module_classes)
    holders = {owner for name in homes for owner in lineage(name)}
    emptied = {owner for name in away for owner in lineage(name)}
    blocks = _blocks(model, root)
    members: dict[str, list[tuple[Module, AlignDevicesHook]]] = {}
    whole: str | None = None
    for path, module in model.named_modules(prefix=root):
        others = [hook for hook in hooks_of(module) if not isinstance(hook, AlignDevicesHook)]
        is_inside = whole is not None and is_within(path, whole)
        preloads = type(module).__name__ in preloaded and not is_inside
        own = [] if is_inside else [it.name for it in slots(module, recurse=preloads)]
        names = [name for name in own if join(path, name) in away]
        found = (lookup(layout.devices, it) for it in (path, *(join(path, name) for name in names or own)))
        device = next((it for it in found if it is not None), layout.main if path == root else None)
        whole = path if preloads and names else whole
        if is_inside or not (
            names or path == root or path in layout.devices or (path in holders and device is not None)
        ):
            if others:
                hooks.install(module, *others)
            else:
                hooks.uninstall(module)
            continue
        is_block = path in layout.devices and path not in emptied
        hook = AlignDevicesHook(
            device,
            offload=bool(names),
            io_same_device=path == root and returns_output,
            weights_map=PrefixedDataset(weights, f"{path}." if path else "") if names else None,
            offload_buffers=offload_buffers and bool(names),
            place_submodules=preloads if names else is_block,
            skip_keys=skip_keys,
        )
        if names:
            hook.original_devices = {name: homes[join(path, name)] for name in own}
            hook._manage(module, names, path or type(module).__name__, prefetcher, blocks[path])
        hooks.install(module, hook, *others)
        if blocks[path] == path or blocks[path] in members:
            members.setdefault(blocks[path], []).append((module, hook))
    for block in members.values():
        if any(hook.offload for _, hook in block) and all(hook.execution_device in HOST for _, hook in block):
            block[0][1]._shortcut = Shortcut(block, prefetcher)


def _blocks(model: Module, root: str) -> dict[str, str]:
    """Each module's block: the nearest repeated layer around it, such as `layers.3`, or else the module itself."""
    repeated: dict[str, str] = {}
    for path, module in model.named_modules(prefix=root):
        numbered = {name: type(child) for name, child in module.named_children() if name.isdecimal()}
        counts = Counter(numbered.values())
        repeated |= {join(path, name): join(path, name) for name, kind in numbered.items() if counts[kind] > 1}
    return {path: lookup(repeated, path) or path for path, _ in model.named_modules(prefix=root)}


def host_copies(model: Module, names: Collection[str], root: str = "") -> OffloadedWeightsLoader:
    """The model's real tensors of these names, on the CPU. Tied ones are copied once."""
    copies: dict[int, Tensor] = {}
    state = {}
    for slot in slots(model, prefix=root):
        if slot.name in names and not slot.tensor.is_meta:
            if id(slot.tensor) not in copies:
                copies[id(slot.tensor)] = slot.tensor.detach().cpu()
            state[slot.name] = copies[id(slot.tensor)]
    loader = OffloadedWeightsLoader(state)
    loader.aliases = {join(root, name): [join(root, it) for it in group] for name, group in aliases(model).items()}
    return loader


def attach_execution_device_hook(
    module: Module,
    execution_device: Device,
    skip_keys: SkipKeys = None,
    preload_module_classes: Classes = None,
    tied_params_map: TiedParamsMap | None = None,
) -> None:
    """Have every module that holds tensors, and has no hook yet, run on `execution_device`."""
    if not hooks_of(module) and slots(module):
        add_hook_to_module(
            module, AlignDevicesHook(execution_device, skip_keys=skip_keys, tied_params_map=tied_params_map)
        )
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
    """Give an `AlignDevicesHook` to every module that holds tensors. Ties hold without `tied_params_map`."""
    layout = Layout({module_name: execution_device}, {module_name: offload})
    attach(module, layout, weights_map, offload_buffers, skip_keys, preload_module_classes, module_name, False)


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
    """As `attach_align_device_hook`, with a device and an offload flag for each block."""
    blocks = next((list(it) for it in (execution_device, offload) if isinstance(it, Mapping)), [module_name])
    layout = Layout(
        execution_device if isinstance(execution_device, Mapping) else dict.fromkeys(blocks, execution_device),
        offload if isinstance(offload, Mapping) else dict.fromkeys(blocks, offload),
    )
    attach(
        module, layout, weights_map, offload_buffers, skip_keys, preload_module_classes, module_name, not module_name
    )


class LayerwiseCastingHook(ModelHook):
    """Keeps a module's weights in `storage_dtype`, and in `compute_dtype` during a call."""

    def __init__(self, storage_dtype: torch.dtype, compute_dtype: torch.dtype, non_blocking: bool) -> None:
        self.storage_dtype, self.compute_dtype, self.non_blocking = storage_dtype, compute_dtype, non_blocking

    def init_hook(self, module: Module) -> Module:
        return module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        module.to(dtype=self.compute_dtype, non_blocking=self.non_blocking)
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        self.init_hook(module)
        return output

    def _abandon(self, module: Module) -> None:
        self.init_hook(module)


_CAST = (
    *(torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear),
    *(torch.nn.ConvTranspose1d, torch.nn.ConvTranspose2d, torch.nn.ConvTranspose3d),
)


def attach_layerwise_casting_hooks(
    module: Module,
    storage_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    skip_modules_pattern: str | Collection[str] | None = None,
    skip_modules_classes: tuple[type[Module], ...] | None = None,
    non_blocking: bool = False,
) -> None:
    """Store linear and convolution layers in a small dtype, except inside modules that match a pattern or class."""
    patterns = [skip_modules_pattern] if isinstance(skip_modules_pattern, str) else skip_modules_pattern or ()
    skipped: list[str] = []
    for name, it in module.named_modules():
        if isinstance(it, tuple(skip_modules_classes or ())) or any(re.search(pattern, name) for pattern in patterns):
            skipped.append(name)
        elif isinstance(it, _CAST) and not any(is_within(name, owner) for owner in skipped):
            add_hook_to_module(it, LayerwiseCastingHook(storage_dtype, compute_dtype, non_blocking), append=True)
