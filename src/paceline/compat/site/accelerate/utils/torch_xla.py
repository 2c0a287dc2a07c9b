"""XLA's installer, which Paceline refuses."""

from paceline.compat.refusals import refused

install_xla = refused("install_xla")
