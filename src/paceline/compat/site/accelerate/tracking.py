"""Paceline's counterparts of this module's names."""

from paceline.compat.refusals import Refused, refused
from paceline.tracking import *

register_tracker_class = refused("register_tracker_class")


class AimTracker(Refused): ...


class ClearMLTracker(Refused): ...


class CometMLTracker(Refused): ...


class DVCLiveTracker(Refused): ...


class SwanLabTracker(Refused): ...


class TrackioTracker(Refused): ...
