"""The files of a checkpoint, each one safetensors file, and the copies that are taken for them."""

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


class Buffers:
    """Host memory for the copies that a background save writes. It is reused from one save to the next."""

    def __init__(self) -> None:
        self._held: dict[tuple[str, str], torch.Tensor] = {}

    def copy(self, parts: dict[str, Encoded]) -> None:
        """Replace the parts' tensors with copies."""
        wanted = {(name, key): tensor for name, part in parts.items() for key, tensor in part.tensors.items()}
        # Buffers that no longer fit are freed before new ones are made.
        self._held = {at: it for at, it in self._held.items() if at in wanted and _alike(it, wanted[at])}
        devices = set()
        with torch.inference_mode(False), torch.no_grad():
            for (name, key), tensor in wanted.items():
                if (buffer := self._held.get((name, key))) is None:
                    buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                    self._held[name, key] = buffer
                parts[name].tensors[key] = buffer.copy_(tensor, non_blocking=tensor.is_cuda)
                if tensor.is_cuda:
                    devices.add(tensor.device)
        for device in devices:
            torch.accelerator.synchronize(device)


def writable(tensors: Tensors) -> Tensors:
    """The tensors as safetensors takes them: on the host, contiguous and apart. Those that are so are not copied."""
    storages, result = set(), {}
    for key, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        result[key] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return result


def write_tensors(tensors: Tensors, path: Path) -> None:
    if path.suffix == ".bin":
        with path.open("wb") as file:  # Given a path, torch would report a full disk as some other error.
            torch.save(tensors, file)
        return
    safetensors.torch.save_file(writable(tensors), path, _METADATA)
    # safetensors makes its files private, whatever the umask.
    os.chmod(path, path.parent.stat().st_mode & 0o666)


def read_tensors(path: Path) -> Tensors:
    if ".bin" in path.suffixes:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    return safetensors.torch.load_file(path)


def with_structure(part: Encoded) -> Tensors:
    """A part's tensors, and its JSON as one more. A safetensors header may hold no more than 100 MB."""
    text = json.dumps(part.structure, separators=(",", ":")).encode()
    return {**part.tensors, _STRUCTURE: torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def to_bytes(part: Encoded) -> bytes:
    return safetensors.torch.save(writable(with_structure(part)), _METADATA)


def digest(part: Encoded) -> str:
    state = xxhash.xxh3_128()
    for tensor in with_structure(part).values():
        state.update(f"{tensor.dtype}{tensor.shape}".encode())
        state.update(tensor_bytes(tensor).cpu().numpy().data)
    return state.hexdigest()


def read(path: Path) -> tuple[Any, Tensors]:
    """A part's structure and its tensors."""
    tensors = read_tensors(path)
    return json.loads(tensors[_STRUCTURE].numpy().tobytes()), tensors


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype
