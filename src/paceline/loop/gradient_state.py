"""`Accelerator.gradient_state`: a view of the loop, under Accelerate's names."""

from typing import Any

from paceline.core import pickling
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop


class GradientState:
    """Where the accumulation and the loader stand."""

    initialized = True

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, ["_loop"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, ["_loop"])

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends an update."""
        return self._loop.sync_gradients

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self._loop.set_sync_gradients(sync_gradients)

    @property
    def num_steps(self) -> int:
        """The micro-batches in a full window."""
        return self._loop.num_steps

    @property
    def adjust_scheduler(self) -> bool:
        """The field of that name in the `GradientAccumulationPlugin`."""
        return self._loop.plugin.adjust_scheduler

    @property
    def sync_with_dataloader(self) -> bool:
        """Whether a loader's last batch ends an update."""
        return self._loop.plugin.sync_with_dataloader

    @property
    def plugin_kwargs(self) -> dict[str, Any]:
        """`num_steps`, and the plugin's fields that differ from their defaults."""
        return {**self._loop.plugin.to_kwargs(), "num_steps": self.num_steps}

    @property
    def in_dataloader(self) -> bool:
        """Whether a prepared loader is giving batches."""
        return self._iteration() is not None

    @property
    def active_dataloader(self) -> Any:
        """That loader, or None."""
        iteration = self._iteration()
        return iteration.loader() if iteration and iteration.loader else None

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch in hand is its loader's last."""
        return bool(getattr(self.active_dataloader, "end_of_dataloader", False))

    @property
    def remainder(self) -> int:
        """That loader's `remainder`, or -1."""
        return int(getattr(self.active_dataloader, "remainder", -1))

    def _iteration(self) -> Iteration | None:
        return self._loop.private_iteration() or self._loop.current_iteration()
