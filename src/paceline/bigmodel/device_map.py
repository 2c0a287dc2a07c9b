"""Device maps: from the name of a module or tensor to a device, or to "disk". The longest matching name counts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from paceline.bigmodel.dotted_names import abridged, lookup
from paceline.bigmodel.tensors import CPU, Device, TensorSlot, every_name, normalize_device, slots
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn

DeviceMap = Mapping[str, Device]
Place = torch.device | str
"""A device, or `DISK`."""

DISK = "disk"


@dataclass(frozen=True, slots=True)
class ExecutionMap:
    """Where a model's parts run, where a device map says where they are kept. Its tables are read in the same way."""

    devices: Mapping[str, Device | None]
    offloaded: Mapping[str, bool]
    """Whether a part's weights are on its device only during its call."""
    offload_buffers: bool
    main: Device | None = None
    """For the model itself, and for buffers that are not saved, where `devices` says nothing."""

    def offloads(self, slot: TensorSlot) -> bool:
        """Whether this slot holds a placeholder between calls."""
        return bool(lookup(self.offloaded, slot.name)) and slot.can_offload(self.offload_buffers)

    def device_of(self, slot: TensorSlot) -> Device | None:
        """Where a tensor that is not offloaded belongs. None leaves it where it is."""
        device = lookup(self.devices, slot.name)
        return self.main if device is None and not slot.is_saved else device


def execution_map(device_map: DeviceMap, main: Device, offload_buffers: bool) -> ExecutionMap:
    """Have what is on the disk run on `main`, and also what is on the CPU if `main` has memory of its own."""
    remote = {DISK} if normalize_device(main).type in ("cpu", "mps") else {DISK, CPU}
    offloaded = {name: place(device) in remote for name, device in device_map.items()}
    devices = {name: main if offloaded[name] else device for name, device in device_map.items()}
    return ExecutionMap(devices, offloaded, offload_buffers, main)


def place(device: Device) -> Place:
    """One spelling for each value of a device map."""
    return DISK if device == DISK else normalize_device(device)


def place_of(device_map: DeviceMap, name: str) -> Place | None:
    """Where the map keeps a module or tensor, if it says."""
    device = lookup(device_map, name)
    return None if device is None else place(device)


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
    """The tensors of the state dict to which the map gives no device."""
    return [slot.name for slot in slots(model) if slot.is_saved and lookup(device_map, slot.name) is None]


def check_device_map(model: Module, device_map: DeviceMap) -> None:
    """Check that a device map covers a model. Keys that name nothing in it give a `ConfigurationWarning`.

    No other rank takes part.

    Args:
        model: The model.
        device_map: From names of modules or tensors to devices.

    Raises:
        ConfigurationError: A tensor of the state dict gets no device.
    """
    known = {name for name, _ in [*model.named_modules(remove_duplicate=False), *every_name(model)]}
    strays = [name for name in device_map if name not in known]
    unknown = f"These keys of the device map name nothing in the model: {abridged(strays)}." if strays else ""
    if missing := left_out(model, device_map):
        remedy = f"Add them, or the key '' for all the rest. {unknown}".strip()
        raise ConfigurationError(f"The device map gives no device for {abridged(missing)}. {remedy}")
    if strays:
        warn(f"{unknown} They have no effect.", ConfigurationWarning)


def clean_device_map(device_map: dict[str, Any], module_name: str = "") -> dict[str, Any]:
    """Replace the entries of each module that is wholly on one device with one entry.

    Args:
        device_map: The map, which is changed in place.
        module_name: Only the entries inside this module are looked at.

    Returns:
        `device_map`.
    """
    prefix = f"{module_name}." if module_name else ""
    inside = [name for name in device_map if name.startswith(prefix)]
    if len(inside) > 1 and len({device_map[name] for name in inside}) == 1:
        device = device_map[inside[0]]
        for name in inside:
            del device_map[name]
        device_map[module_name] = device
        return device_map
    children = dict.fromkeys(name.removeprefix(prefix).partition(".")[0] for name in inside if name)
    for child in children:
        clean_device_map(device_map, prefix + child)
    return device_map
