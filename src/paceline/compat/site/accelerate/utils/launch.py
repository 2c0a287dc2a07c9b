"""Paceline's counterparts of this module's names."""

from paceline.compat.refusals import Refused


class PrepareForLaunch(Refused): ...
