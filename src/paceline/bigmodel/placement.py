"""Dealing a model's parts to devices. The rules are Accelerate's, so that either library gives the same map."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch.nn import Module

from paceline.bigmodel import device_map as maps
from paceline.bigmodel import sizes
from paceline.bigmodel.budgets import Budgets, get_max_memory
from paceline.bigmodel.device_map import DISK, DeviceMap, is_within
from paceline.bigmodel.sizes import Classes, Dtype, can_split
from paceline.bigmodel.ties import find_tied_parameters
from paceline.core import checks
from paceline.core.errors import ConfigurationError

Part = tuple[str, Any]
"""A module or a tensor, with its name."""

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
    """Fill the GPUs, then the CPU, then the disk. The first GPU and the CPU keep room for an offloaded layer."""
    budgets = get_max_memory(max_memory)
    weights = sizes.compute_module_sizes(checks.instance("model", model, Module), dtype, special_dtypes)
    dealer = _Dealer(model, weights, sizes.class_names(no_split_module_classes), print if verbose else _LOG.debug)
    gpus = [device for device in budgets if device not in ("cpu", DISK)]
    hosts = ["mps"] if "mps" in gpus else [*gpus[:1], "cpu"]
    spare = {}
    for device in [*(it for it in budgets if it != DISK), DISK]:
        budget = float("inf") if device == DISK else budgets[device]
        spare[device] = dealer.fill(device, budget, device in hosts, fallback_allocation)
    device_map = dealer.device_map
    _check_disk(device_map, weights, budgets)
    if clean_result:
        maps.clean_device_map(device_map)
    for name in maps.left_out(model, device_map):  # Buffers of modules that were split.
        owner = next(it for it in sizes.lineage(name)[::-1] if any(is_within(key, it) for key in device_map))
        device_map[name] = next(device for key, device in device_map.items() if is_within(key, owner))
    if gpus and not offload_buffers:
        _check_buffers(model, device_map, weights, max(spare[gpu] for gpu in gpus))
    if fault := overflow(model, device_map, budgets, weights):
        _LOG.warning(fault)
    return device_map


def overflow(model: Module, device_map: DeviceMap, budgets: Budgets, weights: Mapping[str, Any]) -> str | None:
    """Why the model cannot run within the budgets: an offloaded tensor does not fit where it is used."""
    main = maps.main_device(device_map)
    away = [name for name, _ in model.named_parameters() if maps.lookup(device_map, name) in {"cpu", DISK} - {main}]
    largest = max(away, key=weights.__getitem__, default=None)
    if largest is None or weights[largest] <= (budget := budgets.get(main, 0)):  # type: ignore[arg-type]
        return None
    return (
        f"{largest} needs {weights[largest]:,.0f} bytes on the device {main} while it is used, but max_memory allows "
        f"{budget:,.0f} there. Raise that budget, or use a smaller dtype."
    )


def _check_disk(device_map: DeviceMap, weights: Mapping[str, Any], budgets: Budgets) -> None:
    names = [name for name, device in device_map.items() if device == DISK and weights.get(name)]
    if (total := sum(weights[name] for name in names)) > budgets.get(DISK, total):
        raise ConfigurationError(
            f"No device has room for {maps.some(names)}: they take {total:,.0f} bytes, and max_memory allows "
            f"{budgets[DISK]:,.0f} on the disk. Raise a budget, or leave out 'disk' to lift its limit."
        )


def _check_buffers(model: Module, device_map: DeviceMap, weights: Mapping[str, Any], room: float) -> None:
    total = sum(weights[name] for name, _ in model.named_buffers() if maps.lookup(device_map, name) in ("cpu", DISK))
    if total > max(room, 0):
        _LOG.warning(
            f"The buffers of offloaded layers stay on the GPU, but no budget has room for their {total:,.0f} bytes. "
            "Pass offload_buffers=True if memory runs out."
        )


def _pieces(part: Part) -> list[Part]:
    name, module = part
    return [(f"{name}.{key}", it) for key, it in [*module.named_parameters(recurse=False), *module.named_children()]]


class _Dealer:
    """Deals parts in the model's order, and splits those that do not fit."""

    def __init__(self, model: Module, weights: Mapping[str, Any], whole: list[str], say: Callable[[str], None]) -> None:
        self.weights, self.whole, self.say = weights, whole, say
        self.ties = find_tied_parameters(model)
        self.tried: set[str] = set()
        self.waiting = sizes.top_parts(model)
        self.device_map: dict[str, Any] = OrderedDict()
        self.reserve, self.largest = sizes.get_max_layer_size(self.waiting, weights, whole)

    def fill(self, device: int | str, budget: float, hosts: bool, searches: bool) -> float:
        """Give a device parts until one does not fit, and return the bytes that are left."""
        used = 0.0
        self.tried.clear()
        while self.waiting:
            part = name, module = self.waiting.pop(0)
            self.largest = [it for it in self.largest if not is_within(it, name)]
            if not self.largest:
                self._measure()
            room = budget - used - (self.reserve if hosts else 0)
            partners, size = self._with_partners(name, self.waiting)
            if size <= room:
                self.say(f"{', '.join([name, *(it for it, _ in partners)])}: {size:,.0f} bytes go to {device}.")
                used += size
                self.device_map.update(dict.fromkeys([name, *(it for it, _ in partners)], device))
                self.waiting = [it for it in self.waiting if it[0] not in self.device_map]
                continue
            self.say(f"{name}: {size:,.0f} bytes do not fit in the {room:,.0f} that are left on {device}.")
            divisible = next((it for it in partners if can_split(it[1], self.whole)), None)
            if divisible and self.weights[name] <= room:
                at = [it for it, _ in self.waiting].index(divisible[0])
                self.waiting[at : at + 1] = _pieces(divisible)
                self.waiting.insert(0, part)
                self._measure()
            elif self.weights[name] >= room and can_split(module, self.whole):
                self.waiting[:0] = _pieces(part)
                self._measure()
            elif searches and not used and (found := self._extract(budget - max(self.reserve, size))):
                self.waiting[:0] = [found, part]
            else:
                self.waiting.insert(0, part)
                return room
        return budget - used

    def _measure(self) -> None:
        modules = [it for it in self.waiting if isinstance(it[1], Module)]
        self.reserve, self.largest = sizes.get_max_layer_size(modules, self.weights, self.whole)

    def _with_partners(self, name: str, others: list[Part]) -> tuple[list[Part], float]:
        """The parts that share a parameter with this one and so go with it, and the size of them all."""
        partners, size = {}, self.weights[name]
        for group in self.ties:
            # Accelerate finds the name anywhere in the parameter's, so `0` also matches `1.0.weight`.
            outside = [it for it in group if f"{name}." not in f"{it}."]
            for tied in outside if len(outside) < len(group) else ():
                if holder := next((it for it in others if is_within(tied, it[0])), None):
                    size += self.weights[holder[0]] - self.weights[tied]
                    partners[holder[0]] = holder[1]
        return list(partners.items()), size

    def _extract(self, limit: float) -> Part | None:
        """Take the first later part that fits out of the line, splitting what holds it."""
        search = list(self.waiting)
        while search:
            part = search.pop(0)
            if part[0] not in self.tried and self._with_partners(part[0], search)[1] <= limit:
                self.tried.add(part[0])  # Or two tied parts could displace each other for ever.
                while True:
                    at = next(at for at, it in enumerate(self.waiting) if is_within(part[0], it[0]))
                    if (holder := self.waiting.pop(at))[0] == part[0]:
                        return part
                    self.waiting[at:at] = _pieces(holder)
            if can_split(part[1], self.whole):
                search[:0] = _pieces(part)
        return None
