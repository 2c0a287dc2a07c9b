"""Calling an object's `load_state_dict`, and checking that its state is then the saved one."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from paceline.checkpoint.components.base import Restore, Undo
from paceline.core import differences, nested
from paceline.core.differences import Mismatch
from paceline.core.errors import CheckpointError


def plan(names: Sequence[str], holders: Sequence[Any], states: Sequence[Any]) -> Restore:
    """The plan to load each holder's state. `names` are for messages."""
    findings: list[str] = []

    def apply() -> None:
        for name, holder, state in zip(names, holders, states, strict=True):
            findings.extend(load(name, holder, state))

    def back_up() -> Undo:
        copies = [copy_of(holder) for holder in holders]

        def undo() -> None:
            for holder, state in zip(holders, copies, strict=True):
                holder.load_state_dict(state)

        return undo

    return Restore(apply, back_up=back_up, findings=findings)


def load(name: str, holder: Any, state: Any) -> list[str]:
    """Load one state. Returns what there is to say of the outcome."""
    holder.load_state_dict(with_new_containers(state))
    return report(name, differences.between(state, holder.state_dict()))


def report(name: str, found: Iterable[Mismatch]) -> list[str]:
    """A message on these differences, if there are any."""
    listed = list(found)
    if not listed:
        return []
    more = f"; and {len(listed) - 3} more" if len(listed) > 3 else ""
    return [
        f"{name} does not have the saved state after the load: {'; '.join(map(str, listed[:3]))}{more}. Build it as "
        "the saving run did, and have its load_state_dict restore all that its state_dict gives."
    ]


def with_new_containers(state: Any) -> Any:
    """A state that a `load_state_dict` may take apart, or keep and change. Its tensors are the same ones."""
    if isinstance(state, dict) or type(state) is list:
        return nested.map_children(with_new_containers, state)
    return state


def copy_of(holder: Any) -> Any:
    """A holder's state, to go back to."""
    state = holder.state_dict()
    if not isinstance(holder, Module):
        return copy.deepcopy(state)
    # A module copies values into its own tensors, so these can wait in host memory.
    plain = [tensor for tensor in nested.tensors(state) if type(tensor) is torch.Tensor and not tensor.is_meta]
    return copy.deepcopy(state, {id(tensor): tensor.to("cpu", copy=True) for tensor in plain})


def in_turn(actions: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """One action that does all of these."""

    def run_all() -> None:
        for action in actions:
            action()

    return run_all


def accepts(method: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """Whether a method can be called with such arguments."""
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # One that is written in C may have no signature.
        return True
    return True


def check_loadable(name: str, holder: Any) -> None:
    """Refuse at a save what a load would fail on, days later. This calls nothing of the holder's."""
    if not accepts(holder.load_state_dict, {}):
        raise CheckpointError(
            f"{name} could not be loaded from this checkpoint: its load_state_dict cannot be called with the state "
            "alone. Give its other arguments defaults."
        )
