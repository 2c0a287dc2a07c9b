"""Finding a checkpoint's files, and the tensors in them, without reading the tensors."""

import json
import os
import pickle
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import safetensors
import torch
from torch import Tensor

from paceline.bigmodel import mapped
from paceline.bigmodel.device_map import DISK, DeviceMap
from paceline.bigmodel.dotted_names import abridged, lookup
from paceline.bigmodel.mapped import File, TensorInFile
from paceline.bigmodel.tensors import CPU, normalize_device
from paceline.config.options import StrPath
from paceline.core import torch_private
from paceline.core.errors import CheckpointError, ConfigurationError, DamagedCheckpointError

Contents = dict[str, Any]
"""A `TensorInFile` for each tensor that can be mapped, and the value itself for anything else."""

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_checkpoint(checkpoint: StrPath) -> tuple[Contents, dict[str, Path]]:
    """What a file, an index or a folder holds, and the file of each name. Every file is checked."""
    path = find_checkpoint(checkpoint)
    if path.suffix != ".json":
        contents = read_file(path)
        return contents, dict.fromkeys(contents, path)
    weight_map = _read_weight_map(path)
    contents = {}
    files = {}
    for shard, names in _names_by_shard(path, weight_map).items():
        held = read_file(shard)
        if lacking := [name for name in names if name not in held]:
            raise DamagedCheckpointError(
                f"{path.name} says that {shard} holds {abridged(lacking)}, but it does not. Use the index that was "
                "saved with these files."
            )
        for name in held:
            if name in names or name not in weight_map:
                contents[name] = held[name]
                files[name] = shard
    return contents, files


def _read_weight_map(path: Path) -> dict[str, str]:
    index = read_json(path)
    weight_map = index.get("weight_map", index)
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(file, str) for file in weight_map.values())):
        raise DamagedCheckpointError(f"{path} is not an index: it needs a weight_map from tensor names to file names.")
    return weight_map


def _names_by_shard(index: Path, weight_map: dict[str, str]) -> dict[Path, list[str]]:
    shards = defaultdict(list)
    for name, file in weight_map.items():
        shards[inside(index.parent, file, index)].append(name)
    if absent := [str(shard) for shard in shards if not shard.is_file()]:
        raise DamagedCheckpointError(f"{index} lists files that do not exist: {abridged(absent)}. Fetch them again.")
    return shards


def find_checkpoint(checkpoint: StrPath) -> Path:
    """The weights file or the index that a user's path means."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise ConfigurationError(f"checkpoint must be a path, but is of type {type(checkpoint).__name__}.")
    path = Path(checkpoint).expanduser()
    if path.is_file():
        return path
    if not path.is_dir():
        raise ConfigurationError(
            f"The checkpoint {path} does not exist. Give a weights file, an index or a folder; download a hub model "
            "first, with huggingface_hub.snapshot_download."
        )
    if usual := [path / name for name in _USUAL_NAMES if (path / name).exists()]:
        return usual[0]
    for pattern in ("*.index.json", "*.safetensors", "*.bin"):
        found = sorted(file.name for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) == 1 and "-of-" not in found[0]:
            return path / found[0]
        if found:
            raise ConfigurationError(
                f"{path} holds {abridged(found)}, and no single index says which to load. Name the file or the index."
            )
    raise ConfigurationError(
        f"{path} holds no .safetensors, .bin or .index.json file. Name the weights' folder or file."
    )


def inside(folder: Path, name: str, index: object) -> Path:
    """A file that an index names. Links are followed, because the hub's cache is made of them."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise CheckpointError(f"{index} points to {name}, outside its folder. Name only files inside {folder}.")
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in an index or a configuration."""
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedCheckpointError(f"{path} is not valid JSON ({error}). Fetch or save it again.") from None
    if not isinstance(found, dict):
        raise DamagedCheckpointError(f"{path} is not an index: it holds a {type(found).__name__}, not an object.")
    return found


def read_file(path: Path) -> Contents:
    """What one file holds, whether it is in safetensors' format or `torch.save`'s."""
    with path.open("rb") as file:
        head = file.read(32)
    if head.startswith(b"version https://git-lfs"):
        raise DamagedCheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    return dict(read_safetensors(path)) if path.suffix == ".safetensors" else _read_pickle(path)


def read_safetensors(path: Path) -> dict[str, TensorInFile]:
    """Where each tensor of a safetensors file lies. The file is a header's length, that header, and the data."""
    size = File(path, keep_open=False).size
    try:
        # The library checks the header against the file, but does not tell the offsets.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as opened:
            length = int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise DamagedCheckpointError(
            f"{path} ({size:,} bytes) is cut short, or is not a safetensors file ({error}). Fetch or save it again."
        ) from None
    header.pop("__metadata__", None)
    # Offload folders have a file for each tensor, and a process may have only so many open.
    file = File(path, keep_open=len(header) > 1)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise CheckpointError(f"{name} in {path} has the packed type {entry['dtype']}. Store it as bytes.")
        start = 8 + length + entry["data_offsets"][0]
        tensors[name] = TensorInFile(file, start, tuple(entry["shape"]), SAFETENSORS_DTYPES[entry["dtype"]])
    return tensors


def _read_pickle(path: Path) -> Contents:
    if _is_mappable(path):
        file = File(path, keep_open=True)
        located = {name: _locate(value, file) for name, value in _unpickle(path, "meta").items()}
        if None not in located.values():
            return located
    return _unpickle(path, "cpu")


def _is_mappable(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(
            member.compress_type == zipfile.ZIP_STORED
            and not (member.filename.endswith("/byteorder") and archive.read(member) != b"little")
            for member in archive.infolist()
        )


def _locate(value: object, file: File) -> TensorInFile | None:
    if not isinstance(value, Tensor) or type(value.data) is not Tensor or value.layout != torch.strided:
        return None
    if (start := torch_private.offset_in_file(value)) is None or value.is_conj() or value.is_neg():
        return None
    start += int(value.storage_offset()) * value.dtype.itemsize
    return TensorInFile(file, start, tuple(value.shape), value.dtype, None if value.is_contiguous() else value.stride())


def _unpickle(path: Path, device: str) -> Contents:
    try:
        found = torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is damaged, or holds more than weights, and loading it could run code. If you trust it, open it "
            "with torch.load(weights_only=False) and save its state dict alone."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, LookupError) as error:
        raise DamagedCheckpointError(
            f"{path} ({path.stat().st_size:,} bytes) is cut short, or was not written by torch.save ({error}). "
            "Fetch or save it again."
        ) from error
    if not isinstance(found, Mapping):
        raise CheckpointError(f"{path} holds a {type(found).__name__}. Save the model's state dict instead.")
    return dict(found)


def load_state_dict(checkpoint_file: StrPath, device_map: DeviceMap | None = None) -> dict[str, Any]:
    """Read a checkpoint's tensors into memory. No code in its files is run.

    No other rank takes part.

    Args:
        checkpoint_file: A safetensors or `.bin` file, the index of a sharded checkpoint, or a folder with either.
        device_map: Where each tensor goes. Those that it leaves out, or puts on `"disk"`, go to the CPU.

    Returns:
        The state dict.

    Raises:
        ConfigurationError: The path names no single checkpoint, or the map names something that is no device.
        CheckpointError: A file holds more than weights. `DamagedCheckpointError` if one is missing or cut short.
    """
    state = read_checkpoint(checkpoint_file)[0]
    for name, value in state.items():
        if isinstance(value, TensorInFile | Tensor):
            device = lookup(device_map or {}, name)
            target = CPU if device is None or device == DISK else normalize_device(device)
            state[name] = value.to(target) if isinstance(value, Tensor) else mapped.read(value, target, value.dtype)
    return state
