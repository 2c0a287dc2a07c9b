"""`Accelerator.gradient_state`: a view of the step state, under Accelerate's names."""

from typing import Any

from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop


class GradientState:
    initialized = True

    def __init__(self, step: Loop) -> None:
        self._step = step

    @property
    def sync_gradients(self) -> bool:
        return self._step.sync_gradients

    def _set_sync_gradients(self, sync_gradients: bool) -> None:
        self._step.sync_gradients = sync_gradients

    @property
    def num_steps(self) -> int:
        return self._step.num_steps

    @property
    def adjust_scheduler(self) -> bool:
        return self._step.plugin.adjust_scheduler

    @property
    def sync_with_dataloader(self) -> bool:
        return self._step.plugin.sync_with_dataloader

    @property
    def plugin_kwargs(self) -> dict[str, Any]:
        return {**self._step.plugin.to_kwargs(), "num_steps": self.num_steps}

    @property
    def in_dataloader(self) -> bool:
        return self._pass() is not None

    @property
    def active_dataloader(self) -> Any:
        return (current := self._pass()) and current.loader and current.loader()

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the batch in hand is its loader's last."""
        return bool(getattr(self.active_dataloader, "end_of_dataloader", False))

    @property
    def remainder(self) -> int:
        return int(getattr(self.active_dataloader, "remainder", -1))

    def _pass(self) -> Iteration | None:
        return self._step.private_iteration() or self._step.current_iteration()
