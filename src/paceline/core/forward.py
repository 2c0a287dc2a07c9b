"""Stand-ins for a module's `forward`.

A wrapper module would change the parameters' names, and a closure can be neither pickled nor copied with its module.
So a stand-in is an object among the module's own attributes, where it hides the `forward` of the class.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar, Self

import torch
from torch.nn import Linear, Module, Parameter

from paceline.core import pickling


class ForwardStandIn:
    """Calls the `forward` of a module's class. Subclasses override `__call__`, and list what they add in `FIELDS`."""

    FIELDS: ClassVar[tuple[str, ...]] = ("module",)
    """The attributes in a pickle, beside any that other libraries have added."""

    def __init__(self, module: Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What this stands in for. `inspect.signature` follows it, so callers see the real parameters."""
        return _class_forward(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self.FIELDS)

    def __setstate__(self, state: Any) -> None:
        pickling.unpack(self, state, self.FIELDS)

    @classmethod
    def of(cls, module: Module) -> Self | None:
        """The module's outermost stand-in, if it is of this class."""
        forward = vars(module).get("forward")
        return forward if isinstance(forward, cls) else None

    def install(self) -> None:
        """Become the module's `forward`."""
        self.module.forward = self


class ForwardWrapper(ForwardStandIn):
    """A stand-in around whatever the module's `forward` was when it was made, which may be another stand-in."""

    FIELDS: ClassVar[tuple[str, ...]] = ("module", "replaced")

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        # `torch.compile` cannot follow `super()` to a property.
        return _class_forward(self.module) if self.replaced is None else self.replaced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Not through `__wrapped__`, which binds a method for each call.
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)

    def uninstall(self) -> None:
        """Give the module back the `forward` that it had. This must be its outermost stand-in."""
        del self.module.forward
        if self.replaced is not None:
            self.module.forward = self.replaced


def is_plain_linear(layer: Module) -> bool:
    """Whether another layer can take its place. No subclass, stand-in or hook that computes its weight is lost then."""
    return type(layer) is Linear and "forward" not in vars(layer) and isinstance(layer.weight, Parameter)


def _class_forward(module: Module) -> Callable[..., Any]:
    forward = type(module).forward
    if torch.compiler.is_compiling() and isinstance(forward, FunctionType):  # torch 2.9 cannot trace `__get__`.
        return functools.partial(forward, module)
    bound: Callable[..., Any] = forward.__get__(module)
    return bound
