"""Local SGD, which Paceline refuses."""

from paceline.compat.refusals import Refused


class LocalSGD(Refused): ...
