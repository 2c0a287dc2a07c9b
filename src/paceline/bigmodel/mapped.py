"""Tensors that are views of a file. Each has its own mapping, which takes memory only as long as the tensor lives."""

import ctypes
import math
import mmap
import os
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.core.errors import CheckpointError, DamagedCheckpointError

# Python's mmap keeps a descriptor for each mapping, of which a large model would need thousands. torch's maps whole
# files, which the kernel refuses for one that is larger than the memory.
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_CARRIERS = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
_PIECE = 8 << 20


class File:
    """A file as it was when first seen. One that has changed since is refused."""

    def __init__(self, path: Path, keep_open: bool) -> None:
        """A file that is kept open can be replaced or deleted without harm."""
        self.path, self.keep_open = path.absolute(), keep_open
        self._descriptor: int | None = None
        descriptor = self._open()
        self._version = _version(descriptor)
        self.size = self._version[0]
        self._done(descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": None}

    def __deepcopy__(self, memo: object) -> "File":
        return self

    def map(self, start: int, length: int) -> "_Mapping":
        descriptor = self._open()
        try:
            if _version(descriptor) != self._version:
                raise DamagedCheckpointError(
                    f"{self.path} holds offloaded weights, and has changed since they were loaded. Load the model "
                    "again, and give each model an offload folder of its own."
                )
            return _Mapping(descriptor, start, length, self.path)
        finally:
            self._done(descriptor)

    def _open(self) -> int:
        if self._descriptor is not None:
            return self._descriptor
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{self.path} should hold weights, but does not exist. Restore it.") from None
        if self.keep_open:
            self._descriptor = descriptor
            weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _done(self, descriptor: int) -> None:
        if not self.keep_open:
            os.close(descriptor)


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


class _Mapping:
    """Private pages: a write to them changes neither the file nor any other tensor."""

    _unmap = _LIBC.munmap
    _length = 0
    __array_interface__: dict[str, Any]

    def __init__(self, descriptor: int, start: int, length: int, path: Path) -> None:
        lead = start % mmap.PAGESIZE
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self._base = _LIBC.mmap(None, lead + length, access, mmap.MAP_PRIVATE, descriptor, start - lead)
        if self._base == -1:
            raise CheckpointError(f"{length:,} bytes of {path} cannot be mapped: {os.strerror(ctypes.get_errno())}.")
        self._length, self.address = lead + length, self._base + lead

    def __del__(self) -> None:
        if self._length:
            self._unmap(self._base, self._length)


@dataclass(frozen=True, slots=True)
class Stored:
    """Where one tensor lies."""

    file: File
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None
    """In elements. None for a contiguous tensor."""

    @property
    def nbytes(self) -> int:
        """The length of the part of the file that it spans."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def view(self) -> Tensor:
        """The tensor, whose pages are read when they are used."""
        length, width = self.nbytes, self.dtype.itemsize
        if not length:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        mapping = self.file.map(self.start, length)
        mapping.__array_interface__ = {
            "version": 3,
            "data": (mapping.address, False),
            "shape": self.shape,
            "strides": self.strides and tuple(stride * width for stride in self.strides),
            "typestr": _CARRIERS[width],
        }
        array = np.asarray(mapping)
        # Early safetensors files do not align their data, which torch's kernels rely on.
        return torch.from_numpy(array.copy() if self.start % width else array).view(self.dtype)

    def pieces(self) -> list["Stored"]:
        """The flattened tensor in pieces of a few megabytes."""
        if self.strides is not None:
            return [self]
        count, width = math.prod(self.shape), self.dtype.itemsize
        return [
            replace(self, start=self.start + at * width, shape=(min(_PIECE // width, count - at),))
            for at in range(0, count, _PIECE // width)
        ]


Source = Stored | Tensor


def view(source: Source) -> Tensor:
    return source.view() if isinstance(source, Stored) else source


def read_into(target: Tensor, source: Source) -> Tensor:
    """Copy, with only a piece of the file in memory at a time."""
    data = target.detach()
    if isinstance(source, Tensor) or source.strides is not None or not data.is_contiguous():
        data.copy_(view(source))
        return target
    at = 0
    for piece in source.pieces():
        data.view(-1)[at : at + piece.shape[0]].copy_(piece.view())
        at += piece.shape[0]
    return target


def read(source: Source, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A tensor with memory of its own."""
    if isinstance(source, Tensor):
        return source.detach().to(device, dtype, copy=True)
    return read_into(torch.empty(source.shape, dtype=dtype, device=device), source)


def touch(tensor: Tensor) -> None:
    """Have a mapped tensor's pages read now. It is done in steps too small for torch to start threads."""
    if tensor.is_contiguous() and tensor.numel():
        for pages in tensor.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].split(16_384):
            pages.max()
