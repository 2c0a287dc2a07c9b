"""How much memory each device may be given."""

from collections.abc import Mapping
from typing import Any

import psutil
import torch
from torch.nn import Module

from paceline.bigmodel.cgroups import container_room
from paceline.bigmodel.dotted_names import parent
from paceline.bigmodel.sizes import Classes, Dtype, budget_in_bytes, class_names, compute_module_sizes
from paceline.core.errors import ConfigurationError

Budgets = dict[int | str, Any]

_NAMED_DEVICES = ("mps", "cpu", "disk")


def get_max_memory(max_memory: Mapping[Any, Any] | None = None) -> Budgets:
    """Turn budgets into bytes, or measure the memory that is free now.

    No other rank takes part, so ranks on one machine each see all of its free memory.

    Args:
        max_memory: For each GPU's number, `"mps"`, `"cpu"` or `"disk"`, bytes or a size such as `"8GiB"`. A dict's
            sizes are replaced with bytes in place. By default, what is free on each GPU, and on the CPU within the
            limits of the process's cgroups.

    Returns:
        The bytes by device, in the order in which devices are filled: the GPUs, `"mps"`, `"cpu"`, `"disk"`.

    Raises:
        ConfigurationError: `max_memory` is no mapping, or has a device or a size that is not valid.
    """
    if max_memory is None:
        return _free_memory()
    if not isinstance(max_memory, Mapping):
        raise ConfigurationError(f"max_memory={max_memory!r} is not valid. Use a dict such as {{'cpu': '8GiB'}}.")
    budgets = {device: _checked_budget(device, size) for device, size in max_memory.items()}
    if isinstance(max_memory, dict):
        max_memory.update(budgets)  # transformers compares the dict that it passed with the result.
    gpus = sorted(device for device in budgets if isinstance(device, int))
    order: list[int | str] = [*gpus, *_NAMED_DEVICES]
    return {device: budgets[device] for device in order if device in budgets}


def _checked_budget(device: object, size: Any) -> float:
    if device not in _NAMED_DEVICES and not (isinstance(device, int) and device >= 0):
        raise ConfigurationError(
            f"max_memory names the device {device!r}. Use a GPU's number as an integer, 'mps', 'cpu' or 'disk'."
        )
    if isinstance(size, float) and size >= 0:
        return size
    return budget_in_bytes(f"max_memory[{device!r}]", size)


def host_memory() -> int:
    """The bytes of the CPU's memory that this process could still take."""
    return int(min(psutil.virtual_memory().available, container_room()))


def _free_memory() -> Budgets:
    host = host_memory()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {"cpu": host}
    if accelerator.type == "mps":
        return {"mps": host}
    backend = torch.get_device_module(accelerator)
    return {**{gpu: backend.mem_get_info(gpu)[0] for gpu in range(backend.device_count())}, "cpu": host}


def get_balanced_memory(
    model: Module,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Classes = None,
    dtype: Dtype | None = None,
    special_dtypes: Mapping[str, Dtype] | None = None,
    low_zero: bool = False,
) -> Budgets:
    """Compute budgets under which `infer_auto_device_map` fills the GPUs evenly.

    No other rank takes part.

    Args:
        model: The model, which may be on the meta device.
        max_memory: The most that each device may get, as for `get_max_memory`. By default, what is free.
        no_split_module_classes: The names of the classes whose modules must stay on one device.
        dtype: Count floating-point tensors as if they had this dtype, where it is narrower than theirs.
        special_dtypes: The dtypes of single tensors, by name.
        low_zero: Give GPU 0 only what the others have no room for, as for generating on it.

    Returns:
        The bytes by device. The last GPU keeps its whole budget. A single GPU gets nine tenths of its free memory if
        `max_memory` is not given.

    Raises:
        ConfigurationError: A budget, a class name or a dtype is not valid.
    """
    budgets = get_max_memory(max_memory)
    gpus = [device for device, size in budgets.items() if isinstance(device, int) and size > 0]
    if len(gpus) < 2:
        if gpus and max_memory is None:
            budgets[gpus[0]] *= 0.9  # The rest is for activations.
        return budgets
    sizes = compute_module_sizes(model, dtype, special_dtypes)
    layer_size = _typical_layer_size(model, sizes, class_names(no_split_module_classes))
    _balance(budgets, gpus, sizes[""], layer_size, low_zero)
    return budgets


def _typical_layer_size(model: Module, sizes: Mapping[str, Any], unsplit_classes: list[str]) -> Any:
    """The mean of the innermost modules, or the first module of a class that is not split, whichever is largest."""
    first_of_class: dict[str, Any] = {}
    for name, module in model.named_modules():
        if name and name in sizes and type(module).__name__ in unsplit_classes:
            first_of_class.setdefault(type(module).__name__, sizes[name])
    modules = {parent(name) for name in sizes} - {""}
    leaves = modules - {parent(name) for name in modules}
    mean_leaf = int(sum(sizes[name] for name in leaves) / max(len(leaves), 1))
    return max([mean_leaf, *first_of_class.values()])


def _balance(budgets: Budgets, gpus: list[int], model_size: float, layer_size: float, low_zero: bool) -> None:
    """Lower the GPUs' budgets in place."""
    sharing = len(gpus) - 1 if low_zero else len(gpus)
    # An even share alone would leave each GPU a layer short, and the remainder would be offloaded.
    share = model_size // sharing + int(1.25 * layer_size)
    for gpu in gpus[:-1]:
        if not (low_zero and gpu == 0):
            budgets[gpu] = min(share, budgets[gpu])
    if low_zero and 0 in budgets:
        room_elsewhere = sum(budgets[gpu] for gpu in gpus if gpu != 0)
        budgets[0] = min(budgets[0], max(0, model_size - room_elsewhere))
