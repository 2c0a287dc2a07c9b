"""A keyed shuffle of any length, any part of which can be computed without the rest.

Stored positions refer to this order, so it can never change. That is why it uses no library's generator.

A short range is sorted by random tags. A long one goes through a Feistel network, a block of positions at a time.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_SMALL = 4096
_BLOCK = 32768
_MOST_AHEAD = 64
_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Permutation:
    """The numbers below `length`, in the order that `key` chooses. It is read by slices."""

    def __init__(self, length: int, key: int) -> None:
        self.length = length
        self._key = np.uint64(key)
        self._block = -1
        self._values = array("q")
        """Those of `_block`, the latest that was asked for."""
        self._ahead: dict[tuple[int, ...], tuple[int, Any]] = {}
        """For each batch of a step that `at` was asked for: the first step that has been computed, and a row each."""
        bits = (length - 1).bit_length()
        self._low_bits = np.uint64(bits // 2)
        self._high_bits = np.uint64(bits - bits // 2)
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
                self._values = array("q", self._compute(block).tobytes())
                self._block = block
            part = self._values[offset : offset + stop - start]
            values += part
            start += len(part)
        return values

    def part(self, start: int, stop: int) -> Sequence[int]:
        """A slice that is computed only where it is read, as for a rank that wants only its own batch of a step."""
        positions = range(self.length)[start:stop]
        return _LazySlice(self, positions) if self.length > _SMALL and positions else self[start:stop]

    def at(self, positions: range, stride: int) -> "array[int]":
        """The numbers at a few places of a long range. Those `stride` further on, and so on, are computed with them."""
        if not 0 < len(positions) <= _SMALL:
            return array("q", self._values_at(np.array(positions, dtype=np.uint64)).tobytes())
        turn, offset = divmod(positions.start, stride)
        key = offset, len(positions), positions.step, stride
        first, rows = self._ahead.get(key, (turn, ()))
        if not first <= turn < first + len(rows):
            first = turn
            count = min(_SMALL // len(positions), _MOST_AHEAD, (self.length - 1 - max(positions)) // stride + 1)
            places = np.add.outer(np.arange(count) * stride, np.array(positions)).astype(np.uint64)
            rows = self._values_at(places.ravel()).reshape(places.shape)
            self._ahead[key] = first, rows
        return array("q", rows[turn - first].tobytes())

    def _compute(self, block: int) -> Words:
        return self._values_at(np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self.length), dtype=np.uint64))

    def _values_at(self, positions: Words) -> Words:
        if self.length <= _SMALL:
            # A Feistel network over a few bits is visibly biased. Sorting by random tags is not.
            return np.argsort(_mix(_mix(positions * _GOLDEN + self._key) ^ self._key), kind="stable").astype(np.uint64)
        values = self._encipher(positions)
        # The network permutes up to the next power of two. Following a value until it is in range permutes the range.
        outside = np.flatnonzero(values >= self.length)
        while outside.size:
            again = self._encipher(values[outside])
            values[outside] = again
            outside = outside[again >= self.length]
        return values

    def _encipher(self, values: Words) -> Words:
        if not self._rounds:
            self._rounds = self._make_rounds()
        left = values >> self._low_bits
        right = values & _mask(self._low_bits)
        for scramble in self._rounds:
            left ^= scramble(right)
            left, right = right, left
        joined: Words = (left << self._low_bits) | right
        return joined

    def _make_rounds(self) -> list[Callable[[Words], Words]]:
        bits_in = self._low_bits
        bits_out = self._high_bits
        rounds = []
        for key in _mix(np.arange(1, _ROUNDS + 1, dtype=np.uint64) * _GOLDEN + self._key):
            rounds.append(_round(key, bits_in, bits_out))
            bits_in, bits_out = bits_out, bits_in  # The halves change places in each round.
        return rounds


class _LazySlice(Sequence[int]):
    def __init__(self, permutation: Permutation, positions: range) -> None:
        self._permutation = permutation
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self._permutation.at(self._positions[index], len(self))
        return self[index : index + 1 or None][0]

    def __iter__(self) -> Iterator[int]:
        return iter(self._permutation.at(self._positions, len(self)))


def _round(key: np.uint64, bits_in: np.uint64, bits_out: np.uint64) -> Callable[[Words], Words]:
    """One round's function from one half to the other. For a narrow half, a table of its results is quicker."""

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
