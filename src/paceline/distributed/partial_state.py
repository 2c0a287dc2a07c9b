"""Process control: who am I, who goes first, and who does which part."""

import builtins
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from paceline.config.options import DistributedType, InitProcessGroupKwargs
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.distributed import debug as mismatch
from paceline.distributed import objects
from paceline.distributed.process import Runtime

Function = Callable[..., Any]


class ProcessControl:
    """What `PartialState` and `Accelerator` both offer."""

    _runtime: Runtime

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def distributed_type(self) -> DistributedType:
        return self._runtime.distributed_type

    @property
    def num_processes(self) -> int:
        return self._runtime.size

    @property
    def process_index(self) -> int:
        return self._runtime.rank

    @property
    def local_process_index(self) -> int:
        return self._runtime.local_rank

    @property
    def use_distributed(self) -> bool:
        return self._runtime.size > 1

    @property
    def is_main_process(self) -> bool:
        return self._runtime.rank == 0

    @property
    def is_local_main_process(self) -> bool:
        return self._runtime.local_rank == 0

    @property
    def is_last_process(self) -> bool:
        return self._runtime.rank == self._runtime.size - 1

    def wait_for_everyone(self) -> None:
        """Return once every process has called this."""
        objects.barrier(mismatch.check(self._runtime, "wait_for_everyone"))

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Print once on each machine."""
        if self.is_local_main_process:
            builtins.print(*args, **kwargs)

    def main_process_first(self) -> AbstractContextManager[None]:
        """The other processes enter the block when the main one has left it."""
        return self._first(self.is_main_process)

    def local_main_process_first(self) -> AbstractContextManager[None]:
        """The other processes enter the block when each machine's main one has left it."""
        return self._first(self.is_local_main_process)

    def on_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs on the main process, and returns None on the others."""
        return _only_if(self.is_main_process, function)

    def on_local_main_process(self, function: Function | None = None) -> Function:
        """Decorate a function so that it runs once on each machine."""
        return _only_if(self.is_local_main_process, function)

    def on_last_process(self, function: Function) -> Function:
        """Decorate a function so that it runs on the last process."""
        return _only_if(self.is_last_process, function)

    def on_process(self, function: Function | None = None, process_index: int | None = None) -> Function:
        """Decorate a function so that it runs on one process. A job of one process always runs it."""
        last = self.num_processes - 1
        return _only_if(
            not last or checks.integer("process_index", process_index, 0, last) == self.process_index, function
        )

    def on_local_process(self, function: Function | None = None, local_process_index: int | None = None) -> Function:
        """Decorate a function so that it runs on one process of each machine."""
        last = self.num_processes - 1
        chosen = checks.integer("local_process_index", local_process_index, 0, last) if last else 0
        return _only_if(chosen == self.local_process_index, function)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        """Give each process a contiguous part of `inputs`. Padding repeats the last item until the parts are equal."""
        if self.num_processes == 1:
            yield inputs
            return
        each, extra = divmod(_length(inputs), self.num_processes)
        start = self.process_index * each + min(self.process_index, extra)
        indices = list(range(start, start + each + (self.process_index < extra)))
        if apply_padding and extra and self.process_index >= extra:
            indices.append(each * self.num_processes + extra - 1)
        yield _select(inputs, indices)

    @contextmanager
    def _first(self, leads: bool) -> Iterator[None]:
        if not leads:
            self.wait_for_everyone()
        yield
        if leads:
            self.wait_for_everyone()


class PartialState(ProcessControl):
    """Process control without an `Accelerator`. Creating one joins the job."""

    def __init__(
        self,
        cpu: bool = False,
        *,
        backend: str | None = None,
        init_method: str | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        self._runtime = Runtime(cpu, InitProcessGroupKwargs(backend, init_method, timeout)).start()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(distributed_type={self.distributed_type}, num_processes={self.num_processes}, "
            f"process_index={self.process_index}, device={self.device})"
        )

    @property
    def initialized(self) -> bool:
        return True

    @property
    def debug(self) -> bool:
        return self._runtime.debug

    @property
    def backend(self) -> str | None:
        return str(dist.get_backend()) if dist.is_initialized() else None

    @property
    def default_device(self) -> torch.device:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def destroy_process_group(self, group: Any = None) -> None:
        """Leave the job now. Without this call, the process leaves it at exit."""
        if dist.is_initialized():
            dist.destroy_process_group(group)


class AcceleratorState(PartialState):
    """What `Accelerator.state` shows."""

    deepspeed_plugin = fsdp_plugin = parallelism_config = None

    def __init__(
        self, runtime: Runtime, mixed_precision: str, fsdp_plugin: Any = None, parallelism_config: Any = None
    ) -> None:
        self._runtime, self.mixed_precision = runtime, mixed_precision
        self.fsdp_plugin, self.parallelism_config = fsdp_plugin, parallelism_config

    @property
    def distributed_type(self) -> DistributedType:
        return DistributedType.FSDP if self.fsdp_plugin and self.use_distributed else super().distributed_type

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, mixed_precision={self.mixed_precision})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AcceleratorState) and repr(self) == repr(other)


def _only_if(runs: bool, function: Function | None) -> Function:
    if function is None:
        return functools.partial(_only_if, runs)
    return function if runs else functools.wraps(function)(lambda *args, **kwargs: None)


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
