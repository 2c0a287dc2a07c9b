"""The files of a checkpoint. Each part is one safetensors file, which holds its JSON as one more tensor."""

import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash

from paceline.core.fingerprint import tensor_bytes
from paceline.storage.codec import Encoded

Tensors = dict[str, torch.Tensor]

_STRUCTURE = "__structure__"
_METADATA = {"format": "pt"}


def writable(tensors: Tensors) -> Tensors:
    """The tensors as safetensors takes them: on the host, contiguous and apart. Those that are so are not copied."""
    storages = set()
    result = {}
    for key, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        result[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return result


def write_tensors(tensors: Tensors, path: Path) -> None:
    """Write a safetensors file or, to a name that ends in `.bin`, one of `torch.save`."""
    if path.suffix == ".bin":
        with path.open("wb") as file:  # Given a path, torch would report a full disk as some other error.
            torch.save(tensors, file)
        return
    safetensors.torch.save_file(writable(tensors), path, _METADATA)
    # safetensors makes its files private, whatever the umask.
    os.chmod(path, path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path) -> Tensors:
    """Read what `write_tensors` wrote."""
    if ".bin" in path.suffixes:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    return safetensors.torch.load_file(path)


def with_structure(part: Encoded) -> Tensors:
    """A part's tensors, and its JSON as one more. A safetensors header may hold no more than 100 MB."""
    text = json.dumps(part.structure, separators=(",", ":")).encode()
    return {**part.tensors, _STRUCTURE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def to_bytes(part: Encoded) -> bytes:
    """The file of a part."""
    return safetensors.torch.save(writable(with_structure(part)), _METADATA)


def digest(part: Encoded) -> str:
    """Equal for parts with equal contents."""
    state = xxhash.xxh3_128()
    for tensor in with_structure(part).values():
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor_bytes(tensor).cpu().numpy().data)
    return state.hexdigest()


def structure_in(tensors: Tensors) -> Any:
    """The JSON that `with_structure` added."""
    return json.loads(tensors[_STRUCTURE].numpy().tobytes())
