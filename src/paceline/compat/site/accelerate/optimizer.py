"""Paceline's counterparts of this module's names."""

from paceline.compat.accelerator import AcceleratedOptimizer
