"""The public functions that need no `Accelerator`. The collectives among them join the job if nothing has yet."""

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
from paceline.distributed.objects import barrier
from paceline.distributed.process import Runtime, placement

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED")


def gather(tensor: Any) -> Any:
    """Concatenate every rank's tensors along the first dimension, in order of rank.

    Every rank must call this, with the same structure. It keeps the rows that fill up a loader's last batch:
    `Accelerator.gather_for_metrics` drops those.

    Args:
        tensor: A tensor, or lists, tuples, dicts and dataclasses of them. The ranks' tensors may differ in their first
            dimension, and a scalar counts as one row.

    Returns:
        The same structure, with the rows of all ranks, detached from the graph. On one process, `tensor` itself.

    Raises:
        ConfigurationError: There are several ranks, and a value is neither a tensor nor `None`.
        DataError: The ranks passed different numbers of tensors, or shapes that differ after the first dimension.
    """
    return collectives.gather(debug.check(Runtime(), "gather"), tensor)


def gather_object(object: Any) -> Any:
    """Collect a picklable object from each rank, in order of rank.

    Every rank must call this.

    Args:
        object: This rank's part. Tensors in it arrive on the CPU, detached.

    Returns:
        The items of all parts in one list, if each part is a list, a tuple or a tensor. Otherwise a list with one item
        for each rank. On one process, `object` itself.
    """
    return collectives.gather_object(debug.check(Runtime(), "gather_object"), object)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """Combine each tensor with its counterparts on all ranks, element by element.

    Every rank must call this, with tensors of the same shapes and types. The default differs from that of
    `Accelerator.reduce`, which sums.

    Args:
        tensor: A tensor, or lists, tuples, dicts and dataclasses of them. It is not changed.
        reduction: `"sum"`, `"mean"` or `"max"`. `"none"` gives copies of this rank's tensors, and ignores `scale`.
        scale: A factor for the result.

    Returns:
        The same structure, with new tensors.

    Raises:
        ConfigurationError: `reduction` is none of these, or a value is neither a tensor nor `None`.
    """
    return collectives.reduce(debug.check(Runtime(), "reduce"), tensor, reduction, scale)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite tensors, in place, with those of one rank.

    Every rank must call this, with tensors of the same shapes and types.

    Args:
        tensor: A tensor, or lists, tuples, dicts and dataclasses of them.
        from_process: The rank whose values all get.

    Returns:
        `tensor` itself.

    Raises:
        ConfigurationError: `from_process` is no rank of the job, or there are several ranks and a value is neither a
            tensor nor `None`.
        DataError: The ranks' shapes or types differ.
    """
    return collectives.broadcast(debug.check(Runtime(), "broadcast"), tensor, from_process)


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Replace a list's items with those of one rank's list.

    Every rank must call this. The lists may differ in length.

    Args:
        object_list: A list, of picklable objects on the sending rank. Tensors in them arrive on the CPU, detached.
        from_process: The rank whose items all get.

    Returns:
        `object_list` itself.

    Raises:
        ConfigurationError: `object_list` is not a list, or `from_process` is no rank of the job.
    """
    return collectives.broadcast_object_list(debug.check(Runtime(), "broadcast_object_list"), object_list, from_process)


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
    """Pad tensors along one dimension to the largest size that any rank has, so that they can be gathered.

    Every rank must call this, with the same structure.

    Args:
        tensor: A tensor, or lists, tuples, dicts and dataclasses of them. Other values are passed through.
        dim: The dimension to pad, which may be negative. A tensor that lacks it is passed through.
        pad_index: The value to pad with.
        pad_first: Put the padding before the values, and not after them.

    Returns:
        The same structure. A tensor that needs no padding is not copied.

    Raises:
        DataError: The ranks passed different numbers of tensors.
    """
    runtime = debug.check(Runtime(), "pad_across_processes")
    return collectives.pad_across_processes(runtime, tensor, dim, pad_index, pad_first)


def wait_for_everyone() -> None:
    """Return once all ranks have come here. Every rank must call this."""
    barrier(debug.check(Runtime(), "wait_for_everyone"))


def set_seed(seed: int, device_specific: bool = False, deterministic: bool = False) -> None:
    """Seed the global RNGs of `random`, numpy and torch, the last on all devices.

    It seeds this process, and waits for no other rank.

    Args:
        seed: A number from 0 to 2**32 - 1.
        device_specific: Add this rank's number to the seed. Under tensor parallelism that is its data-parallel rank in
            the newest `Accelerator`, so ranks that share a batch get one seed.
        deterministic: Also call `torch.use_deterministic_algorithms(True)`. `False` leaves that setting as it is.

    Raises:
        ConfigurationError: `seed` is not an integer in that range.
    """
    seed = checks.integer("seed", seed, 0, 2**32 - 1)
    if device_specific:
        seed += topology.data_rank()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    if deterministic:
        torch.use_deterministic_algorithms(True)


def tqdm(*args: Any, main_process_only: bool = True, **kwargs: Any) -> Any:
    """A progress bar that shows once on each machine. It waits for no other rank.

    Args:
        *args: Passed to `tqdm.auto.tqdm`.
        main_process_only: Disable the bar on all but the first process of each machine.
        **kwargs: Passed to `tqdm.auto.tqdm`.

    Returns:
        The bar. A disabled one still iterates.
    """
    if main_process_only and placement().local_rank != 0:
        kwargs["disable"] = True
    return _tqdm(*args, **kwargs)


def release_memory(*objects: Any) -> list[None]:
    """Collect garbage and empty the device's cache. It waits for no other rank.

    The caller's own names keep their objects alive, so assign the result to them:
    `model, optimizer = release_memory(model, optimizer)`.

    Args:
        *objects: What the caller is about to let go of.

    Returns:
        One `None` for each object.
    """
    count = len(objects)
    del objects
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module().empty_cache()
    return [None] * count


def should_reduce_batch_size(exception: Exception) -> bool:
    """Tell an error about lack of memory from others. It waits for no other rank.

    Args:
        exception: The error that was caught.

    Returns:
        Whether it says that a device or the host ran out of memory, or is cuDNN's `CUDNN_STATUS_NOT_SUPPORTED`.
    """
    says_so = isinstance(exception, RuntimeError) and any(text in str(exception) for text in _OUT_OF_MEMORY)
    return says_so or isinstance(exception, torch.OutOfMemoryError)


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorate a function so that it is run again with a smaller batch size whenever memory runs out.

    Each process searches by itself, and tells no other rank. So in a job of several, all must run out of memory at the
    same sizes.

    Args:
        function: Its first parameter is the batch size, which callers leave out. Without it, a decorator is returned.
        starting_batch_size: The first size to try. A later call starts from the size that the last one reached.
        reduce_batch_size_fn: Gives the next size to try. By default that is 90% of the last, rounded down.

    Returns:
        The decorated function. It raises what is listed below, and passes on every error that is not about memory.

    Raises:
        ConfigurationError: `starting_batch_size` is below 1, which is raised at once, or `reduce_batch_size_fn` gave a
            size that is not smaller.
        RuntimeError: Memory ran out at every size.
        TypeError: The call's arguments do not fit the function, as when they include the batch size.
    """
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
                size = _smaller_size(size, reduce_batch_size_fn, error)

    return search


def _smaller_size(size: int, propose: Callable[[], int] | None, cause: RuntimeError) -> int:
    smaller = propose() if propose else int(size * 0.9)
    if smaller < 1:
        raise _NothingFitsError(f"No executable batch size found: memory ran out even at {size}.") from cause
    if smaller >= size:
        raise ConfigurationError(f"reduce_batch_size_fn gave {smaller}; it must be below {size}.") from cause
    return smaller


class _NothingFitsError(PacelineError, RuntimeError):
    """Memory ran out at the smallest batch size too."""
