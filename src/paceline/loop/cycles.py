"""Refusing to save a loop over `itertools.cycle(loader)`.

That keeps the batches of one pass and repeats them, and how far it has come cannot be seen from outside. A resumed run
would repeat only the rest of the pass, for ever.
"""

import weakref
from typing import Any

from paceline.core import nested
from paceline.core.errors import ConfigurationError
from paceline.loop import holders
from paceline.loop.iteration import Iteration


class Cycles:
    """Looks for a cycle around the first pass of each of the script's readers, as late as it can: a look is slow."""

    def __init__(self) -> None:
        self._readers: set[tuple[int, str]] = set()
        self._unchecked: dict[Iteration, tuple[weakref.ref[Any], list[weakref.ref[Any]]]] = {}
        """Each pass's iterator, and the tensors of its first batch."""
        self._found = False

    def note_first_batch(self, iteration: Iteration, iterator: object, batch: Any) -> None:
        """A pass has begun."""
        key = iteration.ordinal, iteration.reader.name
        if key not in self._readers and not (iteration.maker and iteration.maker.is_for):
            self._readers.add(key)
            self._unchecked[iteration] = weakref.ref(iterator), list(map(weakref.ref, nested.tensors(batch)[:1]))

    def note_end(self, iteration: Iteration) -> None:
        """A pass ends. A cycle lets go of its iterator now, but not of its batches."""
        if iteration.ran_out and iteration.trained:
            self._check(iteration)
        self._unchecked.pop(iteration, None)

    def refuse(self) -> None:
        """Raise if the loop trains on a cycle."""
        if self._unchecked:
            for iteration in [iteration for iteration in self._unchecked if iteration.trained]:
                self._check(iteration)
        if self._found:
            raise ConfigurationError(
                "The loop reads a prepared loader through itertools.cycle, which repeats the batches of one pass from "
                "its own memory, so no checkpoint could resume it. Write `for batch in accelerator.steps(loader, "
                "max_updates)` or, in place of cycle(loader), "
                "`itertools.chain.from_iterable(itertools.repeat(loader))`."
            )

    def _check(self, iteration: Iteration) -> None:
        if (watched := self._unchecked.pop(iteration, None)) is not None:
            iterator, tensors = watched
            if all(tensor() is not None for tensor in tensors):
                self._found = self._found or holders.is_cycled(iterator())
