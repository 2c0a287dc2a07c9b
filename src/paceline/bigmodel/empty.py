"""Building a model without allocating its weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as registration
from torch.utils.weak import WeakTensorKeyDictionary

from paceline.bigmodel.tensors import META, Device, like, normalize_device
from paceline.config import environment
from paceline.core import checks

# torch's registration hooks reach every thread and every enclosing block, and this tells them apart.
_INNERMOST: ContextVar[object] = ContextVar("init_on_device", default=None)


@contextmanager
def init_empty_weights(include_buffers: bool | None = None) -> Iterator[None]:
    """Build modules with their parameters on the meta device, where they take no memory and hold no values.

    Tied parameters stay tied. Other threads are not affected, and no other rank takes part.

    Args:
        include_buffers: Also put buffers there, and every other tensor that the block creates. Buffers that a
            checkpoint does not hold then have no value. By default `ACCELERATE_INIT_INCLUDE_BUFFERS` decides, or else
            it is off.

    Yields:
        Nothing. Build the model inside the `with` block, and fill it with `load_checkpoint_and_dispatch`.

    Raises:
        ConfigurationError: `include_buffers` is not a bool.
    """
    with init_on_device(META, include_buffers):
        yield


@contextmanager
def init_on_device(device: Device, include_buffers: bool | None = None) -> Iterator[None]:
    """Build modules with their parameters on a device. Each is moved there as it is registered.

    Tied parameters stay tied. Other threads are not affected, and no other rank takes part.

    Args:
        device: A device, its name, or a GPU's number.
        include_buffers: Also put buffers there, and every other tensor that the block creates. By default
            `ACCELERATE_INIT_INCLUDE_BUFFERS` decides, or else it is off.

    Yields:
        Nothing. Build the model inside the `with` block.

    Raises:
        ConfigurationError: `device` is no device, or `include_buffers` is not a bool.
    """
    target = normalize_device(device)
    if include_buffers is None:
        include_buffers = environment.switch("ACCELERATE_INIT_INCLUDE_BUFFERS")
    moved = WeakTensorKeyDictionary()

    def move(module: Module, name: str, tensor: Tensor | None) -> Any:
        if _INNERMOST.get() is not moved or tensor is None or torch.nn.parameter.is_lazy(tensor):
            return None
        if tensor not in moved:
            value = tensor.detach()
            on_target = value.to(target)
            if on_target is value:
                return None
            moved[tensor] = like(tensor, on_target)
        return moved[tensor]

    with ExitStack() as stack:
        stack.callback(_INNERMOST.reset, _INNERMOST.set(moved))
        stack.enter_context(registration.register_module_parameter_registration_hook(move))
        if checks.flag("include_buffers", include_buffers):
            stack.enter_context(registration.register_module_buffer_registration_hook(move))
            stack.enter_context(torch.device(target))
        yield
