"""The offload folder, in Accelerate's format, and the mappings through which hooks find their weights."""

import json
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import formats, mapped
from paceline.bigmodel.device_map import is_within
from paceline.bigmodel.mapped import File, Source, Stored
from paceline.bigmodel.sizes import dtype_name, torch_dtype
from paceline.bigmodel.tensors import CPU, Device, normalize_device, set_module_tensor_to_device
from paceline.config.options import StrPath
from paceline.core.errors import CheckpointError, ConfigurationError, DamagedCheckpointError

Index = dict[str, dict[str, Any]]
"""For each tensor, `dtype` and `shape` of its `.dat` file, or its `safetensors_file` and `weight_name` there."""

_INDEX = "index.json"


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Overwriting in place would change tensors that are mapped from the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _data_file(folder: StrPath, name: str) -> Path:
    return formats.inside(Path(folder).expanduser(), f"{name}.dat", "The offload index")


def write_weight(source: Source, name: str, folder: StrPath, dtype: torch.dtype) -> dict[str, Any]:
    """Write one tensor's bytes, and return its entry for the index."""
    if isinstance(source, Tensor) and source.is_meta:
        raise ConfigurationError(f"{name} is on the meta device, and has no data to offload. Load the weights first.")
    with _replacing(_data_file(folder, name)) as file:
        for piece in source.pieces() if isinstance(source, Stored) else [source]:
            data = mapped.view(piece).detach().to(CPU, dtype).contiguous().view(-1)
            file.write(data.view(torch.uint8).numpy().data if data.numel() else b"")
    return {"dtype": dtype_name(dtype), "shape": list(source.shape)}


def offload_weight(weight: Tensor, weight_name: str, offload_folder: StrPath, index: Index | None = None) -> Any:
    """Write a tensor to `weight_name.dat`, and note it in `index`, which is returned."""
    entry = write_weight(weight, weight_name, offload_folder, weight.dtype)
    if index is not None:
        index[weight_name] = entry
    return index


def _stored_data(path: Path, entry: Mapping[str, Any]) -> Stored:
    if "shape" not in entry or "dtype" not in entry:
        raise DamagedCheckpointError(f"The offload index gives no shape and dtype for {path}. Offload the model again.")
    stored = Stored(File(path, keep_open=False), 0, tuple(entry["shape"]), torch_dtype(entry["dtype"]))
    if stored.nbytes not in (0, stored.file.size):
        raise DamagedCheckpointError(
            f"{path} has {stored.file.size:,} bytes, but its index entry needs {stored.nbytes:,}. Offload the model "
            "again, into an empty folder."
        )
    return stored


def load_offloaded_weight(weight_file: StrPath, weight_info: Mapping[str, Any]) -> Tensor:
    """The tensor in a file of `offload_weight`."""
    return _stored_data(Path(weight_file), weight_info).view()


def stamp(path: StrPath) -> list[Any]:
    """What tells an index that a checkpoint which it points into has been written again."""
    status = os.stat(path)
    return [os.path.abspath(path), status.st_size, status.st_mtime_ns]


def read_index(folder: StrPath | None) -> Index:
    """A folder's index, which is empty if there is none."""
    path = None if folder is None else Path(folder).expanduser() / _INDEX
    return formats.read_json(path) if path and path.exists() else {}


def save_offload_index(index: Index | None, offload_folder: StrPath) -> None:
    """Add entries to the folder's `index.json`."""
    if index:
        merged = read_index(offload_folder) | index
        with _replacing(Path(offload_folder).expanduser() / _INDEX) as file:
            file.write(json.dumps(merged, indent=2).encode())


def offload_state_dict(save_dir: StrPath, state_dict: Mapping[str, Tensor]) -> None:
    """Write every tensor, and the index."""
    index = {name: write_weight(tensor, name, save_dir, tensor.dtype) for name, tensor in state_dict.items()}
    save_offload_index(index, save_dir)


def load_offloaded_weights(model: Module, index: Index | None, offload_folder: StrPath) -> None:
    """Bring the index's tensors into the model, on the CPU."""
    if index:
        loader = OffloadedWeightsLoader(save_folder=offload_folder, index=index)
        for name, (stored, dtype) in {name: loader.locate(name) for name in index}.items():
            set_module_tensor_to_device(model, name, CPU, mapped.read(stored, CPU, dtype))


def extract_submodules_state_dict(state_dict: Mapping[str, Any], submodule_names: Collection[str]) -> dict[str, Any]:
    """The entries of these modules."""
    return {key: state_dict[key] for name in submodule_names for key in state_dict if is_within(key, name)}


class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """Weights by name: from `state_dict` if they are there, or else from the files of `index`."""

    def __init__(
        self,
        state_dict: Mapping[str, Tensor] | None = None,
        save_folder: StrPath | None = None,
        index: Index | None = None,
        device: Device | None = None,
    ) -> None:
        if state_dict is None and save_folder is None and index is None:
            raise ConfigurationError("OffloadedWeightsLoader needs a state_dict, a save_folder or an index.")
        self.state_dict = {} if state_dict is None else state_dict
        self.save_folder = None if save_folder is None else Path(save_folder).expanduser().absolute()
        self.index = read_index(save_folder) if index is None else index
        self.device = device
        self.aliases: dict[str, list[str]] = {}
        """The names that are tied to each name."""
        self._changed: dict[str, Tensor] = {}
        self._stored: dict[str, tuple[Stored, torch.dtype]] = {}
        self._files: dict[Path, dict[str, Stored]] = {}

    @property
    def all_keys(self) -> list[str]:
        # peft takes the first key for one that lies in a safetensors file.
        on_disk = sorted(self.index, key=lambda name: "safetensors_file" not in self.index[name])
        return list(dict.fromkeys([*on_disk, *self.state_dict]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.all_keys)

    def __len__(self) -> int:
        return len(self.all_keys)

    def __contains__(self, key: object) -> bool:
        return key in self.index or key in self.state_dict

    def __getitem__(self, key: str) -> Tensor:
        source, dtype = self.locate(key)
        if isinstance(source, Tensor):
            return source
        return source.view().to(CPU if self.device is None else normalize_device(self.device), dtype)

    def locate(self, key: str) -> tuple[Source, torch.dtype]:
        """Where a weight is, and the dtype that it is given when read. Its file is checked the first time."""
        if key in self._changed or key in self.state_dict:
            tensor = self._changed[key] if key in self._changed else self.state_dict[key]
            return tensor, tensor.dtype
        if key not in self._stored:
            entry = self.index[key]
            stored = self._find(key, entry)
            self._stored[key] = stored, torch_dtype(entry.get("dtype", stored.dtype))
        return self._stored[key]

    def keep(self, key: str, tensor: Tensor) -> None:
        """Hold a changed weight in memory from now on. Its file may be the user's checkpoint."""
        self._changed.update(dict.fromkeys(self.aliases.get(key, [key]), tensor))

    def _find(self, key: str, entry: Mapping[str, Any]) -> Stored:
        if entry.get("safetensors_file") is None:
            if self.save_folder is None:
                raise ConfigurationError(f"{key} lies in an offload folder, but none was given. Pass offload_dir.")
            return _stored_data(_data_file(self.save_folder, entry.get("weight_name", key)), entry)
        path, name = Path(os.path.abspath(entry["safetensors_file"])), entry.get("weight_name", key)
        if path not in self._files:
            self._files[path] = formats.read_safetensors(path)
        # peft points entries at files of its own, and leaves their other keys.
        if (then := entry.get("as_loaded")) and then[0] == str(path) and then != stamp(path):
            raise DamagedCheckpointError(
                f"{path} holds offloaded weights, and has changed since the others were loaded from it. Load the "
                "model again."
            )
        if name not in self._files[path]:
            raise CheckpointError(f"The offload index says that {path} holds {name}, but it does not. Load it again.")
        return self._files[path][name]


class PrefixedDataset(Mapping[str, Any]):
    """The entries of `dataset` that start with `prefix`, without it."""

    def __init__(self, dataset: Mapping[str, Any], prefix: str) -> None:
        self.dataset, self.prefix = dataset, prefix

    def __getitem__(self, key: str) -> Any:
        return self.dataset[self.prefix + key]

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self.dataset

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self.dataset if key.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def origin(weights: Mapping[str, Any], key: str) -> tuple[Mapping[str, Any], str]:
    """The mapping behind any prefixes, and the key there."""
    return origin(weights.dataset, weights.prefix + key) if type(weights) is PrefixedDataset else (weights, key)


def locate(weights: Mapping[str, Any], key: str) -> tuple[Source, torch.dtype]:
    """As `OffloadedWeightsLoader.locate`, for any mapping."""
    weights, key = origin(weights, key)
    if type(weights) is OffloadedWeightsLoader:
        return weights.locate(key)
    tensor = weights[key]
    return tensor, tensor.dtype


def is_at_hand(weights: Mapping[str, Any], keys: Iterable[str]) -> bool:
    """Whether looking these up runs none of the user's code, and so takes no time."""
    found = (origin(weights, key)[0] for key in keys)
    return all(isinstance(it.state_dict if type(it) is OffloadedWeightsLoader else it, dict) for it in found)
