"""Telling which tensors are tied: the same values in the same memory, whether or not they are one object."""

from typing import Any

import torch
from torch import Tensor

from paceline.core import dtensor


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """A key that is equal for tied tensors, and for no others. Addresses are reused, so keep the tensors alive.

    A tensor is tied to its `detach()`, but not to a slice, a transpose or a conjugate of it. A sharded tensor goes by
    this rank's part, and is tied only to sharded ones. One that has no elements, or no plain memory, is tied only to
    itself.
    """
    part = dtensor.local(tensor)
    if not is_plain(part):
        return (id(tensor),)
    # All tensors on the meta device have the same address, but each has a storage object of its own.
    start = (part.untyped_storage(), part.storage_offset()) if part.is_meta else (part.device, part.data_ptr())
    unsharded_shape = None if part is tensor else tensor.shape
    return start, part.dtype, part.shape, part.stride(), part.is_conj(), part.is_neg(), unsharded_shape


def is_plain(tensor: Tensor) -> bool:
    """Whether an address and strides say where the values are. Quantised classes often wrap other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0
