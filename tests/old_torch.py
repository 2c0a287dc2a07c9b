"""What differs on the oldest torch that is supported. CONTRIBUTING.md says what that means for users."""

import re

import pytest
import torch

IS_OLD = torch.__version__ < "2.13"
_END = "Expected number of connected peer ranks is : "
_GREETINGS = re.compile(rf"\[Gloo\] Rank (?:\[Gloo\] Rank | is connected to | peer ranks\. |{_END}|\d|\n)*{_END}")


def skips(reason):
    return pytest.mark.skipif(IS_OLD, reason=f"before torch 2.13, {reason}")


def own_errors(text):
    """Without the line that 2.9 prints now and then when it frees a tensor."""
    return re.sub(r".* Warning: Deallocating Tensor that still has live PyObject.*\n", "", text) if IS_OLD else text


def own_output(text):
    """Without the line that 2.9 prints for each gloo group. The ranks write it in pieces, which may be mixed."""
    while match := _GREETINGS.search(text):
        unfinished = match[0].count("[Gloo]") - match[0].count("\n")
        text = text[: match.start()] + text[match.end() :].split("\n", max(unfinished, 1))[-1]
    return text
