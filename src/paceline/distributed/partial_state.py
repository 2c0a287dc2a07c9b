"""`PartialState`: this process's place in its job, which rank goes first, and which does what part."""

import builtins
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paceline.config import environment
from paceline.config.options import DistributedType, InitProcessGroupKwargs
from paceline.core import checks, pickling
from paceline.core.errors import ConfigurationError
from paceline.distributed import debug, objects
from paceline.distributed.process import Runtime

Function = Callable[..., Any]


class ProcessControl:
    """What `PartialState` and `Accelerator` both offer."""

    _runtime: Runtime

    @property
    def device(self) -> torch.device:
        """The device that this process computes on."""
        return self._runtime.device

    @property
    def distributed_type(self) -> DistributedType:
        """`NO` for a job of one process, and otherwise its kind, such as `MULTI_CPU` or `MULTI_GPU`."""
        return self._runtime.distributed_type

    @property
    def num_processes(self) -> int:
        """How many processes the job has, on all machines together."""
        return self._runtime.size

    @property
    def process_index(self) -> int:
        """This process's rank in the job, from 0."""
        return self._runtime.rank

    @property
    def local_process_index(self) -> int:
        """This process's number on its machine, from 0."""
        return self._runtime.local_rank

    @property
    def use_distributed(self) -> bool:
        """Whether the job has more than one process."""
        return self._runtime.size > 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0 of the job."""
        return self._runtime.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        """Whether this is the first process of its machine."""
        return self._runtime.local_rank == 0

    @property
    def is_last_process(self) -> bool:
        """Whether this process has the job's highest rank."""
        return self._runtime.rank == self._runtime.size - 1

    def wait_for_everyone(self) -> None:
        """Return once all ranks have come here. Every rank must call this."""
        objects.barrier(debug.check(self._runtime, "wait_for_everyone"))

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print on the first process of each machine, and do nothing on the others. It waits for no other rank.

        Args:
            *args: Passed to Python's `print`.
            **kwargs: Passed to Python's `print`.
        """
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def main_process_first(self) -> AbstractContextManager[None]:
        """Let the main process run a block before the others do, for example to fill a cache.

        Every rank must enter the block, and none may make a collective call inside it.

        Returns:
            A context manager. The other processes enter its block when the main one has left it.
        """
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """Let the first process of each machine run a block before the others do.

        Every rank must enter the block, and none may make a collective call inside it.

        Returns:
            A context manager. The other processes enter its block when the first ones of all machines have left it.
        """
        return self._first(self.is_local_main_process)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that only the main process runs it. This waits for no other rank.

        Args:
            function: The function to decorate. Without it, a decorator is returned.

        Returns:
            On the main process the function itself, and elsewhere one that does nothing and returns `None`.
        """
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that only the first process of each machine runs it. This waits for no other rank.

        Args:
            function: The function to decorate. Without it, a decorator is returned.

        Returns:
            On those processes the function itself, and elsewhere one that does nothing and returns `None`.
        """
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        """Decorate a function so that only the process with the highest rank runs it. This waits for no other rank.

        Args:
            function: The function to decorate.

        Returns:
            On that process the function itself, and elsewhere one that does nothing and returns `None`.
        """
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        """Decorate a function so that only one process runs it. This waits for no other rank.

        Args:
            function: The function to decorate. Without it, a decorator is returned.
            process_index: The rank that runs it. A job of one process ignores this, and always runs it.

        Returns:
            On that process the function itself, and elsewhere one that does nothing and returns `None`.

        Raises:
            ConfigurationError: The job has several processes, and `process_index` is not one of their ranks.
        """
        chosen = self._chosen_index("process_index", process_index)
        return _only_if(chosen == self.process_index, function)

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        """Decorate a function so that only one process of each machine runs it. This waits for no other rank.

        Args:
            function: The function to decorate. Without it, a decorator is returned.
            local_process_index: That process's number on its machine. A job of one process takes it as 0.

        Returns:
            On those processes the function itself, and elsewhere one that does nothing and returns `None`.

        Raises:
            ConfigurationError: The job has several processes, and the index is not from 0 to `num_processes - 1`.
        """
        chosen = self._chosen_index("local_process_index", local_process_index)
        return _only_if(chosen == self.local_process_index, function)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Give each process a contiguous part of `inputs`, for the length of a `with` block.

        Each process cuts its own part, and waits for no other rank, so all must pass the same `inputs`. If the items do
        not divide evenly, the first ranks get one more.

        Args:
            inputs: A list, tuple, range, tensor, array or `datasets.Dataset`, or a dict of these with one length.
            apply_padding: Add the last item of `inputs` to each shorter part, so that all have one length.

        Yields:
            This process's part. That of a range is a list. In a job of one process, `inputs` itself.

        Raises:
            ConfigurationError: The job has several processes, and `inputs` is of another type, or is a dict whose
                values differ in length.
        """
        if self.num_processes == 1:
            yield inputs
            return
        indices = _own_indices(_length(inputs), self.process_index, self.num_processes, apply_padding)
        yield _select(inputs, indices)

    def _chosen_index(self, name: str, index: int | None) -> int:
        if self.num_processes == 1:
            return 0
        return checks.integer(name, index, 0, self.num_processes - 1)

    @contextmanager
    def _first(self, leads: bool) -> Iterator[None]:
        if not leads:
            self.wait_for_everyone()
        yield
        if leads:
            self.wait_for_everyone()


class PartialState(ProcessControl):
    """This process's place in its job, for code that needs no `Accelerator`, such as distributed inference.

    The first `PartialState` or `Accelerator` of a process joins the job, so every rank must create one. Later ones use
    the process group that exists, as does the first if the script has made one. An unpickled one describes the process
    that loads it.

    Args:
        cpu: Compute on the CPU, even if there is a GPU.
        backend: The back end of `torch.distributed`. `None` and `"nccl"` both mean torch's default for the device.
        init_method: How the ranks find each other, as for `torch.distributed.init_process_group`. By default, through
            `MASTER_ADDR` and `MASTER_PORT`.
        timeout: How long a rank waits in a collective call before it fails. By default, torch's.

    Raises:
        ConfigurationError: The launcher's variables are incomplete, the back end is unknown, or a machine has more
            processes than devices for them.
    """

    _PICKLED: tuple[str, ...] = ("_runtime",)

    def __init__(
        self,
        cpu: bool = False,
        *,
        backend: str | None = None,
        init_method: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        self._runtime = Runtime(cpu, InitProcessGroupKwargs(backend, init_method, timeout)).start()

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, self._PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(distributed_type={self.distributed_type}, num_processes={self.num_processes}, "
            f"process_index={self.process_index}, device={self.device})"
        )

    @property
    def initialized(self) -> bool:
        """Always true: creating the object has set up all that it needs."""
        return True

    @property
    def debug(self) -> bool:
        """Whether the ranks compare their collective calls, as they do under `paceline launch --debug`."""
        return self._runtime.debug

    @debug.setter
    def debug(self, compares: bool) -> None:
        set_debug(self._runtime, compares)

    @property
    def backend(self) -> str | None:
        """The back end of the default process group, or `None` if there is no such group."""
        return str(dist.get_backend()) if dist.is_initialized() else None

    @property
    def default_device(self) -> torch.device:
        """The kind of device that torch finds on this machine, or else the CPU. Unlike `device`, it ignores `cpu`."""
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def destroy_process_group(self, group: Any = None) -> None:
        """Leave the job now. A process that Paceline has joined to its job otherwise leaves at exit.

        Every rank of the group should call this. Without a process group it does nothing.

        Args:
            group: The one group to destroy. By default, all of them.
        """
        if dist.is_initialized():
            dist.destroy_process_group(group)


class AcceleratorState(PartialState):
    """What `Accelerator.state` shows: the process's place in its job, and that accelerator's settings.

    An `Accelerator` creates it. The settings are attributes with the arguments' names.

    Args:
        runtime: The accelerator's handle on the job.
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        fsdp_plugin: The accelerator's `FullyShardedDataParallelPlugin`, if it has one.
        parallelism_config: The accelerator's `ParallelismConfig`, if it has one.
        deepspeed_plugin: The accelerator's `DeepSpeedPlugin`, if it has one. `fsdp_plugin` is then its translation.
    """

    _PICKLED = ("_runtime", "mixed_precision", "fsdp_plugin", "parallelism_config")

    deepspeed_plugin = None
    fsdp_plugin = None
    parallelism_config = None

    def __init__(
        self,
        runtime: Runtime,
        mixed_precision: str,
        fsdp_plugin: Any = None,
        parallelism_config: Any = None,
        deepspeed_plugin: Any = None,
    ) -> None:
        self._runtime = runtime
        self.mixed_precision = mixed_precision
        self.fsdp_plugin = fsdp_plugin
        self.parallelism_config = parallelism_config
        self.deepspeed_plugin = deepspeed_plugin

    @property
    def distributed_type(self) -> DistributedType:
        """`DEEPSPEED` or, on several processes, `FSDP` if there is that plugin. Otherwise as for `PartialState`."""
        if self.deepspeed_plugin is not None:
            return DistributedType.DEEPSPEED
        return DistributedType.FSDP if self.fsdp_plugin and self.use_distributed else super().distributed_type

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, mixed_precision={self.mixed_precision})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AcceleratorState) and repr(self) == repr(other)


def set_debug(runtime: Runtime, compares: bool) -> None:
    """Switch the comparison of calls, also for `gather` and the other functions. Every rank must do so alike."""
    runtime.debug = checks.flag("debug", compares)
    environment.update({environment.DEBUG_MODE: str(runtime.debug).lower()})


def _only_if(runs: bool, function: Function | None) -> Function:
    if function is None:
        return functools.partial(_only_if, runs)
    return function if runs else functools.wraps(function)(lambda *args, **kwargs: None)


def _own_indices(length: int, rank: int, size: int, padded: bool) -> list[int]:
    """A rank's contiguous part of `range(length)`. The first ranks take one more each, until none is left over."""
    each, left_over = divmod(length, size)
    start = rank * each + min(rank, left_over)
    if rank < left_over:
        return list(range(start, start + each + 1))
    padding = [length - 1] if padded and left_over else []
    return [*range(start, start + each), *padding]


def _length(inputs: Any) -> int:
    if isinstance(inputs, Mapping):
        lengths = {key: _length(value) for key, value in inputs.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigurationError(f"The values of a dict must have one length to be split, but have {lengths}.")
        return next(iter(lengths.values()), 0)
    if isinstance(inputs, list | tuple | range | torch.Tensor | np.ndarray) or hasattr(inputs, "select"):
        return len(inputs)
    raise ConfigurationError(
        f"inputs of type {type(inputs).__name__} cannot be split. Use a list, tuple, range, tensor, array, "
        "datasets.Dataset, or a dict of these."
    )


def _select(inputs: Any, indices: list[int]) -> Any:
    if isinstance(inputs, Mapping):
        return {key: _select(value, indices) for key, value in inputs.items()}
    if isinstance(inputs, torch.Tensor | np.ndarray):
        return inputs[indices]
    if isinstance(inputs, list | tuple | range):
        items = [inputs[index] for index in indices]
        return tuple(items) if isinstance(inputs, tuple) else items
    return inputs.select(indices)
