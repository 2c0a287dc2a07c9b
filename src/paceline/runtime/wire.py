"""Any object as one byte tensor, for the ranks of a job to send each other."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from paceline.core.fingerprint import tensor_bytes

_ALIGNMENT = 16
_PREFIX = 8


class _Packer(pickle.Pickler):
    """Sets tensors aside. Pickle is slow for them, and would send all of a view's storage."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.chunks: list[tuple[int, torch.Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized or value.is_nested:
            return None
        data, start = tensor_bytes(value).cpu(), self.size
        self.chunks.append((start, data))
        self.size = _aligned(start + len(data))
        return start, len(data), value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, header: bytes, body: torch.Tensor) -> None:
        super().__init__(io.BytesIO(header))
        self.body = body

    def persistent_load(self, reference: Any) -> torch.Tensor:
        start, size, dtype, shape = reference
        # The copy has a version counter of its own: a write to one tensor must not invalidate another's graph.
        return self.body[start : start + size].view(dtype).view(shape).clone()


def pack(value: Any) -> torch.Tensor:
    """Dense tensors in `value` arrive on the CPU, detached."""
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(value)
    header = file.tell().to_bytes(_PREFIX, "little") + file.getvalue()
    body = _aligned(len(header))
    message = np.zeros(body + packer.size, np.uint8)
    message[: len(header)] = np.frombuffer(header, np.uint8)
    for start, data in packer.chunks:
        message[body + start : body + start + len(data)] = data.numpy()
    return torch.from_numpy(message)


def unpack(message: torch.Tensor) -> Any:
    data = message.numpy()
    end = _PREFIX + int.from_bytes(data[:_PREFIX].tobytes(), "little")
    return _Unpacker(data[_PREFIX:end].tobytes(), message[_aligned(end) :]).load()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
