"""Which parameters the script has frozen or unfrozen while training. No `state_dict` says, so a resume repeats it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch.nn import Parameter

from paceline.core import pickling

Named = dict[str, Parameter]


@pickling.pickled("at_first", "has_begun")
@dataclass
class Freezing:
    """What is set before the first backward pass is the script's choice, and a load leaves that alone."""

    at_first: dict[str, bool] = field(default_factory=dict)
    """Each parameter's `requires_grad` when training began."""
    has_begun: bool = False

    def note_prepared(self, parameters: Named) -> None:
        """Record a new model. A loop that never calls `Accelerator.backward` has only this record."""
        self.at_first = _flags(parameters) | self.at_first

    def begin(self, parameters: Named) -> None:
        """Record all models at the first backward pass."""
        self.at_first = _flags(parameters)
        self.has_begun = True

    def changes(self, parameters: Named) -> dict[str, bool]:
        """The `requires_grad` of each parameter in which that has changed."""
        return {name: flag for name, flag in _flags(parameters).items() if self.at_first.get(name, flag) != flag}

    def repeat(self, changes: dict[str, bool], parameters: Named) -> None:
        """Make the changes that a saving run had made."""
        if not self.has_begun:
            self.begin(parameters)
        for name in changes.keys() & parameters.keys():
            self.at_first[name] = not changes[name]
            parameters[name].requires_grad_(changes[name])

    def back_up(self, parameters: Named) -> Callable[[], None]:
        """A function that undoes `repeat`."""
        flags = _flags(parameters)
        at_first = dict(self.at_first)
        has_begun = self.has_begun

        def undo() -> None:
            self.at_first = at_first
            self.has_begun = has_begun
            for name, flag in flags.items():
                parameters[name].requires_grad_(flag)

        return undo


def _flags(parameters: Named) -> dict[str, bool]:
    return {name: parameter.requires_grad for name, parameter in parameters.items()}
