"""Weights for other tools: `save_model` and `save`."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch

from paceline.config.options import StrPath
from paceline.core import checks, sizes, ties
from paceline.core.dtensor import is_sharded
from paceline.core.errors import CheckpointError, ConfigurationError
from paceline.core.files import replacing
from paceline.distributed.process import placement
from paceline.storage import local_files, tensor_files
from paceline.storage.base import writing
from paceline.storage.choose import refuse_url, storage_for
from paceline.storage.sharded_tensors import SavedTensor
from paceline.storage.tensor_files import Tensors


def weights_file(number: int, safe: bool) -> str:
    """The name that Accelerate and transformers give the file of the model with this number."""
    suffix = f"_{number}" if number else ""
    return f"model{suffix}.safetensors" if safe else f"pytorch_model{suffix}.bin"


def size_in_bytes(max_shard_size: int | str) -> int:
    """The bytes that a user allows each file of a model."""
    return sizes.size_in_bytes("max_shard_size", max_shard_size, minimum=1)


def save_model(state: dict[str, Any], location: str, limit: int, safe: bool) -> None:
    """Write one file, or several with the index that transformers reads. `SavedTensor`s are read file by file."""
    groups = _grouped(flat_tensors(state) if safe else state, limit)
    single = weights_file(0, safe)
    stem, suffix = os.path.splitext(single)
    index = f"{single}.index.json"
    if len(groups) == 1:
        files = {single: groups[0]}
    else:
        files = {f"{stem}-{number:05d}-of-{len(groups):05d}{suffix}": group for number, group in enumerate(groups, 1)}
    draft = storage_for(location).begin(location, uuid.uuid4().hex, f".paceline-{stem}.json")
    with writing(draft):
        written = {file: draft.put(file, _with_values(group)) for file, group in files.items()}
        if len(files) > 1:
            written[index] = draft.put_bytes(index, [_index_of(files)])
        # A loader that found an older file of the other kind might take that one.
        draft.commit({}, written, replaces=[single if len(files) > 1 else index])


def _grouped(tensors: dict[str, Any], limit: int) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = [{}]
    used = 0
    for key, tensor in tensors.items():
        if groups[-1] and used + _size(tensor) > limit:
            groups.append({})
            used = 0
        groups[-1][key] = tensor
        used += _size(tensor)
    return groups


def _with_values(group: dict[str, Any]) -> dict[str, Any]:
    read = {saved: saved.read() for saved in group.values() if isinstance(saved, SavedTensor)}
    return {key: read[value] if isinstance(value, SavedTensor) else value for key, value in group.items()}


def _index_of(files: dict[str, dict[str, Any]]) -> bytes:
    total = sum(_size(tensor) for group in files.values() for tensor in group.values())
    weight_map = {key: file for file, group in files.items() for key in group}
    return json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2).encode()


def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
    """Like `torch.save`, on the main rank only. Every rank may call it, and none waits for another.

    Args:
        obj: What to save.
        f: An open binary file, or a path. A path holds the old object or the new one at every instant.
        save_on_each_node: Save on the first rank of each machine.
        safe_serialization: Write safetensors. `obj` must then be a dict of tensors, and `f` a path.

    Raises:
        ConfigurationError: `f` is a URL, a pipe or a device, or is an open file and `safe_serialization` is set.
        CheckpointError: safetensors cannot hold one of the values.
    """
    refuse_url("f", f)
    place = placement()
    if (place.local_rank if save_on_each_node else place.rank) != 0:
        return
    if not isinstance(f, str | os.PathLike):
        if safe_serialization:
            raise ConfigurationError("safe_serialization=True needs a path for f, not an open file.")
        torch.save(obj, f)
        return
    _replace_file(obj, f, safe_serialization)


def _replace_file(obj: Any, target: StrPath, safe: bool) -> None:
    path = Path(target).resolve()
    if path.exists() and not path.is_file():
        raise ConfigurationError(
            f"f={str(target)!r} is not a regular file. To write to a pipe or a device, pass it opened."
        )
    with replacing(path, durable=True) as draft:
        if safe:
            local_files.write(draft, tensor_files.chunks_of(flat_tensors(obj), ".safetensors"))
        else:
            with draft.open("wb") as file:
                torch.save(obj, file)


def flat_tensors(state: Any) -> Tensors:
    """A tied tensor is kept under its first name only, which is how safetensors stores ties."""
    tensors: dict[str, Any] = {}
    seen: set[Any] = set()
    for key, value in checks.instance("obj", state, dict).items():
        if isinstance(value, SavedTensor):
            if value not in seen:
                seen.add(value)
                tensors[key] = value
            continue
        if is_sharded(value):
            raise CheckpointError(f"{key} is sharded. Pass accelerator.get_state_dict(model), which gathers it.")
        if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
            raise CheckpointError(
                f"safetensors holds dense tensors only, and {key} is not one. Pass safe_serialization=False."
            )
        if (identity := ties.identity(value)) not in seen:
            seen.add(identity)
            tensors[key] = value.detach()
    return tensors


def _size(value: Any) -> int:
    return value.shape.numel() * value.dtype.itemsize if isinstance(value, torch.Tensor | SavedTensor) else 0
