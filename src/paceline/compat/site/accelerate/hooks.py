"""Paceline's counterparts of this module's names."""

from paceline.hooks import *
