"""A keyed shuffle of any length, any part of which can be computed without the rest.

Stored positions refer to this order, so it can never change. That is why it uses no library's generator.
"""

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_BLOCK = 4096
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Permutation:
    def __init__(self, length: int, key: int) -> None:
        self.length = length
        self._key = np.uint64(key)
        self._block = -1
        self._values: list[int] = []

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> list[int]:
        start, stop, _ = span.indices(self.length)
        values: list[int] = []
        while start < stop:
            block, offset = divmod(start, _BLOCK)
            if block != self._block:
                self._block, self._values = block, self._compute(block).tolist()
            part = self._values[offset : offset + stop - start]
            values += part
            start += len(part)
        return values

    def _compute(self, block: int) -> Words:
        places = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self.length), dtype=np.uint64)
        if self.length <= _BLOCK:
            # A Feistel network over a few bits is visibly biased. Sorting by random tags is not.
            return np.argsort(_mix(_mix(places * _GOLDEN + self._key) ^ self._key), kind="stable").astype(np.uint64)
        values = self._encipher(places)
        # The network permutes up to the next power of two. Following a value until it is in range permutes the range.
        while (outside := np.flatnonzero(values >= self.length)).size:
            values[outside] = self._encipher(values[outside])
        return values

    def _encipher(self, values: Words) -> Words:
        bits = (self.length - 1).bit_length()
        low, high = np.uint64(bits // 2), np.uint64(bits - bits // 2)
        one = np.uint64(1)
        left, right = values >> low, values & ((one << low) - one)
        for key in _mix(np.arange(1, _ROUNDS + 1, dtype=np.uint64) * _GOLDEN + self._key):
            left, right = right, (left ^ _mix(right * _GOLDEN + key)) & ((one << high) - one)
            low, high = high, low
        joined: Words = (left << low) | right
        return joined


def _mix(values: Words) -> Words:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
