"""Sizes as users write them."""

import numpy as np
import pytest

from paceline import ConfigurationError, convert_file_size_to_int
from paceline.core.sizes import size_in_bytes
from paceline.storage import export


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        *((12, 12), (np.int64(12), 12), ("12", 12), ("12B", 12), ("5K", 5000), (".5kb", 500)),
        *((" 1.5 GB ", 1_500_000_000), ("2GiB", 2**31), ("1tib", 2**40)),
    ],
)
def test_size_is_read_in_bytes(size, expected):
    assert size_in_bytes("limit", size) == expected


@pytest.mark.parametrize("size", ["", "GB", "lots", "1PB", "1iB", "-1GB", -1, 1.5, True, None])
def test_what_is_no_size_is_refused_by_its_name(size):
    with pytest.raises(ConfigurationError, match=r"limit=.* is not a size"):
        size_in_bytes("limit", size)


@pytest.mark.parametrize("size", [0, "0GB"])
def test_shard_cannot_be_empty(size):
    with pytest.raises(ConfigurationError, match=r"max_shard_size=.*from 1 up"):
        export.size_in_bytes(size)


def test_small_b_means_bits_in_a_budget_and_bytes_in_a_shard():
    assert convert_file_size_to_int("8Gb") == 10**9
    assert convert_file_size_to_int("8Gib") == 8 * 2**30
    assert export.size_in_bytes("8Gb") == 8 * 10**9
