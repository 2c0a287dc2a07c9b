"""The class of a prepared optimizer."""

from paceline.compat.accelerator import AcceleratedOptimizer
