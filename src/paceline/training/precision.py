"""Mixed precision around a model's forward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from paceline.config.options import AutocastKwargs
from paceline.core import nested

DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True, slots=True)
class Precision:
    mode: str
    options: AutocastKwargs

    def autocast(self, device: torch.device, options: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        dtype = DTYPES[self.mode]
        options = options or self.options
        if dtype is None:
            return nullcontext()
        return torch.autocast(device.type, dtype, options.enabled, options.cache_enabled)


class AutocastForward:
    """Stands in for one module's `forward`. Unlike a closure, it is pickled and copied along with the module."""

    def __init__(self, module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
        self.module, self.precision, self.runtime = module, precision, runtime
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
    """Widen the fp16 and bf16 tensors in a nested value."""
    return nested.map_tensors(lambda it: it.float() if it.dtype in (torch.float16, torch.bfloat16) else it, tensor)


def applied(module: torch.nn.Module) -> Precision | None:
    forward = vars(module).get("forward")
    return forward.precision if isinstance(forward, AutocastForward) else None


def apply(module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
    remove(module)
    if precision.mode != "no":
        module.forward = AutocastForward(module, precision, runtime)


def remove(module: torch.nn.Module) -> None:
    forward = vars(module).get("forward")
    if isinstance(forward, AutocastForward):
        del module.forward
        if forward.replaced is not None:
            module.forward = forward.replaced
