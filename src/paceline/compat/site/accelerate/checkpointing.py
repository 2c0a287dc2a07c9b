"""The parts of Accelerate's checkpoint format, which Paceline refuses."""

from logging import getLogger

from paceline.compat.refusals import refused

# `save_state` and `load_state` do the work of these.
load_accelerator_state = refused("load_accelerator_state")
load_custom_state = refused("load_custom_state")
save_accelerator_state = refused("save_accelerator_state")
save_custom_state = refused("save_custom_state")

logger = getLogger(__name__)
