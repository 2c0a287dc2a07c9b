"""The phases of an update, for an optimizer that makes one through several methods of its own."""

from typing import Any


class Phases(dict[int, set[str]]):
    """By the optimizer's id: the methods that have changed the weights in its present update. A batch clears this."""

    def goes_on(self, optimizer: Any, method: str) -> bool:
        """A method has changed the weights. Returns whether that belongs to an update which another has begun."""
        called = self.setdefault(id(optimizer), set())
        if method in called:
            called.clear()
        called.add(method)
        return len(called) > 1

    def end(self, optimizer: Any) -> bool:
        """The optimizer makes its `step`. Returns whether another method has begun that update."""
        return self.pop(id(optimizer), None) is not None
