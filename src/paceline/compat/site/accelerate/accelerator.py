"""`Accelerator`, with the process-wide state that clients count on."""

from paceline.compat.accelerator import Accelerator
