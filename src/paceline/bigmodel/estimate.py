"""How large a model is, from its configuration or its files' headers alone."""

import importlib
import importlib.util
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline.bigmodel import formats
from paceline.bigmodel.empty import init_empty_weights
from paceline.bigmodel.mapped import TensorInFile
from paceline.bigmodel.sizes import calculate_maximum_sizes
from paceline.core.errors import ConfigurationError


@dataclass(frozen=True, slots=True)
class Counts:
    """Numbers of elements, and what they were taken from."""

    total: int
    largest_layer: int
    layer_name: str
    source: str


def count(model_name: str, library: str | None, trust_remote_code: bool) -> Counts:
    """From the model that transformers builds, where it can. Headers also count what a model no longer uses."""
    path = _local_path(model_name)
    if library == "transformers" or (library is None and importlib.util.find_spec("transformers")):
        config = _read_configuration(model_name, path)
        if (config or library) and _transformers_can_build(config, trust_remote_code):
            return _from_configuration(model_name if path is None else str(path), trust_remote_code)
        if library:
            raise ConfigurationError(
                f"{model_name} has no config.json of a model type that transformers knows. Pass --trust_remote_code "
                "to run the model's own code, or leave out --library_name to count the weights in its files."
            )
    return _from_shapes(_hub_shapes(model_name) if path is None else _local_shapes(path), model_name)


def _local_path(model_name: str) -> Path | None:
    """The model's file or folder, or None for a name on the hub."""
    path = Path(model_name).expanduser()
    if path.exists():
        return path
    if model_name.startswith((".", "/", "~")) or model_name.count("/") > 1:
        raise ConfigurationError(f"{path} does not exist. Give a model's folder, or a hub name such as org/model.")
    return None


def _read_configuration(model_name: str, path: Path | None) -> dict[str, Any]:
    file = _from_hub(model_name, "config.json") if path is None else path / "config.json"
    return formats.read_json(file) if file and file.is_file() else {}


def _transformers_can_build(config: dict[str, Any], trust_remote_code: bool) -> bool:
    transformers = _transformers()
    return (trust_remote_code and "auto_map" in config) or config.get("model_type") in transformers.CONFIG_MAPPING


def _local_shapes(path: Path) -> list[tuple[str, Any]]:
    # A .bin file holds a tied tensor under each of its names.
    shapes: dict[object, tuple[str, Any]] = {}
    contents, _ = formats.read_checkpoint(path)
    for name, value in contents.items():
        if isinstance(value, TensorInFile | Tensor):
            shapes.setdefault(_place_of(value), (name, value.shape))
    return list(shapes.values())


def _place_of(tensor: TensorInFile | Tensor) -> object:
    """Equal for tied tensors. In a file that was read whole they are different objects on the same memory."""
    if isinstance(tensor, TensorInFile) or tensor.layout != torch.strided:
        return tensor
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _transformers() -> Any:
    return _optional("transformers", "--library_name transformers")


def _optional(package: str, purpose: str) -> Any:
    if importlib.util.find_spec(package) is None:
        raise ConfigurationError(f"{purpose} needs {package}, which is not installed. Run: pip install {package}")
    return importlib.import_module(package)


def _from_hub(model_name: str, filename: str) -> Path | None:
    hub = _optional("huggingface_hub", f"{model_name} is not a folder here, and asking the hub")
    try:
        return Path(hub.hf_hub_download(model_name, filename))
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        if isinstance(error, hub.errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
            return None
        raise _not_on_hub(model_name, error) from error


def _hub_shapes(model_name: str) -> list[tuple[str, Any]]:
    hub = _optional("huggingface_hub", f"{model_name} is not a folder here, and asking the hub")
    try:
        files = hub.get_safetensors_metadata(model_name).files_metadata.values()
    except Exception as error:  # The hub's errors, and those of its HTTP client, have no narrower common class.
        raise _not_on_hub(model_name, error) from error
    return [(name, tensor.shape) for file in files for name, tensor in file.tensors.items()]


def _not_on_hub(model_name: str, error: Exception) -> ConfigurationError:
    return ConfigurationError(
        f"{model_name} is not a folder here, and the hub did not describe it: {' '.join(str(error).split())}\n"
        "Check the name and the connection. For a private or gated model, run `hf auth login`."
    )


def _from_configuration(name: str, trust_remote_code: bool) -> Counts:
    transformers = _transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each model's class validates its fields with errors of its own.
        raise ConfigurationError(f"transformers cannot read the config.json of {name}: {error}") from error
    auto_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    custom = [class_name for class_name in auto_classes if class_name.startswith("AutoModel")]
    known = [class_name for class_name in config.architectures or () if hasattr(transformers, class_name)]
    with init_empty_weights(include_buffers=False):
        if known and not custom:
            model = getattr(transformers, known[0])(config)
        else:
            kind = getattr(transformers, max(custom, key=len, default="AutoModel"))
            model = kind.from_config(config, trust_remote_code=trust_remote_code)
    # In float32, every element is four bytes.
    total, (largest, names) = calculate_maximum_sizes(model.float())
    return Counts(int(total // 4), int(largest // 4), names[0], f"the configuration, as {type(model).__name__}")


def _from_shapes(shapes: Iterable[tuple[str, Any]], model_name: str) -> Counts:
    """A tensor's layer is its name up to the first number, such as `layers.3`, or else its module."""
    layers: Counter[str] = Counter()
    for name, shape in shapes:
        parts = name.split(".")
        end = next((index + 1 for index, part in enumerate(parts) if part.isdecimal()), max(1, len(parts) - 1))
        layers[".".join(parts[:end])] += math.prod(shape)
    if not layers:
        raise ConfigurationError(f"{model_name} holds no tensors at its top level. Give a file with a state dict.")
    name, largest = layers.most_common(1)[0]
    return Counts(layers.total(), largest, name, "the headers of the weights' files")
