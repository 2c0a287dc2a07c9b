"""The wrappers around a user's module, which are DDP and `torch.compile`: adding, looking through and removing them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from paceline.config.options import TorchDynamoPlugin
from paceline.core import nested, ties, torch_private
from paceline.training import precision, regions

_ADDED_MARK = "_paceline_added_this"
_HOOKED_MARK = "_paceline_takes_plain_names"


def layers(model: Module) -> list[Module]:
    """A model's wrappers from the outside in, and last the user's module."""
    found = [model]
    while True:
        outer = found[-1]
        is_parallel = isinstance(outer, DistributedDataParallel | DataParallel)
        inner = cast(Module, outer.module) if is_parallel else torch_private.compiled_original(outer)
        if inner is None:
            return found
        found.append(inner)


def bare(model: Module) -> Module:
    """The user's module."""
    return layers(model)[-1]


def as_given(model: Module) -> Module:
    """A prepared model as the script passed it to `prepare`: with its own wrappers, and none of Paceline's."""
    return next(layer for layer in layers(model) if _ADDED_MARK not in vars(layer))


def mark_as_added(wrapper: Module) -> None:
    """Record that Paceline made this wrapper, and not the script."""
    vars(wrapper)[_ADDED_MARK] = True


def plain_name(name: str) -> str:
    """A parameter's or buffer's name as it would be if no block were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def accept_plain_names(module: Module) -> None:
    """Let a model that has compiled blocks load a state in which the names are plain."""
    has_blocks = any(torch_private.compiled_original(part) is not None for part in module.modules())
    if has_blocks and _HOOKED_MARK not in vars(module):
        vars(module)[_HOOKED_MARK] = True
        module.register_load_state_dict_pre_hook(_use_own_names)


def _use_own_names(module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in module.state_dict():
        if prefix + name not in state and prefix + plain_name(name) in state:
            state[prefix + name] = state.pop(prefix + plain_name(name))


def ddp_of(model: Any) -> DistributedDataParallel | None:
    """The DDP among a model's wrappers, if it has one."""
    wrappers = layers(model) if isinstance(model, Module) else []
    return next((layer for layer in wrappers if isinstance(layer, DistributedDataParallel)), None)


def compiled(model: Module, dynamo: TorchDynamoPlugin) -> Module:
    """The model under `torch.compile`, if the settings ask for that and it is not compiled yet.

    Regional compilation leaves it without a wrapper, unless it repeats no block.
    """
    if dynamo.backend in (None, "no") or _compiler_of(model) is not None:
        return model
    options = {name: getattr(dynamo, name) for name in ("backend", "mode", "dynamic", "options", "disable")}
    options["fullgraph"] = bool(dynamo.fullgraph)
    if dynamo.use_regional_compilation and regions.compile_blocks(bare(model), options):
        return model
    wrapper = torch.compile(model, **options)
    if wrapper is not model:
        mark_as_added(cast(Module, wrapper))
    return cast(Module, wrapper)


@contextmanager
def unsynced(models: Sequence[Any]) -> Iterator[None]:
    """Backward passes through these models keep their gradients on this rank."""
    with ExitStack() as stack:
        for model in models:
            if (wrapper := ddp_of(model)) is not None:
                stack.enter_context(wrapper.no_sync())
        yield


@contextmanager
def synced(model: Module) -> Iterator[None]:
    """A backward pass inside averages the gradients, although its forward pass was `unsynced`."""
    if (wrapper := ddp_of(model)) is None:
        yield
        return
    before = wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = True
    wrapper.reducer.prepare_for_backward([])
    vars(wrapper).update(has_run=True, has_run_synced=True)
    try:
        yield
    finally:
        wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = before


def persistent_buffers(model: Module) -> dict[str, torch.Tensor]:
    """The buffers that are in the model's state dict."""
    buffers = dict(model.named_buffers()) if torch_private.has_buffers(model) else {}
    saved = model.state_dict() if buffers else {}
    # A `state_dict` of the model's own may give them other names.
    in_memory = {ties.identity(tensor) for tensor in nested.tensors(saved) if not is_lazy(tensor)}
    return {name: one for name, one in buffers.items() if name in saved or ties.identity(one) in in_memory}


def extract_model_from_parallel(
    model: Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> Module:
    """Take DDP or `DataParallel` off a model. It needs no other rank.

    Args:
        model: A model, prepared or not. Anything else is returned as it is.
        keep_fp32_wrapper: If false, mixed precision is taken off the module itself, and so off the prepared model too.
        keep_torch_compile: If false, the result is the module that was compiled.
        recursive: Also replace each submodule with what this function gives for it.

    Returns:
        The module, which shares its parameters with `model`. A sharded one stays sharded.
    """
    if not isinstance(model, Module):
        return model
    *wrappers, module = layers(model)
    if recursive:
        for name, child in module.named_children():
            setattr(module, name, extract_model_from_parallel(child, keep_fp32_wrapper, keep_torch_compile, True))
    if not keep_fp32_wrapper:
        precision.remove(module)
    compiler = _compiler_of(model)
    if compiler is None or not keep_torch_compile:
        return module
    return compiler if compiler is wrappers[-1] else torch_private.compiled_like(compiler, module)


def _compiler_of(model: Module) -> Module | None:
    return next((layer for layer in layers(model) if torch_private.compiled_original(layer) is not None), None)
