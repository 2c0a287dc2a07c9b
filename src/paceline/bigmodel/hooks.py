"""Hooks around a module's `forward`. They are objects, not closures, so that a hooked model can be copied.

A hooked module has three attributes of its own: the hook in `_hf_hook`, the real forward in `_old_forward`, and a
`HookedForward` in `forward`. A call goes through these steps:

1. If the module is a block with a fast path, that is opened. Calls to the modules that it serves skip steps 2 to 4.
2. The hook's `pre_forward` runs.
3. The real forward runs. Weights that it borrows from other modules are given back when it ends.
4. The hook's `post_forward` runs, or `_abandon` if step 3 has raised.

So each `pre_forward` that returns is matched by one `post_forward` or one `_abandon`.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn import Module

from paceline.bigmodel.tensors import CPU, Device, normalize_device
from paceline.bigmodel.ties import find_tied_parameters, retie_parameters
from paceline.core import checks, nested, pickling
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.core.forward import ForwardStandIn
from paceline.core.pickling import pickled_with_added

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
SkipKeys = str | Iterable[str] | None

BORROWED: ContextVar[list[Callable[[], None]] | None] = ContextVar("borrowed", default=None)
"""Inside a hooked `forward`: how to give back the weights that it has read from other modules."""


class ModelHook:
    """Callbacks around a module's `forward`. Subclass it, and pass an instance to `add_hook_to_module`.

    Attributes:
        no_grad: Whether `forward` runs under `torch.no_grad()`.
    """

    no_grad = False
    _fast_path: Any = None
    """The `CpuFastPath` of the block that this module is."""
    _served_by: Any = None
    """The `CpuFastPath` that does this hook's work while it is open."""

    def init_hook(self, module: Module) -> Module:
        """Run when the hook is added.

        Args:
            module: The module that gets the hook.

        Returns:
            The module to hook, which is usually the same one.
        """
        return module

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        """Run before each `forward`.

        Args:
            module: The module that is called.
            *args: The call's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The positional and the keyword arguments for `forward`.
        """
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        """Run after each `forward` that has not raised.

        Args:
            module: The module that is called.
            output: What `forward` has returned.

        Returns:
            The call's result.
        """
        return output

    def detach_hook(self, module: Module) -> Module:
        """Run when the hook is removed.

        Args:
            module: The module that loses the hook.

        Returns:
            The module.
        """
        return module

    def _abandon(self, module: Module) -> None:
        """Run instead of `post_forward` when `forward` has raised."""


@pickled_with_added("hooks", "no_grad")
class SequentialHook(ModelHook):
    """Several hooks as one. `forward` runs without gradients if any of them has `no_grad`.

    Args:
        *hooks: The hooks, which are called in this order both before and after `forward`.
    """

    def __init__(self, *hooks: ModelHook) -> None:
        self.hooks = hooks
        self.no_grad = any(hook.no_grad for hook in hooks)

    def init_hook(self, module: Module) -> Module:
        for hook in self.hooks:
            module = hook.init_hook(module)
        return module

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        for position, hook in enumerate(self.hooks):
            try:
                args, kwargs = hook.pre_forward(module, *args, **kwargs)
            except BaseException:
                for earlier in self.hooks[:position]:
                    earlier._abandon(module)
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


class HookedForward(ForwardStandIn):
    """Runs a module's hook. Other libraries read and assign `_hf_hook` and `_old_forward`, so it keeps neither."""

    FIELDS = ("module", "__name__")

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.__name__ = "forward"

    @property
    def __wrapped__(self) -> Any:
        return vars(self.module)["_old_forward"]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = self.module.__dict__
        hook = attributes.get("_hf_hook")
        forward = attributes["_old_forward"]
        if hook is None or (hook._served_by is not None and hook._served_by.users):
            return forward(*args, **kwargs)
        fast_path = hook._fast_path
        if fast_path is None or not fast_path.open():
            return self._call(hook, forward, args, kwargs)
        try:
            return self._call(hook, forward, args, kwargs)
        finally:
            fast_path.close()

    def _call(self, hook: ModelHook, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module
        args, kwargs = hook.pre_forward(module, *args, **kwargs)
        borrowed: list[Callable[[], None]] = []
        outer = BORROWED.set(borrowed)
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
            BORROWED.reset(outer)
            for give_back in borrowed:
                give_back()
        return hook.post_forward(module, output)


class _ClassForward(ForwardStandIn):
    """For a bound `forward` whose function has another name, by which pickle would look for it in vain."""


@pickling.pickled("module", "method")
class MoveGuard:
    """Stands in for `to` or `cuda` of a dispatched model, which a move would break."""

    def __init__(self, module: Module, method: str) -> None:
        self.module = module
        self.method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        targets = (*args[:1], kwargs.get("device"))
        only_casts = self.method == "to" and all(isinstance(target, torch.dtype | None) for target in targets)
        if not only_casts:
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
    """Scripts that were written for Accelerate catch a `RuntimeError` here."""


def hooks_of(module: Module) -> list[ModelHook]:
    """A module's own hooks. A wrapper that forwards attributes does not get those of what it wraps."""
    return _flattened(vars(module).get("_hf_hook"))


def _flattened(hook: ModelHook | None) -> list[ModelHook]:
    if isinstance(hook, SequentialHook):
        return [single for inner in hook.hooks for single in _flattened(inner)]
    return [] if hook is None else [hook]


def _is_hooked(module: Module) -> bool:
    """Whether calls reach a `HookedForward`, perhaps through other wrappers."""
    found = inspect.unwrap(module.forward, stop=lambda forward: isinstance(forward, HookedForward))
    return isinstance(found, HookedForward) and found.module is module


def install(module: Module, *hooks: ModelHook) -> None:
    """Give a module these hooks in place of any others, without calling them."""
    attributes = vars(module)
    if not _is_hooked(module):
        if "_hf_hook" not in attributes:
            is_renamed = "forward" not in attributes and getattr(module.forward, "__name__", "") != "forward"
            attributes["_old_forward"] = _ClassForward(module) if is_renamed else module.forward
        HookedForward(module).install()
    attributes["_hf_hook"] = hooks[0] if len(hooks) == 1 else SequentialHook(*hooks)


def uninstall(module: Module) -> None:
    """Take a module's hooks away, without calling them."""
    attributes = vars(module)
    guarded_methods = [name for name, value in attributes.items() if isinstance(value, MoveGuard)]
    for name in guarded_methods:
        del attributes[name]
    if attributes.pop("_hf_hook", None) is None:
        return
    # Under a later wrapper, such as mixed precision, the `HookedForward` has to stay. It then passes calls through.
    if HookedForward.of(module) or not _is_hooked(module):
        del attributes["forward"]
        forward = attributes.pop("_old_forward")
        if forward != module.forward and not isinstance(forward, _ClassForward):
            module.forward = forward


def add_hook_to_module(module: Module, hook: ModelHook, append: bool = False) -> Module:
    """Run a hook around a module's `forward`.

    No other rank takes part.

    Args:
        module: The module, which is changed in place.
        hook: The hook. Its `init_hook` is called now.
        append: Run it after the module's present hook. Otherwise it replaces that one, without calling its
            `detach_hook`.

    Returns:
        What `init_hook` has returned, which is usually `module`.

    Raises:
        ConfigurationError: `module` is no `Module`, or `hook` no `ModelHook`.
    """
    checks.instance("module", module, Module)
    checks.instance("hook", hook, ModelHook)
    present = vars(module).get("_hf_hook")
    module = hook.init_hook(module)
    if append and present:
        install(module, present, hook)
    else:
        install(module, hook)
    return module


def remove_hook_from_module(module: Module, recurse: bool = False) -> Module:
    """Undo `add_hook_to_module`. Offloaded weights return to the devices that they were on before.

    No other rank takes part.

    Args:
        module: The module, which is changed in place. It need not have a hook.
        recurse: Also remove the hooks of the modules inside it. Tied parameters then stay tied.

    Returns:
        `module`.
    """
    ties = find_tied_parameters(module) if recurse else []
    for member in list(module.modules()) if recurse else [module]:
        if (hook := vars(member).get("_hf_hook")) is not None:
            hook.detach_hook(member)
        uninstall(member)
    retie_parameters(module, ties)
    return module


def remove_hook_from_submodules(module: Module) -> None:
    """Remove the hooks of a module and of everything in it.

    No other rank takes part.

    Args:
        module: The module, which is changed in place.
    """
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
        may_move = leaf.device != device if isinstance(leaf, torch.Tensor) else hasattr(leaf, "to")
        if may_move:
            return nested.send_to_device(value, device, skip_keys=skip_keys)
    return value


def send_inputs(
    args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device, skip_keys: SkipKeys = None
) -> Inputs:
    """A call's arguments on `device`, except the keyword arguments and the entries in them that `skip_keys` names."""
    if device == CPU and not _has_accelerator():
        return args, kwargs
    skipped = [skip_keys] if isinstance(skip_keys, str) else skip_keys or ()
    moved = {key: value if key in skipped else send(value, device, skip_keys) for key, value in kwargs.items()}
    return send(args, device), moved


@functools.cache
def _has_accelerator() -> bool:
    return torch.accelerator.is_available()


@pickled_with_added("execution_device", "prev_module_hook")
class CpuOffload(ModelHook):
    """Keeps a whole model on the CPU until it is called, and then on its device until `init_hook` is called.

    Args:
        execution_device: Where the model runs. By default the current GPU, or the CPU if there is none.
        prev_module_hook: The handle of another model, which is offloaded before each call of this one.
    """

    def __init__(
        self, execution_device: Device | None = None, prev_module_hook: "UserCpuOffloadHook | None" = None
    ) -> None:
        if execution_device is None:
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            execution_device = CPU if accelerator is None else torch.accelerator.current_device_index()
        self.execution_device = execution_device
        self.prev_module_hook = prev_module_hook

    def init_hook(self, module: Module) -> Module:
        return module.to(CPU)

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        device = normalize_device(self.execution_device)
        if (previous := self.prev_module_hook) is not None:
            frees_memory = any(not parameter.is_cpu for parameter in previous.model.parameters())
            previous.offload()
            if frees_memory and device.type not in ("cpu", "meta"):
                torch.get_device_module(device).empty_cache()
        module.to(device)
        return send_inputs(args, kwargs, device)


@pickled_with_added("model", "hook")
class UserCpuOffloadHook:
    """The handle that `cpu_offload_with_hook` returns beside the model.

    Args:
        model: The hooked model.
        hook: Its `CpuOffload`.
    """

    def __init__(self, model: Module, hook: ModelHook) -> None:
        self.model = model
        self.hook = hook

    def offload(self) -> None:
        """Move the model back to the CPU."""
        self.hook.init_hook(self.model)

    def remove(self) -> None:
        """Take the hook off the model."""
        remove_hook_from_module(self.model)


@pickled_with_added("storage_dtype", "compute_dtype", "non_blocking")
class LayerwiseCastingHook(ModelHook):
    """Keeps a module's weights in a small dtype, and widens them for each call.

    Args:
        storage_dtype: Their dtype between calls.
        compute_dtype: Their dtype during a call.
        non_blocking: Passed to `Module.to`.
    """

    def __init__(self, storage_dtype: torch.dtype, compute_dtype: torch.dtype, non_blocking: bool) -> None:
        self.storage_dtype = storage_dtype
        self.compute_dtype = compute_dtype
        self.non_blocking = non_blocking

    def init_hook(self, module: Module) -> Module:
        return module.to(dtype=self.storage_dtype, non_blocking=self.non_blocking)

    def pre_forward(self, module: Module, /, *args: Any, **kwargs: Any) -> Inputs:
        module.to(dtype=self.compute_dtype, non_blocking=self.non_blocking)
        return args, kwargs

    def post_forward(self, module: Module, output: Any) -> Any:
        self.init_hook(module)
        return output

    def _abandon(self, module: Module) -> None:
        self.init_hook(module)
