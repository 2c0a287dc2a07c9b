"""Models with frozen 4-bit or 8-bit layers of bitsandbytes, as in QLoRA.

Such a layer is whole on each rank, also in a sharded model. A layer's codes and its scales always travel together.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from paceline.core import bnb_private
from paceline.core.errors import ConfigurationError
from paceline.core.fingerprint import fingerprint
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.training.optimizer import PreparedOptimizer, has_shards


def get_ready(model: Module, world: Runtime, place: bool) -> None:
    """Before a trained model is replicated or sharded: quantize its layers, and give all ranks the main one's."""
    layers = list(dict.fromkeys(bnb_private.layers_in(model).values()))
    if not layers or not any(parameter.requires_grad for parameter in model.parameters()):
        return
    for layer in layers:
        bnb_private.never_repack(layer)
        if place and not (layer.weight.is_meta or hasattr(model, "hf_device_map")):
            layer.to(world.device)  # This quantizes a layer that is not yet.
    if world.size == 1:
        return
    # DDP and FSDP go on to send the main rank's codes. Ranks that have loaded one file have its scales already.
    own = [fingerprint(_scales_of(layer)) for layer in layers]
    mains = objects.share(world, own)
    if any(objects.exchange(world, own != mains)):
        for layer in layers:
            if scales := objects.share(world, _scales_of(layer)):
                bnb_private.set_scales(layer, scales)


def check_optimizers(optimizers: Iterable[PreparedOptimizer]) -> None:
    """Refuse a quantized state for sharded weights. Its blocks depend on the cut, and no checkpoint could hold them."""
    for optimizer in optimizers:
        if _quantizes_its_state(optimizer.optimizer) and has_shards(optimizer):
            raise ConfigurationError(
                f"{type(optimizer.optimizer).__name__} cannot step sharded weights. Use an optimizer of torch's, or "
                "leave the trained modules whole, as with ignored_modules='.*lora_.*' or the launcher's "
                "--fsdp_ignored_modules."
            )


def _quantizes_its_state(optimizer: Optimizer) -> bool:
    torchaos = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torchao.optim"))
    return bnb_private.is_optimizer(optimizer) or any(kind.__name__.endswith(("bit", "Fp8")) for kind in torchaos)


def load_scales(model: Module, state: Mapping[str, Any]) -> None:
    """Do what a model's `load_state_dict` leaves undone. That must follow, and load the codes."""
    for name, layer in bnb_private.layers_in(model).items():
        if bnb_private.bits_of(scales := bnb_private.scales_in(state, name)):
            bnb_private.set_scales(layer, scales)
        # A layer's first pass gives its bias the type of the input.
        bias = state.get(f"{name}.bias".lstrip("."))
        if isinstance(bias, torch.Tensor) and layer.bias is not None and not layer.bias.requires_grad:
            layer.bias.data = layer.bias.data.to(bias.dtype)


def _scales_of(layer: Module) -> dict[str, Any]:
    return bnb_private.scales_in(layer.state_dict(), "")
