"""The wrappers around a user's module, which are DDP and `torch.compile`: adding, looking through and removing them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from paceline.config.options import TorchDynamoPlugin
from paceline.core import torch_private
from paceline.training import precision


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


def ddp_of(model: Any) -> DistributedDataParallel | None:
    """The DDP among a model's wrappers, if it has one."""
    wrappers = layers(model) if isinstance(model, Module) else []
    return next((layer for layer in wrappers if isinstance(layer, DistributedDataParallel)), None)


def compiled(model: Module, dynamo: TorchDynamoPlugin) -> Module:
    """The model under `torch.compile`, if the settings ask for that and it is not compiled yet."""
    if dynamo.backend in (None, "no") or _compiler_of(model) is not None:
        return model
    wrapper = torch.compile(
        model,
        backend=dynamo.backend,
        fullgraph=bool(dynamo.fullgraph),
        mode=dynamo.mode,
        dynamic=dynamo.dynamic,
        options=dynamo.options,
        disable=dynamo.disable,
    )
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
    try:
        yield
    finally:
        wrapper.require_backward_grad_sync, wrapper.require_forward_param_sync = before


def persistent_buffers(model: Module) -> dict[str, torch.Tensor]:
    """The buffers that are in the model's state dict."""
    buffers = dict(model.named_buffers())
    saved = model.state_dict(keep_vars=True) if buffers else {}
    return {name: buffer for name, buffer in buffers.items() if name in saved}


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
