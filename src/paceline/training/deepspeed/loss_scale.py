"""DeepSpeed's rule for the loss scale under fp16."""

from typing import Any

import torch

from paceline.core.errors import PacelineError


class HysteresisScaler(torch.amp.GradScaler):
    """A scaler that bears some overflows before it halves its scale. The arguments are the keys of a config's `fp16`.

    torch's scaler finds the overflows and skips those steps. This one only chooses the next scale.
    """

    def __init__(
        self,
        device: str,
        loss_scale: float = 0,
        initial_scale_power: int = 16,
        loss_scale_window: int = 1000,
        hysteresis: int = 2,
        consecutive_hysteresis: bool = False,
        min_loss_scale: float = 1,
    ) -> None:
        super().__init__(device, loss_scale or 2.0**initial_scale_power, growth_interval=loss_scale_window)
        self.is_fixed = loss_scale != 0
        self.hysteresis = hysteresis
        self.consecutive_hysteresis = consecutive_hysteresis
        self.min_loss_scale = min_loss_scale
        self.overflows_left = hysteresis
        """At the last of these the scale is halved."""
        self.clean_steps = 0
        """Since the last overflow."""

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        before = self.get_scale()
        super().update(new_scale)
        if new_scale is not None:
            return
        if self.is_fixed:
            super().update(float(before))
        elif self.get_scale() < before:
            super().update(self._after_overflow(before))
        else:
            super().update(self._after_clean_step(before))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"overflows_left": self.overflows_left, "clean_steps": self.clean_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # A run without a DeepSpeed config has saved neither.
        self.overflows_left = state_dict.get("overflows_left", self.hysteresis)
        self.clean_steps = state_dict.get("clean_steps", 0)

    def _after_overflow(self, scale: float) -> float:
        self.clean_steps = 0
        if self.overflows_left > 1:
            self.overflows_left -= 1
            return float(scale)
        if scale == self.min_loss_scale:
            raise PacelineError(
                f"The fp16 gradients overflow even at the DeepSpeed config's min_loss_scale of {scale:g}, so no update "
                "can be made. Use bf16, or look for a NaN in the loss."
            )
        return float(max(scale / 2, self.min_loss_scale))

    def _after_clean_step(self, scale: float) -> float:
        grows = self.clean_steps > 0 and self.clean_steps % self.get_growth_interval() == 0
        self.clean_steps += 1
        if grows or self.consecutive_hysteresis:
            self.overflows_left = self.hysteresis
        return float(scale * 2 if grows else scale)
