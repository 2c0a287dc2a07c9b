"""Loading a model with its linear layers in 4 or 8 bits.

1. The layers are chosen, and the device map. A layer that is to be offloaded is not quantized.
2. The checkpoint's names and shapes are checked.
3. All other tensors are loaded, and then each chosen layer is read, quantized and put in its place. So memory never
   holds more than one of those at its full size.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from paceline.bigmodel import device_map as maps, formats, mapped, offload, ties
from paceline.bigmodel.budgets import get_balanced_memory, get_max_memory
from paceline.bigmodel.device_map import DISK, DeviceMap
from paceline.bigmodel.dispatch import dispatch_model
from paceline.bigmodel.dotted_names import abridged, parent
from paceline.bigmodel.load_checkpoint import LoadPlan
from paceline.bigmodel.placement import infer_auto_device_map
from paceline.bigmodel.sizes import Classes, CustomDtype
from paceline.bigmodel.tensors import CPU, every_name, normalize_device, slots
from paceline.config.low_precision import BnbQuantizationConfig
from paceline.config.options import StrPath
from paceline.core import bnb_private, checks, torch_private
from paceline.core.errors import ConfigurationError, ConfigurationWarning, ResumeError, warn
from paceline.core.forward import is_plain_linear


def load_and_quantize_model(
    model: Module,
    bnb_quantization_config: BnbQuantizationConfig,
    weights_location: StrPath | None = None,
    device_map: DeviceMap | str | None = None,
    no_split_module_classes: Classes = None,
    max_memory: Mapping[Any, Any] | None = None,
    offload_folder: StrPath | None = None,
    offload_state_dict: bool = False,
) -> Module:
    """Replace a model's `Linear` layers with frozen ones of bitsandbytes, and load it. No other rank takes part.

    Args:
        model: The model, which is changed in place. Build a large one under `init_empty_weights`.
        bnb_quantization_config: Which layers are quantized, and how.
        weights_location: A checkpoint as for `load_checkpoint_in_model`, which may be of a model that was quantized in
            this way. A model that has its weights needs none.
        device_map: As for `load_checkpoint_and_dispatch`. By default all goes to the current GPU, or else to the CPU.
            Layers that a dict offloads are not quantized.
        no_split_module_classes: For a map that is chosen here: the classes whose modules stay on one device.
        max_memory: For such a map: each device's budget.
        offload_folder: Where weights for the disk are written, unless they lie in safetensors files.
        offload_state_dict: Ignored: no shard is ever in memory as a whole.

    Returns:
        `model`.

    Raises:
        ConfigurationError: bitsandbytes is missing, an argument is not valid, the model is empty and there is no
            checkpoint, or the budgets are too small for the quantized layers.
        CheckpointError: A file is missing or damaged. `ResumeError` if the checkpoint does not fit the model.
    """
    checks.instance("model", model, Module)
    config = checks.instance("bnb_quantization_config", bnb_quantization_config, BnbQuantizationConfig)
    bnb_private.library()
    if weights_location is None and any(parameter.is_meta for parameter in model.parameters()):
        raise ConfigurationError("This model is on the meta device, and has no weights. Pass weights_location.")
    layers = _chosen_layers(model, config)
    dtypes = _dtypes(model, config)
    if isinstance(device_map, str):
        device_map = _choose_map(model, device_map, layers, dtypes, config, max_memory, no_split_module_classes)
    device_map = {"": _current_device()} if device_map is None else device_map
    maps.check_devices(device_map)
    maps.check_device_map(model, device_map)
    layers = {name: layer for name, layer in layers.items() if not _is_offloaded(device_map, name)}
    if not layers:
        warn(
            f"{type(model).__name__} has no plain Linear layer to quantize, but those that are skipped.",
            ConfigurationWarning,
        )
    contents = model.state_dict() if weights_location is None else formats.read_checkpoint(weights_location)[0]
    sources = _sources(model, layers, contents, config)
    _cast(model, dtypes, but=layers.values())
    index: offload.Index = {}
    if weights_location is not None:
        index = _load_the_rest(model, weights_location, device_map, offload_folder, sources)
    del contents
    for name in list(layers):
        device = maps.place_of(device_map, f"{name}.weight")
        assert isinstance(device, torch.device)
        _replace(model, layers.pop(name), sources.pop(name), config, device)
    vars(model).update(is_loaded_in_4bit=config.load_in_4bit, is_loaded_in_8bit=config.load_in_8bit)  # For peft.
    return dispatch_model(model, device_map, offload_dir=offload_folder, offload_index=index or None)


def get_keys_to_not_convert(model: Module) -> list[str]:
    """Find the modules that are not quantized by default.

    Args:
        model: The model.

    Returns:
        The names of those with tied weights, and of the last child, which is taken for the head. A base model of
        transformers has no head.
    """
    tied = [parent(name) for group in ties.find_tied_parameters(model) for name in group]
    has_head = not hasattr(model, "base_model_prefix") or hasattr(model, str(model.base_model_prefix))
    children = [name for name, _ in model.named_children()]
    return list(dict.fromkeys([*tied, *children[-1:]])) if tied or has_head else []


def has_4bit_bnb_layers(model: Module) -> bool:
    """Look for bitsandbytes' 4-bit layers.

    Args:
        model: The model.

    Returns:
        Whether it is or holds one.
    """
    return any(map(bnb_private.is_4bit, bnb_private.layers_in(model).values()))


def _chosen_layers(model: Module, config: BnbQuantizationConfig) -> dict[str, Linear]:
    given = [*(config.skip_modules or ()), *(config.keep_in_fp32_modules or ())]
    _warn_of_unknown(model, given)
    # The default is of whole names: a last child "2" does not stand for "layers.2".
    defaults = tuple(f"{name}." for name in get_keys_to_not_convert(model)) if config.skip_modules is None else ()
    # A subclass does something that the new layer would not.
    linear = {name: module for name, module in model.named_modules() if name and type(module) is Linear}
    chosen = {name: one for name, one in linear.items() if not (_is_in(name, given) or f"{name}.".startswith(defaults))}
    return _without_altered(chosen)


def _without_altered(layers: dict[str, Linear]) -> dict[str, Linear]:
    altered = [name for name, one in layers.items() if not is_plain_linear(one)]
    if altered:
        warn(
            "These layers stay unquantized, because their forward is replaced or their weight is computed: "
            f"{abridged(altered)}. Quantize the model before changing them, or name them in skip_modules.",
            ConfigurationWarning,
        )
    return {name: one for name, one in layers.items() if name not in altered}


def _warn_of_unknown(model: Module, given: list[str]) -> None:
    names = [name for name, _ in (*model.named_modules(remove_duplicate=False), *every_name(model))]
    if unknown := [part for part in given if not any(_is_in(name, [part]) for name in names)]:
        warn(f"The config names {abridged(unknown)}, which the model does not have. Correct it.", ConfigurationWarning)


def _is_in(name: str, modules: Collection[str]) -> bool:
    return any(f".{module}." in f".{name}." for module in modules)


def _dtypes(model: Module, config: BnbQuantizationConfig) -> dict[str, torch.dtype]:
    """The type of each floating-point tensor in the state dict, while it is not quantized."""
    in_fp32 = {id(tensor) for name, tensor in every_name(model) if _is_in(name, config.keep_in_fp32_modules or ())}
    floats = (slot for slot in slots(model) if slot.is_saved and slot.tensor.is_floating_point())
    return {slot.name: torch.float32 if id(slot.tensor) in in_fp32 else config.torch_dtype for slot in floats}


def _cast(model: Module, dtypes: dict[str, torch.dtype], but: Collection[Module]) -> None:
    for slot in slots(model):
        if slot.name in dtypes and not (slot.attribute == "weight" and slot.module in but):
            slot.tensor.data = slot.tensor.data.to(dtypes[slot.name])


def _current_device() -> torch.device:
    return normalize_device(torch.accelerator.current_device_index()) if torch.accelerator.is_available() else CPU


def _is_offloaded(device_map: DeviceMap, layer: str) -> bool:
    place = maps.place_of(device_map, f"{layer}.weight")
    return place == DISK or (place == CPU and normalize_device(maps.main_device(device_map)) != CPU)


def _choose_map(
    model: Module,
    rule: str,
    layers: Collection[str],
    dtypes: dict[str, torch.dtype],
    config: BnbQuantizationConfig,
    max_memory: Mapping[Any, Any] | None,
    unsplit_classes: Classes,
) -> DeviceMap:
    rule = checks.choice("device_map", rule, ("auto", "balanced", "balanced_low_0", "sequential"))
    narrow = CustomDtype.INT4 if config.load_in_4bit else torch.int8
    sizes: dict[str, Any] = dtypes | {f"{name}.weight": narrow for name in layers}
    if rule == "sequential":
        limits = get_max_memory(max_memory)
    else:
        low_zero = rule == "balanced_low_0"
        limits = get_balanced_memory(model, max_memory, unsplit_classes, special_dtypes=sizes, low_zero=low_zero)
    device_map = infer_auto_device_map(model, limits, unsplit_classes, special_dtypes=sizes)
    if offloaded := [name for name in layers if _is_offloaded(device_map, name)]:
        raise ConfigurationError(
            f"Even quantized, {abridged(offloaded)} would have to be offloaded. Raise max_memory, or give a device_map "
            "that offloads some layers, which then stay unquantized."
        )
    return device_map


_Source = dict[str, Any]
"""What a checkpoint has of a layer's weight, by its keys there: first the values or the codes, and then any scales."""


def _sources(
    model: Module, layers: dict[str, Linear], contents: Mapping[str, Any], config: BnbQuantizationConfig
) -> dict[str, _Source]:
    aliases = ties.aliases(model)
    wanted_bits = 4 if config.load_in_4bit else 8
    sources = {}
    for name, layer in layers.items():
        key = next((key for key in (f"{name}.weight", *aliases[f"{name}.weight"]) if key in contents), None)
        if key is None:
            raise ResumeError(f"The checkpoint lacks {name}.weight. Build the model as it was saved.")
        scales = bnb_private.scales_in(contents, parent(key))
        bits = bnb_private.bits_of(scales)
        if bits not in (None, wanted_bits):
            raise ResumeError(f"{key} was saved in {bits} bits, but the config asks for {wanted_bits}. Use the same.")
        if bits is None and not contents[key].dtype.is_floating_point:
            raise ResumeError(f"{key} was saved as {contents[key].dtype}, without scales. Use the original weights.")
        if bits != 4:
            _check_shape(key, tuple(contents[key].shape), layer)
        sources[name] = {key: contents[key]} | {f"{parent(key)}.{part}": value for part, value in scales.items()}
    return sources


def _check_shape(key: str, shape: tuple[int, ...], layer: Linear) -> None:
    if shape != (layer.out_features, layer.in_features):
        raise ResumeError(
            f"{key} has the shape {shape} in the checkpoint, but {(layer.out_features, layer.in_features)} in the "
            "model. Build the model with the checkpoint's configuration."
        )


def _load_the_rest(
    model: Module, checkpoint: StrPath, device_map: DeviceMap, folder: StrPath | None, sources: dict[str, _Source]
) -> offload.Index:
    scales = {key for source in sources.values() for key in list(source)[1:]}
    apart = {f"{name}.weight" for name in sources} | scales
    plan = LoadPlan(model, checkpoint, device_map, folder, apart=apart)
    plan.check_names(strict=False, must_run=True)
    plan.check_dispatch()
    return plan.run()


def _replace(model: Module, old: Linear, source: _Source, config: BnbQuantizationConfig, device: torch.device) -> None:
    key = next(iter(source))
    read = {name: _tensor(value) for name, value in source.items()}
    scales = bnb_private.scales_in(read, parent(key))
    if config.load_in_4bit:
        compute_dtype = config.bnb_4bit_compute_dtype
        new = bnb_private.new_4bit_layer(
            old, compute_dtype, config.bnb_4bit_use_double_quant, config.bnb_4bit_quant_type
        )
    else:
        new = bnb_private.new_8bit_layer(old, config.llm_int8_threshold)
    bnb_private.fill(new, read[key] if scales else read[key].to(config.torch_dtype), scales, device)
    _check_shape(key, bnb_private.unpacked_shape(new), old)
    new.register_parameter("bias", old.bias)
    new.requires_grad_(False).train(old.training)
    torch_private.hand_over_hooks(old, new)
    for name in [name for name, module in model.named_modules(remove_duplicate=False) if module is old]:
        model.set_submodule(name, new)


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else mapped.read(value, CPU, value.dtype)
