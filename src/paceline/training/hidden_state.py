"""What an optimizer or a scheduler has changed in itself, and leaves out of its `state_dict`.

A schedule-free wrapper leaves out its mode, timm's plateau schedule its count of bad epochs, and SAM the optimizer
that it steps. So numbers and flags are recorded when the object is prepared, and a checkpoint holds those that have
changed since, with the state of each optimizer inside. The others are the script's settings, and stay its own.
"""

from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Numbers = dict[str, bool | int | float | None]
"""By path: an attribute's name, after those of the objects that lead to it, joined by dots."""


def numbers_of(holder: Any) -> Numbers:
    """The numbers, flags and Nones in an object, and in the optimizers and schedulers that it holds."""
    if is_torchs(holder):
        return {}
    return {
        f"{path}{name}": value
        for path, part in _parts(holder)
        for name, value in getattr(part, "__dict__", {}).items()
        if value is None or type(value) in (bool, int, float)
    }


def capture(holder: Any, at_first: Numbers) -> dict[str, Any]:
    """What `restore` needs. `at_first` is what `numbers_of` gave when the object was prepared."""
    numbers = numbers_of(holder)
    return {"numbers": numbers, "changed": _changed(numbers, at_first)}


def restore(holder: Any, at_first: Numbers, saved: dict[str, Any]) -> None:
    """Set each number that the saving run had changed, or that this one has."""
    parts = dict(_parts(holder))
    for name in {*saved["changed"], *_changed(numbers_of(holder), at_first)} & saved["numbers"].keys():
        path, dot, attribute = name.rpartition(".")
        part = parts.get(path + dot)
        # An attribute that was None at the save may hold an object by now, which the load has built.
        if part is not None and isinstance(vars(part).get(attribute), int | float | None):
            vars(part)[attribute] = saved["numbers"][name]


def inner_optimizers(optimizer: Any) -> dict[str, Optimizer]:
    """The optimizers that one holds, by path."""
    if is_torchs(optimizer):
        return {}
    return {path: part for path, part in _parts(optimizer) if path and isinstance(part, Optimizer)}


def _changed(numbers: Numbers, at_first: Numbers) -> list[str]:
    return [name for name, value in numbers.items() if name not in at_first or at_first[name] != value]


def _parts(holder: Any) -> Iterator[tuple[str, Any]]:
    # A scheduler's optimizer is saved by itself.
    kinds = (Optimizer, LRScheduler) if hasattr(holder, "param_groups") else LRScheduler
    found = [("", holder)]
    for path, part in found:
        yield path, part
        for name, value in getattr(part, "__dict__", {}).items():
            if isinstance(value, kinds) and all(value is not known for _, known in found):
                found.append((f"{path}{name}.", value))


def is_torchs(holder: Any) -> bool:
    """Whether its class is one of torch's own, whose `state_dict` leaves nothing out."""
    return type(holder).__module__.startswith("torch.")
