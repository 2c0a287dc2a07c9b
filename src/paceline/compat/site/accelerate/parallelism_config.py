"""Paceline's counterparts of this module's names."""

from paceline import ParallelismConfig
