"""How many bytes a model and its parts take."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from paceline.bigmodel.dotted_names import lineage
from paceline.core.errors import ConfigurationError
from paceline.core.sizes import size_in_bytes


class CustomDtype(Enum):
    """Element sizes of quantised weights, for planning only: `FP8` is one byte, `INT4` a half and `INT2` a quarter."""

    FP8 = "fp8"
    INT4 = "int4"
    INT2 = "int2"


class ModelPart(NamedTuple):
    """A module or a tensor, with its name in the model."""

    name: str
    value: Any


Dtype = torch.dtype | CustomDtype | str
Classes = Collection[str] | str | None

_FRACTIONS = {CustomDtype.FP8: 1, CustomDtype.INT4: 1 / 2, CustomDtype.INT2: 1 / 4, torch.bool: 1 / 8}


def convert_file_size_to_int(size: int | str) -> int:
    """Read a size as `max_memory` does.

    No other rank takes part.

    Args:
        size: A number of bytes, or text such as `"5GB"` (powers of 1,000) or `"2GiB"` (powers of 1,024). As in
            Accelerate, a small b after a power of 1,000 means bits: `"8Gb"` is 10**9 bytes.

    Returns:
        The number of bytes.

    Raises:
        ConfigurationError: `size` is negative, or is no size.
    """
    return budget_in_bytes("size", size)


def budget_in_bytes(name: str, size: Any) -> int:
    """The bytes in an amount of memory, which the argument `name` holds. `False` is none."""
    return size_in_bytes(name, int(size) if isinstance(size, bool) else size, small_b_is_bits=True)


def torch_dtype(dtype: object) -> torch.dtype:
    """A dtype, which may be given by its name, with or without `torch.`."""
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ConfigurationError(f"dtype={dtype!r} is not valid. Use a torch dtype or its name, such as 'bfloat16'.")
    return found


def dtype_name(dtype: torch.dtype) -> str:
    """The name under which an offload index stores a dtype."""
    return str(dtype).removeprefix("torch.")


def dtype_byte_size(dtype: Dtype) -> float:
    """The size of one element.

    No other rank takes part.

    Args:
        dtype: A torch dtype, its name, or a `CustomDtype`.

    Returns:
        The bytes, which may be a fraction. As in Accelerate, a bool counts as one bit.

    Raises:
        ConfigurationError: `dtype` is none of these.
    """
    known = dtype if isinstance(dtype, CustomDtype) else torch_dtype(dtype)
    return _FRACTIONS.get(known) or torch_dtype(known).itemsize


def class_names(classes: Classes) -> list[str]:
    """An argument that names no class, one or several, as a list."""
    names = [classes] if isinstance(classes, str) else list(classes or ())
    if not all(isinstance(name, str) for name in names):
        raise ConfigurationError(f"{classes!r} is not valid. Give classes by name, such as ['LlamaDecoderLayer'].")
    return names


def compute_module_sizes(
    model: Module,
    dtype: Dtype | None = None,
    special_dtypes: Mapping[str, Dtype] | None = None,
    buffers_only: bool = False,
) -> dict[str, Any]:
    """Measure every module and tensor of a model, which may be on the meta device.

    No other rank takes part.

    Args:
        model: The model.
        dtype: Count floating-point and complex tensors as if they had this dtype, where it is narrower than theirs.
        special_dtypes: The dtypes of single tensors, by name. These may also be wider.
        buffers_only: Leave out the parameters.

    Returns:
        The bytes by name, with `""` for the model. A tied tensor counts once, under its first name. A name that is not
        among the keys gives 0.

    Raises:
        ConfigurationError: A dtype is not valid.
    """
    special_dtypes = special_dtypes or {}
    widest = None if dtype is None else dtype_byte_size(dtype)
    parameters = () if buffers_only else model.named_parameters()
    sizes: dict[str, Any] = defaultdict(int)
    for name, tensor in [*parameters, *model.named_buffers()]:
        width = dtype_byte_size(special_dtypes.get(name, tensor.dtype))
        if widest and name not in special_dtypes and (tensor.is_floating_point() or tensor.is_complex()):
            width = min(width, widest)
        for owner in lineage(name):
            sizes[owner] += tensor.numel() * width
    return sizes


def can_split(value: object, unsplit_classes: Collection[str]) -> bool:
    """Whether this is a module whose children may go to different devices."""
    if not isinstance(value, Module) or type(value).__name__ in unsplit_classes:
        return False
    return next(value.children(), None) is not None


def get_max_layer_size(
    modules: Iterable[tuple[str, Any]], module_sizes: Mapping[str, Any], no_split_module_classes: Classes
) -> tuple[Any, list[str]]:
    """Find the largest layer. A layer is a module that has no children, or that must not be split.

    No other rank takes part.

    Args:
        modules: The modules to search, each after its name, as `named_children()` gives them.
        module_sizes: The result of `compute_module_sizes`.
        no_split_module_classes: The names of the classes whose modules count as one layer.

    Returns:
        The bytes of the largest layer, and the names of all layers of that size.

    Raises:
        ConfigurationError: A class is not given by its name.
    """
    layers = _layer_names(modules, "", class_names(no_split_module_classes))
    sizes = [(name, module_sizes.get(name, 0)) for name in layers]
    largest = max((size for _, size in sizes), default=0)
    return largest, [name for name, size in sizes if size == largest]


def _layer_names(parts: Iterable[tuple[str, Any]], prefix: str, unsplit_classes: list[str]) -> Iterator[str]:
    for name, value in parts:
        if can_split(value, unsplit_classes):
            yield from _layer_names(value.named_children(), f"{prefix}{name}.", unsplit_classes)
        else:
            yield prefix + name


def top_parts(model: Module) -> list[ModelPart]:
    """The model's own parameters, its children and its own buffers, in the order in which they get devices."""
    named = [*model.named_parameters(recurse=False), *model.named_children(), *model.named_buffers(recurse=False)]
    return [ModelPart(name, value) for name, value in named]


def calculate_maximum_sizes(model: Module) -> tuple[Any, tuple[Any, list[str]]]:
    """Measure a model and its largest layer.

    No other rank takes part.

    Args:
        model: The model. If it has `_no_split_modules`, each module of a class named there is one layer.

    Returns:
        `(bytes of the model, (bytes of the largest layer, names of the layers of that size))`.
    """
    sizes = compute_module_sizes(model)
    return sizes[""], get_max_layer_size(top_parts(model), sizes, getattr(model, "_no_split_modules", None))
