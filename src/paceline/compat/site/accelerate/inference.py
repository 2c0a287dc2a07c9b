"""Paceline's counterparts of this module's names."""

from paceline.compat.refusals import refused

prepare_pippy = refused("prepare_pippy")
