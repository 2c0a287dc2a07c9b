"""A keyed shuffle of any length, any part of which can be computed without the rest.

Stored positions refer to this order, so it can never change. That is why it uses no library's generator.
"""

from array import array
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_SMALL = 4096
_BLOCK = 32768
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Permutation:
    def __init__(self, length: int, key: int) -> None:
        self.length = length
        self._key = np.uint64(key)
        self._block = -1
        self._values = array("q")
        bits = (length - 1).bit_length()
        self._widths = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        self._rounds: list[Callable[[Words], Words]] = []

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> "array[int]":
        start, stop, _ = span.indices(self.length)
        first = self._block * _BLOCK
        if first <= start <= stop <= first + len(self._values):
            return self._values[start - first : stop - first]
        values = array("q")
        while start < stop:
            block, offset = divmod(start, _BLOCK)
            if block != self._block:
                self._block, self._values = block, array("q", self._compute(block).tobytes())
            part = self._values[offset : offset + stop - start]
            values += part
            start += len(part)
        return values

    def _compute(self, block: int) -> Words:
        places = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self.length), dtype=np.uint64)
        if self.length <= _SMALL:
            # A Feistel network over a few bits is visibly biased. Sorting by random tags is not.
            return np.argsort(_mix(_mix(places * _GOLDEN + self._key) ^ self._key), kind="stable").astype(np.uint64)
        values = self._encipher(places)
        # The network permutes up to the next power of two. Following a value until it is in range permutes the range.
        outside = np.flatnonzero(values >= self.length)
        while outside.size:
            values[outside] = again = self._encipher(values[outside])
            outside = outside[again >= self.length]
        return values

    def _encipher(self, values: Words) -> Words:
        if not self._rounds:
            keys = _mix(np.arange(1, _ROUNDS + 1, dtype=np.uint64) * _GOLDEN + self._key)
            self._rounds = [_round(key, *self._widths[:: -1 if at % 2 else 1]) for at, key in enumerate(keys)]
        low = self._widths[0]
        left, right = values >> low, values & _mask(low)
        for scramble in self._rounds:
            left ^= scramble(right)
            left, right = right, left
        joined: Words = (left << low) | right
        return joined


def _round(key: np.uint64, bits_in: np.uint64, bits_out: np.uint64) -> Callable[[Words], Words]:
    def scramble(half: Words) -> Words:
        return _mix(half * _GOLDEN + key) & _mask(bits_out)

    if 1 << int(bits_in) > _SMALL:
        return scramble
    table = scramble(np.arange(1 << int(bits_in), dtype=np.uint64))
    return lambda half: table.take(half.view(np.int64), mode="wrap")


def _mask(bits: np.uint64) -> np.uint64:
    return np.uint64((1 << int(bits)) - 1)


def _mix(values: Words) -> Words:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
