"""Paceline's counterparts of this module's names."""

from paceline.compat.machine import compare_versions, is_torch_version
