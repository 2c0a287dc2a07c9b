"""Weights for other tools: `save_model` and `save`."""

import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch

from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.dtensor import is_sharded
from paceline.core.errors import CheckpointError, ConfigurationError
from paceline.distributed.process import placement
from paceline.storage import codec, tensor_files
from paceline.storage.local import Store
from paceline.storage.sharded_tensors import Stored
from paceline.storage.tensor_files import Tensors

_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([KMGT])(i?))?B?\s*", re.IGNORECASE)


def weights_file(number: int, safe: bool) -> str:
    suffix = f"_{number}" if number else ""
    return f"model{suffix}.safetensors" if safe else f"pytorch_model{suffix}.bin"


def size_in_bytes(size: int | str) -> int:
    if not isinstance(size, str):
        return checks.integer("max_shard_size", size, 1)
    match = _SIZE.fullmatch(size)
    if match is None or not float(match[1]):
        raise ConfigurationError(
            f"max_shard_size={size!r} is not valid. Use bytes, or a size such as '500MB' or '2GiB'."
        )
    power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def save_model(state: dict[str, Any], directory: Path, limit: int, safe: bool) -> None:
    """Write one file, or shards with the index that transformers reads. `Stored` tensors are read file by file."""
    tensors = flat_tensors(state) if safe else state
    shards: list[dict[str, Any]] = [{}]
    used = 0
    for key, tensor in tensors.items():
        if shards[-1] and used + _size(tensor) > limit:
            shards.append({})
            used = 0
        shards[-1][key] = tensor
        used += _size(tensor)
    single = Path(weights_file(0, safe))
    index = f"{single}.index.json"
    store = Store(directory, f".paceline-{single.stem}.json")
    staging = store.staging(uuid.uuid4().hex)
    staging.mkdir(parents=True)
    try:
        store.clear_leftovers(keep=staging)
        names = [f"{single.stem}-{at + 1:05d}-of-{len(shards):05d}{single.suffix}" for at in range(len(shards))]
        for name, shard in zip(names if len(shards) > 1 else [single.name], shards, strict=True):
            read = {it: it.read() for it in shard.values() if isinstance(it, Stored)}
            shard = {key: read[it] if isinstance(it, Stored) else it for key, it in shard.items()}
            tensor_files.write_tensors(shard, staging / name)
            del read, shard
        if len(shards) > 1:
            weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
            total = sum(map(_size, tensors.values()))
            (staging / index).write_text(
                json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
            )
        # A loader that found an older file of the other kind might take that one.
        store.commit(staging, {}, replaces=[single.name if len(shards) > 1 else index])
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
    """Like `torch.save`, on the main process only. A path holds the old object or the new one at every instant."""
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
    draft = path.with_name(f".{path.name}.paceline-draft")
    try:
        if safe:
            tensor_files.write_tensors(flat_tensors(obj), draft)
        else:
            with draft.open("wb") as file:
                torch.save(obj, file)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flat_tensors(state: Any) -> Tensors:
    """A tied tensor is kept under its first name only, which is how safetensors stores ties."""
    tensors: dict[str, Any] = {}
    seen: set[Any] = set()
    for key, value in checks.instance("obj", state, dict).items():
        if isinstance(value, Stored):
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
        if codec.identity(value) not in seen:
            seen.add(codec.identity(value))
            tensors[key] = value.detach()
    return tensors


def _size(value: Any) -> int:
    return value.shape.numel() * value.dtype.itemsize if isinstance(value, torch.Tensor | Stored) else 0
