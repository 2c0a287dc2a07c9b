"""How much memory each device may be given."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import psutil
import torch
from torch.nn import Module

from paceline.bigmodel.sizes import Classes, Dtype, class_names, compute_module_sizes, convert_file_size_to_int
from paceline.core.errors import ConfigurationError

Budgets = dict[int | str, Any]

_NAMED = ("mps", "cpu", "disk")
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def get_max_memory(max_memory: Mapping[Any, Any] | None = None) -> Budgets:
    """Budgets in bytes, in the order in which devices are filled. The default is what is free now."""
    if max_memory is None:
        return _free_memory()
    if not isinstance(max_memory, Mapping):
        raise ConfigurationError(f"max_memory={max_memory!r} is not valid. Use a dict such as {{'cpu': '8GiB'}}.")
    budgets = {}
    for device, size in max_memory.items():
        if device not in _NAMED and not (isinstance(device, int) and device >= 0):
            raise ConfigurationError(
                f"max_memory names the device {device!r}. Use a GPU's number as an integer, 'mps', 'cpu' or 'disk'."
            )
        budgets[device] = size if isinstance(size, float) and size >= 0 else convert_file_size_to_int(size)
    order: list[Any] = [*sorted(it for it in budgets if isinstance(it, int)), *(it for it in _NAMED if it in budgets)]
    if isinstance(max_memory, dict):
        max_memory.update(budgets)  # transformers compares the dict that it passed with the result.
    return {device: budgets[device] for device in order}


def host_memory() -> int:
    return int(min(psutil.virtual_memory().available, container_room()))


def _free_memory() -> Budgets:
    host = host_memory()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {"cpu": host}
    if accelerator.type == "mps":
        return {"mps": host}
    backend = torch.get_device_module(accelerator)
    return {**{at: backend.mem_get_info(at)[0] for at in range(backend.device_count())}, "cpu": host}


def container_room(process: Path = Path("/proc/self")) -> float:
    """The bytes left under the tightest limit of this process's control groups. Cached files count as free."""
    room = math.inf
    for kind, folder in _control_groups(process):
        limits, usage, reclaimable = _CGROUP_FILES[kind]
        for name in limits:
            if (folder / name).exists() and (limit := (folder / name).read_text().strip()) != "max":
                stat = folder / "memory.stat"
                counts = dict(line.split() for line in stat.read_text().splitlines()) if stat.exists() else {}
                used = int((folder / usage).read_text()) - sum(int(counts.get(it, 0)) for it in reclaimable)
                room = min(room, max(0, int(limit) - max(0, used)))
    return room


def _control_groups(process: Path) -> Iterator[tuple[str, Path]]:
    """The folders of the process's memory groups, and of their ancestors."""
    if not (process / "cgroup").exists():
        return
    groups = {}
    for line in (process / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, filesystem = (half.split() for half in line.split(" - ", 1))
        kind, root, point = filesystem[0], mount[3], Path(mount[4])
        if kind in groups and (kind == "cgroup2" or "memory" in filesystem[-1].split(",")):
            # A container sees its own group at the mount point, whatever the host calls it.
            inner = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from ((kind, point / it) for it in (inner, *inner.parents))


def get_balanced_memory(
    model: Module,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Classes = None,
    dtype: Dtype | None = None,
    special_dtypes: Mapping[str, Dtype] | None = None,
    low_zero: bool = False,
) -> Budgets:
    """Budgets under which `infer_auto_device_map` fills the GPUs evenly. `low_zero` spares the first."""
    budgets = get_max_memory(max_memory)
    gpus = [device for device, size in budgets.items() if isinstance(device, int) and size > 0]
    if len(gpus) < 2:
        if gpus and max_memory is None:
            budgets[gpus[0]] *= 0.9  # The rest is for activations.
        return budgets
    sizes = compute_module_sizes(model, dtype, special_dtypes)
    whole = class_names(no_split_module_classes)
    blocks: dict[str, Any] = {}
    for name, module in model.named_modules():
        if name and name in sizes and type(module).__name__ in whole:
            blocks.setdefault(type(module).__name__, sizes[name])
    modules = {name.rpartition(".")[0] for name in sizes} - {""}
    leaves = modules - {name.rpartition(".")[0] for name in modules}
    mean_leaf = int(sum(sizes[name] for name in leaves) / max(len(leaves), 1))
    # An even share alone would leave each GPU a layer short, and the remainder would be offloaded.
    share = sizes[""] // (len(gpus) - low_zero) + int(1.25 * max([mean_leaf, *blocks.values()]))
    for gpu in gpus[:-1]:
        if not (low_zero and gpu == 0):
            budgets[gpu] = min(share, budgets[gpu])
    if low_zero and 0 in budgets:
        budgets[0] = min(budgets[0], max(0, sizes[""] - sum(budgets[gpu] for gpu in gpus if gpu)))
    return budgets
