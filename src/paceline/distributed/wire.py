"""Any object as one row of bytes, for the ranks of a job to send each other."""

import io
import pickle
import struct
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.core import raw_memory
from paceline.core.errors import DataError

Bytes = NDArray[np.uint8]

_SIZES = struct.Struct("<qq")
"""Of the whole message, and of the pickle that follows. The tensors' values come last."""


class _Packer(pickle.Pickler):
    """Sets tensors aside. Pickle is slow for them, and would send all of a view's storage."""

    def __init__(self, file: io.BytesIO, keeps_form: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._keeps_form = keeps_form
        self.tensors: list[tuple[int, torch.Tensor]] = []
        self.size = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        if not raw_memory.is_plain(value):
            if value.layout != torch.strided or value.is_quantized or value.is_nested:
                return NotImplemented
            plain = value.detach().resolve_conj().resolve_neg().cpu().contiguous()
            if self._keeps_form:
                return _formed, (plain, torch.empty_like(value, device="meta").stride(), value.requires_grad)
            value = plain
        start = self.size
        self.tensors.append((start, value))
        self.size += value.nbytes
        return _set_aside, (start, tuple(value.shape), value.dtype)


class _Unpacker(pickle.Unpickler):
    """Reads the tensors that were set aside from the address `values` on."""

    def __init__(self, pickled: Bytes, values: int) -> None:
        super().__init__(io.BytesIO(pickled.data))
        self._values = values

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(found, values=self._values) if found is _set_aside else found


def _formed(plain: torch.Tensor, stride: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    return plain.new_empty_strided(plain.shape, stride).copy_(plain).requires_grad_(requires_grad)


def _set_aside(start: int, shape: tuple[int, ...], dtype: torch.dtype, *, values: int) -> torch.Tensor:
    return raw_memory.read(values + start, shape, dtype)


def pack(value: Any, at_least: int = 0, keeps_form: bool = False) -> Bytes:
    """Dense tensors in `value` arrive on the CPU, detached. A shorter message is padded to `at_least` bytes.

    With `keeps_form` they also keep their memory format and `requires_grad`.
    """
    file = io.BytesIO()
    packer = _Packer(file, keeps_form)
    packer.dump(value)
    start = _SIZES.size + file.tell()
    size = start + packer.size
    message = np.empty(max(size, at_least), np.uint8)
    message.data[:start] = _SIZES.pack(size, file.tell()) + file.getvalue()
    message[size:] = 0
    values = message.ctypes.data + start
    for offset, tensor in packer.tensors:
        raw_memory.write(tensor, values + offset)
    return message


def size(message: Bytes) -> int:
    """How long a message is, from its beginning."""
    return int(_SIZES.unpack_from(message.data)[0])


def unpack(message: Bytes) -> Any:
    """The value that `pack` was given. Padding after the message is ignored."""
    message_size, pickle_size = _SIZES.unpack_from(message.data)
    if not 0 < pickle_size < message_size <= len(message):
        raise DataError("A process received something other than what it waited for. Make the same calls on each.")
    start = _SIZES.size + pickle_size
    return _Unpacker(message[_SIZES.size : start], message.ctypes.data + start).load()
