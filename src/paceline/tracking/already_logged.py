"""Resuming on a tracker that cannot remove anything: what it holds already is not sent again."""

import math
from collections import deque
from typing import Any

from paceline.tracking.values import kept_first


class Held:
    """A tracker that `merges` has only the last of the values that a key was given in one step."""

    def __init__(self, tracker: str, merges: bool) -> None:
        self._tracker, self._merges = tracker, merges
        self._values: dict[str, deque[tuple[int, Any]]] = {}
        self._latest: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, key: str, step: int, value: Any) -> None:
        self._values.setdefault(key, deque()).append((step, value))

    def take(self, key: str, step: int, value: Any) -> bool:
        """Whether the tracker has this key at this step."""
        queue = self._values.pop(key, deque())
        while queue and queue[0][0] < step:
            first = queue.popleft()[1]
            if queue:  # The job may have been killed before its last step's last value.
                self._compare(key, first, self._latest.pop(key, None))
        found = bool(queue) and queue[0][0] == step
        if found and self._merges:
            self._latest[key] = value
        elif found:
            self._compare(key, queue.popleft()[1], value)
        if queue:
            self._values[key] = queue
        return found

    def _compare(self, key: str, first: Any, again: Any) -> None:
        numbers = isinstance(first, int | float) and isinstance(again, int | float)
        if numbers and first != again and not (math.isnan(first) and math.isnan(again)):
            kept_first(self._tracker, key)
