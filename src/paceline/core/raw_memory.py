"""Tensors as plain memory. For a small one, a copy by address costs a fraction of torch's views and copies."""

import ctypes
from typing import Any

import torch

# Unlike ctypes.memmove, this keeps the interpreter's lock, whose hand-over costs more than a small copy.
_memmove = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100  # PyBUF_READ
_CPU = torch.device("cpu")


def is_dense(value: Any) -> bool:
    """An ordinary tensor on the CPU, that nothing else is attached to."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())
    )


def is_plain(value: Any) -> bool:
    """A dense tensor whose memory is its values in order."""
    return is_dense(value) and value.is_contiguous()


def write(tensor: torch.Tensor, address: int) -> None:
    """Copy a plain tensor's values to `address`."""
    _memmove(address, tensor.data_ptr(), tensor.nbytes)


def read(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A new tensor with the values that lie at `address`."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    _memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor


def view(tensor: torch.Tensor) -> Any:
    """A plain tensor's bytes, valid for as long as the tensor is."""
    return _memory_view(tensor.data_ptr(), tensor.nbytes, _READ_ONLY) if tensor.nbytes else b""
