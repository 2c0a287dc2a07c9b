"""torch's `ZeroRedundancyOptimizer`, whose `state_dict` needs a collective before it.

Each rank saves the state that it holds, numbered as in the whole optimizer, which is the form that the class loads.
"""

import sys
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer


def is_one(optimizer: Any) -> bool:
    """Whether an optimizer is of that class."""
    package = sys.modules.get("torch.distributed.optim")  # Its import is slow, and a script that uses it has done that.
    return package is not None and isinstance(optimizer, package.ZeroRedundancyOptimizer)


def own_state(optimizer: Any) -> dict[str, Any]:
    """The groups, and the state of this rank's parameters."""
    held = optimizer.optim.state
    state = {index: held[parameter] for index, parameter in _owned(optimizer).items() if parameter in held}
    return {"state": state, "param_groups": Optimizer.state_dict(optimizer)["param_groups"]}


def consolidated_state(optimizer: Any) -> dict[int, Any]:
    """All parameters' states, if the script has gathered them on this rank."""
    with suppress(RuntimeError):
        return dict(optimizer.state_dict()["state"])
    return {}


def own_part(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A state without the parameters of other ranks."""
    owned = _owned(optimizer)
    return state | {"state": {index: entry for index, entry in state["state"].items() if index in owned}}


def _owned(optimizer: Any) -> dict[int, Any]:
    own = {parameter for group in optimizer.optim.param_groups for parameter in group["params"]}
    everyone = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {index: parameter for index, parameter in enumerate(everyone) if parameter in own}
