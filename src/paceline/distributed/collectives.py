"""Gathering, reducing, broadcasting and padding nested tensors.

Every rank of `runtime` must make each call, or those in `ranks` where that is given. `functions` has the public forms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from paceline.core import checks, nested
from paceline.core.errors import ConfigurationError, DataError
from paceline.core.fingerprint import tensor_bytes
from paceline.distributed import objects, watchdog
from paceline.distributed.process import Runtime


@dataclass(frozen=True, slots=True)
class _OnDevice:
    """Stands in a message for a tensor that follows over the device's own links."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def collect(runtime: Runtime, columns: list[Any], ranks: Sequence[int] | None = None) -> list[list[Any]]:
    """For each of `columns`, what every rank holds in its place. Tensors may differ in shape."""
    everyone = ranks is None or len(ranks) == runtime.size
    sent = [
        _OnDevice(tuple(column.shape), column.dtype) if everyone and _stays_on_device(column) else _detached(column)
        for column in columns
    ]
    received = objects.exchange(runtime, sent, ranks)
    _require_one_structure(received)
    collected = []
    for column, *parts in zip(columns, *received, strict=True):
        if isinstance(parts[0], _OnDevice):
            parts = _collect_on_device(runtime, column, parts)
        elif _stays_on_device(column):
            parts = nested.send_to_device(parts, column.device)
        collected.append(parts)
    return collected


def concatenate(parts: list[torch.Tensor]) -> torch.Tensor:
    """Join the ranks' tensors along the first dimension. A scalar counts as one row."""
    shapes = {part.shape for part in parts}
    if len(shapes) == 1 and parts[0].ndim > 0 and len(parts[0]) > 0:
        return torch.cat(parts)
    parts = [torch.atleast_1d(part) for part in parts]
    # torch.tensor([]) on a rank with nothing to report has neither the others' shape nor their type.
    filled = [part for part in parts if len(part)] or parts[:1]
    if any(part.shape[1:] != filled[0].shape[1:] for part in filled):
        raise DataError(
            f"Tensors of shapes {[tuple(part.shape) for part in parts]} cannot be gathered: they may differ in the "
            "first dimension only. Call pad_across_processes first, or gather them as objects."
        )
    return torch.cat(filled)


def gather(runtime: Runtime, value: Any, ranks: Sequence[int] | None = None) -> Any:
    """`value`, with each tensor replaced by the concatenation of every rank's."""
    if runtime.size == 1:
        return value
    _only_tensors("gather", value, "Use gather_object.")
    collected = collect(runtime, nested.tensors(value), ranks)
    return nested.with_tensors(value, [concatenate(parts) for parts in collected])


def gather_object(runtime: Runtime, value: Any, ranks: Sequence[int] | None = None) -> Any:
    """The items of every rank's list, tuple or tensor in one list. Any other value counts as one item."""
    if runtime.size == 1:
        return value
    parts = objects.exchange(runtime, value, ranks)
    if all(isinstance(part, list | tuple | torch.Tensor) for part in parts):
        return [item for part in parts for item in part]
    return parts


def reduce(runtime: Runtime, value: Any, reduction: str, scale: float) -> Any:
    """`value`, with each tensor replaced by its sum, mean or maximum over the ranks, times `scale`."""
    reduction = checks.choice("reduction", reduction, ("sum", "mean", "max", "none"))
    _only_tensors("reduce", value, "Wrap numbers in torch.tensor.")

    def reduce_one(tensor: torch.Tensor) -> torch.Tensor:
        result = tensor.clone(memory_format=torch.contiguous_format)
        if reduction == "none":
            return result
        if runtime.size > 1:
            if result.dtype == torch.bool and reduction != "max":
                result = result.long()
            operation = dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
            with watchdog.waiting():
                dist.all_reduce(result.detach(), operation, runtime.group_for(result))
            if reduction == "mean":
                result = result / runtime.size
        return result if scale == 1 else result * scale

    return nested.map_tensors(reduce_one, value)


def broadcast(runtime: Runtime, value: Any, from_process: int) -> Any:
    """Overwrite the tensors in `value` with those of rank `from_process`, and return it."""
    source = checks.integer("from_process", from_process, 0, runtime.size - 1)
    if runtime.size == 1:
        return value
    _only_tensors("broadcast", value, "Use broadcast_object_list.")
    tensors = nested.tensors(value)
    layouts = objects.exchange(runtime, [(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
    if other := [rank for rank, layout in enumerate(layouts) if layout != layouts[source]]:
        raise DataError(
            f"broadcast fills tensors in place, but process {source} has {layouts[source]} and process {other[0]} "
            f"has {layouts[other[0]]}. Use the same shapes and types, or broadcast_object_list."
        )
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        with watchdog.waiting():
            dist.broadcast(tensor_bytes(dense), group=runtime.group_for(tensor), group_src=source)
        if not tensor.is_contiguous() and runtime.rank != source:
            tensor.detach().copy_(dense)
    return value


def broadcast_object_list(runtime: Runtime, object_list: list[Any], from_process: int) -> list[Any]:
    """Overwrite a list's items with those of rank `from_process`, and return it."""
    source = checks.integer("from_process", from_process, 0, runtime.size - 1)
    checks.instance("object_list", object_list, list)
    object_list[:] = objects.share(runtime, list(object_list), source)
    return object_list


def pad_across_processes(
    runtime: Runtime, value: Any, dim: int, pad_index: float, pad_first: bool, ranks: Sequence[int] | None = None
) -> Any:
    """`value`, with each tensor padded along `dim` to the largest size that a rank has for it."""
    if runtime.size == 1:
        return value
    tensors = nested.tensors(value)
    sizes = [tensor.shape[dim] if -tensor.ndim <= dim < tensor.ndim else None for tensor in tensors]

    def pad(tensor: torch.Tensor, size: int | None, all_sizes: list[int | None]) -> torch.Tensor:
        longest = max(other or 0 for other in all_sizes)
        if size is None or size == longest:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = longest - size
        padding = tensor.new_full(shape, pad_index)
        return torch.cat([padding, tensor] if pad_first else [tensor, padding], dim)

    padded = map(pad, tensors, sizes, collect(runtime, sizes, ranks))
    return nested.with_tensors(value, list(padded))


def _require_one_structure(received: list[list[Any]]) -> None:
    layouts = [[isinstance(item, _OnDevice) for item in items] for items in received]
    if any(layout != layouts[0] for layout in layouts):
        raise DataError(
            f"The processes passed different structures to gather: they hold {[len(items) for items in received]} "
            f"values, of which {[sum(layout) for layout in layouts]} are on a device. Pass the same on each."
        )


def _stays_on_device(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and not column.is_cpu


def _detached(column: Any) -> Any:
    return column.detach() if isinstance(column, torch.Tensor) and column.requires_grad else column


def _collect_on_device(runtime: Runtime, tensor: torch.Tensor, layouts: list[_OnDevice]) -> list[torch.Tensor]:
    data = tensor_bytes(tensor)
    padded = data.new_empty(max(16, *(layout.bytes for layout in layouts)))
    padded[: len(data)] = data
    parts = [torch.empty_like(padded) for _ in layouts]
    with watchdog.waiting():
        dist.all_gather(parts, padded, runtime.group_for(tensor))
    return [
        part[: layout.bytes].view(layout.dtype).view(layout.shape) for part, layout in zip(parts, layouts, strict=True)
    ]


def _only_tensors(name: str, value: Any, remedy: str) -> None:
    for leaf in nested.leaves(value):
        if leaf is not None and not isinstance(leaf, torch.Tensor):
            raise ConfigurationError(f"{name} takes tensors, nested or not, but got a {type(leaf).__name__}. {remedy}")
