"""Running a block on the CPU straight from cached files, without a hook's work for each of its modules.

For one token, mapping each tensor anew takes longer than computing with it. Here a block's tensors are mapped once,
go into their slots together, and give back their pages together.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.align import AlignDevicesHook, offloading_hooks, refuse_gradient
from paceline.bigmodel.mapped import Region, Stored
from paceline.bigmodel.prefetch import Prefetcher
from paceline.bigmodel.tensors import CPU, like
from paceline.core import torch_private

HOST = ("cpu", CPU, None)


class _Weight(NamedTuple):
    table: dict[str, Any]
    name: str
    stand_in: Tensor
    dtype: torch.dtype
    trains: bool
    hook: AlignDevicesHook
    weights_map: object
    view: Tensor
    ready: tuple[Tensor, int] | None
    """The parameter and its count of writes, unless the view has another dtype."""


class Shortcut:
    """A block's modules and their hooks. While it is open, calls go past the hooks of those whose weights it holds."""

    def __init__(self, members: Iterable[tuple[Module, AlignDevicesHook]], prefetcher: Prefetcher) -> None:
        self.__setstate__((list(members), prefetcher))

    def __getstate__(self) -> Any:
        return self._members, self._prefetcher

    def __setstate__(self, state: Any) -> None:
        self._members: list[tuple[Module, AlignDevicesHook]] = state[0]
        self._prefetcher: Prefetcher = state[1]
        self.users = 0
        self._generation = -1
        self._weights: list[_Weight] = []
        self._regions: list[Region] = []
        self._lent: list[tuple[Tensor, int]] = []

    def open(self) -> bool:
        """Put the weights in their slots, unless the hooks have to. If so, `close` must follow."""
        if torch.is_grad_enabled():
            return False
        with self._prefetcher.lock:
            if not self.users:
                if not self._prefetcher.finds_files_cached():
                    return False
                if not self._is_current():
                    if any(hook._users for _, hook in self._members):
                        return False
                    self._prepare()
                if not self._weights:
                    return False
                for region in self._regions:
                    region.file.check()
                self._lent = [it.ready or _converted(it) for it in self._weights]
                for weight, (tensor, _) in zip(self._weights, self._lent, strict=True):
                    weight.table[weight.name] = tensor
            self.users += 1
        return True

    def close(self) -> None:
        with self._prefetcher.lock:
            self.users -= 1
            if self.users:
                return
            is_changed = False
            for weight, (tensor, writes) in zip(self._weights, self._lent, strict=True):
                now, stand_in = weight.table.get(weight.name), weight.stand_in
                if now is not tensor or torch_private.write_count(tensor) != writes:
                    is_changed = True
                    if now is None:
                        continue
                    stand_in = weight.hook._take_back(weight.name, now, stand_in)
                weight.table[weight.name] = stand_in
            self._lent = []
            if is_changed:  # Giving back the pages would undo the change for whoever holds the tensor.
                self._generation, self._weights, self._regions = -1, [], []
            if not self._prefetcher.keeps_pages:
                for region in self._regions:
                    region.give_back()

    def _is_current(self) -> bool:
        for table, name, stand_in, dtype, trains, hook, weights_map, _, _ in self._weights:
            if (
                table.get(name) is not stand_in
                or stand_in.dtype != dtype
                or stand_in.requires_grad != trains
                or hook.weights_map is not weights_map
                or hook.execution_device not in HOST
            ):
                return False
        return self._generation == self._prefetcher.generation

    def _prepare(self) -> None:
        found = []
        for module, hook in self._members:
            sources = _sources(module, hook)
            hook._within = None if sources is None else self
            found += [(module, hook, name, source) for name, source in (sources or {}).items()]
        self._members[0][1]._within = None
        with torch.inference_mode(False):
            self._regions, views = mapped.regions([source for *_, source in found])
            self._weights = [_weight(*it[:3], view) for it, view in zip(found, views, strict=True)]
        self._generation = self._prefetcher.generation


def keep_pages(model: Module) -> None:
    """Leave cached pages mapped between calls. They then count as the process's, but the kernel can still take them."""
    for module in model.modules():
        for hook in offloading_hooks(module):
            if hook._prefetcher:
                hook._prefetcher.keeps_pages = True


def _sources(module: Module, hook: AlignDevicesHook) -> dict[str, Stored] | None:
    """Where a module's weights lie, or None if it needs its hook."""
    if hook.execution_device not in HOST or hook.place_submodules or isinstance(module, torch.nn.RNNBase):
        return None
    sources = {}
    for name in hook._names:
        stand_in = torch_private.tensor_table(module, name).get(name)
        dataset, key = offload.origin(hook._weights, name)
        if (
            type(stand_in) is not Parameter
            or not stand_in.is_meta
            or type(dataset) is not offload.OffloadedWeightsLoader
        ):
            return None
        source, dtype = dataset.locate(key)
        if not isinstance(source, Stored) or not source.is_mappable or source.shape != stand_in.shape:
            return None
        if dtype not in (source.dtype, stand_in.dtype):
            return None
        sources[name] = source
    return sources


def _weight(module: Module, hook: AlignDevicesHook, name: str, view: Tensor) -> _Weight:
    table = torch_private.tensor_table(module, name)
    stand_in: Any = table.get(name)
    ready = _parameter(stand_in, view, hook, name) if view.dtype == stand_in.dtype else None
    return _Weight(table, name, stand_in, stand_in.dtype, stand_in.requires_grad, hook, hook.weights_map, view, ready)


def _parameter(stand_in: Tensor, value: Tensor, hook: AlignDevicesHook, name: str) -> tuple[Tensor, int]:
    tensor = like(stand_in, value)
    if tensor.requires_grad:  # A `forward` can turn gradients on again.
        tensor.register_hook(functools.partial(refuse_gradient, name, hook._label))
    return tensor, torch_private.write_count(tensor)


def _converted(weight: _Weight) -> tuple[Tensor, int]:
    return _parameter(weight.stand_in, mapped.convert(weight.view, weight.dtype), weight.hook, weight.name)
