"""The very module that holds `dispatch_model`, because transformers replaces `check_device_map` in it."""

import sys

from paceline.bigmodel import dispatch

sys.modules[__name__] = dispatch
