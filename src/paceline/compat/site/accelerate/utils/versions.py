"""Comparing the versions of packages."""

from paceline.compat.machine import compare_versions, is_torch_version
