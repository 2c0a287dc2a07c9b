"""Tensors that are views of a file. They take memory only for the pages that are used, and only while they live."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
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
_LIBC.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_CARRIERS = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
_PIECE = 8 << 20
_HUGE_PAGE = 2 << 20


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

    @contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = self._open()
        try:
            if _version(descriptor) != self._version:
                raise DamagedCheckpointError(
                    f"{self.path} holds offloaded weights, and has changed since they were loaded. Load the model "
                    "again, and give each model an offload folder of its own."
                )
            yield descriptor
        finally:
            self._done(descriptor)

    def check(self) -> None:
        if self._descriptor is None or _version(self._descriptor) != self._version:
            with self.opened():
                return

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


def _prefer_huge_pages(address: int, length: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        _LIBC.madvise(address, length, mmap.MADV_HUGEPAGE)


class Region:
    """A part of a file as private pages: a write to them changes neither the file nor any other region."""

    _unmap = _LIBC.munmap
    _length = 0

    def __init__(self, file: File, start: int, end: int) -> None:
        # Whole huge pages are mapped with one fault each, where the kernel has cached the file in such.
        unit = _HUGE_PAGE if end - start >= 2 * _HUGE_PAGE else mmap.PAGESIZE
        self.file, self._start = file, start - start % unit
        length = min(end + -end % unit, file.size) - self._start
        with file.opened() as descriptor:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, self._start)
            if self._address == -1:
                cause = os.strerror(ctypes.get_errno())
                raise CheckpointError(f"{length:,} bytes of {file.path} cannot be mapped: {cause}.")
        self._length = length
        if unit == _HUGE_PAGE:
            _prefer_huge_pages(self._address, length)

    def __del__(self) -> None:
        if self._length:
            self._unmap(self._address, self._length)

    def view(self, stored: "Stored") -> Tensor:
        width = stored.dtype.itemsize
        layout = {
            "version": 3,
            "data": (self._address + stored.start - self._start, False),
            "shape": stored.shape,
            "strides": stored.strides and tuple(stride * width for stride in stored.strides),
            "typestr": _CARRIERS[width],
        }
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self))
        # Early safetensors files do not align their data, which torch's kernels rely on.
        return torch.from_numpy(array.copy() if stored.start % width else array).view(stored.dtype)

    def give_back(self) -> None:
        """Free the pages. They are read from the file again if they are used."""
        _LIBC.madvise(self._address, self._length, mmap.MADV_DONTNEED)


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
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return Region(self.file, self.start, self.start + self.nbytes).view(self)

    @property
    def is_mappable(self) -> bool:
        return self.nbytes > 0 and not self.start % self.dtype.itemsize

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


def regions(tensors: Sequence[Stored]) -> tuple[list[Region], list[Tensor]]:
    """Views of these tensors, in one region for each run of neighbours."""
    runs: list[list[Stored]] = []
    for it in sorted(set(tensors), key=lambda it: (id(it.file), it.start)):
        last = runs[-1][-1] if runs else None
        if last and last.file is it.file and it.start <= last.start + last.nbytes + mmap.PAGESIZE:
            runs[-1].append(it)
        else:
            runs.append([it])
    found = [Region(run[0].file, run[0].start, max(it.start + it.nbytes for it in run)) for run in runs]
    views = {it: region.view(it) for run, region in zip(runs, found, strict=True) for it in run}
    return found, [views[it] for it in tensors]


def convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`. malloc does not reuse large blocks, and filling new small pages is most of the cost."""
    size = tensor.numel() * dtype.itemsize
    if tensor.dtype == dtype or size < 8 * _HUGE_PAGE or not tensor.is_cpu:
        return tensor.to(dtype)
    converted = torch.empty_like(tensor, dtype=dtype)
    lead = -converted.data_ptr() % _HUGE_PAGE
    _prefer_huge_pages(converted.data_ptr() + lead, (size - lead) // _HUGE_PAGE * _HUGE_PAGE)
    return converted.copy_(tensor)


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
