"""Accelerate's small questions about models."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, ModuleList

from paceline.bigmodel.align import align_module_device
from paceline.bigmodel.dotted_names import join
from paceline.bigmodel.sizes import compute_module_sizes
from paceline.bigmodel.tensors import normalize_device, slots
from paceline.compat.operations import is_compiled_module
from paceline.core import dtensor
from paceline.training import regions


def get_state_dict_from_offload(
    module: Module, module_name: str, state_dict: dict[str, Any], device_to_put_offload: Any = "cpu"
) -> dict[str, Any]:
    """Fill in a module's weights, whether or not they are offloaded. transformers 4 saves models with this.

    Args:
        module: The module.
        module_name: The full name of one of its tensors.
        state_dict: Those of its keys that name a tensor of the module get that tensor.
        device_to_put_offload: Where the offloaded ones are put.

    Returns:
        `state_dict`.
    """
    prefix = "".join(module_name.rpartition(".")[:2])
    is_offloaded = any(slot.tensor.is_meta for slot in slots(module))
    with align_module_device(module, device_to_put_offload if is_offloaded else None):
        found = module.state_dict(prefix=prefix)
        state_dict.update({name: tensor for name, tensor in found.items() if name in state_dict})
    return state_dict


def check_device_same(first_device: Any, second_device: Any) -> bool:
    """Compare devices, of which one without an index has the index 0.

    Args:
        first_device: A device.
        second_device: Another.

    Returns:
        Whether they are the same.
    """
    first = normalize_device(first_device)
    second = normalize_device(second_device)
    return (first.type, first.index or 0) == (second.type, second.index or 0)


def compute_module_total_buffer_size(model: Module, dtype: Any = None, special_dtypes: Any = None) -> int:
    """Measure a model's buffers.

    Args:
        model: The model.
        dtype: As for `compute_module_sizes`.
        special_dtypes: As for `compute_module_sizes`.

    Returns:
        Their bytes.
    """
    return int(compute_module_sizes(model, dtype, special_dtypes, buffers_only=True)[""])


def get_non_persistent_buffers(module: Module, recurse: bool = False, fqns: bool = False) -> set[str]:
    """Find the buffers that are not in the state dict.

    Args:
        module: The module.
        recurse: Look in the modules inside it too.
        fqns: Give full names, and not only their last parts.

    Returns:
        Their names.
    """
    names = {slot.name for slot in slots(module, recurse) if not slot.is_saved}
    return names if fqns else {name.rpartition(".")[2] for name in names}


def get_module_children_bottom_up(model: Module, return_fqns: bool = False) -> list[Any]:
    """List a model's modules, each after those inside it.

    Args:
        model: The model, which comes last.
        return_fqns: Give pairs of a full name and a module.

    Returns:
        The modules, or the pairs.
    """
    named = list(_bottom_up(model, ""))
    return named if return_fqns else [module for _, module in named]


def _bottom_up(module: Module, path: str) -> Iterator[tuple[str, Module]]:
    for name, child in module.named_children():
        yield from _bottom_up(child, join(path, name))
    yield path, module


def has_compiled_regions(module: Module) -> bool:
    """Look for modules that `torch.compile` has wrapped, or that regional compilation has changed.

    Args:
        module: The model.

    Returns:
        Whether it is or holds one.
    """
    return any(is_compiled_module(part) or regions.is_compiled(part) for part in module.modules())


def is_repeated_blocks(module: Module) -> bool:
    """Tell a stack of equal layers.

    Args:
        module: Any module.

    Returns:
        Whether it is a `ModuleList` whose members are of one class.
    """
    return isinstance(module, ModuleList) and len({type(member) for member in module}) == 1


def has_repeated_blocks(module: Module) -> bool:
    """Look for a stack of equal layers.

    Args:
        module: The model.

    Returns:
        Whether it is or holds one.
    """
    return any(map(is_repeated_blocks, module.modules()))


def model_has_dtensor(model: Module) -> bool:
    """Look for parameters that are spread over ranks.

    Args:
        model: The model.

    Returns:
        Whether any is a `DTensor`.
    """
    return any(map(dtensor.is_sharded, model.parameters()))


def get_parameter_device(parameter: Module) -> torch.device:
    """Find where a model is.

    Args:
        parameter: The model.

    Returns:
        The device of its first parameter.
    """
    return next(parameter.parameters()).device
