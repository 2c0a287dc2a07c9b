"""Which of the script's objects hold a loader's iterator. Each function walks the whole heap, so calls are rare."""

import gc
import itertools
import weakref
from types import GeneratorType
from typing import Any

from paceline.loop import script

_WRAPPERS = (GeneratorType, enumerate, zip, map, filter, tuple, itertools.islice, itertools.chain)
_DEPTH = 6


def is_cycled(iterator: object) -> bool:
    """Whether an `itertools.cycle` reads this iterator, directly or through others."""
    held = [value for value in gc.get_objects() if type(value) is itertools.cycle]
    for _ in range(_DEPTH):
        inner = gc.get_referents(*held)
        # A running generator does not show what it holds. It is the one that is reading the iterator now.
        if any(value is iterator or (type(value) is GeneratorType and value.gi_running) for value in inner):
            return True
        held = [value for value in inner if type(value) in _WRAPPERS]
    return False


class Generators:
    """The generators that exist now. Later, this tells one that the script has kept from one that it has made anew."""

    def __init__(self) -> None:
        generators = [value for value in gc.get_objects() if type(value) is GeneratorType]
        self._running: weakref.WeakSet[Any] = weakref.WeakSet(value for value in generators if value.gi_running)
        self._waiting: weakref.WeakSet[Any] = weakref.WeakSet(value for value in generators if not value.gi_running)

    def is_caller_new(self) -> bool | None:
        """Whether the script has come here through new generators alone. None if through none."""
        frames = set(script.generator_frames()) - {generator.gi_frame for generator in self._running}
        if not frames:
            return None
        return frames.isdisjoint(generator.gi_frame for generator in self._waiting)
