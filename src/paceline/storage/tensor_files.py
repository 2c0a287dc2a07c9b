"""The files of a checkpoint. Each part is one safetensors file, which holds its JSON as one more tensor.

The library takes whole files by their paths. A checkpoint's are streamed, to be checksummed on the way and to reach a
bucket without a disk, so their simple layout is written and read here.
"""

import io
import json
import math
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch
import xxhash

from paceline.core import system
from paceline.core.fingerprint import tensor_bytes
from paceline.storage import local_files
from paceline.storage.codec import Encoded
from paceline.storage.manifest import Entry

Tensors = dict[str, torch.Tensor]

_STRUCTURE = "__structure__"
_METADATA = {"format": "pt"}
_CHUNK = 1 << 20
"""Small enough to stay in the processor's cache between the checksum and the write."""
# In the library's order, which keeps every tensor aligned.
_DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_ORDER = {dtype: number for number, dtype in enumerate(_NAMES)}


class Span(NamedTuple):
    """Where a tensor lies in its file."""

    dtype: torch.dtype
    shape: list[int]
    start: int

    @property
    def stop(self) -> int:
        """Where the next one begins."""
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def chunks_of(tensors: Tensors, file: str) -> Iterator[Any]:
    """The bytes of a safetensors file or, for a name that ends in `.bin`, of `torch.save`."""
    if file.endswith(".bin"):
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        yield buffer.getbuffer()
    elif all(tensor.dtype in _NAMES for tensor in tensors.values()):
        keys = sorted(tensors, key=lambda key: (_ORDER[tensors[key].dtype], key))
        yield _header({key: tensors[key] for key in keys})
        for key in keys:
            data = tensor_bytes(tensors[key]).cpu().numpy().data
            yield from (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))
    else:  # Only a model for other tools has such a dtype.
        yield safetensors.torch.save({key: one.cpu().contiguous().clone() for key, one in tensors.items()}, _METADATA)


def _header(tensors: Tensors) -> bytes:
    header: dict[str, Any] = {"__metadata__": _METADATA}
    start = 0
    for key, tensor in tensors.items():
        offsets = [start, start + tensor.nbytes]
        header[key] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_tensors(tensors: Tensors, path: Path) -> Entry:
    """Put the file that `chunks_of` describes on the disk for good."""
    if path.suffix != ".bin":
        return local_files.write(path, chunks_of(tensors, path.name))
    with path.open("wb") as file:  # Given a path, torch would report a full disk as some other error.
        torch.save(tensors, file)
    return local_files.seal(path)


def read_tensors(path: Path, is_torchs: bool = False) -> Tensors:
    """Read what `write_tensors` wrote."""
    with path.open("rb") as file:
        return from_torch(file) if is_torchs else tensors_in(mapped(file))


def from_torch(file: IO[bytes]) -> Tensors:
    """Read a `.bin` file."""
    return dict(torch.load(file, map_location="cpu", weights_only=True))


def mapped(file: IO[bytes]) -> torch.Tensor:
    """An open file's bytes, which are read when they are used. The mapping ends with the last tensor in it."""
    size = os.fstat(file.fileno()).st_size
    return torch.from_file(system.path_of_open(file), shared=False, size=size, dtype=torch.uint8, device="cpu")


def spans(read: Callable[[int, int], bytes]) -> dict[str, Span]:
    """The tensors of a safetensors file, of which `read` gives the bytes from one offset to another."""
    start = 8 + struct.unpack("<Q", read(0, 8))[0]
    header = json.loads(read(8, start))
    header.pop("__metadata__", None)
    return {
        key: Span(_DTYPES[one["dtype"]], one["shape"], start + one["data_offsets"][0]) for key, one in header.items()
    }


def tensors_in(data: torch.Tensor) -> Tensors:
    """The tensors of a safetensors file, as views of its bytes."""
    found = spans(lambda start, stop: data[start:stop].numpy().tobytes())
    return {key: data[span.start : span.stop].view(span.dtype).view(span.shape) for key, span in found.items()}


def with_structure(part: Encoded) -> Tensors:
    """A part's tensors, and its JSON as one more. A safetensors header may hold no more than 100 MB."""
    text = json.dumps(part.structure, separators=(",", ":")).encode()
    return {**part.tensors, _STRUCTURE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def to_bytes(part: Encoded) -> bytes:
    """The file of a part."""
    return b"".join(chunks_of(with_structure(part), ".safetensors"))


def digest(tensors: Tensors) -> str:
    """Equal for equal contents."""
    state = xxhash.xxh3_128()
    for tensor in tensors.values():
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor_bytes(tensor).cpu().numpy().data)
    return state.hexdigest()


def structure_in(tensors: Any) -> Any:
    """The JSON that `with_structure` added."""
    return json.loads(tensors[_STRUCTURE][(slice(None),)].numpy().tobytes())
