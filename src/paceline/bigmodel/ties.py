"""Parameters that have more than one name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module

from paceline.bigmodel.device_map import place
from paceline.bigmodel.dotted_names import lookup
from paceline.bigmodel.tensors import every_name, slot_at
from paceline.core.errors import ConfigurationWarning, warn
from paceline.core.ties import identity


def find_tied_parameters(model: Module, **kwargs: Any) -> list[list[str]]:
    """Find the `Parameter` objects that have several names.

    No other rank takes part.

    Args:
        model: The model.
        **kwargs: Ignored, as in Accelerate.

    Returns:
        For each such parameter, its names in sorted order.
    """
    groups: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups[id(parameter)].append(name)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def retie_parameters(model: Module, tied_params: Iterable[Iterable[str]]) -> None:
    """Make each group of names one parameter again: the first of them that is not on the meta device, if any.

    No other rank takes part.

    Args:
        model: The model, which is changed in place.
        tied_params: The groups, as `find_tied_parameters` gave them before the ties were lost.

    Raises:
        ConfigurationError: The model has no tensor of such a name.
    """
    for group in tied_params:
        group_slots = [slot_at(model, name) for name in group]
        kept = next((slot.tensor for slot in group_slots if not slot.tensor.is_meta), None)
        if kept is not None:
            for slot in group_slots:
                slot.put(kept)


def aliases(model: Module) -> dict[str, list[str]]:
    """For each tensor's name, all names of the same data, also where they are separate `Parameter` objects."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, tensor in every_name(model):
        groups[identity(tensor)].append(name)
    return {name: group for group in groups.values() for name in group}


def check_tied_parameters_in_config(model: Module) -> bool:
    """Ask whether a transformers model is meant to have tied weights.

    No other rank takes part.

    Args:
        model: Any model.

    Returns:
        Whether its configuration ties the embeddings or the encoder and the decoder, or a module in it ties weights of
        its own. `False` for a model that is no `PreTrainedModel`.
    """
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
    """Give a `ConfigurationWarning` for each group of tied parameters that a device map separates.

    No other rank takes part.

    Args:
        tied_params: The result of `find_tied_parameters`.
        device_map: From names of modules or tensors to devices.

    Raises:
        ConfigurationError: The map gives one of these parameters something that is no device.
    """
    for group in tied_params:
        devices = {name: lookup(device_map, name) for name in group}
        if len({place(device) for device in devices.values() if device is not None}) > 1:
            warn(
                f"The device map separates tied parameters, so each device gets its own copy: {devices}. "
                "Give them one device, or use device_map='auto'.",
                ConfigurationWarning,
            )
