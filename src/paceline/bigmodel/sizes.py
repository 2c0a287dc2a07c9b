"""How many bytes a model and its parts take."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from typing import Any

import torch
from torch.nn import Module

from paceline.core.errors import ConfigurationError


class CustomDtype(Enum):
    """Element sizes of quantised weights, for planning only."""

    FP8 = "fp8"
    INT4 = "int4"
    INT2 = "int2"


Dtype = torch.dtype | CustomDtype | str
Classes = Collection[str] | str | None

_FRACTIONS = {CustomDtype.FP8: 1, CustomDtype.INT4: 1 / 2, CustomDtype.INT2: 1 / 4, torch.bool: 1 / 8}
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:(?:([KMGT])(i?))?(B))?\s*", re.IGNORECASE)


def convert_file_size_to_int(size: int | str) -> int:
    """Bytes in a size such as `"5GB"` or `"2GiB"`. As in Accelerate, `"8Gb"` counts bits."""
    if not isinstance(size, str) and hasattr(size, "__index__") and size >= 0:
        return int(size)
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise ConfigurationError(f"{size!r} is not a size. Use a number of bytes, or text such as '500MB' or '2GiB'.")
    number, prefix, binary, unit = match.groups()
    count = int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(prefix.upper()) + 1 if prefix else 0))
    return count // 8 if unit == "b" and not binary else count


def torch_dtype(dtype: object) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ConfigurationError(f"dtype={dtype!r} is not valid. Use a torch dtype or its name, such as 'bfloat16'.")
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_byte_size(dtype: Dtype) -> float:
    """Bytes for each element. As in Accelerate, a bool counts as one bit."""
    known = dtype if isinstance(dtype, CustomDtype) else torch_dtype(dtype)
    return _FRACTIONS.get(known) or torch_dtype(known).itemsize


def class_names(classes: Classes) -> list[str]:
    names = [classes] if isinstance(classes, str) else list(classes or ())
    if not all(isinstance(name, str) for name in names):
        raise ConfigurationError(f"{classes!r} is not valid. Give classes by name, such as ['LlamaDecoderLayer'].")
    return names


def lineage(name: str) -> list[str]:
    """`a.b` gives the root, `a` and `a.b`."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def compute_module_sizes(
    model: Module,
    dtype: Dtype | None = None,
    special_dtypes: Mapping[str, Dtype] | None = None,
    buffers_only: bool = False,
) -> dict[str, Any]:
    """The bytes of each module and tensor by name, with `""` for the model. A tied tensor counts once.

    `dtype` narrows floating-point tensors and never widens them. `special_dtypes` gives single tensors their own.
    """
    sizes: dict[str, Any] = defaultdict(int)
    limit = None if dtype is None else dtype_byte_size(dtype)
    for name, tensor in [*(() if buffers_only else model.named_parameters()), *model.named_buffers()]:
        width = dtype_byte_size((special_dtypes or {}).get(name, tensor.dtype))
        if limit and name not in (special_dtypes or {}) and (tensor.is_floating_point() or tensor.is_complex()):
            width = min(width, limit)
        for owner in lineage(name):
            sizes[owner] += tensor.numel() * width
    return sizes


def can_split(part: object, whole_classes: Collection[str]) -> bool:
    return isinstance(part, Module) and type(part).__name__ not in whole_classes and any(True for _ in part.children())


def get_max_layer_size(
    modules: Iterable[tuple[str, Any]], module_sizes: Mapping[str, Any], no_split_module_classes: Classes
) -> tuple[Any, list[str]]:
    """The size of the largest layer, and the layers of that size. A layer has no children or must not be split."""
    whole = class_names(no_split_module_classes)

    def layers(parts: Iterable[tuple[str, Any]], prefix: str) -> Iterable[str]:
        for name, part in parts:
            if can_split(part, whole):
                yield from layers(part.named_children(), f"{prefix}{name}.")
            else:
                yield prefix + name

    sizes = [(name, module_sizes.get(name, 0)) for name in layers(modules, "")]
    largest = max((size for _, size in sizes), default=0)
    return largest, [name for name, size in sizes if size == largest]


def top_parts(model: Module) -> list[tuple[str, Any]]:
    return [*model.named_parameters(recurse=False), *model.named_children(), *model.named_buffers(recurse=False)]


def calculate_maximum_sizes(model: Module) -> tuple[Any, tuple[Any, list[str]]]:
    """The model's size, and what `get_max_layer_size` says of it."""
    sizes = compute_module_sizes(model)
    return sizes[""], get_max_layer_size(top_parts(model), sizes, getattr(model, "_no_split_modules", None))
