"""Walking an epoch's indices from any point, without reading a sample."""

import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import torch
import xxhash
from torch.utils.data import DistributedSampler, RandomSampler

from paceline.core import rng
from paceline.core.errors import ResumeError
from paceline.core.fingerprint import fingerprint
from paceline.data import spec
from paceline.data.map_style.permutation import Permutation
from paceline.data.spec import Layout
from paceline.data.state import RESTART, Frozen, Position
from paceline.data.user_state import SamplerState

_SEEK_CHUNK = 1 << 16


class Walk(Protocol):
    """Gives units: indices, or batches of them for a batch sampler."""

    samples: int

    def take(self, count: int) -> Sequence[Any]: ...

    def skip(self, count: int) -> None: ...

    def head(self, count: int) -> Sequence[Any]:
        """The epoch's first units, which fill up its last step."""

    def mark(self) -> tuple[int | None, Frozen]:
        """The digest of the indices so far, and the sampler's state."""


class Lookup:
    """An order that can be read at any place."""

    def __init__(self, order: range | Permutation, samples: int) -> None:
        self._order, self.samples = order, samples

    def take(self, count: int) -> Sequence[Any]:
        indices = self._order[self.samples : self.samples + count]
        self.samples += len(indices)
        return indices

    def skip(self, count: int) -> None:
        self.samples = min(self.samples + count, len(self._order))

    def head(self, count: int) -> Sequence[Any]:
        return self._order[:count]

    def mark(self) -> tuple[int | None, Frozen]:
        return None, None


class Replay:
    """A sampler run from the start of its epoch, under random generators that nothing else draws from."""

    def __init__(
        self, sampler: Iterable[Any], layout: Layout, state: SamplerState, key: int, first_draw: torch.Generator | None
    ) -> None:
        self.samples = 0
        self._batched = layout.order == spec.BATCH_SAMPLER
        self._state = state
        self._units = self._iterate(sampler, first_draw)
        self._digest = xxhash.xxh3_64()
        self._head: list[Any] = []
        self._head_size = layout.ranks * layout.size
        self._cut: list[Any] = []
        self._generators = state.generator_states()
        self._snapshot: Frozen = None
        with rng.RngSnapshot():
            rng.seed_host(key)
            self._host = rng.RngSnapshot()

    def take(self, count: int) -> Sequence[Any]:
        units, self._cut = self._cut[:count], self._cut[count:]
        units += self._pull(count - len(units))
        self._count([index for unit in units for index in unit] if self._batched else units)
        return units

    def skip(self, count: int) -> None:
        while count > 0 and (taken := len(self.take(min(count, _SEEK_CHUNK)))):
            count -= taken

    def head(self, count: int) -> Sequence[Any]:
        return self._head

    def mark(self) -> tuple[int | None, Frozen]:
        return self._digest.intdigest(), self._snapshot

    def seek(self, position: Position) -> None:
        if self._batched:
            self._seek_batches(position.samples)
        else:
            self.skip(position.samples)
        if (self.samples, self._digest.intdigest()) != (position.samples, position.digest):
            raise ResumeError(
                f"The sampler gives another order than at the save: the first {position.samples:,} indices of epoch "
                f"{position.epoch} had the digest {position.digest or 0:016x}, and now {self.samples:,} have "
                f"{self._digest.intdigest():016x}. Use the same sampler, and keep what it remembers between epochs in "
                f"a state_dict. Or {RESTART}"
            )

    def _seek_batches(self, samples: int) -> None:
        largest = 1 << 20
        # Few enough batches at a time to stay before the position, so that the sampler's state is not ahead of it.
        while (missing := samples - self.samples) > 0 and (
            batches := self._pull(max(1, min(missing // (4 * largest), 256)))
        ):
            largest = max(map(len, batches)) or 1
            for batch in batches:
                used = batch[: samples - self.samples]
                self._count(used)
                if len(used) < len(batch):
                    self._cut.append(batch[len(used) :])

    def _iterate(self, sampler: Iterable[Any], first_draw: torch.Generator | None) -> Iterator[Any]:
        if first_draw is not None:
            # torch's loader takes its workers' seed from the generator before the sampler draws from it.
            torch.empty((), dtype=torch.int64, device=first_draw.device).random_(generator=first_draw)
        empty = True
        for unit in sampler:
            empty = False
            yield list(unit) if self._batched else unit
        if empty and self._state.stateful:
            # It was given the state of a finished epoch, and has now run out that epoch.
            yield from map(list, sampler) if self._batched else sampler

    def _pull(self, count: int) -> list[Any]:
        with rng.RngSnapshot(), self._state.generators_kept():
            self._host.go_back()
            self._state.set_generators(self._generators)
            units = list(islice(self._units, count))
            self._host, self._generators = rng.RngSnapshot(), self._state.generator_states()
            self._snapshot = self._state.get()
        self._head += units[: self._head_size - len(self._head)]
        return units

    def _count(self, indices: list[Any]) -> None:
        self.samples += len(indices)
        if not all(type(index) is int for index in indices):
            indices = [_as_number(index) for index in indices]
        self._digest.update(array("q", indices))


def open_walk(
    layout: Layout, state: SamplerState, seed: int, position: Position, first_draw: torch.Generator | None
) -> Walk:
    """A walk that stands at `position`. For Accelerate's seedable order, `seed` is the seed that its rule adds to."""
    key = rng.derive(seed, position.epoch, "order")
    sampler = layout.sampler
    if layout.order == spec.SEQUENTIAL:
        return Lookup(range(len(sampler)), position.samples)
    if layout.order == spec.SHUFFLED:
        return Lookup(Permutation(len(sampler), key), position.samples)
    if layout.order == spec.SEEDABLE:
        generator = torch.Generator().manual_seed(seed + position.epoch)
        sampler = RandomSampler(sampler.data_source, sampler.replacement, len(sampler), generator)
    elif layout.order == spec.DISTRIBUTED:
        whole: DistributedSampler[int] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        whole.set_epoch(position.epoch)
        ranks = layout.ranks if layout.window is None else 1
        sampler = islice(whole, max(spec.distributed_length(sampler, ranks), position.samples))
    with state.generators_kept():
        if position.started:
            state.put(position.origin.sampler)
        walk = Replay(sampler, layout, state, key, first_draw)
    if position.samples:
        walk.seek(position)
    return walk


def _as_number(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return fingerprint(index) >> 1
