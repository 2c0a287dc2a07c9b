"""True and false from text mean the same in a variable, a flag, a config file and a setting."""

import argparse

import pytest
from accelerate.utils import str_to_bool as accelerates

from paceline import ConfigurationError, FullyShardedDataParallelPlugin
from paceline.cli import parsers
from paceline.compat.machine import str_to_bool
from paceline.config import environment


def variable(text):
    with environment.changed({"SWITCH": text}):
        return environment.switch("SWITCH")


def setting(text):
    return FullyShardedDataParallelPlugin(reshard_after_forward=text).reshard_after_forward


READERS = [variable, setting, parsers.boolean, parsers.resharding, str_to_bool]


@pytest.mark.parametrize("read", READERS)
def test_each_spelling_means_what_it_does_in_accelerate(read):
    for text in ["true", "Yes", "ON", "y", "T", "1", "False", "no", "Off", "N", "f", "0"]:
        assert read(text) == accelerates(text), text


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("text", ["maybe", "tru", "-1"])
def test_other_text_is_refused(read, text):
    with pytest.raises((ConfigurationError, argparse.ArgumentTypeError), match=f"'{text}' is not valid"):
        read(text)
