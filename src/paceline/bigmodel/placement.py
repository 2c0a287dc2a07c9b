"""Giving a model's parts their devices. The rules are Accelerate's, so that either library gives the same map.

The parts wait in a queue, in the model's order. Each device in turn takes parts from its front:

1. A part that fits goes to the device, together with its partners: the later parts that share a parameter with it.
2. If it would fit alone, its first partner that can be split is split, and the part is tried again.
3. If it is too large itself, it is split into its parameters and children.
4. If nothing can be split, the device is full. With `fallback_allocation`, one that is still empty first looks further
   down the queue for a part that fits.

The devices on which offloaded layers are used or staged keep room for the largest layer that is still waiting.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

from paceline.bigmodel import device_map as maps
from paceline.bigmodel.budgets import Budgets, get_max_memory
from paceline.bigmodel.device_map import DISK, DeviceMap
from paceline.bigmodel.dotted_names import abridged, is_within, lineage, lookup
from paceline.bigmodel.sizes import (
    Classes,
    Dtype,
    ModelPart,
    can_split,
    class_names,
    compute_module_sizes,
    get_max_layer_size,
    top_parts,
)
from paceline.bigmodel.ties import find_tied_parameters
from paceline.core import checks
from paceline.core.errors import ConfigurationError

_LOG = logging.getLogger(__name__)


def infer_auto_device_map(
    model: Module,
    max_memory: Mapping[Any, Any] | None = None,
    no_split_module_classes: Classes = None,
    dtype: Dtype | None = None,
    special_dtypes: Mapping[str, Dtype] | None = None,
    verbose: bool = False,
    clean_result: bool = True,
    offload_buffers: bool = False,
    fallback_allocation: bool = False,
) -> dict[str, Any]:
    """Compute a device map that fills the GPUs, then the CPU, then the disk.

    The first GPU and the CPU keep room for the largest offloaded layer. If an offloaded tensor does not fit where it
    is to be used, that is logged, and the map is returned all the same. No other rank takes part.

    Args:
        model: The model, which may be on the meta device.
        max_memory: Each device's budget, as for `get_max_memory`. By default, what is free. The disk has no limit
            unless it is given one.
        no_split_module_classes: The names of the classes whose modules must stay on one device, such as blocks with
            a residual connection.
        dtype: Count floating-point tensors as if they had this dtype, where it is narrower than theirs.
        special_dtypes: The dtypes of single tensors, by name.
        verbose: Print each decision.
        clean_result: Give a module that is wholly on one device one entry.
        offload_buffers: Whether the buffers of offloaded layers will be offloaded too. If not, it is logged when no
            GPU has room for them.
        fallback_allocation: Give a device that is too small for the next part a later part that fits.

    Returns:
        From names of modules or tensors to a GPU's number, `"mps"`, `"cpu"` or `"disk"`.

    Raises:
        ConfigurationError: An argument is not valid, or the model exceeds all budgets, that of `"disk"` included.
    """
    budgets = get_max_memory(max_memory)
    checks.instance("model", model, Module)
    sizes = compute_module_sizes(model, dtype, special_dtypes)
    placer = _Placer(model, sizes, class_names(no_split_module_classes), print if verbose else _LOG.debug)
    gpus = [device for device in budgets if device not in ("cpu", DISK)]
    hosts = ["mps"] if "mps" in gpus else [*gpus[:1], "cpu"]
    spare = {}
    for device, budget in (budgets | {DISK: math.inf}).items():
        spare[device] = placer.fill(device, budget, device in hosts, fallback_allocation)
    device_map = placer.device_map
    _check_disk(device_map, sizes, budgets)
    if clean_result:
        maps.clean_device_map(device_map)
    _place_buffers_of_split_modules(model, device_map)
    if gpus and not offload_buffers:
        _check_buffers(model, device_map, sizes, max(spare[gpu] for gpu in gpus))
    if fault := overflow(model, device_map, budgets, sizes):
        _LOG.warning(fault)
    return device_map


def _place_buffers_of_split_modules(model: Module, device_map: dict[str, Any]) -> None:
    """Each goes with the first entry inside the nearest module around it that has one."""
    for name in maps.left_out(model, device_map):
        for owner in reversed(lineage(name)):
            if neighbours := [key for key in device_map if is_within(key, owner)]:
                device_map[name] = device_map[neighbours[0]]
                break


def overflow(model: Module, device_map: DeviceMap, budgets: Budgets, sizes: Mapping[str, Any]) -> str | None:
    """Why the model cannot run within the budgets, if so: an offloaded tensor does not fit where it is used."""
    main = maps.main_device(device_map)
    remote = {"cpu", DISK} - {main}
    offloaded = [name for name, _ in model.named_parameters() if lookup(device_map, name) in remote]
    largest = max(offloaded, key=sizes.__getitem__, default=None)
    budget = budgets.get(main, 0)  # type: ignore[arg-type]
    if largest is None or sizes[largest] <= budget:
        return None
    return (
        f"{largest} needs {sizes[largest]:,.0f} bytes on the device {main} while it is used, but max_memory allows "
        f"{budget:,.0f} there. Raise that budget, or use a smaller dtype."
    )


def _check_disk(device_map: DeviceMap, sizes: Mapping[str, Any], budgets: Budgets) -> None:
    names = [name for name, device in device_map.items() if device == DISK and sizes.get(name)]
    total = sum(sizes[name] for name in names)
    if total > budgets.get(DISK, math.inf):
        raise ConfigurationError(
            f"No device has room for {abridged(names)}: they take {total:,.0f} bytes, and max_memory allows "
            f"{budgets[DISK]:,.0f} on the disk. Raise a budget, or leave out 'disk' to lift its limit."
        )


def _check_buffers(model: Module, device_map: DeviceMap, sizes: Mapping[str, Any], room: float) -> None:
    total = sum(sizes[name] for name, _ in model.named_buffers() if lookup(device_map, name) in ("cpu", DISK))
    if total > max(room, 0):
        _LOG.warning(
            f"The buffers of offloaded layers stay on the GPU, but no budget has room for their {total:,.0f} bytes. "
            "Pass offload_buffers=True if memory runs out."
        )


def _split(part: ModelPart) -> list[ModelPart]:
    inside = [*part.value.named_parameters(recurse=False), *part.value.named_children()]
    return [ModelPart(f"{part.name}.{name}", value) for name, value in inside]


class _Placer:
    """The queue of parts that have no device yet, and the map of those that have."""

    def __init__(
        self, model: Module, sizes: Mapping[str, Any], unsplit_classes: list[str], report: Callable[[str], None]
    ) -> None:
        self.device_map: dict[str, Any] = OrderedDict()
        self._sizes = sizes
        self._unsplit_classes = unsplit_classes
        self._report = report
        self._ties = find_tied_parameters(model)
        self._queue = top_parts(model)
        self._pulled_forward: set[str] = set()
        self._layer_size, self._largest_layers = get_max_layer_size(self._queue, sizes, unsplit_classes)

    def fill(self, device: int | str, budget: float, is_host: bool, may_search: bool) -> float:
        """Give a device parts until one does not fit, and return the bytes that are left."""
        used = 0.0
        self._pulled_forward.clear()
        while self._queue:
            part = self._next_part()
            room = budget - used - (self._layer_size if is_host else 0)
            partners, size = self._with_partners(part.name, self._queue)
            if size <= room:
                self._assign([part, *partners], device, size)
                used += size
                continue
            self._report(f"{part.name}: {size:,.0f} bytes do not fit in the {room:,.0f} that are left on {device}.")
            if self._split_to_fit(part, partners, room):
                continue
            smaller = self._pull_forward(budget - max(self._layer_size, size)) if may_search and not used else None
            self._queue.insert(0, part)
            if smaller is None:
                return room
            self._queue.insert(0, smaller)
        return budget - used

    def _next_part(self) -> ModelPart:
        part = self._queue.pop(0)
        self._largest_layers = [layer for layer in self._largest_layers if not is_within(layer, part.name)]
        if not self._largest_layers:
            self._measure_layers()
        return part

    def _assign(self, parts: list[ModelPart], device: int | str, size: float) -> None:
        names = [part.name for part in parts]
        self._report(f"{', '.join(names)}: {size:,.0f} bytes go to {device}.")
        self.device_map.update(dict.fromkeys(names, device))
        self._queue = [part for part in self._queue if part.name not in self.device_map]

    def _split_to_fit(self, part: ModelPart, partners: list[ModelPart], room: float) -> bool:
        """Put `part` back, with a partner of it split or itself split. Returns False if neither is possible."""
        divisible = next((partner for partner in partners if can_split(partner.value, self._unsplit_classes)), None)
        if divisible and self._sizes[part.name] <= room:
            position = [waiting.name for waiting in self._queue].index(divisible.name)
            self._queue[position : position + 1] = _split(divisible)
            self._queue.insert(0, part)
        elif self._sizes[part.name] >= room and can_split(part.value, self._unsplit_classes):
            self._queue[:0] = _split(part)
        else:
            return False
        self._measure_layers()
        return True

    def _measure_layers(self) -> None:
        modules = [part for part in self._queue if isinstance(part.value, Module)]
        self._layer_size, self._largest_layers = get_max_layer_size(modules, self._sizes, self._unsplit_classes)

    def _with_partners(self, name: str, others: list[ModelPart]) -> tuple[list[ModelPart], float]:
        """The parts that share a parameter with this one and so go with it, and the size of them all."""
        partners = {}
        size = self._sizes[name]
        for tied_name in self._tied_outside(name):
            if holder := next((part for part in others if is_within(tied_name, part.name)), None):
                size += self._sizes[holder.name] - self._sizes[tied_name]
                partners[holder.name] = holder
        return list(partners.values()), size

    def _tied_outside(self, name: str) -> list[str]:
        """The parameters outside a part that are tied to one inside it."""
        found = []
        for group in self._ties:
            # Accelerate finds the name anywhere in the parameter's, so `0` also matches `1.0.weight`.
            outside = [tied_name for tied_name in group if f"{name}." not in f"{tied_name}."]
            if len(outside) < len(group):
                found += outside
        return found

    def _pull_forward(self, limit: float) -> ModelPart | None:
        """Take the first part of at most `limit` bytes out of the queue, or out of a module in it."""
        candidates = list(self._queue)
        while candidates:
            part = candidates.pop(0)
            if part.name not in self._pulled_forward and self._with_partners(part.name, candidates)[1] <= limit:
                self._pulled_forward.add(part.name)  # Or two tied parts could displace each other for ever.
                self._remove(part.name)
                return part
            if can_split(part.value, self._unsplit_classes):
                candidates[:0] = _split(part)
        return None

    def _remove(self, name: str) -> None:
        """Take a part out of the queue, splitting the modules around it."""
        while True:
            position = next(index for index, part in enumerate(self._queue) if is_within(name, part.name))
            holder = self._queue.pop(position)
            if holder.name == name:
                return
            self._queue[position:position] = _split(holder)
