"""Paceline's counterparts of this module's names."""

from paceline.compat.refusals import refused

install_xla = refused("install_xla")
