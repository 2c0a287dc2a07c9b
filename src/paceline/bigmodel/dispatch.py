"""Making a model run across devices and the disk.

transformers replaces `check_device_map` in the module that holds `dispatch_model`, so it stays a global of this one.
"""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import device_map as maps
from paceline.bigmodel import mapped, offload
from paceline.bigmodel.align import move, offloaded_sources
from paceline.bigmodel.attach import Layout, SkipKeys, attach, attach_layerwise_casting_hooks
from paceline.bigmodel.budgets import get_balanced_memory, get_max_memory, host_memory
from paceline.bigmodel.cpu_fast_path import keep_pages
from paceline.bigmodel.device_map import DISK, DeviceMap, check_device_map, lookup, some
from paceline.bigmodel.empty import init_empty_weights, init_on_device
from paceline.bigmodel.hooks import CpuOffload, MoveGuard, UserCpuOffloadHook, add_hook_to_module, hooks_of
from paceline.bigmodel.load_checkpoint import Plan, load_checkpoint_in_model
from paceline.bigmodel.offload import Index, OffloadedWeightsLoader
from paceline.bigmodel.placement import infer_auto_device_map, overflow
from paceline.bigmodel.sizes import Classes, class_names, compute_module_sizes, dtype_name, torch_dtype
from paceline.bigmodel.tensors import CPU, Device, Slot, every_name, like, normalize_device, slots
from paceline.bigmodel.ties import aliases
from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError, ResumeError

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
    """Place the model as the map says. What is on the disk, or on the CPU beside a GPU, runs on `main_device`."""
    maps.check_devices(device_map)
    check_device_map(checks.instance("model", model, Module), device_map)
    preloaded = class_names(preload_module_classes)
    places = {name: maps.place(device) for name, device in device_map.items()}
    is_whole = len(set(places.values())) < 2 and DISK not in places.values() and not force_hooks
    main = maps.main_device(device_map) if main_device is None or is_whole else main_device
    maps.check_devices({"main_device": main})
    remote = {DISK} if normalize_device(main).type in ("cpu", "mps") else {DISK, CPU}
    layout = Layout(
        {name: main if places[name] in remote else device for name, device in device_map.items()},
        {name: place in remote for name, place in places.items()},
        main,
    )
    weights = _gather(model, layout, places, state_dict, offload_dir, offload_index, offload_buffers)
    if is_whole and not hooks_of(model):
        if len(device_map) and all(lookup(device_map, it.name) is not None for it in slots(model) if it.is_saved):
            model.to(normalize_device(main))
        else:
            move((it, normalize_device(main)) for it in slots(model) if lookup(device_map, it.name) is not None)
    else:
        attach(model, layout, weights, offload_buffers, skip_keys, preloaded)
        vars(model).update({method: MoveGuard(model, method) for method in ("to", "cuda")})
    vars(model)["hf_device_map"] = dict(device_map)
    return model


def _gather(
    model: Module,
    layout: Layout,
    places: Mapping[str, object],
    state_dict: Mapping[str, Tensor] | None,
    folder: StrPath | None,
    index: Index | None,
    offload_buffers: bool,
) -> OffloadedWeightsLoader:
    """Find or store the value of each tensor that is to be offloaded, and fill the empty slots of the others."""
    given = OffloadedWeightsLoader({} if state_dict is None else state_dict, folder, index or None)
    tied, earlier = aliases(model), offloaded_sources(model)
    every = slots(model)
    away = {it.name for it in every if lookup(layout.offloaded, it.name) and it.can_offload(offload_buffers)}
    resident = {name for it in every if it.name not in away for name in tied[it.name]}
    explicit = {*given.state_dict, *(index or ())}
    held: dict[str, Tensor] = {}
    entries: Index = {}
    pending: list[tuple[Slot, Tensor]] = []
    empty: list[Slot] = []
    absent = []
    for slot in every:
        name, tensor = slot.name, slot.tensor
        # An index that was merely found in the folder may be another model's, so real weights come before it.
        known = given if tensor.is_meta else explicit if name in away else ()
        key = next((it for it in (name, *tied[name]) if it in known), None)
        if tensor.is_meta and name in earlier and not (index or state_dict):
            tensor, key = earlier[name][0][earlier[name][1]], None
        if key is not None and (key in given.index and key not in given.state_dict):
            _check_shape(given, key, slot)
            entries[name] = {"weight_name": key, **given.index[key]}
        elif key is not None and key != name:
            held[name] = given[key]
        elif key is None and tensor.is_meta:
            absent += [name] * (lookup(places, name) != torch.device("meta"))
            continue
        elif key is None and name in away and lookup(places, name) == DISK and name not in resident:
            pending.append((slot, tensor))
        elif key is None and (name in away or slot.tensor.is_meta):
            held[name] = next((held[it] for it in tied[name] if it in held), tensor).detach().cpu()
        empty += [slot] * (name not in away and slot.tensor.is_meta)
    if absent:
        raise ConfigurationError(
            f"There is no value for {some(absent)}, on the meta device. Load a checkpoint that has them, or pass "
            "the offload_dir or offload_index where they are. A buffer that is not saved needs include_buffers=False."
        )
    if pending and folder is None:
        raise ConfigurationError(f"{some([it.name for it, _ in pending])} must be written to disk. Pass offload_dir.")
    written: Index = {}
    for slot, tensor in pending:
        first = next((written[it] for it in tied[slot.name] if it in written), None)
        written[slot.name] = first or {
            **offload.write_weight(tensor, slot.name, folder or "", tensor.dtype),
            "weight_name": slot.name,
        }
    offload.save_offload_index(written, folder or "")
    weights = OffloadedWeightsLoader(_merged(held, state_dict), folder, entries | written)
    weights.aliases = tied
    for name in weights.index:  # Now, so that files that are replaced later are noticed.
        weights.locate(name)
    filled: dict[int, Tensor] = {}
    for slot, old in [(it, it.tensor) for it in empty]:
        if id(old) not in filled:
            filled[id(old)] = like(old, mapped.read(weights.locate(slot.name)[0], CPU, old.dtype))
        slot.put(filled[id(old)])
    return weights


def _merged(held: dict[str, Tensor], given: Any) -> Mapping[str, Tensor]:
    """A mapping of the user's own may load on demand, and so is not read here."""
    return {**(given or {}), **held} if isinstance(given, dict | None) else ChainMap(held, given)


def _check_shape(weights: OffloadedWeightsLoader, key: str, slot: Slot) -> None:
    source = weights.locate(key)[0]
    if not isinstance(source, Tensor) and source.shape != slot.tensor.shape:
        raise ResumeError(
            f"{slot.name} has the shape {source.shape} in {source.file.path}, but {tuple(slot.tensor.shape)} in the "
            "model. Use the offload folder or index that was made for this model."
        )


def _offload_all(
    model: Module,
    place: object,
    device: Device | None,
    state_dict: Mapping[str, Tensor] | None,
    folder: StrPath | None,
    offload_buffers: bool,
    preload_module_classes: Classes,
) -> Module:
    if device is None:
        real = (it.device for it in checks.instance("model", model, Module).parameters() if not it.is_meta)
        device = next(real, CPU)
    maps.check_devices({"the model": device})
    layout, preloaded = Layout({"": device}, {"": True}), class_names(preload_module_classes)
    weights = _gather(model, layout, {"": place}, state_dict, folder, None, offload_buffers)
    attach(model, layout, weights, offload_buffers, None, preloaded)
    return model


def cpu_offload(
    model: Module,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
    preload_module_classes: Classes = None,
) -> Module:
    """Keep the weights on the CPU, and bring each module's to `execution_device` for its call."""
    return _offload_all(model, CPU, execution_device, state_dict, None, offload_buffers, preload_module_classes)


def disk_offload(
    model: Module,
    offload_dir: StrPath,
    execution_device: Device | None = None,
    offload_buffers: bool = False,
    preload_module_classes: Classes = None,
) -> Module:
    """Write the weights to a folder, or find an empty model's there, and bring each module's in for its call."""
    return _offload_all(model, DISK, execution_device, None, offload_dir, offload_buffers, preload_module_classes)


def cpu_offload_with_hook(
    model: Module, execution_device: Device | None = None, prev_module_hook: UserCpuOffloadHook | None = None
) -> tuple[Module, UserCpuOffloadHook]:
    """Move the whole model to its device when it is called, after offloading that of `prev_module_hook`."""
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
    """`load_checkpoint_in_model` and `dispatch_model`. Safetensors weights on disk need no `offload_folder`.

    `device_map` may also be "auto", "balanced", "balanced_low_0" or "sequential".
    """
    if device_map is None or broadcast_from_rank0:
        options = {"full_state_dict": full_state_dict, "broadcast_from_rank0": broadcast_from_rank0, "strict": strict}
        load_checkpoint_in_model(model, checkpoint, device_map, dtype=dtype, **options)  # type: ignore[arg-type]
        return model
    if isinstance(device_map, str):
        rule = checks.choice("device_map", device_map, ("auto", "balanced", "balanced_low_0", "sequential"))
        device_map = _choose_map(model, rule, max_memory, no_split_module_classes, dtype, offload_buffers)
    preloaded = class_names(preload_module_classes)
    plan = Plan(model, checkpoint, device_map, offload_folder, dtype, offload_buffers)
    plan.check_names(strict, must_run=True)
    if lost := [
        it.name for it in slots(model) if it.tensor.is_meta and not it.is_saved and it.name not in plan.contents
    ]:
        raise ConfigurationError(
            f"No checkpoint holds the buffers {some(lost)}, which are on the meta device. Build the model under "
            "init_empty_weights(include_buffers=False)."
        )
    kept = [it.name for it in plan.missing if lookup(device_map, it.name) == DISK and it.can_offload(offload_buffers)]
    if kept and offload_folder is None:
        raise ConfigurationError(
            f"{some(kept)} are not in {checkpoint}, and must be written to disk. Pass offload_folder."
        )
    budget = host_memory() if max_memory is None else get_max_memory(max_memory).get("cpu", 0)
    index = plan.run()
    if offload_folder is not None:
        offload.save_offload_index({k: v for k, v in index.items() if "safetensors_file" not in v}, offload_folder)
    dispatch_model(
        model, device_map, None, None, offload_folder, index, offload_buffers, skip_keys, preloaded, force_hooks
    )
    if compute_module_sizes(model)[""] <= budget:
        keep_pages(model)
    return model


def _choose_map(
    model: Module, rule: str, max_memory: Any, whole: Classes, dtype: torch.dtype | str | None, offload_buffers: bool
) -> DeviceMap:
    tensors = dict(every_name(checks.instance("model", model, Module)))
    cast = None if dtype is None else torch_dtype(dtype)
    # Sizes under `dtype` alone are never widened, and a wider load would then exceed the budgets.
    loaded = {name: dtype_name(cast if cast and it.is_floating_point() else it.dtype) for name, it in tensors.items()}
    if rule == "sequential":
        budgets = get_max_memory(max_memory)
    else:
        budgets = get_balanced_memory(model, max_memory, whole, None, loaded, low_zero=rule == "balanced_low_0")
    device_map = infer_auto_device_map(model, budgets, whole, None, loaded, offload_buffers=offload_buffers)
    sizes = {name: it.numel() * torch_dtype(loaded[name]).itemsize for name, it in tensors.items()}
    if fault := overflow(model, device_map, get_max_memory(max_memory), sizes):
        raise ConfigurationError(fault)
    return device_map


def why_not_wrappable(model: Module) -> str | None:
    """Why a model cannot be wrapped for data parallelism, with the remedy; None if it can."""
    remedy = "Load it whole on one device, or use it without prepare."
    if offloaded := offloaded_sources(model):
        return f"This model has offloaded weights ({some(offloaded)}), so it cannot be replicated. {remedy}"
    for module in model.modules():
        devices = {str(maps.place(it)) for it in vars(module).get("hf_device_map", {}).values()}
        if len(devices) > 1:
            return f"This model is spread over the devices {sorted(devices)}, so it cannot be replicated. {remedy}"
    return None
