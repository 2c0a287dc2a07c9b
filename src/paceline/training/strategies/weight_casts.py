"""Freeing autocast's half-precision copies of a unit's weights whenever FSDP frees the weights themselves.

Under `reproducible=True` weights are gathered in fp32, and autocast converts them, as it does in an unsharded run. Its
cache and the backward pass would keep each copy, so every rank would hold the whole model. Here a copy's memory is
freed after the unit's forward pass, and filled again before it is next read. The graph and the bits stay the same.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from paceline.core import nested, torch_private


class WeightCasts:
    """The copies of one unit's trained matrices. It lives on in the unit's hooks."""

    def __init__(self, unit: Any) -> None:
        self._copies: weakref.WeakKeyDictionary[UntypedStorage, tuple[Tensor, torch.dtype]] = (
            weakref.WeakKeyDictionary()
        )
        """For each copy's memory, the gathered weight and the copy's type."""
        # FSDP's hooks have been registered, so these come after its gathering, and around its freeing.
        unit.register_forward_pre_hook(self._fill)
        unit.register_forward_hook(self._find, prepend=True)
        unit.register_forward_hook(self._free)

    def _find(self, unit: Any, *_: Any) -> None:
        if torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
            return
        for _shard, weight in torch_private.gathered_parameters(unit):
            is_cached = weight.requires_grad and weight.dtype is torch.float32
            if is_cached and weight.ndim > 1 and torch.is_autocast_enabled(weight.device.type):
                for copy in _cached_copy(weight):
                    self._copies[copy.untyped_storage()] = weight, copy.dtype

    def _free(self, _unit: Any, _inputs: Any, output: Any) -> None:
        freed = [memory for memory, (weight, _) in self._copies.items() if not weight.untyped_storage().size()]
        for memory in freed:
            memory.resize_(0)
        for tensor in nested.tensors(output) if freed and torch.is_grad_enabled() else ():
            if tensor.requires_grad:
                tensor.register_hook(self._fill)  # After FSDP's, which gathers the weights.

    def _fill(self, *_: Any) -> None:
        for memory, (weight, dtype) in list(self._copies.items()):
            if not memory.size():
                memory.resize_(weight.numel() * dtype.itemsize)
                # A tensor of its own, so that autograd sees no change to the one that it has saved.
                copy = torch.empty(0, dtype=dtype, device=weight.device).set_(memory)
                copy.copy_(weight.detach().view(-1))


def _cached_copy(weight: Tensor) -> list[Tensor]:
    """torch has no way to read autocast's cache. But a product with no columns saves the copy, and costs nothing."""
    saved: list[Tensor] = []
    dtype = torch.get_autocast_dtype(weight.device.type)
    nothing = torch.empty(weight.shape[-1], 0, dtype=dtype, device=weight.device, requires_grad=True)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: nothing):
        torch.matmul(weight, nothing)
    copies = [tensor for tensor in saved if tensor.numel() and tensor.dtype is dtype]
    saved.clear()  # The product's graph holds the hook, and so this list.
    return copies
