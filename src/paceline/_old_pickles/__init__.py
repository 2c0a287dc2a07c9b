"""Loading the pickles of release 0.1.0, which name classes by paths that are gone and hold `vars(self)`.

Each module here covers one part of the package, with two tables:

- `MOVED` maps an old module to its classes and functions, each with the path that it has now. `finder` serves it.
- `UPGRADES` maps a class's present path to a function from its old state to today's. `pickling.unpack` calls that.

An upgrade may look into Paceline's private objects in its state, but not into users' objects or prepared ones: the
graph has cycles through those, so they may be half built. Importing this package imports no torch.
"""

from typing import Any

from paceline._old_pickles import bigmodel, data, settings, tracking, training

_PARTS = (bigmodel, data, settings, tracking, training)


def moved_modules() -> dict[str, dict[str, str]]:
    """For each module that is gone: where its names are now."""
    return {module: names for part in _PARTS for module, names in part.MOVED.items()}


def upgrade(kind: type, state: Any) -> Any:
    """The state that an object of this class would have today. Without an entry, its fields have not changed."""
    upgrades = {path: function for part in _PARTS for path, function in part.UPGRADES.items()}
    for base in kind.__mro__:
        if function := upgrades.get(f"{base.__module__}.{base.__qualname__}"):
            return function(state)
    return state
