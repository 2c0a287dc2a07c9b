"""Paceline's counterparts of this module's names."""

from paceline import debug_launcher, notebook_launcher
