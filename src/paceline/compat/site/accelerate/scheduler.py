"""The class of a prepared scheduler."""

from paceline.compat.accelerator import AcceleratedScheduler
