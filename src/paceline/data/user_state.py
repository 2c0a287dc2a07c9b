"""State that lives in the user's samplers and datasets."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Sampler, Subset

from paceline.core.fingerprint import fingerprint
from paceline.data import huggingface
from paceline.data.state import RESTART, Frozen, MismatchError, freeze

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (int, float, str, list, tuple, dict, np.ndarray, torch.Tensor)


Given = dict[str, tuple[bytes, int]]
"""The state that an object was last given, and the fingerprint of what it showed then.

Many objects keep a loaded state aside for their next `__iter__`, and go on showing the old one until that.
"""


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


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
    """The generators that samplers hold, under any name, and their `state_dict`s."""

    def __init__(self, samplers: Sequence[Any], given: Given | None = None) -> None:
        self._samplers, self._given = samplers, given
        values = [value for sampler in samplers for value in _attributes(sampler).values()]
        found = [it for it in values if isinstance(it, _GENERATORS) and not isinstance(it, random.SystemRandom)]
        self.generators = list({id(it): it for it in found}.values())
        self.stateful = [sampler for sampler in samplers if has_state(sampler)]

    def get(self) -> Frozen:
        if not self.generators and not self.stateful:
            return None
        return freeze(
            {"generators": self.generator_states(), "samplers": _states(self.stateful, self._given, "samplers")}
        )

    def put(self, frozen: Frozen, generators: bool = True, samplers: bool = True) -> None:
        if frozen is None:
            return
        state = pickle.loads(frozen)
        if generators:
            self.set_generators(state["generators"])
        if samplers:
            _load(self.stateful, state["samplers"], self._given, "samplers")

    def fits(self, frozen: Frozen) -> None:
        state = pickle.loads(frozen) if frozen else {"generators": [], "samplers": []}
        saved, here = (len(state["generators"]), len(state["samplers"])), (len(self.generators), len(self.stateful))
        if saved != here:
            raise MismatchError(
                f"The sampler was saved with {saved[0]} generators and {saved[1]} state_dicts, but this one has "
                f"{here[0]} and {here[1]}.",
                f"Build the loader in the same way, or {RESTART}",
            )

    def generator_states(self) -> list[Any]:
        return [_get_generator(generator) for generator in self.generators]

    def set_generators(self, states: Sequence[Any]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            _set_generator(generator, state)

    @contextmanager
    def generators_kept(self) -> Iterator[None]:
        states = self.generator_states()
        try:
            yield
        finally:
            self.set_generators(states)

    def hold_an_iterator(self) -> bool:
        """Whether one without state goes on from pass to pass, as far as that shows."""
        own = [it for it in self._samplers if not has_state(it)]
        return any(isinstance(value, Iterator) for it in own for value in (it, *_attributes(it).values()))

    def attributes(self, dataset: Any) -> int | None:
        """A fingerprint of what users' samplers keep in plain attributes, which no checkpoint holds."""
        own = [it for it in self._samplers if not has_state(it) and not type(it).__module__.startswith("torch")]
        values = [
            value
            for sampler in own
            for name, value in _attributes(sampler).items()
            if isinstance(value, _PLAIN) and value is not dataset and _may_be_memory(sampler, name, value)
        ]
        return fingerprint(values) if values else None


class DatasetState:
    """The `state_dict` of a dataset, or of those inside a `Subset` or a `ConcatDataset`."""

    def __init__(self, dataset: Any, given: Given | None = None) -> None:
        self._given = given
        self._parts = list({id(part): part for part in _stateful_parts(dataset)}.values())
        self.carries = bool(self._parts) and not huggingface.is_stream(dataset)
        """Whether one epoch's state matters to the next."""
        self.seeks = bool(self._parts) and huggingface.state_is_whole(dataset)

    def get(self) -> Frozen:
        return freeze(_states(self._parts, self._given, "dataset")) if self._parts else None

    def put(self, frozen: Frozen) -> None:
        if frozen is not None:
            _load(self._parts, pickle.loads(frozen), self._given, "dataset")

    def fits(self, frozen: Frozen) -> None:
        saved, here = len(pickle.loads(frozen)) if frozen else 0, len(self._parts) if self.carries else 0
        if saved != here:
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
    frozen = pickle.dumps(states) if holders and given is not None else b""
    for holder, state in zip(holders, states, strict=True):
        holder.load_state_dict(state)
    if frozen and given is not None:
        given[name] = frozen, fingerprint([holder.state_dict() for holder in holders])


def _is_short_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) <= 1000


def _may_be_memory(owner: Any, name: str, value: Any) -> bool:
    if "epoch" in name:
        return not hasattr(owner, "set_epoch")
    # A stream's numbers are mostly counts of what it has read, which change nothing.
    return not (isinstance(owner, IterableDataset) and isinstance(value, int | float) and "seed" not in name)


def _stateful_parts(dataset: Any) -> Iterator[Any]:
    if has_state(dataset):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from _stateful_parts(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _stateful_parts(part)


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def _get_generator(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
