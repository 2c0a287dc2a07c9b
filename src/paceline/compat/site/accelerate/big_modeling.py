"""The very module that holds `dispatch_model`, because transformers replaces `check_device_map` in it."""

import sys
from logging import getLogger

from paceline.bigmodel import dispatch

vars(dispatch).setdefault("logger", getLogger(__name__))
sys.modules[__name__] = dispatch
