"""Paceline's counterparts of this module's names."""

from paceline.logging import *
