"""Running a block on the CPU straight from cached files, without a hook's work for each of its modules.

For one token, mapping each tensor anew takes longer than computing with it. So for each call of a block:

1. `open` declines if gradients are on or the disk is in use, and the hooks then do their work.
2. The block's tensors are mapped, unless the mappings of the last call still fit the model.
3. They go into their slots together. Calls then go past the hooks of their modules, but not past the block's own.
4. `close` puts the placeholders back, hands any weight that has changed to its hook, and gives back the pages.

Threads share an open fast path: the first does steps 2 and 3, and the last does step 4, under the prefetcher's lock.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from paceline.bigmodel import mapped, offload
from paceline.bigmodel.align import AlignDevicesHook, offloading_hooks, refuse_gradient
from paceline.bigmodel.mapped import Region, TensorInFile
from paceline.bigmodel.prefetch import Prefetcher
from paceline.bigmodel.tensors import CPU, like
from paceline.core import pickling, torch_private

HookedModule = tuple[Module, AlignDevicesHook]

_Counted = tuple[Tensor, int]
"""A parameter, and how often it has been changed in place."""

_ON_CPU = ("cpu", CPU, None)


class _MappedWeight(NamedTuple):
    """An offloaded parameter's view of its file, and how the model stood when that was made."""

    table: dict[str, Any]
    name: str
    placeholder: Tensor
    dtype: torch.dtype
    requires_grad: bool
    hook: AlignDevicesHook
    weights_map: object
    view: Tensor
    ready: _Counted | None
    """None if the view has another dtype, and is converted for each call."""


class CpuFastPath:
    """A block's modules and their hooks, the block's own first."""

    _FIELDS = ("_members", "_prefetcher")

    def __init__(self, members: Iterable[HookedModule], prefetcher: Prefetcher) -> None:
        self._members = list(members)
        self._prefetcher = prefetcher
        self._start_closed()

    def _start_closed(self) -> None:
        self.users = 0
        """The calls for which it is open."""
        self._lent: list[_Counted] = []
        self._drop_mappings()

    def _drop_mappings(self) -> None:
        self._generation = -1
        self._weights: list[_MappedWeight] = []
        self._regions: list[Region] = []

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._FIELDS)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self._FIELDS)
        self._start_closed()

    def open(self) -> bool:
        """Put the weights in their slots and return True, after which `close` must follow, or decline."""
        if torch.is_grad_enabled():
            return False
        with self._prefetcher.lock:
            if not self.users:
                if not self._prefetcher.finds_files_cached():
                    return False
                if not self._is_current():
                    if any(hook._users for _, hook in self._members):
                        return False
                    self._map_weights()
                if not self._weights:
                    return False
                for region in self._regions:
                    region.file.check()
                self._lent = [weight.ready or _converted(weight) for weight in self._weights]
                for weight, (tensor, _) in zip(self._weights, self._lent, strict=True):
                    weight.table[weight.name] = tensor
            self.users += 1
        return True

    def close(self) -> None:
        """Match one `open` that returned True."""
        with self._prefetcher.lock:
            self.users -= 1
            if self.users:
                return
            is_changed = False
            for weight, (lent, writes) in zip(self._weights, self._lent, strict=True):
                present = weight.table.get(weight.name)
                if present is lent and torch_private.write_count(lent) == writes:
                    weight.table[weight.name] = weight.placeholder
                    continue
                is_changed = True
                if present is not None:
                    weight.table[weight.name] = weight.hook._take_back(weight.name, present, weight.placeholder)
            self._lent = []
            if is_changed:  # Giving back the pages would undo the change for whoever holds the tensor.
                self._drop_mappings()
            if not self._prefetcher.keeps_pages:
                for region in self._regions:
                    region.give_back()

    def _is_current(self) -> bool:
        for table, name, placeholder, dtype, requires_grad, hook, weights_map, _, _ in self._weights:
            if (
                table.get(name) is not placeholder
                or placeholder.dtype != dtype
                or placeholder.requires_grad != requires_grad
                or hook.weights_map is not weights_map
                or hook.execution_device not in _ON_CPU
            ):
                return False
        return self._generation == self._prefetcher.generation

    def _map_weights(self) -> None:
        holders = []
        sources = []
        for module, hook in self._members:
            mappable = _mappable_weights(module, hook)
            hook._served_by = None if mappable is None else self
            for name, source in (mappable or {}).items():
                holders.append((module, hook, name))
                sources.append(source)
        _, block_hook = self._members[0]
        block_hook._served_by = None  # Each call of the block has to be counted.
        with torch.inference_mode(False):
            self._regions, views = mapped.regions(sources)
            self._weights = [_mapped_weight(*holder, view) for holder, view in zip(holders, views, strict=True)]
        self._generation = self._prefetcher.generation


def add_fast_path(members: list[HookedModule], prefetcher: Prefetcher) -> None:
    """Give a block a fast path, if it has offloaded weights and runs wholly on the CPU. Its own hook comes first."""
    hooks = [hook for _, hook in members]
    if any(hook.offload for hook in hooks) and all(hook.execution_device in _ON_CPU for hook in hooks):
        hooks[0]._fast_path = CpuFastPath(members, prefetcher)


def keep_pages(model: Module) -> None:
    """Leave cached pages mapped between calls. They then count as the process's, but the kernel can still take them."""
    for module in model.modules():
        for hook in offloading_hooks(module):
            if hook._prefetcher:
                hook._prefetcher.keeps_pages = True


def _mappable_weights(module: Module, hook: AlignDevicesHook) -> dict[str, TensorInFile] | None:
    """Where a module's weights lie, or None if it needs its hook."""
    if hook.execution_device not in _ON_CPU or hook.place_submodules or isinstance(module, torch.nn.RNNBase):
        return None
    sources = {}
    for name in hook._names:
        placeholder = torch_private.tensor_table(module, name).get(name)
        dataset, key = offload.origin(hook._weights, name)
        if type(placeholder) is not Parameter or not placeholder.is_meta:
            return None
        if type(dataset) is not offload.OffloadedWeightsLoader:
            return None
        source, dtype = dataset.locate(key)
        if not isinstance(source, TensorInFile) or not source.is_mappable or source.shape != placeholder.shape:
            return None
        if dtype not in (source.dtype, placeholder.dtype):  # It would have to be converted twice.
            return None
        sources[name] = source
    return sources


def _mapped_weight(module: Module, hook: AlignDevicesHook, name: str, view: Tensor) -> _MappedWeight:
    table = torch_private.tensor_table(module, name)
    placeholder: Any = table.get(name)
    ready = _parameter(placeholder, view, hook, name) if view.dtype == placeholder.dtype else None
    return _MappedWeight(
        table, name, placeholder, placeholder.dtype, placeholder.requires_grad, hook, hook.weights_map, view, ready
    )


def _parameter(placeholder: Tensor, value: Tensor, hook: AlignDevicesHook, name: str) -> _Counted:
    tensor = like(placeholder, value)
    if tensor.requires_grad:  # A `forward` can turn gradients on again.
        tensor.register_hook(functools.partial(refuse_gradient, name, hook._label))
    return tensor, torch_private.write_count(tensor)


def _converted(weight: _MappedWeight) -> _Counted:
    return _parameter(weight.placeholder, mapped.convert(weight.view, weight.dtype), weight.hook, weight.name)
