"""Where pickles of release 0.1.0 look for `GradientState`."""

from paceline.loop.gradient_state import GradientState

__all__ = ["GradientState"]
