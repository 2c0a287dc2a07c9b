"""Restored positions that the resumed script may have no use for.

A script often reads a second loader inside its training pass, through a generator that calls `iter` on demand. If the
resumed run never enters that pass's body, the iterator never comes to be, and so is not seen to go when the script
drops the generator. Whether the loader's next pass goes on from its position then depends on who asks for it.
"""

from collections.abc import Collection

from paceline.loop import holders


class Doubts:
    """The loaders with such a position."""

    def __init__(self) -> None:
        self.loaders: set[int] = set()
        self._generators: holders.Generators | None = None

    def add(self, loaders: Collection[int]) -> None:
        """From now on, a generator that the script makes begins a new pass over these."""
        if loaders:
            self.loaders.update(loaders)
            self._generators = holders.Generators()

    def is_new_pass(self, loader: int, renewed: Collection[int]) -> bool:
        """The script begins to read a loader. Where no generator tells, the journal's `renewed` loaders decide."""
        if loader not in self.loaders or self._generators is None:
            return False
        self.loaders.remove(loader)
        is_new = self._generators.is_caller_new()
        return loader in renewed if is_new is None else is_new
