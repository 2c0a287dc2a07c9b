"""Paceline's trackers, and the names of those that it refuses."""

from paceline.compat.refusals import Refused, refused
from paceline.tracking import *

register_tracker_class = refused("register_tracker_class")


class AimTracker(Refused): ...


class ClearMLTracker(Refused): ...


class CometMLTracker(Refused): ...


class DVCLiveTracker(Refused): ...


class SwanLabTracker(Refused): ...


class TrackioTracker(Refused): ...
