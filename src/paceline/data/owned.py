"""State that lives in the user's samplers and datasets."""

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Sampler, Subset

from paceline.core.errors import ResumeError
from paceline.core.fingerprint import fingerprint
from paceline.data import hf
from paceline.data.position import RESTART, Frozen, freeze

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLAIN = (int, float, str, list, tuple, dict, np.ndarray, torch.Tensor)


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def samplers_in(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, outermost first."""
    found = [] if sampler is None else [sampler]
    for outer in found:
        for name, value in _attributes(outer).items():
            wrapped = isinstance(value, Sampler) or (name in ("sampler", "batch_sampler") and value is not None)
            if wrapped and not any(value is known for known in found):
                found.append(value)
    return found


class SamplerState:
    """The generators that samplers hold, under any name, and their `state_dict`s."""

    def __init__(self, samplers: Sequence[Any]) -> None:
        self._samplers = samplers
        values = [value for sampler in samplers for value in _attributes(sampler).values()]
        found = [it for it in values if isinstance(it, _GENERATORS) and not isinstance(it, random.SystemRandom)]
        self.generators = list({id(it): it for it in found}.values())
        self.stateful = [sampler for sampler in samplers if has_state(sampler)]

    def get(self) -> Frozen:
        if not self.generators and not self.stateful:
            return None
        return freeze({"generators": self.generator_states(), "samplers": [it.state_dict() for it in self.stateful]})

    def put(self, frozen: Frozen, generators: bool = True, samplers: bool = True) -> None:
        if frozen is None:
            return
        state = pickle.loads(frozen)
        if generators:
            self.set_generators(state["generators"])
        if samplers:
            for sampler, saved in zip(self.stateful, state["samplers"], strict=True):
                sampler.load_state_dict(saved)

    def fits(self, frozen: Frozen) -> None:
        state = pickle.loads(frozen) if frozen else {"generators": [], "samplers": []}
        saved, here = (len(state["generators"]), len(state["samplers"])), (len(self.generators), len(self.stateful))
        if saved != here:
            raise ResumeError(
                f"The sampler was saved with {saved[0]} generators and {saved[1]} state_dicts, but this one has "
                f"{here[0]} and {here[1]}. Build the loader in the same way, or {RESTART}"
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

    def attributes(self, dataset: Any) -> int | None:
        """A fingerprint of what users' samplers keep in plain attributes, which no checkpoint holds."""
        own = [it for it in self._samplers if not has_state(it) and not type(it).__module__.startswith("torch")]
        values = [
            value
            for sampler in own
            for name, value in _attributes(sampler).items()
            if isinstance(value, _PLAIN) and value is not dataset and name.lstrip("_") != "epoch"
        ]
        return fingerprint(values) if values else None


class DatasetState:
    """The `state_dict` of a dataset, or of those inside a `Subset` or a `ConcatDataset`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._parts = list({id(part): part for part in _stateful_parts(dataset)}.values())
        self.carries = bool(self._parts) and not hf.is_stream(dataset)
        """Whether one epoch's state matters to the next."""
        self.seeks = bool(self._parts) and hf.state_is_whole(dataset)

    def get(self) -> Frozen:
        return freeze([part.state_dict() for part in self._parts]) if self._parts else None

    def put(self, frozen: Frozen) -> None:
        if frozen is not None:
            for part, state in zip(self._parts, pickle.loads(frozen), strict=True):
                part.load_state_dict(state)

    def fits(self, frozen: Frozen) -> None:
        saved, here = len(pickle.loads(frozen)) if frozen else 0, len(self._parts) if self.carries else 0
        if saved != here:
            raise ResumeError(
                f"The loader was saved with the state of {saved} datasets, but {here} of this loader's have a "
                f"state_dict. Use the same dataset, or {RESTART}"
            )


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
