"""The process-wide state."""

from paceline import DistributedType
from paceline.compat.state import AcceleratorState, GradientState, PartialState, is_initialized
