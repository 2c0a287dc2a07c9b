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
from paceline.core import checks, nested, pickling, torch_private
from paceline.distributed import functions, objects
from paceline.storage import export
from paceline.training.precision import Precision, convert_to_fp32

_BYTE_UNITS = ("bytes", "KB", "MB", "GB", "TB", "PB")


def is_torch_tensor(tensor: Any) -> bool:
    """Ask whether a value is a tensor.

    Args:
        tensor: Any value.

    Returns:
        Whether it is a `torch.Tensor`, or of a subclass.
    """
    return isinstance(tensor, torch.Tensor)


def is_namedtuple(data: Any) -> bool:
    """Ask whether a value is a named tuple.

    Args:
        data: Any value.

    Returns:
        Whether it is a tuple with `_fields`.
    """
    return isinstance(data, tuple) and hasattr(data, "_fields")


def honor_type(obj: Any, generator: Any) -> Any:
    """Put new items into a sequence of the same type as another.

    Args:
        obj: A list, a tuple or a named tuple. Only its type is used.
        generator: An iterable of the new items.

    Returns:
        The new sequence.
    """
    return type(obj)(*generator) if is_namedtuple(obj) else type(obj)(generator)


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = is_torch_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    """Apply a function to the tensors, or other chosen values, in nested lists, tuples and mappings.

    Args:
        func: Called with each chosen value.
        data: The nested values. Its containers are not changed.
        *args: Passed to `func` after the value.
        test_type: Chooses the values. By default, tensors.
        error_on_other_type: Refuse a value that is not chosen, instead of passing it through.
        **kwargs: Passed to `func`.

    Returns:
        The same structure, with the results of `func`.

    Raises:
        TypeError: `error_on_other_type` is set, and a value is not chosen.
    """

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
    """Find how many samples a batch has.

    Args:
        data: A tensor, or lists, tuples, dicts and dataclasses of them.

    Returns:
        The length of its first tensor.

    Raises:
        TypeError: Its first value is not a tensor, or is a scalar.
        ValueError: It holds no value.
    """
    leaves = nested.leaves(data)
    if not leaves:
        raise ValueError(f"An empty {type(data).__name__} has no batch size.")
    first = leaves[0]
    if not is_torch_tensor(first):
        raise TypeError(f"The batch size is that of the first tensor, but the first value is a {type(first).__name__}.")
    return len(first)


def listify(data: Any) -> Any:
    """Turn tensors into Python's lists and numbers.

    Args:
        data: A tensor, or lists, tuples, dicts and dataclasses of them. Other values are passed through.

    Returns:
        The same structure, with each tensor's `tolist()`.
    """
    return nested.map_tensors(torch.Tensor.tolist, data)


def slice_tensors(data: Any, tensor_slice: slice, process_index: Any = None, num_processes: Any = None) -> Any:
    """Take the same rows of each tensor in a batch.

    Args:
        data: A tensor, or lists, tuples, dicts and dataclasses of them. Other values are passed through.
        tensor_slice: The rows to take.
        process_index: Ignored. With it, this function fits `slice_fn_for_dispatch`.
        num_processes: Ignored, likewise.

    Returns:
        The same structure, with views of those rows.
    """
    return nested.map_tensors(lambda tensor: tensor[tensor_slice], data)


def concatenate(data: Any, dim: int = 0) -> Any:
    """Join batches into one, tensor by tensor.

    Args:
        data: A list of batches that have one structure.
        dim: The dimension along which tensors are joined.

    Returns:
        One batch of that structure.

    Raises:
        TypeError: There are several batches, and they hold something other than tensors.
        ValueError: The batches hold different numbers of tensors.
    """
    if len(data) > 1 and len(nested.tensors(data)) != len(nested.leaves(data)):
        raise TypeError("concatenate joins tensors, nested or not, and these batches hold other values too.")
    columns = zip(*map(nested.tensors, data), strict=True)
    return nested.with_tensors(data[0], [torch.cat(column, dim) for column in columns])


class ConvertOutputsToFp32:
    """A function whose fp16 and bf16 results are cast to fp32. It can be pickled if the function can.

    Args:
        model_forward: The function to call, usually a model's `forward`.
    """

    _PICKLED = ("model_forward",)

    def __init__(self, model_forward: Callable[..., Any]) -> None:
        self.model_forward = model_forward
        functools.update_wrapper(self, model_forward)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self._PICKLED)  # Those include what `update_wrapper` has copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return convert_to_fp32(self.model_forward(*args, **kwargs))


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that the fp16 and bf16 tensors in its result, nested or not, are cast to fp32.

    Args:
        model_forward: The function, usually a model's `forward`.

    Returns:
        A callable with the function's name and signature.
    """
    return ConvertOutputsToFp32(model_forward)


def get_grad_scaler(distributed_type: Any = None, **kwargs: Any) -> torch.amp.GradScaler:
    """Make a loss scaler for this process's device. This joins the job, if nothing has yet.

    Args:
        distributed_type: Ignored: one class serves all.
        **kwargs: Passed to `torch.amp.GradScaler`.

    Returns:
        A new scaler, which no accelerator knows of.
    """
    return torch.amp.GradScaler(state.PartialState().device.type, **kwargs)


def get_mixed_precision_context_manager(
    native_amp: bool = False, autocast_kwargs: AutocastKwargs | None = None
) -> AbstractContextManager[Any]:
    """Make the autocast context of the newest `Accelerator`.

    Args:
        native_amp: Whether to autocast at all.
        autocast_kwargs: Options for `torch.autocast`.

    Returns:
        A context manager. It does nothing without `native_amp`, or if that accelerator has no mixed precision.

    Raises:
        ConfigurationError: `native_amp` is set, and no `Accelerator` has been created.
    """
    if not native_amp:
        return nullcontext()
    shown = state.AcceleratorState()
    return Precision(shown.mixed_precision, autocast_kwargs or AutocastKwargs()).autocast(shown.device)


def synchronize_rng_state(rng_type: Any = None, generator: torch.Generator | None = None) -> None:
    """Give all ranks the main one's state of an RNG. Every rank must call this.

    Args:
        rng_type: `"torch"` for torch's RNG on the CPU, a kind of device such as `"cuda"` for the current device's, or
            `"generator"`. An `RNGType` will do too.
        generator: The RNG that `"generator"` means.

    Raises:
        ConfigurationError: `rng_type` is none of these, or it is `"generator"` and no `torch.Generator` is given.
    """
    runtime = state.PartialState()._runtime
    kinds = ("torch", "generator", "cuda", "xpu", runtime.device.type)
    kind = checks.choice("rng_type", rng_type, kinds)
    if kind == "generator":
        generator = checks.instance("generator", generator, torch.Generator)
        generator.set_state(objects.share(runtime, generator.get_state()))
    else:
        module = torch if kind in ("torch", "cpu") else torch.get_device_module(kind)
        module.set_rng_state(objects.share(runtime, module.get_rng_state()))


def synchronize_rng_states(rng_types: list[Any], generator: torch.Generator | None = None) -> None:
    """Give all ranks the main one's states of several RNGs. Every rank must call this, with the same list.

    Args:
        rng_types: The RNGs, each named as for `synchronize_rng_state`.
        generator: The RNG that `"generator"` means.

    Raises:
        ConfigurationError: A name is unknown, or one is `"generator"` and no `torch.Generator` is given.
    """
    for rng_type in rng_types:
        synchronize_rng_state(rng_type, generator)


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Hand the unused memory in torch's cache back to the device, if there is one.

    Args:
        garbage_collection: Run Python's garbage collector first.
    """
    if garbage_collection:
        functions.release_memory()
    elif torch.accelerator.is_available():
        torch.get_device_module().empty_cache()


def is_compiled_module(module: Any) -> bool:
    """Ask whether a value is the wrapper that `torch.compile` puts around a module.

    Args:
        module: Any value.

    Returns:
        Whether it is such a wrapper. A module that was compiled in place, with `module.compile()`, is not.
    """
    return isinstance(module, torch.nn.Module) and torch_private.compiled_original(module) is not None


def load(f: Any, map_location: Any = None, **kwargs: Any) -> Any:
    """Read a file with `torch.load`, by default without running code from it.

    Beyond what `weights_only=True` allows, it takes numpy's arrays and scalars of uint32, int64 and float64.

    Args:
        f: A path or an open file.
        map_location: Where tensors go, as for `torch.load`.
        **kwargs: Passed to `torch.load`. `weights_only=False` lets the file run code.

    Returns:
        What was saved.
    """
    with torch.serialization.safe_globals(from_accelerate.NUMPY):
        return torch.load(f, map_location, **{"weights_only": True, **kwargs})


def recursive_getattr(obj: Any, attr: str) -> Any:
    """Follow a dotted path of attributes.

    Args:
        obj: Where the path starts.
        attr: The path, such as `"encoder.layer.weight"`.

    Returns:
        The last attribute's value.

    Raises:
        AttributeError: An attribute on the path is missing.
    """
    return functools.reduce(getattr, attr.split("."), obj)


def convert_bytes(size: float) -> str:
    """Write a size for people to read.

    Args:
        size: A number of bytes.

    Returns:
        Text such as `"1.46 KB"`, in units of 1,024 and with up to two decimals.
    """
    largest = len(_BYTE_UNITS) - 1
    power = next((power for power in range(largest) if size < 1024 ** (power + 1)), largest)
    number = round(size / 1024**power, 2) if power else size
    return f"{number} {_BYTE_UNITS[power]}"


def get_pretty_name(obj: Any) -> str:
    """Name a value for a message.

    Args:
        obj: Any value.

    Returns:
        Its qualified name or its name, as classes and functions have. Otherwise that of its class.
    """
    named = obj if hasattr(obj, "__qualname__") or hasattr(obj, "__name__") else type(obj)
    return str(getattr(named, "__qualname__", None) or named.__name__)


def merge_dicts(source: dict[Any, Any], destination: dict[Any, Any]) -> dict[Any, Any]:
    """Copy one dict's entries into another, merging the dicts that both have under one key.

    Args:
        source: Its values win.
        destination: It is changed in place.

    Returns:
        `destination`.
    """
    for key, value in source.items():
        destination[key] = merge_dicts(value, destination.get(key, {})) if isinstance(value, dict) else value
    return destination


def clean_state_dict_for_safetensors(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Make a state dict fit for safetensors, which takes neither tied nor strided tensors.

    Args:
        state_dict: Tensors by name. It is not changed.

    Returns:
        A new dict of contiguous tensors, with a tied one under its first name only.
    """
    return {name: tensor.contiguous() for name, tensor in export.flat_tensors(state_dict).items()}


def GatheredParameters(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    """Stand in for DeepSpeed's gathering of parameters. It does not gather FSDP's.

    Args:
        *args: Ignored.
        **kwargs: Ignored.

    Returns:
        A context manager that does nothing.
    """
    return nullcontext()


def set_verbosity(verbosity: int | str) -> None:
    """Set the level of the loggers `accelerate` and `paceline`.

    Args:
        verbosity: A level of `logging`, or its name in any letter case.
    """
    for name in ("accelerate", "paceline"):
        logging.getLogger(name).setLevel(verbosity.upper() if isinstance(verbosity, str) else verbosity)


def get_verbosity() -> int:
    """Ask how much Paceline logs.

    Returns:
        The effective level of the logger `paceline`.
    """
    return logging.getLogger("paceline").getEffectiveLevel()
