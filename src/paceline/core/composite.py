"""Tensors of a library's own class that are made of plain ones, as the states of torchao's 8-bit optimizers are.

Such a class may lack even `clone`, so one is copied or stored by its parts. Only the classes count that `torch.load`
has been told to trust, since a checkpoint names the class.
"""

from typing import Any

import torch

from paceline.core import dtensor
from paceline.core.errors import CheckpointError


def is_one(value: Any) -> bool:
    """Sharded and nested tensors have ways of their own."""
    if not hasattr(type(value), "__tensor_flatten__") or dtensor.is_sharded(value) or value.is_nested:
        return False
    return any(type(value) is trusted for trusted in torch.serialization.get_safe_globals())


def taken_apart(value: Any) -> list[Any]:
    """The arguments for `put_together`. The tensors among them are the value's own."""
    names, settings = value.__tensor_flatten__()
    parts = {name: getattr(value, name) for name in names}
    return [_name_of(type(value)), parts, settings, value.shape, value.stride()]


def put_together(class_name: str, *flattened: Any) -> Any:
    """Undo `taken_apart`."""
    for kind in torch.serialization.get_safe_globals():
        if isinstance(kind, type) and hasattr(kind, "__tensor_unflatten__") and _name_of(kind) == class_name:
            return kind.__tensor_unflatten__(*flattened)
    raise CheckpointError(f"The checkpoint has a tensor of the class {class_name}. Import its library before loading.")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
