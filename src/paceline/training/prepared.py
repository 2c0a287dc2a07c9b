"""The models, optimizers and schedulers that one accelerator has prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module, Parameter

from paceline.core import torch_private
from paceline.training import wrappers
from paceline.training.freezing import Freezing
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.scheduler import PreparedScheduler


@dataclass
class Prepared:
    """Each list is in the order of preparation, which is also the order in a checkpoint."""

    models: list[Module] = field(default_factory=list)
    optimizers: list[PreparedOptimizer] = field(default_factory=list)
    schedulers: list[PreparedScheduler] = field(default_factory=list)
    accumulated: Sequence[Any] = ()
    """What the script passed to the `accumulate()` block in progress."""
    classes_before_marks: tuple[type, ...] = ()
    """In a pickle of release 0.1.0, the trained models' classes. Copies that it made of those have no mark."""
    once_passed_through: list[Any] = field(default_factory=list)
    """Those that came in a list or a dict, or have no class of torch's. Checkpoints of release 0.1.0 lack them."""
    freezing: Freezing = field(default_factory=Freezing)

    def members(self) -> list[Any]:
        """The models, optimizers and schedulers."""
        return [*self.models, *self.optimizers, *self.schedulers]

    def named_parameters(self) -> dict[str, Parameter]:
        """The models' parameters, each by its model's number and its name there, such as `0.head.weight`."""
        return {
            f"{number}.{wrappers.plain_name(name)}": parameter
            for number, model in enumerate(self.models)
            for name, parameter in wrappers.bare(model).named_parameters()
        }

    def parameters(self) -> list[Parameter]:
        """Those of `all_parameters` that are trained."""
        return [parameter for parameter in self.all_parameters() if parameter.requires_grad]

    def all_parameters(self) -> list[Parameter]:
        """The parameters of the models and the optimizers, once each."""
        others = [module for module in self.accumulated if isinstance(module, Module) and module not in self.models]
        lists = [torch_private.parameters_in(module) for module in (*self.models, *others)]
        lists += [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]
        # By identity, because a tensor's own hash is a call into Python.
        return list({id(parameter): parameter for listed in lists for parameter in listed}.values())
