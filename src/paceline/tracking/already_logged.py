"""Resuming on a tracker that cannot remove anything: what it holds already is not sent again."""

import math
from collections import deque
from typing import Any

from paceline.tracking.values import warn_first_value_stays


class AlreadyLogged:
    """The values that an earlier job logged beyond the checkpoint. It is false once this job has passed them all.

    A tracker that `merges` has only the last of the values that a key was given in one step.
    """

    def __init__(self, tracker: str, merges: bool) -> None:
        self._tracker = tracker
        self._merges = merges
        self._values: dict[str, deque[tuple[int, Any]]] = {}
        """By key, the earlier job's steps and values in the order in which it logged them."""
        self._latest: dict[str, Any] = {}
        """With `merges`: this job's latest value for each key, which is compared when the key's next step comes."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def add(self, key: str, step: int, value: Any) -> None:
        """Note a value of the earlier job."""
        self._values.setdefault(key, deque()).append((step, value))

    def take(self, key: str, step: int, value: Any) -> bool:
        """Whether the tracker has this key at this step. It warns if that is with another value."""
        queue = self._values.pop(key, deque())
        while queue and queue[0][0] < step:
            _, first = queue.popleft()
            if queue:  # The job may have been killed before its last step's last value.
                self._compare(key, first, self._latest.pop(key, None))
        found = bool(queue) and queue[0][0] == step
        if found and self._merges:
            self._latest[key] = value
        elif found:
            _, first = queue.popleft()
            self._compare(key, first, value)
        if queue:
            self._values[key] = queue
        return found

    def _compare(self, key: str, first: Any, again: Any) -> None:
        are_numbers = isinstance(first, int | float) and isinstance(again, int | float)
        if are_numbers and first != again and not (math.isnan(first) and math.isnan(again)):
            warn_first_value_stays(self._tracker, key)
