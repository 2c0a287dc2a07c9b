"""The process-wide state."""

from logging import getLogger

from paceline import DistributedType
from paceline.compat.refusals import stand_ins
from paceline.compat.state import AcceleratorState, GradientState, PartialState, do_nothing, is_initialized

logger = getLogger(__name__)
SharedDict = dict
globals().update(stand_ins("ThreadLocalSharedDict"))
