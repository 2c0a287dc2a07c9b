"""Accelerate's helpers for describing tensors, and for sending those that a rank knows nothing of."""

from dataclasses import dataclass
from typing import Any

import torch

from paceline.compat.operations import find_batch_size, recursively_apply
from paceline.compat.state import PartialState
from paceline.core import nested
from paceline.core.errors import DataError
from paceline.distributed import functions


@dataclass
class TensorInformation:
    """A tensor without its values.

    Args:
        shape: Its shape.
        dtype: Its dtype.
    """

    shape: torch.Size
    dtype: torch.dtype


def is_tensor_information(tensor_info: Any) -> bool:
    """Tell what `get_data_structure` puts in a tensor's place.

    Args:
        tensor_info: Any value.

    Returns:
        Whether it is a `TensorInformation`.
    """
    return isinstance(tensor_info, TensorInformation)


def get_data_structure(data: Any) -> Any:
    """Describe a batch.

    Args:
        data: A tensor, or lists, tuples and dicts of them.

    Returns:
        The same structure, with a `TensorInformation` for each tensor.
    """
    return nested.map_tensors(lambda tensor: TensorInformation(tensor.shape, tensor.dtype), data)


def initialize_tensors(data_structure: Any) -> Any:
    """Make room for a batch.

    Args:
        data_structure: What `get_data_structure` gave.

    Returns:
        The same structure, with uninitialised tensors.
    """
    return recursively_apply(
        lambda info: torch.empty(info.shape, dtype=info.dtype), data_structure, test_type=is_tensor_information
    )


def get_shape(data: Any) -> Any:
    """Find a batch's shapes.

    Args:
        data: A tensor, or lists, tuples and dicts of them.

    Returns:
        The same structure, with a list of sizes for each tensor.
    """
    return nested.map_tensors(lambda tensor: list(tensor.shape), data)


def ignorant_find_batch_size(data: Any) -> int | None:
    """Find how many samples a batch has, if that shows.

    Args:
        data: Any value.

    Returns:
        What `find_batch_size` gives, or None where that raises.
    """
    try:
        return find_batch_size(data)
    except (TypeError, ValueError):
        return None


def pad_input_tensors(tensor: Any, batch_size: int, num_processes: int, dim: int = 0) -> Any:
    """Lengthen a batch until the processes can have equal parts of it.

    Args:
        tensor: A tensor, or lists, tuples and dicts of them.
        batch_size: Their length along `dim`.
        num_processes: What that is to be a multiple of.
        dim: The dimension of the samples.

    Returns:
        The same structure, with each tensor's last sample repeated.
    """
    rows = torch.arange(batch_size + -batch_size % num_processes).clamp(max=batch_size - 1)
    return nested.map_tensors(lambda one: one.index_select(dim, rows.to(one.device)), tensor)


def copy_tensor_to_devices(tensor: torch.Tensor | None = None) -> torch.Tensor:
    """Give all ranks a tensor that one has. Every rank must call this.

    Args:
        tensor: The tensor on one rank, and None on the others.

    Returns:
        A copy, on this rank's device.

    Raises:
        DataError: No rank has a tensor, or several have.
    """
    state = PartialState()
    infos = functions.gather_object([get_data_structure(tensor)])
    owners = [rank for rank, info in enumerate(infos) if info is not None]
    if len(owners) != 1:
        raise DataError(f"Exactly one process must pass a tensor to copy_tensor_to_devices, but {len(owners)} did.")
    own = initialize_tensors(infos[owners[0]]) if tensor is None else tensor
    copy: torch.Tensor = functions.broadcast(own.to(state.device, copy=True), owners[0])
    return copy
