"""Whether saved weights and optimizer states fit the run's objects. These checks change nothing."""

from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from paceline.core.dtensor import local
from paceline.core.errors import ResumeError
from paceline.core.ties import identity

_MOMENTS = {"exp_avg", "momentum_buffer", "square_avg", "sum", "ax", "prev", "variance"}


def check_count(what: str, saved: int, here: int, fewer_is_fine: bool) -> None:
    """The run has as many objects of a kind as were saved."""
    if here > saved or (here < saved and not fewer_is_fine):
        call = "register_for_checkpointing" if what == "registered objects" else "prepare"
        raise ResumeError(
            f"The checkpoint has {saved} {what}, but this run has {here}. Pass the same ones to {call}, in the same "
            "order, before loading."
        )


def lacking(holders: list[Any]) -> list[str]:
    """The warning for prepared objects of which the checkpoint has nothing."""
    if not holders:
        return []
    names = ", ".join(type(holder).__name__ for holder in holders)
    return [f"The checkpoint has no state for {names}, which so starts afresh. Checkpoints from now on will have it."]


def check_kind(what: str, saved: str, value: object) -> None:
    """An object's class has the saved name."""
    if saved != type(value).__name__:
        raise ResumeError(f"{what} was saved as {saved}, but is {type(value).__name__}. Use the same kind.")


def check_registered(saved: list[str], objects: list[Any]) -> None:
    """The registered objects are in the saved order, as far as their classes' names show."""
    check_count("registered objects", len(saved), len(objects), fewer_is_fine=False)
    here = [type(holder).__name__ for holder in objects]
    # A class may have been renamed, but a name in another's place is a mix-up.
    if any(then != now and (then in here or now in saved) for then, now in zip(saved, here, strict=True)):
        raise ResumeError(
            f"The registered objects were {saved} at the save, but are {here}. Register them in the same order."
        )


def check_model(number: int, module: Module, own: dict[str, Any], saved: dict[str, Any], strict: bool) -> None:
    """A model has the saved names, shapes and ties. `own` is its `state_dict`."""
    missing = [key for key in own if key not in saved]
    extra = [key for key in saved if key not in own]
    if strict and (missing or extra):
        raise ResumeError(
            f"Model {number} is not the saved one: the checkpoint lacks {_some(missing)} and has {_some(extra)} "
            "besides. Build the same model, or pass strict=False."
        )
    _check_parameters(number, _parameters_in(own, module), saved)


def _parameters_in(state: dict[str, Any], module: Module) -> dict[str, Any]:
    """The entries that are parameters, under whatever names. A buffer may be resized by its module as it loads."""
    by_name = {name: one for name, one in module.named_parameters(remove_duplicate=False) if not is_lazy(one)}
    by_memory = {identity(parameter): parameter for parameter in by_name.values()}
    found = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and not is_lazy(value):
            named = by_name.get(key)
            found[key] = named if named is not None and named.shape == value.shape else by_memory.get(identity(value))
    return {key: parameter for key, parameter in found.items() if parameter is not None}


def _check_parameters(number: int, own: dict[str, Any], saved: dict[str, Any]) -> None:
    first_names: dict[Any, str] = {}
    for key, value in own.items():
        if key not in saved:
            continue
        if saved[key].shape != value.shape:
            raise ResumeError(
                f"{key} of model {number} was saved with shape {tuple(saved[key].shape)}, but has "
                f"{tuple(value.shape)}. Build the same model."
            )
        first = first_names.setdefault(identity(value), key)
        if identity(saved[first]) != identity(saved[key]) and not torch.equal(local(saved[first]), local(saved[key])):
            raise ResumeError(
                f"{first} and {key} of model {number} are tied, but differ in the checkpoint. Untie them."
            )


def resized_buffers(module: Module, saved: dict[str, Any]) -> list[str]:
    """The buffers that were saved with another shape. Only their module's load shows whether it can resize them."""
    shapes = {key: value.shape for key, value in saved.items() if isinstance(value, torch.Tensor)}
    buffers = {key: buffer for key, buffer in module.named_buffers() if key in shapes and not is_lazy(buffer)}
    return [key for key, buffer in buffers.items() if buffer.shape != shapes[key]]


def check_scheduler(number: int, own: dict[str, Any], saved: dict[str, Any]) -> None:
    """A scheduler that is made of others has as many as were saved."""
    for key in own.keys() & saved.keys():
        now = own[key]
        then = saved[key]
        if _is_list_of_states(now) and _is_list_of_states(then):
            if len(now) != len(then):
                raise ResumeError(
                    f"Scheduler {number} was saved with {len(then)} parts, but has {len(now)}. Build the same one."
                )
            for own_part, saved_part in zip(now, then, strict=True):
                check_scheduler(number, own_part, saved_part)


def _is_list_of_states(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def check_moments(number: int, optimizer: Optimizer, parameters: list[Any], saved: dict[str, Any]) -> None:
    """In one of torch's own optimizers, each saved moment has its parameter's shape."""
    if not type(optimizer).__module__.startswith("torch.optim."):
        return
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    for index, parameter in zip(indices, parameters, strict=True):
        for name, moment in saved["state"].get(index, {}).items():
            is_moment = name in _MOMENTS and isinstance(moment, torch.Tensor) and not is_lazy(parameter)
            if is_moment and moment.shape != parameter.shape:
                raise ResumeError(
                    f"Parameter {index} of optimizer {number} was saved with shape {tuple(moment.shape)}, but has "
                    f"{tuple(parameter.shape)}. Build it with the same parameters, in the same order."
                )


def check_optimizer(number: int, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """An optimizer's groups have the sizes that they have in a state of torch's format."""
    then = [len(group["params"]) for group in saved["param_groups"]]
    check_groups(number, then, [len(group["params"]) for group in optimizer.param_groups])


def check_groups(number: int, then: list[int], now: list[int]) -> None:
    """An optimizer's groups have the saved sizes."""
    if then != now:
        raise ResumeError(
            f"Optimizer {number} was saved with groups of {then} parameters, but has {now}. Build it with the same "
            "groups."
        )


def _some(keys: list[str]) -> str:
    shown = ", ".join(keys[:5]) or "nothing"
    return f"{shown} and {len(keys) - 5} more" if len(keys) > 5 else shown
