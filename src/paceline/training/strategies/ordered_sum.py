"""Summing along one fixed binary tree, so that the bits do not depend on who holds which leaves."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

Node = tuple[int, int]
"""A level and an index. It covers the leaves from index << level up to (index + 1) << level."""


def fold(partial: dict[Node, T], node: Node, value: T, leaves: int, add: Callable[[T, T], T]) -> None:
    """Put a node's sum into `partial`, and merge it upwards for as long as its sibling is there."""
    level, index = node
    while 1 << level < leaves:
        if (index ^ 1) << level < leaves:
            if (level, index ^ 1) not in partial:
                break
            sibling = partial.pop((level, index ^ 1))
            value = add(sibling, value) if index & 1 else add(value, sibling)
        level, index = level + 1, index >> 1
    partial[level, index] = value
