"""Hooks around a module's `forward`. They are objects, not closures, so that a hooked model can be copied."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module

from paceline.bigmodel.tensors import CPU, Device, normalize_device
from paceline.bigmodel.ties import find_tied_parameters, retie_parameters
from paceline.core import checks, nested
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

LOANS: ContextVar[list[Callable[[], None]] | None] = ContextVar("loans", default=None)
"""Inside a hooked `forward`: how to give back the weights that it has read from other modules."""


class ModelHook:
    """Callbacks around a module's `forward`, which runs under `torch.no_grad()` if `no_grad` is set."""

    no_grad = False
    _shortcut: Any = None
    """The `Shortcut` of the block that this module is."""
    _within: Any = None
    """The `Shortcut` that does this hook's work while it is open."""

    def init_hook(self, module: Module) -> Module:
        """Called when the hook is added."""
        return module

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        """Return the arguments for `forward`."""
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        """Return the call's result."""
        return output

    def detach_hook(self, module: Module) -> Module:
        """Called when the hook is removed."""
        return module

    def _abandon(self, module: Module) -> None:
        """Called instead of `post_forward` when `forward` has raised."""


class SequentialHook(ModelHook):
    """Several hooks, each called in turn."""

    def __init__(self, *hooks: ModelHook) -> None:
        self.hooks = hooks
        self.no_grad = any(hook.no_grad for hook in hooks)

    def init_hook(self, module: Module) -> Module:
        for hook in self.hooks:
            module = hook.init_hook(module)
        return module

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        for at, hook in enumerate(self.hooks):
            try:
                args, kwargs = hook.pre_forward(module, *args, **kwargs)
            except BaseException:
                SequentialHook(*self.hooks[:at])._abandon(module)
                raise
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        for hook in self.hooks:
            output = hook.post_forward(module, output)
        return output

    def detach_hook(self, module: Module) -> Module:
        for hook in self.hooks:
            module = hook.detach_hook(module)
        return module

    def _abandon(self, module: Module) -> None:
        for hook in self.hooks:
            hook._abandon(module)


class HookedForward:
    """Stands in for `forward`. Other libraries read and assign `_hf_hook` and `_old_forward`, so it keeps neither."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.__name__ = "forward"

    @property
    def __wrapped__(self) -> Any:
        """The real forward. `inspect.signature` follows this."""
        return vars(self.module)["_old_forward"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = self.module.__dict__
        hook, forward = attributes.get("_hf_hook"), attributes["_old_forward"]
        if hook is None or (hook._within is not None and hook._within.users):
            return forward(*args, **kwargs)
        if (shortcut := hook._shortcut) is None or not shortcut.open():
            return self._call(hook, forward, args, kwargs)
        try:
            return self._call(hook, forward, args, kwargs)
        finally:
            shortcut.close()

    def _call(self, hook: ModelHook, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        loans: list[Callable[[], None]] = []
        outer = LOANS.set(loans)
        try:
            if hook.no_grad:
                with torch.no_grad():
                    output = forward(*args, **kwargs)
            else:
                output = forward(*args, **kwargs)
        except BaseException:
            hook._abandon(module)
            raise
        finally:
            LOANS.reset(outer)
            for give_back in loans:
                give_back()
        return hook.post_forward(module, output)


class _ClassForward:
    """A bound `forward` whose function has another name, by which pickle would look for it in vain."""

    def __init__(self, module: Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class MoveGuard:
    """Stands in for `to` or `cuda` of a dispatched model, which a move would break."""

    def __init__(self, module: Module, method: str) -> None:
        self.module, self.method = module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [it for it in (*args[:1], kwargs.get("device")) if not isinstance(it, torch.dtype | None)]
        if given or self.method != "to":
            if any(parameter.is_meta for parameter in self.module.parameters()):
                raise _PinnedError(
                    f"This model has offloaded weights, so {self.method}() cannot move it. Leave the call out: "
                    "its hooks move the weights and the inputs."
                )
            warn(
                "This model is dispatched, and its hooks still send the inputs where its device map says.",
                ConfigurationWarning,
            )
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)


class _PinnedError(ConfigurationError, RuntimeError):
    pass


def hooks_of(module: Module) -> list[ModelHook]:
    """A module's own hooks. A wrapper that forwards attributes does not get those of what it wraps."""

    def flat(hook: ModelHook | None) -> list[ModelHook]:
        if isinstance(hook, SequentialHook):
            return [it for inner in hook.hooks for it in flat(inner)]
        return [] if hook is None else [hook]

    return flat(vars(module).get("_hf_hook"))


def _is_hooked(module: Module) -> bool:
    """Whether calls reach a `HookedForward`, perhaps through other wrappers."""
    found = inspect.unwrap(module.forward, stop=lambda it: isinstance(it, HookedForward))
    return isinstance(found, HookedForward) and found.module is module


def install(module: Module, *hooks: ModelHook) -> None:
    """Give a module these hooks in place of any others, without calling them."""
    if not _is_hooked(module):
        if "_hf_hook" not in vars(module):
            is_renamed = "forward" not in vars(module) and getattr(module.forward, "__name__", "") != "forward"
            vars(module)["_old_forward"] = _ClassForward(module) if is_renamed else module.forward
        module.forward = HookedForward(module)
    vars(module)["_hf_hook"] = hooks[0] if len(hooks) == 1 else SequentialHook(*hooks)


def uninstall(module: Module) -> None:
    """Take a module's hooks away, without calling them."""
    attributes = vars(module)
    for name in [name for name, value in attributes.items() if isinstance(value, MoveGuard)]:
        del attributes[name]
    if attributes.pop("_hf_hook", None) is None:
        return
    # Under a later wrapper, such as mixed precision, it has to stay. It then passes calls through.
    if isinstance(module.forward, HookedForward) or not _is_hooked(module):
        del attributes["forward"]
        forward = attributes.pop("_old_forward")
        if forward != module.forward and not isinstance(forward, _ClassForward):
            module.forward = forward


def add_hook_to_module(module: Module, hook: ModelHook, append: bool = False) -> Module:
    """Run `hook` around the module's `forward`: after its present hook with `append`, or else instead of it."""
    present = vars(checks.instance("module", module, Module)).get("_hf_hook")
    module = checks.instance("hook", hook, ModelHook).init_hook(module)
    install(module, *([present] if append and present else []), hook)
    return module


def remove_hook_from_module(module: Module, recurse: bool = False) -> Module:
    """Undo `add_hook_to_module`. Offloaded weights return to where they were before."""
    ties = find_tied_parameters(module) if recurse else []
    for it in list(module.modules()) if recurse else [module]:
        if (hook := vars(it).get("_hf_hook")) is not None:
            hook.detach_hook(it)
        uninstall(it)
    retie_parameters(module, ties)
    return module


def remove_hook_from_submodules(module: Module) -> None:
    """Remove the hooks of a module and of everything in it."""
    remove_hook_from_module(module, recurse=True)


def send(value: Any, device: torch.device, skip_keys: Any = None) -> Any:
    """`send_to_device`, but a container in which nothing moves stays itself: the callee may be meant to change it."""
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is tuple:
        return tuple([send(item, device, skip_keys) for item in value])
    for leaf in nested.leaves(value):
        if leaf.device != device if isinstance(leaf, torch.Tensor) else hasattr(leaf, "to"):
            return nested.send_to_device(value, device, skip_keys=skip_keys)
    return value


def send_inputs(args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, skip_keys: Any = None) -> Inputs:
    if device == CPU and not _has_accelerator():
        return args, kwargs
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or ()
    moved = {key: value if key in skipped else send(value, device, skip_keys) for key, value in kwargs.items()}
    return send(args, device), moved


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


class CpuOffload(ModelHook):
    """Keeps a whole model on the CPU until it is called, and then on its device until `init_hook` is called."""

    def __init__(
        self, execution_device: Device | None = None, prev_module_hook: "UserCpuOffloadHook | None" = None
    ) -> None:
        if execution_device is None:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            execution_device = CPU if accelerator is None else torch.accelerator.current_device_index()
        self.execution_device, self.prev_module_hook = execution_device, prev_module_hook

    def init_hook(self, module: Module) -> Module:
        return module.to(CPU)

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        device = normalize_device(self.execution_device)
        if (previous := self.prev_module_hook) is not None:
            was_away = any(not parameter.is_cpu for parameter in previous.model.parameters())
            previous.offload()
            if was_away and device.type not in ("cpu", "meta"):
                torch.get_device_module(device).empty_cache()
        module.to(device)
        return send_inputs(args, kwargs, device)


class UserCpuOffloadHook:
    """What `cpu_offload_with_hook` returns beside the model."""

    def __init__(self, model: Module, hook: ModelHook) -> None:
        self.model, self.hook = model, hook

    def offload(self) -> None:
        """Move the model back to the CPU."""
        self.hook.init_hook(self.model)

    def remove(self) -> None:
        """Take the hook off the model."""
        remove_hook_from_module(self.model)
