"""Sequences whose items are worked out when they are asked for, so that their length costs nothing."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Computed(Sequence[T], Generic[T]):
    """`function(0)`, `function(1)` and so on. It pickles in a few bytes, if the function does. A slice is a list."""

    __slots__ = ("_function", "_length")

    def __init__(self, function: Callable[[int], T], length: int) -> None:
        self._function = function
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        numbers = range(self._length)[index]
        return self._function(numbers) if isinstance(numbers, int) else list(map(self._function, numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        return Computed, (self._function, self._length)


def runs(function: Callable[[int], T], length: int) -> tuple[tuple[T, int], ...]:
    """Each value of `Computed(function, length)` with its count, for a function whose equal values lie together."""
    found = []
    start = 0
    while start < length:
        value = function(start)
        stop = length
        if start < length - 1 and function(length - 1) != value:
            stop = bisect_left(range(length), True, start, key=lambda at, value=value: function(at) != value)  # type: ignore[misc]
        found.append((value, stop - start))
        start = stop
    return tuple(found)
