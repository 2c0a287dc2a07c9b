"""Paceline's counterparts of this module's names."""

from paceline.compat.refusals import refused

load_and_quantize_model = refused("load_and_quantize_model")
