"""State that lives in the user's samplers and datasets."""

import inspect
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Sampler, Subset

from paceline.core import nested
from paceline.core.fingerprint import fingerprint
from paceline.data import held, huggingface
from paceline.data.state import RESTART, MismatchError, PickledState, freeze
from paceline.data.stream import lit_chunks, web_shards

_NO_WRAPPERS = ("Dataset", "IterableDataset", "TensorDataset")
_PLAIN = (int, float, str, list, tuple, dict, np.ndarray, torch.Tensor)


Given = dict[str, tuple[bytes, int]]
"""The state that an object was last given, and the fingerprint of what it showed then.

Many objects keep a loaded state aside for their next `__iter__`, and go on showing the old one until that.
"""


def has_state(value: Any) -> bool:
    """Whether it has a `load_state_dict`, and a `state_dict` that needs no arguments, as litdata's does."""
    method = _attribute(value, "state_dict")
    if not (callable(method) and callable(_attribute(value, "load_state_dict"))):
        return False
    function = getattr(method, "__func__", None)
    return not inspect.isfunction(function) or function.__code__.co_argcount - len(function.__defaults__ or ()) <= 1


def _attribute(value: Any, name: str) -> Any:
    """None if it has none. A `__getattr__` may say so with any error, as a config's or a missing module's does."""
    try:
        return getattr(value, name, None)
    except Exception:
        if inspect.getattr_static(value, name, None) is not None:
            raise
        return None


def tell_epoch(target: Any, epoch: int) -> None:
    """Call `set_epoch`, in the target's own way of counting."""
    target.set_epoch(epoch + 1 if lit_chunks.is_stream(target) else epoch)


def samplers_in(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    found = [] if sampler is None else [sampler]
    for outer in found:
        for name, attribute in _attributes(outer).items():
            for value in attribute if _is_short_list(attribute) else [attribute]:
                named = name.rstrip("s").endswith("sampler") and hasattr(value, "__iter__")
                if (named or isinstance(value, Sampler)) and not any(value is known for known in found):
                    found.append(value)
    return found


class SamplerState:
    """The RNGs that samplers hold, under any name, and their `state_dict`s.

    For a `stream` it also has the RNGs further inside that, and the counts of epochs in a webdataset's stages.
    """

    def __init__(self, samplers: Sequence[Any], given: Given | None = None, stream: Any = None) -> None:
        self._stream = stream
        self._samplers = samplers
        self._given = given
        values = [value for sampler in samplers for value in _attributes(sampler).values()]
        self.rngs = list({id(value): value for value in values if held.is_generator(value)}.values())
        self.stateful = [sampler for sampler in samplers if has_state(sampler)]

    @cached_property
    def _inner_rngs(self) -> dict[str, Any]:
        found = held.find(self._stream) if self._stream is not None else {}
        return {path: one for path, one in found.items() if all(one is not other for other in self.rngs)}

    def get(self, samplers: bool = True) -> PickledState:
        """All of it, under keys that checkpoints hold. Without `samplers`, the `state_dict`s are left out."""
        inner = {path: held.state_of(generator) for path, generator in self._inner_rngs.items()}
        inner |= {name: values[key] for name, (values, key) in web_shards.settings(self._stream).items()}
        if not (self.rngs or inner or (samplers and self.stateful)):
            return None
        states = _states(self.stateful, self._given, "samplers") if samplers or not self.stateful else None
        return freeze({"generators": self.rng_states(), "samplers": states} | ({"inner": inner} if inner else {}))

    def is_whole(self, pickled: PickledState) -> bool:
        """Whether what `get` gave has the `state_dict`s, if there are any."""
        return not self.stateful or (pickled is not None and pickle.loads(pickled)["samplers"] is not None)

    def put(self, pickled: PickledState, samplers: bool = True) -> None:
        """Set the RNGs and, with `samplers`, load the `state_dict`s."""
        if pickled is None:
            return
        state = pickle.loads(pickled)
        self.set_rngs(state["generators"])
        self._put_inner(state.get("inner", {}))
        if samplers and state["samplers"] is not None:
            _load(self.stateful, state["samplers"], self._given, "samplers")

    def _put_inner(self, saved: dict[str, Any]) -> None:
        if not saved:
            return
        for path in saved.keys() & self._inner_rngs.keys():
            held.set_state(self._inner_rngs[path], saved[path])
        for name, (values, key) in web_shards.settings(self._stream).items():
            values[key] = saved.get(name, values[key])

    def fits(self, pickled: PickledState) -> None:
        """Raise `MismatchError` unless `put` can take this."""
        state = pickle.loads(pickled) if pickled else {"generators": [], "samplers": []}
        saved = len(state["generators"]), len(state["samplers"])
        here = len(self.rngs), len(self.stateful)
        if saved != here:
            raise MismatchError(
                f"The sampler was saved with {saved[0]} generators and {saved[1]} state_dicts, but this one has "
                f"{here[0]} and {here[1]}.",
                f"Build the loader in the same way, or {RESTART}",
            )

    def rng_states(self) -> list[Any]:
        """The state of each RNG."""
        return [held.state_of(generator) for generator in self.rngs]

    def set_rngs(self, states: Sequence[Any]) -> None:
        """Take what `rng_states` gave."""
        for generator, state in zip(self.rngs, states, strict=True):
            held.set_state(generator, state)

    @contextmanager
    def rngs_kept(self) -> Iterator[None]:
        """Leave the RNGs as they were before the block."""
        states = self.rng_states()
        try:
            yield
        finally:
            self.set_rngs(states)

    def hold_an_iterator(self) -> bool:
        """Whether one without state goes on from pass to pass, as far as that shows."""
        values = [value for sampler in self._stateless() for value in (sampler, *_attributes(sampler).values())]
        return any(isinstance(value, Iterator) for value in values)

    def attributes(self, dataset: Any) -> int | None:
        """A fingerprint of what users' samplers keep in plain attributes, which no checkpoint holds."""
        own = [sampler for sampler in self._stateless() if not _is_a_known_library(sampler)]
        values = [
            value
            for sampler in own
            for name, value in _attributes(sampler).items()
            if isinstance(value, _PLAIN) and value is not dataset and _may_be_memory(sampler, name, value)
        ]
        return fingerprint(values) if values else None

    def _stateless(self) -> list[Any]:
        return [sampler for sampler in self._samplers if not has_state(sampler)]


class DatasetState:
    """The `state_dict` of a dataset, or of those inside any of torch's wrappers."""

    def __init__(self, dataset: Any, given: Given | None = None) -> None:
        self._given = given
        first = {id(part): part for part in _stateful_parts(dataset, _in_subsets)}
        inner = {id(part): part for part in _stateful_parts(dataset, _wrapped) if not huggingface.is_stream(part)}
        self._parts = list((first | inner).values())
        self._older_count = len(first)
        """Release 0.1.0 saved only so many: it looked into no wrappers but `Subset` and `ConcatDataset`."""
        self.carries = bool(self._parts) and not huggingface.is_stream(dataset)
        """Whether one epoch's state matters to the next."""
        self.seeks = bool(first) and huggingface.state_is_whole(dataset)
        """Whether a stream can go on from its state, with no sample lost. Those of a chain's parts do not say where."""

    def get(self) -> PickledState:
        """The states, or None if nothing has one."""
        return freeze(_states(self._parts, self._given, "dataset")) if self._parts else None

    def put(self, pickled: PickledState) -> None:
        """Load what `get` gave."""
        if pickled is not None:
            states = pickle.loads(pickled)
            is_whole = len(states) == len(self._parts)
            _load(self._parts[: len(states)], states, self._given if is_whole else None, "dataset")

    def is_whole(self, pickled: PickledState) -> bool:
        """Whether a state that `fits` has one for each dataset."""
        return not self.carries or len(pickle.loads(pickled) if pickled else ()) == len(self._parts)

    def fits(self, pickled: PickledState) -> None:
        """Raise `MismatchError` unless this has a state for each dataset that carries one."""
        saved = len(pickle.loads(pickled)) if pickled else 0
        here = len(self._parts) if self.carries else 0
        if saved != here and not (self.carries and saved == self._older_count):
            raise MismatchError(
                f"The loader was saved with the state of {saved} datasets, but {here} of this loader's have a "
                f"state_dict.",
                f"Use the same dataset, or {RESTART}",
            )


def _states(holders: list[Any], given: Given | None, name: str) -> list[Any]:
    shown = [holder.state_dict() for holder in holders]
    if given and name in given and given[name][1] == fingerprint(shown):
        return list(pickle.loads(given[name][0]))
    return shown


def _load(holders: list[Any], states: list[Any], given: Given | None, name: str) -> None:
    pickled = pickle.dumps(states) if holders and given is not None else b""
    for holder, state in zip(holders, states, strict=True):
        holder.load_state_dict(state)
    if pickled and given is not None:
        given[name] = pickled, fingerprint([holder.state_dict() for holder in holders])


def _is_a_known_library(sampler: Any) -> bool:
    return type(sampler).__module__.startswith(("torch", "webdataset.")) or lit_chunks.is_stream(sampler)


def _is_short_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) <= 1000


def _may_be_memory(owner: Any, name: str, value: Any) -> bool:
    if "epoch" in name:
        return not hasattr(owner, "set_epoch")
    # A stream's numbers are mostly counts of what it has read, which change nothing.
    return not (isinstance(owner, IterableDataset) and isinstance(value, int | float) and "seed" not in name)


def _stateful_parts(dataset: Any, parts_of: Callable[[Any], Sequence[Any]]) -> Iterator[Any]:
    if has_state(dataset):
        yield dataset
        return
    for part in parts_of(dataset):
        yield from _stateful_parts(part, parts_of)


def _in_subsets(dataset: Any) -> Sequence[Any]:
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return dataset.datasets if isinstance(dataset, ConcatDataset) else ()


def _wrapped(dataset: Any) -> Sequence[Any]:
    """What one of torch's wrappers or DataPipes holds. Some are known only by having datasets for attributes."""
    is_wrapper = any(_is_wrapper_class(kind) for kind in type(dataset).__mro__)
    if isinstance(dataset, Subset | ConcatDataset) or not is_wrapper:
        return _in_subsets(dataset)
    values = list(_attributes(dataset).values())
    values += [item for value in values if _is_short(value) for item in nested.children(value)]
    return [value for value in values if isinstance(value, Dataset) or _is_stateful_data(value)]


def _is_wrapper_class(kind: type) -> bool:
    return kind.__module__.startswith("torch.utils.data.") and kind.__name__ not in _NO_WRAPPERS


def _is_short(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) and len(value) <= 1000


def _is_stateful_data(value: Any) -> bool:
    return has_state(value) and (hasattr(value, "__getitem__") or hasattr(value, "__iter__"))


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
