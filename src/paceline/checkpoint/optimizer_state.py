"""Pure functions on what an optimizer's `state_dict` gave.

torch's format is *standard*: `param_groups` numbers the parameters, and `state` has an entry for some numbers. Any
other format is stored and loaded as it is.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from paceline.core import differences, nested, ties
from paceline.core.errors import ResumeError
from paceline.core.fingerprint import fingerprint

_PARAMETER = "parameter"
_ADDRESS = "id of parameter"
_SAMPLE = 4096


def is_standard(state: Any, parameters: int | None = None) -> bool:
    """Whether a state has torch's format, and is for this many parameters if that is given."""
    if not (isinstance(state, dict) and isinstance(state.get("state"), dict)):
        return False
    groups = state.get("param_groups")
    if not (isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)):
        return False
    numbers = [number for group in groups for number in group["params"]]
    return all(type(number) is int for number in numbers) and parameters in (None, len(numbers))


def with_numbered_keys(state: Any, parameters: Sequence[torch.Tensor]) -> Any:
    """Replace each key that is a parameter or its `id`, neither of which means anything in another process."""
    numbers = {id(parameter): number for number, parameter in enumerate(parameters)}

    def replace(key: Any) -> Any:
        if isinstance(key, torch.Tensor) and id(key) in numbers:
            return _PARAMETER, numbers[id(key)]
        return (_ADDRESS, numbers[key]) if type(key) is int and key in numbers else key

    return _with_keys(state, replace)


def with_live_keys(state: Any, parameters: Sequence[torch.Tensor]) -> Any:
    """Undo `with_numbered_keys`, with this run's parameters."""

    def replace(key: Any) -> Any:
        if not (type(key) is tuple and len(key) == 2 and key[0] in (_PARAMETER, _ADDRESS)):
            return key
        return parameters[key[1]] if key[0] == _PARAMETER else id(parameters[key[1]])

    return _with_keys(state, replace)


def reordered(state: dict[str, Any], sources: Sequence[int]) -> dict[str, Any]:
    """A standard state in which the parameter at each place has the state of the one that was at `sources[place]`."""
    numbers = [number for group in state["param_groups"] for number in group["params"]]
    moved = {number: numbers[source] for number, source in zip(numbers, sources, strict=True)}
    entries = {number: state["state"][old] for number, old in moved.items() if old in state["state"]}
    others = {key: entry for key, entry in state["state"].items() if key not in moved}
    groups = [{key: value for key, value in group.items() if key != "param_names"} for group in state["param_groups"]]
    return state | {"state": entries | others, "param_groups": groups}


def digest(state: Any) -> int:
    """Tells a rank's state from another's. Of a large tensor it reads evenly spaced values, to keep a save short."""

    def sampled(value: Any) -> Any:
        if isinstance(value, dict):
            return sorted(((str(key), sampled(item)) for key, item in value.items()), key=lambda pair: pair[0])
        if isinstance(value, torch.Tensor) and ties.is_plain(value) and value.numel() > 2 * _SAMPLE:
            return value.detach().reshape(-1)[:: value.numel() // _SAMPLE | 1]
        return nested.map_children(sampled, value)

    return fingerprint(sampled(state))


def entry_digests(states: Sequence[Any]) -> list[int]:
    """The `digest` of each parameter's entry in these standard states, with its number."""
    return [digest([key, entry]) for state in states for key, entry in state["state"].items()]


def merged(number: int, states: Sequence[Any], processes: int, later_wins: bool, handed_out: Collection[int]) -> Any:
    """One state that has each parameter's entry from the rank that kept it.

    `handed_out` are the `entry_digests` of an earlier such state. A rank that still has one has not stepped it.
    """
    refusal = ResumeError(
        f"Optimizer {number} had a different state on each of {processes} processes, and not just of different "
        f"parameters, so it cannot be divided anew. Resume on {processes} processes, or load without the optimizer."
    )
    if not all(map(is_standard, states)):
        raise refusal
    entries: dict[Any, Any] = {}
    untouched: dict[Any, Any] = {}
    for state in states:
        for key, entry in state["state"].items():
            if handed_out and digest([key, entry]) in handed_out:
                untouched[key] = entry
                continue
            if entries.get(key) and entry and not later_wins and not _is_close(entries[key], entry):
                raise refusal
            if entry and (later_wins or not entries.get(key)):
                entries[key] = entry
    return states[0] | {"state": untouched | entries}


def _is_close(first: Any, second: Any) -> bool:
    """Ranks on different hardware may round apart."""
    for difference in differences.between(first, second):
        pair = difference.saved, difference.live
        if not all(isinstance(one, torch.Tensor) for one in pair) or pair[0].shape != pair[1].shape:
            return False
        if (pair[0].double() - pair[1].double()).norm() > 1e-5 * pair[0].double().norm():
            return False
    return True


def _with_keys(value: Any, replace: Any) -> Any:
    if isinstance(value, dict):
        items = {replace(key): _with_keys(item, replace) for key, item in value.items()}
        if all(new is old for new, old in zip(items, value, strict=True)):
            return nested.with_items(value, items)
        return items
    return [_with_keys(item, replace) for item in value] if type(value) is list else value
