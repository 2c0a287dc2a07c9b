"""Tensors that are views of a file. They take memory only for the pages that are used, and only while they live."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.core import pickling, system
from paceline.core.errors import CheckpointError, DamagedCheckpointError

# numpy lacks some of torch's dtypes, so the bytes pass through it as a type of the same width.
_NUMPY_TYPE_OF_WIDTH = {1: "|u1", 2: "<i2", 4: "<i4", 8: "<i8", 16: "<c16"}
_PIECE_BYTES = 8 << 20
_HUGE_PAGE = 2 << 20


@cache
def _libc() -> ctypes.CDLL:
    # Python's mmap keeps a descriptor for each mapping, of which a large model would need thousands. torch's maps whole
    # files, which the kernel refuses for one that is larger than the memory.
    library = system.c_library()
    library.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    library.mmap.restype = ctypes.c_ssize_t
    library.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


class File:
    """A file as it was when first seen. One that has changed since is refused."""

    _FIELDS = ("path", "keep_open", "size", "_version")

    def __init__(self, path: Path, keep_open: bool) -> None:
        """A file that is kept open can be replaced or deleted without harm."""
        self.path = path.absolute()
        self.keep_open = keep_open
        self._descriptor: int | None = None
        descriptor = self._open()
        self._version = _version(descriptor)
        self.size = self._version[0]
        self._done(descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._FIELDS)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self._FIELDS)
        self._descriptor = None

    def __deepcopy__(self, memo: object) -> "File":
        return self

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor of the file, which has been checked."""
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
        """Raise if the file has changed or is gone."""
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
        _libc().madvise(address, length, mmap.MADV_HUGEPAGE)


class Region:
    """A part of a file as private pages: a write to them changes neither the file nor any other region."""

    _length = 0

    def __init__(self, file: File, start: int, end: int) -> None:
        library = _libc()
        self._unmap = library.munmap  # A module's globals may be gone when `__del__` runs at exit.
        # Whole huge pages are mapped with one fault each, where the kernel has cached the file in such.
        unit = _HUGE_PAGE if end - start >= 2 * _HUGE_PAGE else mmap.PAGESIZE
        self.file = file
        self._start = start - start % unit
        length = min(end + -end % unit, file.size) - self._start
        with file.opened() as descriptor:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = library.mmap(None, length, access, mmap.MAP_PRIVATE, descriptor, self._start)
            if self._address == -1:
                cause = os.strerror(ctypes.get_errno())
                raise CheckpointError(f"{length:,} bytes of {file.path} cannot be mapped: {cause}.")
        self._length = length
        if unit == _HUGE_PAGE:
            _prefer_huge_pages(self._address, length)

    def __del__(self) -> None:
        if self._length:
            self._unmap(self._address, self._length)

    def view(self, stored: "TensorInFile") -> Tensor:
        """A tensor that lies inside this region, and keeps it mapped."""
        width = stored.dtype.itemsize
        layout = {
            "version": 3,
            "data": (self._address + stored.start - self._start, False),
            "shape": stored.shape,
            "strides": stored.strides and tuple(stride * width for stride in stored.strides),
            "typestr": _NUMPY_TYPE_OF_WIDTH[width],
        }
        array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=self))
        # Early safetensors files do not align their data, which torch's kernels rely on.
        return torch.from_numpy(array.copy() if stored.start % width else array).view(stored.dtype)

    def give_back(self) -> None:
        """Free the pages. They are read from the file again if they are used."""
        _libc().madvise(self._address, self._length, mmap.MADV_DONTNEED)


@pickling.pickled("file", "start", "shape", "dtype", "strides")
@dataclass(frozen=True, slots=True)
class TensorInFile:
    """Where one tensor's bytes lie. Nothing of it has been read."""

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
        """Whether a view of it uses the file's pages, and not a copy."""
        return self.nbytes > 0 and not self.start % self.dtype.itemsize

    def pieces(self) -> list["TensorInFile"]:
        """The flattened tensor in pieces of a few megabytes."""
        if self.strides is not None:
            return [self]
        count = math.prod(self.shape)
        width = self.dtype.itemsize
        per_piece = _PIECE_BYTES // width
        return [
            replace(self, start=self.start + first * width, shape=(min(per_piece, count - first),))
            for first in range(0, count, per_piece)
        ]


Stored = TensorInFile  # The name in pickles of release 0.1.0.

Source = TensorInFile | Tensor


def view(source: Source) -> Tensor:
    """The source as a tensor, without a copy."""
    return source.view() if isinstance(source, TensorInFile) else source


def regions(tensors: Sequence[TensorInFile]) -> tuple[list[Region], list[Tensor]]:
    """Views of these tensors, in one region for each run of neighbours."""
    mapped_regions = []
    views = {}
    for run in _runs_of_neighbours(tensors):
        end = max(stored.start + stored.nbytes for stored in run)
        region = Region(run[0].file, run[0].start, end)
        mapped_regions.append(region)
        views.update({stored: region.view(stored) for stored in run})
    return mapped_regions, [views[stored] for stored in tensors]


def _runs_of_neighbours(tensors: Sequence[TensorInFile]) -> list[list[TensorInFile]]:
    runs: list[list[TensorInFile]] = []
    for stored in sorted(set(tensors), key=lambda stored: (id(stored.file), stored.start)):
        last = runs[-1][-1] if runs else None
        if last and last.file is stored.file and stored.start <= last.start + last.nbytes + mmap.PAGESIZE:
            runs[-1].append(stored)
        else:
            runs.append([stored])
    return runs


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
    start = 0
    for piece in source.pieces():
        stop = start + piece.shape[0]
        data.view(-1)[start:stop].copy_(piece.view())
        start = stop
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
