"""What differs on the oldest torch that is supported. CONTRIBUTING.md says what that means for users."""

import re

import pytest
import torch

IS_OLD = torch.__version__ < "2.13"
_GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. [\w ]+ : \d+\n")


def skips(reason):
    return pytest.mark.skipif(IS_OLD, reason=f"before torch 2.13, {reason}")


def own_output(text):
    """Without the line that 2.9 prints for each gloo group."""
    return _GREETING.sub("", text)
