"""The script's own values that checkpoints hold."""

import copy
from types import SimpleNamespace
from typing import Any

from paceline.core import pickling


@pickling.pickled("namespace")
class Variables:
    """What is behind `Accelerator.variables`."""

    def __init__(self) -> None:
        self.namespace = SimpleNamespace()

    def declare(self, initial: dict[str, Any]) -> SimpleNamespace:
        """Add names. One that has a value keeps it."""
        for name, value in initial.items():
            if name not in vars(self.namespace):
                setattr(self.namespace, name, value)
        return self.namespace

    def state(self) -> dict[str, Any]:
        """The values themselves, and no copies."""
        return dict(vars(self.namespace))

    def load(self, state: dict[str, Any]) -> None:
        """Take copies of these values, so that they can be loaded once more. Other names keep theirs."""
        vars(self.namespace).update(copy.deepcopy(state))
