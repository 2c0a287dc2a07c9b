"""Accelerate's wrapper for a launched function, which Paceline refuses."""

from paceline.compat.refusals import Refused


class PrepareForLaunch(Refused): ...
