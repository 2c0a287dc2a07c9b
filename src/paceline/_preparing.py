"""What `Accelerator.prepare` does with its arguments: find the objects in them, tell their kinds, and put them back.

An object's kind goes by its class if that is torch's, and otherwise by what it can do.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from paceline.core import nested
from paceline.core.errors import ConfigurationWarning, warn
from paceline.data.loader import cursor_of
from paceline.data.stream import web_shards
from paceline.data.user_state import has_state
from paceline.training import wrappers
from paceline.training.optimizer import PreparedOptimizer, is_optimizer
from paceline.training.prepared import Prepared
from paceline.training.scheduler import PreparedScheduler, is_scheduler


class ObjectKind(Enum):
    """In the order of preparation: each kind must find those before it prepared."""

    MODEL = auto()
    OPTIMIZER = auto()
    SCHEDULER = auto()
    LOADER = auto()
    LOADER_WRAPPER = auto()
    """An iterable that holds a `DataLoader`, as timm's prefetcher does."""
    STATEFUL = auto()


Preparer = Callable[[Any, bool | None], Any]
"""Takes an object and its `device_placement`, and returns the prepared object."""

_TORCH_KINDS: list[tuple[Any, ObjectKind]] = [
    (Module, ObjectKind.MODEL),
    (Optimizer, ObjectKind.OPTIMIZER),
    (LRScheduler | PreparedScheduler, ObjectKind.SCHEDULER),
    (DataLoader, ObjectKind.LOADER),
]


def prepare_all(
    arguments: Sequence[Any], places: Sequence[bool | None], preparers: Mapping[ObjectKind, Preparer]
) -> list[Any]:
    """The arguments, with each object in them prepared. A container that has none comes back as it is."""
    found = [
        (member, kind, place)
        for argument, place in zip(arguments, places, strict=True)
        for member, kind in _members(argument)
    ]
    prepared: dict[int, list[Any]] = {id(member): [] for member, _, _ in found}
    for member, kind, place in sorted(found, key=lambda entry: entry[1].value):
        prepared[id(member)].append(preparers[kind](member, place))
    return [_replaced(argument, prepared) for argument in arguments]


def members_of(arguments: Sequence[Any]) -> list[Any]:
    """The objects that `prepare_all` would prepare."""
    return [member for argument in arguments for member, _ in _members(argument)]


@contextmanager
def noting_what_once_passed_through(arguments: Sequence[Any], prepared: Prepared) -> Iterator[None]:
    """Add to `Prepared.once_passed_through` all that is prepared inside, but arguments of torch's classes."""
    known = set(map(id, prepared.members()))
    plain = {id(_unwrapped(value)) for value in arguments if any(isinstance(value, base) for base, _ in _TORCH_KINDS)}
    yield
    added = [member for member in prepared.members() if id(member) not in known]
    prepared.once_passed_through += [member for member in added if id(_unwrapped(member)) not in plain]


def with_prepared_loaders(prepare_loader: Preparer, wrapper: Any, place: bool | None) -> Any:
    """A shallow copy of a `ObjectKind.LOADER_WRAPPER` that holds prepared loaders."""
    clone = copy.copy(wrapper)

    def prepared(value: Any) -> Any:
        return prepare_loader(value, place) if isinstance(value, DataLoader) else nested.map_children(prepared, value)

    vars(clone).update({name: prepared(attribute) for name, attribute in _loaders_in(wrapper).items()})
    for loader in nested.leaves(_loaders_in(clone)):
        cursor_of(loader).is_wrapped = True
    return clone


def warn_of_unprepared(arguments: Sequence[Any], processes: int) -> None:
    """Say which objects look like an optimizer or a loader, and cannot be prepared as one."""
    for value in (leaf for argument in arguments for leaf in _leaves(argument)):
        if _kind_of(value) not in (None, ObjectKind.STATEFUL):
            continue
        name = type(value).__name__
        if _can(value, "step", "zero_grad"):
            warn(
                f"{name} looks like an optimizer, but lacks param_groups, state_dict or load_state_dict, so it does "
                "not follow accumulation or loss scaling. Prepare the optimizer that it holds, and build it on that.",
                ConfigurationWarning,
            )
        elif _looks_like_a_loader(value) and (processes > 1 or not has_state(value)):
            warn(
                f"{name} looks like a loader, but is no DataLoader and holds none, so prepare() does not divide its "
                "batches among the processes or track its position. Wrap it in an IterableDataset, and prepare "
                "DataLoader(that, batch_size=None).",
                ConfigurationWarning,
            )


def _kind_of(value: Any) -> ObjectKind | None:
    if type(value) in nested.SCALAR_TYPES or isinstance(value, type):
        return None
    for base, kind in _TORCH_KINDS:
        if isinstance(value, base):
            return kind
    if web_shards.is_loader(value):
        return ObjectKind.LOADER
    if is_optimizer(value):
        return ObjectKind.OPTIMIZER
    if _can(value, "__iter__") and not isinstance(value, Dataset | Sampler) and _loaders_in(value):
        return ObjectKind.LOADER_WRAPPER
    if is_scheduler(value):
        return ObjectKind.SCHEDULER
    return ObjectKind.STATEFUL if has_state(value) else None


def _unwrapped(value: Any) -> Any:
    if isinstance(value, PreparedOptimizer):
        return value.optimizer
    if isinstance(value, PreparedScheduler):
        return value.scheduler
    return wrappers.bare(value) if isinstance(value, Module) else value


def _members(argument: Any) -> list[tuple[Any, ObjectKind]]:
    return [(leaf, kind) for leaf in _leaves(argument) if (kind := _kind_of(leaf))]


def _leaves(value: Any) -> list[Any]:
    if not _is_container(value):
        return [value]
    return [leaf for item in nested.children(value) for leaf in _leaves(item)]


def _replaced(value: Any, prepared: dict[int, list[Any]]) -> Any:
    if id(value) in prepared:
        return prepared[id(value)].pop(0)
    if _is_container(value) and _members(value):
        return nested.map_children(lambda item: _replaced(item, prepared), value)
    return value


def _is_container(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and not has_state(value)


def _loaders_in(value: Any) -> dict[str, Any]:
    """The attributes that are loaders, or lists or dicts of nothing else."""

    def has_only_loaders(attribute: Any) -> bool:
        if not isinstance(attribute, list | tuple | dict):
            return isinstance(attribute, DataLoader)
        return bool(attribute) and all(isinstance(item, DataLoader) for item in nested.children(attribute))

    return {
        name: attribute for name, attribute in getattr(value, "__dict__", {}).items() if has_only_loaders(attribute)
    }


def _looks_like_a_loader(value: Any) -> bool:
    if isinstance(value, Dataset | Sampler) or not _can(value, "__iter__"):
        return False
    return hasattr(value, "dataset") or hasattr(value, "batch_size") or "loader" in type(value).__name__.lower()


def _can(value: Any, *methods: str) -> bool:
    return all(callable(getattr(value, method, None)) for method in methods)
