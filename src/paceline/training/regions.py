"""Regional compilation: each block that a model repeats is compiled by itself, and all of them share that work.

The blocks keep their place and their names. Their hooks, such as FSDP's, stay outside what is compiled.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from paceline.core import pickling, torch_private
from paceline.core.forward import ForwardWrapper
from paceline.training import repeated


class CompiledForward(ForwardWrapper):
    """Runs a module's `forward` under `torch.compile`. A copy compiles again."""

    FIELDS = (*ForwardWrapper.FIELDS, "options")

    _compiled: Callable[..., Any] | None = None

    def __init__(self, module: Module, options: dict[str, Any]) -> None:
        super().__init__(module)
        self.options = options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(self.__wrapped__, **self.options)
        return self._compiled(*args, **kwargs)

    def install(self) -> None:
        """Go inside the other stand-ins. Not every compiler would keep the draws of a pass that is computed again."""
        outer = _stand_ins(self.module)
        if outer:
            self.replaced = outer[-1].replaced
            outer[-1].replaced = self
        else:
            super().install()

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self.FIELDS, own=["_compiled"])


def compile_blocks(model: Module, options: dict[str, Any]) -> bool:
    """Change the blocks in place, unless they are compiled already. Returns whether the model has any."""
    blocks = repeated.blocks(model)
    if "recompile_limit" in inspect.signature(torch.compile).parameters:
        # Blocks that differ share no graph, as those that find their place in a key-value cache by their number.
        options = {"recompile_limit": torch_private.recompile_limit() * len(blocks)} | options
    for block in blocks:
        if not is_compiled(block):
            CompiledForward(block, options).install()
    return bool(blocks)


def compile_regions(module: Module, **compile_kwargs: Any) -> Module:
    """Compile each block that a model repeats, in place.

    Args:
        module: The model.
        **compile_kwargs: For `torch.compile`.

    Returns:
        The model or, if it repeats no block, the model compiled as a whole.
    """
    whole: Any = module if compile_blocks(module, compile_kwargs) else torch.compile(module, **compile_kwargs)
    assert isinstance(whole, Module)
    return whole


def is_compiled(block: Module) -> bool:
    """Whether a `CompiledForward` is among the stand-ins for its `forward`."""
    return any(isinstance(stand_in, CompiledForward) for stand_in in _stand_ins(block))


def _stand_ins(module: Module) -> list[ForwardWrapper]:
    """From the outside in."""
    found = []
    forward = vars(module).get("forward")
    while isinstance(forward, ForwardWrapper):
        found.append(forward)
        forward = forward.replaced
    return found
