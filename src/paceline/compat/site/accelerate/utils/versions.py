"""Comparing the versions of packages."""

import torch
from packaging.version import Version

from paceline.compat.machine import compare_versions, is_torch_version

torch_version = Version(torch.__version__)
