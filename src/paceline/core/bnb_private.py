"""All that Paceline knows of the inside of bitsandbytes. No other file names any of it.

A quantized layer's weight holds only codes. The *scales* that give those their values lie in attributes, which
`state_dict` shows, and which neither DDP nor a 4-bit layer's `load_state_dict` carries over.

Only the functions that make a layer import the library. A model that has such a layer has imported it.
"""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from paceline.core.errors import ConfigurationError

_DESCRIPTION = "quant_state.bitsandbytes__"
"""How the key begins under which a 4-bit weight's shape, type and block size are stored."""


def layers_in(model: Module) -> dict[str, Any]:
    """The 4-bit and 8-bit layers, under each of their names."""
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return {}
    kinds = library.nn.Linear4bit, library.nn.Linear8bitLt
    modules = model.named_modules(remove_duplicate=False)
    # An 8-bit layer that keeps fp16 weights quantizes them anew in each pass.
    return {name: one for name, one in modules if isinstance(one, kinds) and not _keeps_fp16_weights(one)}


def is_4bit(layer: Module) -> bool:
    """For one of `layers_in`."""
    return isinstance(layer, sys.modules["bitsandbytes"].nn.Linear4bit)


def is_optimizer(optimizer: Any) -> bool:
    """Whether it is one of the library's, with any number of bits."""
    library = sys.modules.get("bitsandbytes")
    return library is not None and isinstance(optimizer, library.optim.optimizer.Optimizer8bit)


def scales_in(state: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The entries that a state has for the layer of this name, besides its `weight` and `bias`, without that name."""
    prefix = f"{name}." if name else ""
    own = (
        "weight.absmax",
        "weight.quant_map",
        "weight.nested_absmax",
        "weight.nested_quant_map",
        "SCB",
        "weight_format",
    )
    keys = (*own, *(f"weight.{_DESCRIPTION}{kind}" for kind in ("fp4", "nf4")))
    return {key: state[prefix + key] for key in keys if prefix + key in state}


def bits_of(scales: Mapping[str, Any]) -> int | None:
    """Whether these are the scales of a 4-bit weight or of an 8-bit one. None if they are neither."""
    if any(_DESCRIPTION in key for key in scales):
        return 4
    return 8 if "SCB" in scales else None


def set_scales(layer: Any, scales: Mapping[str, Tensor]) -> None:
    """Give a layer copies of what `scales_in` has found. Its weight has the codes, or is about to get them."""
    weight = layer.weight
    copies = {key: value.to(weight.device, copy=True) for key, value in scales.items()}
    if is_4bit(layer):
        state = sys.modules["bitsandbytes"].functional.QuantState.from_dict(copies, weight.device)
        layer.quant_state = weight.quant_state = state
        weight.blocksize = state.blocksize
        weight.compress_statistics = state.nested
        weight.quant_type = state.quant_type
        weight.bnb_quantized = True
    else:
        # As before its first pass. That moves both into `state`, where its own load does not find them.
        weight.CB = weight.data
        weight.SCB = copies["SCB"]
        layer.state.CB = layer.state.SCB = None


def never_repack(layer: Any) -> None:
    """On some CPUs an evaluation repacks a 4-bit layer for speed, which rounds its scales for good."""
    if is_4bit(layer):
        layer.support_avx512bf16_for_cpu = False


def new_4bit_layer(like: Linear, compute_dtype: torch.dtype, double_quant: bool, kind: str) -> Module:
    """An empty layer of the same size."""
    sizes = like.in_features, like.out_features
    layer: Module = library().nn.Linear4bit(*sizes, False, compute_dtype, double_quant, kind, device="meta")
    return layer


def new_8bit_layer(like: Linear, threshold: float) -> Module:
    """An empty layer of the same size."""
    sizes = like.in_features, like.out_features
    layer: Module = library().nn.Linear8bitLt(*sizes, False, has_fp16_weights=False, threshold=threshold, device="meta")
    return layer


def fill(layer: Any, values: Tensor, scales: Mapping[str, Tensor], device: torch.device) -> None:
    """Give an empty layer its weight on a device: `values` quantized, or with `scales` the codes that they are."""
    kinds = library().nn
    if is_4bit(layer):
        old = layer.weight
        options = {"compress_statistics": old.compress_statistics, "quant_type": old.quant_type, "module": layer}
        if scales:
            options["quant_storage"] = layer.quant_storage = values.dtype
        weight = kinds.Params4bit(values, bnb_quantized=bool(scales), **options)
    else:
        weight = kinds.Int8Params(values.cpu(), requires_grad=False)  # It quantizes only on its way from the CPU.
    layer.weight = weight.to(device)
    if scales:
        set_scales(layer, scales)


def unpacked_shape(layer: Any) -> tuple[int, ...]:
    """The shape of the values that a layer's codes stand for."""
    return tuple(layer.weight.quant_state.shape if is_4bit(layer) else layer.weight.shape)


def library() -> Any:
    """The imported package."""
    try:
        return importlib.import_module("bitsandbytes")
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            "Quantizing a model needs bitsandbytes. Install it: pip install bitsandbytes"
        ) from error


def _keeps_fp16_weights(layer: Any) -> bool:
    return not is_4bit(layer) and bool(layer.state.has_fp16_weights)
