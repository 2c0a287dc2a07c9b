"""Parameters that have more than one name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import device_map as maps
from paceline.bigmodel.tensors import every_name, slot_at
from paceline.core.errors import ConfigurationWarning, warn


def find_tied_parameters(model: Module, **kwargs: Any) -> list[list[str]]:
    """The names of each parameter that has several."""
    groups: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups[id(parameter)].append(name)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def retie_parameters(model: Module, tied_params: Iterable[Iterable[str]]) -> None:
    """Make each group one parameter again: the first of them that holds data."""
    for group in tied_params:
        places = [slot_at(model, name) for name in group]
        if (kept := next((it.tensor for it in places if not it.tensor.is_meta), None)) is not None:
            for place in places:
                place.put(kept)


def aliases(model: Module) -> dict[str, list[str]]:
    """For each tensor's name, all names of the same data, also where they are separate `Parameter` objects."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, tensor in every_name(model):
        groups[_identity(tensor)].append(name)
    return {name: group for group in groups.values() for name in group}


def _identity(tensor: Tensor) -> object:
    if tensor.is_sparse or not tensor.numel() or type(tensor.data) is not Tensor:
        return id(tensor)
    # The storage object, because every tensor on the meta device has the same address.
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def check_tied_parameters_in_config(model: Module) -> bool:
    """Whether a transformers model's configuration asks for tied weights."""
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return False
    pretrained: Any = model
    text = pretrained.config.get_text_config(decoder=True)
    return bool(
        (getattr(text, "tie_word_embeddings", False) and pretrained.get_output_embeddings() is not None)
        or (getattr(text, "is_encoder_decoder", False) and getattr(text, "tie_encoder_decoder", False))
        or any(hasattr(module, "_tie_weights") for module in model.modules())
    )


def check_tied_parameters_on_same_device(tied_params: Iterable[Iterable[str]], device_map: Mapping[str, Any]) -> None:
    """Warn of tied parameters that a device map separates."""
    for group in tied_params:
        places = {name: maps.lookup(device_map, name) for name in group}
        if len({maps.place(it) for it in places.values() if it is not None}) > 1:
            warn(
                f"The device map separates tied parameters, so each device gets its own copy: {places}. "
                "Give them one device, or use device_map='auto'.",
                ConfigurationWarning,
            )
