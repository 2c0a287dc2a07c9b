"""Mixed precision around a model's forward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from paceline.config.options import AutocastKwargs
from paceline.core import nested, pickling

DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@pickling.pickled("mode", "options")
@dataclass(frozen=True, slots=True)
class Precision:
    """An accelerator's `mixed_precision`, with its options."""

    mode: str
    options: AutocastKwargs

    def autocast(self, device: torch.device, options: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        """torch's context for this precision. `options` replace the accelerator's."""
        dtype = DTYPES[self.mode]
        options = options or self.options
        if dtype is None:
            return nullcontext()
        return torch.autocast(device.type, dtype, options.enabled, options.cache_enabled)


@pickling.pickled("module", "replaced", "precision", "runtime")
class AutocastForward:
    """Stands in for one module's `forward`. Unlike a closure, it is pickled and copied along with the module."""

    def __init__(self, module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
        self.module = module
        self.precision = precision
        self.runtime = runtime
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real forward. `inspect.signature` follows this."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision.autocast(self.runtime.device):
            if self.replaced is None:
                output = type(self.module).forward(self.module, *args, **kwargs)
            else:
                output = self.replaced(*args, **kwargs)
        return convert_to_fp32(output)


def convert_to_fp32(tensor: Any) -> Any:
    """Widen the fp16 and bf16 tensors in a nested value.

    Args:
        tensor: A tensor, or containers with tensors among their items.

    Returns:
        The same structure, with those tensors in fp32.
    """
    return nested.map_tensors(_widened, tensor)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def applied(module: torch.nn.Module) -> Precision | None:
    """The precision that `apply` gave this module, if any."""
    forward = vars(module).get("forward")
    return forward.precision if isinstance(forward, AutocastForward) else None


def apply(module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
    """Run the module's forward pass in this precision, on the runtime's device."""
    remove(module)
    if precision.mode != "no":
        module.forward = AutocastForward(module, precision, runtime)


def remove(module: torch.nn.Module) -> None:
    """Undo `apply`."""
    forward = vars(module).get("forward")
    if isinstance(forward, AutocastForward):
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced
