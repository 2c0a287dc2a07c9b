"""Paceline's counterparts of this module's names."""

from paceline import DistributedType
from paceline.compat.state import AcceleratorState, GradientState, PartialState, is_initialized
