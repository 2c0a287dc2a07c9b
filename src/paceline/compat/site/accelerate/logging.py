"""Logging from several ranks."""

from functools import partial

from paceline.compat.operations import get_verbosity, set_verbosity
from paceline.logging import MultiProcessAdapter, get_logger

MultiProcessAdapter._CALLER = 2  # In Accelerate, `log` itself counts as the first frame.

set_verbosity_debug = partial(set_verbosity, "debug")
set_verbosity_info = partial(set_verbosity, "info")
set_verbosity_warning = partial(set_verbosity, "warning")
set_verbosity_error = partial(set_verbosity, "error")
