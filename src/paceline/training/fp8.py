"""`mixed_precision="fp8"`: torchao's linear layers in place of a model's own, under bf16 autocast.

They scale each tensor by its own largest value, and so have no state. The weights stay the same objects.
"""

import importlib
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Linear, Module

from paceline.config.low_precision import AORecipeKwargs
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.core.forward import is_plain_linear

_MULTIPLE = 16
"""fp8 kernels need both sizes of a weight to be multiples of this."""


def library() -> Any:
    """`torchao.float8`."""
    try:
        return importlib.import_module("torchao.float8")
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            "mixed_precision='fp8' needs torchao. Install it with `pip install torchao`, or use bf16."
        ) from error


def convert(model: Module, recipe: AORecipeKwargs, device: torch.device) -> None:
    """Replace the layers that the recipe picks. Those that are replaced already stay."""
    chosen = _chosen_layers(model, recipe)
    if chosen:
        places = [(name, layer) for name, layer in model.named_modules(remove_duplicate=False) if layer in chosen]
        library().convert_to_float8_training(
            model, config=_config(recipe, device), module_filter_fn=lambda layer, _: layer in chosen
        )
        _carry_over(model, places)
    elif not has_ao_layers(model) and any(True for _ in model.parameters()):
        warn(
            f"No layer of {type(model).__name__} is converted to fp8, so it runs in bf16. By default those are the "
            f"plain Linear layers but the first and the last, if both their sizes are multiples of {_MULTIPLE}.",
            ConfigurationWarning,
        )


def has_ao_layers(model: Module) -> bool:
    """Look for torchao's fp8 layers.

    Args:
        model: The model.

    Returns:
        Whether it is or holds one.
    """
    kind = library().float8_linear.Float8Linear
    return any(isinstance(module, kind) for module in model.modules())


def _chosen_layers(model: Module, recipe: AORecipeKwargs) -> set[Module]:
    linear = {name: module for name, module in model.named_modules() if isinstance(module, Linear)}
    plain = {name: one for name, one in linear.items() if name and is_plain_linear(one)}
    if recipe.module_filter_func is not None:
        return {layer for name, layer in plain.items() if recipe.module_filter_func(layer, name)}
    inner = set(list(linear.values())[1:-1])
    return {
        one
        for one in plain.values()
        if one in inner and not (one.in_features % _MULTIPLE or one.out_features % _MULTIPLE)
    }


def _config(recipe: AORecipeKwargs, device: torch.device) -> Any:
    config = recipe.config or library().Float8LinearConfig(pad_inner_dim=recipe.pad_inner_dim is not False)
    lacks_kernels = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9)
    if lacks_kernels and not config.emulate:
        warn(
            f"{torch.cuda.get_device_name(device)} has no fp8 arithmetic, so that is emulated, which is slower than "
            "bf16. Use mixed_precision='bf16'.",
            ConfigurationWarning,
        )
    emulates = config.emulate or lacks_kernels or device.type == "cpu"
    # To gather in fp8, torchao puts tensors of its own class in place of the weights, behind the optimizer's back.
    return replace(config, emulate=emulates, enable_fsdp_float8_all_gather=False)


def _carry_over(model: Module, places: list[tuple[str, Module]]) -> None:
    """A new layer gets the old one's hooks, attributes and mode, and all of its names."""
    successors: dict[Module, Module] = {}
    for name, old in places:
        new = successors.setdefault(old, model.get_submodule(name))
        vars(new).update(vars(old))
        model.set_submodule(name, new)
