"""Device maps: from the name of a module or tensor to a device, or to "disk"."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import torch
from torch.nn import Module

from paceline.bigmodel.sizes import lineage
from paceline.bigmodel.tensors import CPU, Device, every_name, normalize_device, slots
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn

T = TypeVar("T")
DeviceMap = Mapping[str, Device]

DISK = "disk"


def lookup(table: Mapping[str, T], name: str) -> T | None:
    """The entry of a name, or else of the nearest module around it."""
    return next((table[owner] for owner in reversed(lineage(name)) if owner in table), None)


def place(device: Device) -> torch.device | str:
    """One spelling for each value of a device map."""
    return DISK if device == DISK else normalize_device(device)


def is_within(name: str, owner: str) -> bool:
    return not owner or name == owner or name.startswith(owner + ".")


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(list(names)[:5]) + more


def main_device(device_map: DeviceMap) -> Device:
    """Where offloaded weights are used: the map's first GPU, or else the CPU."""
    return next((device for device in device_map.values() if place(device) not in (CPU, DISK)), "cpu")


def check_devices(device_map: object) -> None:
    """Refuse what is not a map, or names a device that this machine lacks."""
    if not isinstance(device_map, Mapping) or not all(isinstance(name, str) for name in device_map):
        raise ConfigurationError(
            f"device_map={device_map!r} is not valid. Use a dict from module names to devices, such as {{'': 'cpu'}}."
        )
    for name, device in device_map.items():
        found = place(device)
        if isinstance(found, torch.device) and found.type not in ("cpu", "meta"):
            backend = getattr(torch, found.type, None)
            if backend is not None and (found.index or 0) >= (count := backend.device_count()):
                raise ConfigurationError(
                    f"The device map puts {name or 'the model'} on {found}, but this machine has {count} such devices. "
                    "Use those that it has, 'cpu' or 'disk'."
                )


def left_out(model: Module, device_map: DeviceMap) -> list[str]:
    return [it.name for it in slots(model) if it.is_saved and lookup(device_map, it.name) is None]


def check_device_map(model: Module, device_map: DeviceMap) -> None:
    """Refuse a map that leaves out a part of the model, and warn of keys that name nothing."""
    known = {name for name, _ in [*model.named_modules(remove_duplicate=False), *every_name(model)]}
    strays = [name for name in device_map if name not in known]
    unknown = f"These keys of the device map name nothing in the model: {some(strays)}." if strays else ""
    if missing := left_out(model, device_map):
        remedy = f"Add them, or the key '' for all the rest. {unknown}".strip()
        raise ConfigurationError(f"The device map gives no device for {some(missing)}. {remedy}")
    if strays:
        warn(f"{unknown} They have no effect.", ConfigurationWarning)


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    """Replace, in place, the entries of each module that is wholly on one device with one entry."""
    prefix = f"{module_name}." if module_name else ""
    inside = [name for name in device_map if name.startswith(prefix)]
    if len(inside) > 1 and len({device_map[name] for name in inside}) == 1:
        device = device_map[inside[0]]
        for name in inside:
            del device_map[name]
        device_map[module_name] = device
        return device_map
    for child in dict.fromkeys(name.removeprefix(prefix).partition(".")[0] for name in inside if name):
        clean_device_map(device_map, prefix + child)
    return device_map
