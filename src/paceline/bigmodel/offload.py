"""The offload folder, in Accelerate's format, and the mappings through which hooks find their weights."""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import Module

from paceline.bigmodel import formats, mapped
from paceline.bigmodel.dotted_names import is_within
from paceline.bigmodel.mapped import File, Source, TensorInFile
from paceline.bigmodel.sizes import dtype_name, torch_dtype
from paceline.bigmodel.tensors import CPU, Device, normalize_device, set_module_tensor_to_device
from paceline.config.options import StrPath
from paceline.core import files
from paceline.core.errors import CheckpointError, ConfigurationError, DamagedCheckpointError
from paceline.core.pickling import pickled_with_added

Index = dict[str, dict[str, Any]]
"""For each tensor, `dtype` and `shape` of its `.dat` file, or its `safetensors_file` and `weight_name` there."""

_INDEX = "index.json"


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Overwriting in place would change tensors that are mapped from the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path, many_writers=True) as draft, draft.open("wb") as file:
        yield file


def _data_file(folder: StrPath, name: str) -> Path:
    return formats.inside(Path(folder).expanduser(), f"{name}.dat", "The offload index")


def write_weight(source: Source, name: str, folder: StrPath, dtype: torch.dtype) -> dict[str, Any]:
    """Write one tensor's bytes, and return its entry for the index."""
    if isinstance(source, Tensor) and source.is_meta:
        raise ConfigurationError(f"{name} is on the meta device, and has no data to offload. Load the weights first.")
    with _replacing(_data_file(folder, name)) as file:
        for piece in source.pieces() if isinstance(source, TensorInFile) else [source]:
            data = mapped.view(piece).detach().to(CPU, dtype).contiguous().view(-1)
            file.write(data.view(torch.uint8).numpy().data if data.numel() else b"")
    return {"dtype": dtype_name(dtype), "shape": list(source.shape)}


def offload_weight(weight: Tensor, weight_name: str, offload_folder: StrPath, index: Index | None = None) -> Any:
    """Write one tensor's bytes to an offload folder. `save_offload_index` then records its shape and dtype there.

    No other rank takes part.

    Args:
        weight: The tensor, on any device.
        weight_name: Its name. The file is `<weight_name>.dat`, and replaces one that is there.
        offload_folder: The folder, which is created if need be.
        index: A dict to which the tensor's entry is added.

    Returns:
        `index`.

    Raises:
        ConfigurationError: The tensor is on the meta device.
        CheckpointError: The name leads out of the folder.
    """
    entry = write_weight(weight, weight_name, offload_folder, weight.dtype)
    if index is not None:
        index[weight_name] = entry
    return index


def _stored_data(path: Path, entry: Mapping[str, Any]) -> TensorInFile:
    if "shape" not in entry or "dtype" not in entry:
        raise DamagedCheckpointError(f"The offload index gives no shape and dtype for {path}. Offload the model again.")
    stored = TensorInFile(File(path, keep_open=False), 0, tuple(entry["shape"]), torch_dtype(entry["dtype"]))
    if stored.nbytes not in (0, stored.file.size):
        raise DamagedCheckpointError(
            f"{path} has {stored.file.size:,} bytes, but its index entry needs {stored.nbytes:,}. Offload the model "
            "again, into an empty folder."
        )
    return stored


def load_offloaded_weight(weight_file: StrPath, weight_info: Mapping[str, Any]) -> Tensor:
    """Map a file that `offload_weight` wrote.

    No other rank takes part.

    Args:
        weight_file: The `.dat` file.
        weight_info: Its entry in the index, with `shape` and `dtype`.

    Returns:
        A tensor on the CPU, whose pages are read when they are used. Writing to it does not change the file.

    Raises:
        DamagedCheckpointError: The file is missing, or does not fit the entry.
    """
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
    """Add entries to an offload folder's `index.json`.

    No other rank takes part, and of two that write at once only one's entries may last.

    Args:
        index: The entries, as `offload_weight` makes them. They replace those of the same names. If there are none,
            nothing is written.
        offload_folder: The folder, which is created if need be.

    Raises:
        DamagedCheckpointError: The index that is there is not valid.
    """
    if index:
        merged = read_index(offload_folder) | index
        with _replacing(Path(offload_folder).expanduser() / _INDEX) as file:
            file.write(json.dumps(merged, indent=2).encode())


def offload_state_dict(save_dir: StrPath, state_dict: Mapping[str, Tensor]) -> None:
    """Write tensors to an offload folder, one file each, and add them to its index.

    No other rank takes part.

    Args:
        save_dir: The folder, which is created if need be.
        state_dict: The tensors by name.

    Raises:
        ConfigurationError: A tensor is on the meta device.
        CheckpointError: A name leads out of the folder.
    """
    index = {name: write_weight(tensor, name, save_dir, tensor.dtype) for name, tensor in state_dict.items()}
    save_offload_index(index, save_dir)


def load_offloaded_weights(model: Module, index: Index | None, offload_folder: StrPath) -> None:
    """Read offloaded tensors into a model, on the CPU and in the model's dtypes.

    No other rank takes part.

    Args:
        model: The model, which is changed in place.
        index: The entries of the tensors to read. If there are none, nothing is done.
        offload_folder: The folder that holds their files.

    Raises:
        DamagedCheckpointError: A file is missing, or does not fit its entry. The model has not been changed.
        ConfigurationError: The model has no tensor of such a name and shape.
    """
    if index:
        loader = OffloadedWeightsLoader(save_folder=offload_folder, index=index)
        located = {name: loader.locate(name) for name in index}
        for name, (stored, dtype) in located.items():
            set_module_tensor_to_device(model, name, CPU, mapped.read(stored, CPU, dtype))


def extract_submodules_state_dict(state_dict: Mapping[str, Any], submodule_names: Collection[str]) -> dict[str, Any]:
    """Pick some modules' entries from a state dict.

    No other rank takes part.

    Args:
        state_dict: A model's state dict.
        submodule_names: The names of the modules, or of single tensors.

    Returns:
        Their entries, under the same keys.
    """
    return {key: state_dict[key] for name in submodule_names for key in state_dict if is_within(key, name)}


@pickled_with_added("state_dict", "save_folder", "index", "device", "aliases", "_changed", "_stored", "_files")
class OffloadedWeightsLoader(Mapping[str, Tensor]):
    """A mapping of weights by name, which are in memory or are mapped from files when they are asked for.

    Args:
        state_dict: The weights that are in memory. They come before those of `index`.
        save_folder: The offload folder, which holds the `.dat` files.
        index: The entries of the weights that are on disk. By default, the `index.json` in `save_folder`.
        device: Where weights from files are put. By default, the CPU.

    Raises:
        ConfigurationError: None of `state_dict`, `save_folder` and `index` is given.
    """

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
        self._stored: dict[str, tuple[TensorInFile, torch.dtype]] = {}
        self._files: dict[Path, dict[str, TensorInFile]] = {}

    @property
    def all_keys(self) -> list[str]:
        """The name of every weight."""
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
        """Find a weight without reading it. Its file is checked the first time.

        Args:
            key: The weight's name.

        Returns:
            The tensor or its place in a file, and the dtype that it is given when read.

        Raises:
            KeyError: There is no such weight.
            CheckpointError: Its file is missing, has changed, or does not hold it.
        """
        if key in self._changed or key in self.state_dict:
            tensor = self._changed[key] if key in self._changed else self.state_dict[key]
            return tensor, tensor.dtype
        if key not in self._stored:
            entry = self.index[key]
            stored = self._find(key, entry)
            self._stored[key] = stored, torch_dtype(entry.get("dtype", stored.dtype))
        return self._stored[key]

    def keep(self, key: str, tensor: Tensor) -> None:
        """Hold a changed weight in memory from now on. Its file is left alone, since that may be a checkpoint.

        Args:
            key: The weight's name. The names that are tied to it change too.
            tensor: Its new value.
        """
        self._changed.update(dict.fromkeys(self.aliases.get(key, [key]), tensor))

    def _find(self, key: str, entry: Mapping[str, Any]) -> TensorInFile:
        if entry.get("safetensors_file") is None:
            if self.save_folder is None:
                raise ConfigurationError(f"{key} lies in an offload folder, but none was given. Pass offload_dir.")
            return _stored_data(_data_file(self.save_folder, entry.get("weight_name", key)), entry)
        path = Path(os.path.abspath(entry["safetensors_file"]))
        name = entry.get("weight_name", key)
        if path not in self._files:
            self._files[path] = formats.read_safetensors(path)
        # peft points entries at files of its own, and leaves their other keys.
        as_loaded = entry.get("as_loaded")
        if as_loaded and as_loaded[0] == str(path) and as_loaded != stamp(path):
            raise DamagedCheckpointError(
                f"{path} holds offloaded weights, and has changed since the others were loaded from it. Load the "
                "model again."
            )
        if name not in self._files[path]:
            raise CheckpointError(f"The offload index says that {path} holds {name}, but it does not. Load it again.")
        return self._files[path][name]


@pickled_with_added("dataset", "prefix")
class PrefixedDataset(Mapping[str, Any]):
    """A view of one module's entries in a mapping of a whole model's weights.

    Args:
        dataset: The mapping.
        prefix: What the keys of those entries start with, such as `"layers.0."`. The view's keys lack it.
    """

    def __init__(self, dataset: Mapping[str, Any], prefix: str) -> None:
        self.dataset = dataset
        self.prefix = prefix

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
    for key in keys:
        dataset, _ = origin(weights, key)
        in_memory = dataset.state_dict if type(dataset) is OffloadedWeightsLoader else dataset
        if not isinstance(in_memory, dict):
            return False
    return True
