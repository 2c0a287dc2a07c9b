"""`Accelerator`'s methods that work between processes."""

from typing import Any

from paceline.core.errors import DataError
from paceline.data import metrics
from paceline.distributed import collectives, debug, objects
from paceline.distributed.process import Runtime
from paceline.facade.base import Base


class Collectives(Base):
    _trigger: bool

    def gather(self, tensor: Any) -> Any:
        """Concatenate every process's tensors, nested or not, along the first dimension."""
        return collectives.gather(self._checked("gather"), tensor, self._ranks_in_step())

    def gather_object(self, object: Any) -> Any:
        """Concatenate every process's list. Other objects come back as a list of one for each process."""
        return collectives.gather_object(self._checked("gather_object"), object, self._ranks_in_step())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, *, loader: Any = None) -> Any:
        """Gather one row for each sample of the current batch, in order, without those that filled it up.

        For zipped loaders and loops that read ahead, pass `loader`. Calls are then matched with its batches in turn.
        """
        self._checked("gather_for_metrics")
        return metrics.gather(self._step, self._engine.runtime, input_data, use_gather_object, loader)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The `sum`, `mean` or `max` of tensors over all processes, times `scale`."""
        self._need_all_ranks("reduce")
        return collectives.reduce(self._runtime, tensor, reduction, scale)

    def broadcast(self, tensor: Any, from_process: int = 0) -> Any:
        """Overwrite tensors, nested or not, with one process's."""
        self._need_all_ranks("broadcast")
        return collectives.broadcast(self._runtime, tensor, from_process)

    def broadcast_object_list(self, object_list: list[Any], from_process: int = 0) -> list[Any]:
        """Overwrite a list's items with one process's."""
        self._need_all_ranks("broadcast_object_list")
        return collectives.broadcast_object_list(self._runtime, object_list, from_process)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        """Pad tensors along `dim` to the largest size that any process has."""
        return collectives.pad_across_processes(
            self._checked("pad_across_processes"), tensor, dim, pad_index, pad_first, self._ranks_in_step()
        )

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every process."""
        self._trigger = True

    def check_trigger(self) -> bool:
        """Whether any process has called `set_trigger` since the last check. All must call this together."""
        self._need_all_ranks("check_trigger")
        triggered, self._trigger = self._trigger, False
        return any(objects.exchange(self._runtime, triggered))

    def _ranks_in_step(self) -> list[int] | None:
        current = self._step.current_iteration()
        if not (current and current.batch_info and current.batch_info.uneven):
            return None
        width = self._engine.sharding.grid.axes["tp"]
        return [rank * width + place for rank in current.batch_info.ranks for place in range(width)]

    def _need_all_ranks(self, name: str) -> None:
        if self._ranks_in_step() is not None:
            raise DataError(f"{name} needs every process, and some have no batch in this step. Use even_batches=True.")
        self._checked(name)

    def _checked(self, name: str) -> Runtime:
        return debug.check(self._runtime, name, self._ranks_in_step()) if self._runtime.debug else self._runtime
