"""Mixed precision around a model's forward pass."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from paceline.config.options import AutocastKwargs
from paceline.core import nested, pickling
from paceline.core.forward import ForwardWrapper

DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""The type of autocast. Under fp8 that is for all but the layers that `fp8.convert` has replaced."""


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


class AutocastForward(ForwardWrapper):
    """Runs a module's `forward` under autocast, and widens its output."""

    FIELDS = (*ForwardWrapper.FIELDS, "precision", "runtime")

    def __init__(self, module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
        super().__init__(module)
        self.precision = precision
        self.runtime = runtime

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.precision.autocast(self.runtime.device):
            output = super().__call__(*args, **kwargs)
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
    forward = AutocastForward.of(module)
    return None if forward is None else forward.precision


def apply(module: torch.nn.Module, precision: Precision, runtime: Any) -> None:
    """Run the module's forward pass in this precision, on the runtime's device."""
    remove(module)
    if precision.mode != "no":
        AutocastForward(module, precision, runtime).install()


def remove(module: torch.nn.Module) -> None:
    """Undo `apply`."""
    if forward := AutocastForward.of(module):
        forward.uninstall()
