"""Accelerate's small helpers for nested tensors, precision and files."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from paceline.checkpoint import from_accelerate
from paceline.compat import state
from paceline.config.options import AutocastKwargs
from paceline.core import checks, nested, torch_private
from paceline.distributed import functions, objects
from paceline.storage import export
from paceline.training.precision import Precision, convert_to_fp32


def is_torch_tensor(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor)


def is_namedtuple(data: Any) -> bool:
    return isinstance(data, tuple) and hasattr(data, "_fields")


def honor_type(obj: Any, generator: Any) -> Any:
    return type(obj)(*generator) if is_namedtuple(obj) else type(obj)(generator)


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = is_torch_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    def apply(value: Any) -> Any:
        if isinstance(value, list | tuple | Mapping):
            return nested.map_children(apply, value)
        if test_type(value):
            return func(value, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(f"{func.__name__} takes what {test_type.__name__} accepts, not a {type(value).__name__}.")
        return value

    return apply(data)


def find_batch_size(data: Any) -> int:
    if not (first := nested.leaves(data)[:1]):
        raise ValueError(f"An empty {type(data).__name__} has no batch size.")
    if not is_torch_tensor(first[0]):
        raise TypeError(
            f"The batch size is that of the first tensor, but the first value is a {type(first[0]).__name__}."
        )
    return len(first[0])


def listify(data: Any) -> Any:
    return nested.map_tensors(torch.Tensor.tolist, data)


def slice_tensors(data: Any, tensor_slice: slice, process_index: Any = None, num_processes: Any = None) -> Any:
    return nested.map_tensors(lambda tensor: tensor[tensor_slice], data)


def concatenate(data: Any, dim: int = 0) -> Any:
    """Join batches of one structure."""
    if len(data) > 1 and len(nested.tensors(data)) != len(nested.leaves(data)):
        raise TypeError("concatenate joins tensors, nested or not, and these batches hold other values too.")
    return nested.with_tensors(data[0], [torch.cat(it, dim) for it in zip(*map(nested.tensors, data), strict=True)])


class ConvertOutputsToFp32:
    def __init__(self, model_forward: Callable[..., Any]) -> None:
        self.model_forward = model_forward
        functools.update_wrapper(self, model_forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return convert_to_fp32(self.model_forward(*args, **kwargs))


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    return ConvertOutputsToFp32(model_forward)


def get_grad_scaler(distributed_type: Any = None, **kwargs: Any) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(state.PartialState().device.type, **kwargs)


def get_mixed_precision_context_manager(
    native_amp: bool = False, autocast_kwargs: AutocastKwargs | None = None
) -> AbstractContextManager[Any]:
    if not native_amp:
        return nullcontext()
    shown = state.AcceleratorState()
    return Precision(shown.mixed_precision, autocast_kwargs or AutocastKwargs()).autocast(shown.device)


def synchronize_rng_state(rng_type: Any = None, generator: torch.Generator | None = None) -> None:
    """Give every process the main one's state of a generator."""
    runtime = state.PartialState()._runtime
    kind = checks.choice(
        "rng_type", rng_type, dict.fromkeys(("torch", "generator", "cuda", "xpu", runtime.device.type))
    )
    if kind == "generator":
        generator = checks.instance("generator", generator, torch.Generator)
        generator.set_state(objects.share(runtime, generator.get_state()))
    else:
        module = torch if kind in ("torch", "cpu") else torch.get_device_module(kind)
        module.set_rng_state(objects.share(runtime, module.get_rng_state()))


def synchronize_rng_states(rng_types: list[Any], generator: torch.Generator | None = None) -> None:
    for rng_type in rng_types:
        synchronize_rng_state(rng_type, generator)


def clear_device_cache(garbage_collection: bool = False) -> None:
    if garbage_collection:
        functions.release_memory()
    elif torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def is_compiled_module(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and torch_private.compiled_original(module) is not None


def load(f: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """`torch.load`, which also takes numpy's arrays without running code."""
    with torch.serialization.safe_globals(from_accelerate.NUMPY):
        return torch.load(f, map_location, **{"weights_only": True, **kwargs})


def recursive_getattr(obj: Any, attr: str) -> Any:
    return functools.reduce(getattr, attr.split("."), obj)


def convert_bytes(size: float) -> str:
    power = next((it for it in range(5) if size < 1024 ** (it + 1)), 5)
    return f"{round(size / 1024**power, 2) if power else size} {('bytes', 'KB', 'MB', 'GB', 'TB', 'PB')[power]}"


def get_pretty_name(obj: Any) -> str:
    named = obj if hasattr(obj, "__qualname__") or hasattr(obj, "__name__") else type(obj)
    return str(getattr(named, "__qualname__", None) or named.__name__)


def merge_dicts(source: dict[Any, Any], destination: dict[Any, Any]) -> dict[Any, Any]:
    for key, value in source.items():
        destination[key] = merge_dicts(value, destination.get(key, {})) if isinstance(value, dict) else value
    return destination


def clean_state_dict_for_safetensors(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Contiguous tensors, a tied one under its first name only."""
    return {name: tensor.contiguous() for name, tensor in export.flat_tensors(state_dict).items()}


def GatheredParameters(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """It gathers for DeepSpeed only, and so has nothing to do."""
    return nullcontext()


def set_verbosity(verbosity: int | str) -> None:
    for name in ("accelerate", "paceline"):
        logging.getLogger(name).setLevel(verbosity.upper() if isinstance(verbosity, str) else verbosity)


def get_verbosity() -> int:
    return logging.getLogger("paceline").getEffectiveLevel()
