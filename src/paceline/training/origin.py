"""What an optimizer was like when the script built it, so that a load can tell the script's choices from the run's."""

from dataclasses import dataclass, field
from typing import Any

import torch

from paceline.core import pickling
from paceline.training import hidden_state

_OPTIONS = ("lr", "weight_decay", "betas", "momentum", "eps")

Options = dict[str, Any]


@pickling.pickled("options", "numbers", "restored_groups", "loaded_options", "handed_out")
@dataclass
class Origin:
    """One optimizer's record."""

    options: list[Options]
    """For each group, the script's learning rate and the like."""
    numbers: hidden_state.Numbers
    restored_groups: list[int]
    """The groups that a load has added, and the script has not added again."""
    loaded_options: list[Options] | None = None
    """The `options` of the run that saved the last checkpoint to be loaded."""
    handed_out: list[int] = field(default_factory=list)
    """Digests of the entries that every rank got when the ranks' states were last merged."""

    @classmethod
    def of(cls, optimizer: Any) -> "Origin":
        """Record an optimizer as it is now."""
        return cls(list(map(options_of, optimizer.param_groups)), hidden_state.numbers_of(optimizer), [])

    def options_in_force(self, groups: list[dict[str, Any]]) -> list[Options]:
        """Those that a load has brought, but for each that the script has since set to its own again."""
        if self.loaded_options is None:
            return self.options
        in_force = [dict(options) for options in self.loaded_options]
        for options, asked, group in zip(in_force, self.options, groups, strict=False):
            present = (
                options_of(group).items() if "lr" not in group else [*options_of(group).items(), ("lr", group["lr"])]
            )
            options.update({name: asked[name] for name, value in present if asked.get(name) == _plain(value)})
        return in_force


def options_of(group: dict[str, Any]) -> Options:
    """A group's main options. Under a scheduler, `lr` is the rate that the schedule starts from."""
    options = {name: group[name] for name in _OPTIONS if name in group}
    if "initial_lr" in group:
        options["lr"] = group["initial_lr"]
    return {name: _plain(value) for name, value in options.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return float(value) if hasattr(value, "__float__") else None
