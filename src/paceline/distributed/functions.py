"""The helpers that need no `Accelerator`."""

import functools
import gc
import inspect
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm as _tqdm

from paceline.core import checks
from paceline.core.errors import ConfigurationError, PacelineError
from paceline.distributed import collectives, debug, topology
from paceline.distributed import objects as messages
from paceline.distributed.process import Runtime, placement

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED")


def gather(tensor: Any) -> Any:
    """Concatenate every process's tensors, nested or not, along the first dimension."""
    return collectives.gather(debug.check(Runtime(), "gather"), tensor)


def gather_object(object: Any) -> Any:
    """Concatenate every process's list. Other objects come back as a list of one for each process."""
    return collectives.gather_object(debug.check(Runtime(), "gather_object"), object)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The `sum`, `mean` or `max` of tensors over all processes, times `scale`."""
    return collectives.reduce(debug.check(Runtime(), "reduce"), tensor, reduction, scale)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite tensors, nested or not, with one process's."""
    return collectives.broadcast(debug.check(Runtime(), "broadcast"), tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrite a list's items with one process's."""
    return collectives.broadcast_object_list(debug.check(Runtime(), "broadcast_object_list"), object_list, from_process)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
    """Pad tensors along `dim` to the largest size that any process has."""
    return collectives.pad_across_processes(
        debug.check(Runtime(), "pad_across_processes"), tensor, dim, pad_index, pad_first
    )


def wait_for_everyone() -> None:
    """Return once every process has called this."""
    messages.barrier(debug.check(Runtime(), "wait_for_everyone"))


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed `random`, numpy and torch. `device_specific` adds the data-parallel rank to the seed."""
    seed = checks.integer("seed", seed, 0, 2**32 - 1) + (topology.data_rank() if device_specific else 0)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    """A progress bar that shows once on each machine."""
    if main_process_only and placement().local_rank != 0:
        kwargs["disable"] = True
    return _tqdm(*args, **kwargs)


def release_memory(*objects: Any) -> list[None]:
    """Collect garbage and empty the device's cache. Assign the result to the names that were passed."""
    count = len(objects)
    del objects
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    return [None] * count


def should_reduce_batch_size(exception: Exception) -> bool:
    """Whether this error says that memory ran out."""
    says_so = isinstance(exception, RuntimeError) and any(text in str(exception) for text in _OUT_OF_MEMORY)
    return says_so or isinstance(exception, torch.OutOfMemoryError)


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorate a function whose first argument is a batch size, to retry it with 10% less while memory runs out."""
    size = checks.integer("starting_batch_size", starting_batch_size, 1)
    if function is None:
        return lambda function: find_executable_batch_size(function, size, reduce_batch_size_fn)

    @functools.wraps(function)
    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        try:
            inspect.signature(function).bind(size, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}. The decorator passes the batch size: leave it out of the call.") from None
        while True:
            release_memory()
            try:
                return function(size, *args, **kwargs)
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                smaller = reduce_batch_size_fn() if reduce_batch_size_fn else int(size * 0.9)
                if smaller < 1:
                    raise _NothingFitsError(
                        f"No executable batch size found: memory ran out even at {size}."
                    ) from error
                if smaller >= size:
                    raise ConfigurationError(
                        f"reduce_batch_size_fn gave {smaller}; it must be below {size}."
                    ) from error
                size = smaller

    return search


class _NothingFitsError(PacelineError, RuntimeError):
    pass
