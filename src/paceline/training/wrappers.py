"""Preparing and unwrapping models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from paceline.config.options import DistributedDataParallelKwargs, TorchDynamoPlugin
from paceline.core import dtensor, torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.distributed.process import Runtime
from paceline.training import precision
from paceline.training.precision import Precision
from paceline.training.strategies.ddp import Replicated
from paceline.training.strategies.fsdp import Sharding


@dataclass(frozen=True, slots=True)
class ModelSettings:
    precision: Precision
    ddp: DistributedDataParallelKwargs | None
    """None where something else keeps the ranks' models equal."""
    dynamo: TorchDynamoPlugin


def layers(model: Module) -> list[Module]:
    """A model's wrappers from the outside in, and last the user's module."""
    found = [model]
    while True:
        outer = found[-1]
        inner = (
            outer.module
            if isinstance(outer, DistributedDataParallel | DataParallel)
            else torch_private.compiled_original(outer)
        )
        if inner is None:
            return found
        found.append(inner)


def bare(model: Module) -> Module:
    return layers(model)[-1]


def replicated(model: Any) -> DistributedDataParallel | None:
    wrappers = layers(model) if isinstance(model, Module) else []
    return next((layer for layer in wrappers if isinstance(layer, DistributedDataParallel)), None)


@contextmanager
def unsynced(models: Sequence[Any]) -> Iterator[None]:
    """Backward passes through these models keep their gradients on this rank."""
    with ExitStack() as stack:
        for model in models:
            if (wrapper := replicated(model)) is not None:
                stack.enter_context(wrapper.no_sync())
        yield


@contextmanager
def synced(model: Module) -> Iterator[None]:
    if (wrapper := replicated(model)) is None:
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
    buffers = dict(model.named_buffers())
    saved = model.state_dict(keep_vars=True) if buffers else {}
    return {name: buffer for name, buffer in buffers.items() if name in saved}


def prepare(
    model: Module, runtime: Runtime, settings: ModelSettings, place: bool, evaluation_mode: bool, sharding: Sharding
) -> Module:
    module = bare(model)
    if settings.ddp is None and any(map(dtensor.is_sharded, module.parameters())):
        raise ConfigurationError("reproducible=True cannot train a sharded model. Prepare a whole one.")
    is_sharded = not replicated(model) and sharding.prepare(module, settings.precision.mode, evaluation_mode)
    if place and not is_sharded and not hasattr(module, "hf_device_map"):
        model.to(runtime.device)
    if (before := precision.applied(module)) not in (None, settings.precision):
        warn(
            f"This model was prepared with mixed_precision={before.mode!r}, and now uses {settings.precision.mode!r}.",
            TrainingWarning,
        )
    precision.apply(module, settings.precision, runtime)
    # Inside DDP, not around it: there torch compiles nothing of a model that is made of its own modules only.
    dynamo = settings.dynamo
    if dynamo.backend not in (None, "no") and not any(
        torch_private.compiled_original(it) is not None for it in layers(model)
    ):
        options = {"mode": dynamo.mode, "dynamic": dynamo.dynamic, "options": dynamo.options, "disable": dynamo.disable}
        model = cast(Module, torch.compile(model, backend=dynamo.backend, fullgraph=bool(dynamo.fullgraph), **options))
    trains = not evaluation_mode and any(parameter.requires_grad for parameter in model.parameters())
    if runtime.size > 1 and settings.ddp and trains and replicated(model) is None and not is_sharded:
        model = Replicated(model, runtime, settings.ddp, sync=True)
    return model


def extract_model_from_parallel(
    model: Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True, recursive: bool = False
) -> Module:
    """The model without DDP. `keep_fp32_wrapper=False` takes mixed precision off the model itself."""
    if not isinstance(model, Module):
        return model
    *wrappers, module = layers(model)
    if recursive:
        for name, child in module.named_children():
            setattr(module, name, extract_model_from_parallel(child, keep_fp32_wrapper, keep_torch_compile, True))
    if not keep_fp32_wrapper:
        precision.remove(module)
    compiled = next((it for it in wrappers if torch_private.compiled_original(it) is not None), None)
    if compiled is None or not keep_torch_compile:
        return module
    return compiled if compiled is wrappers[-1] else torch_private.compiled_like(compiled, module)
