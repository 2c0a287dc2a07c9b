"""An epoch's indices from any point on, without reading a sample."""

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
from paceline.data.batch_source import BatchPlan
from paceline.data.map_style import index_batch
from paceline.data.map_style.permutation import Permutation
from paceline.data.sampling import Sampling
from paceline.data.state import RESTART, Order, PickledState, Position
from paceline.data.user_state import SamplerState

_SEEK_CHUNK = 1 << 16
_SPARSE = 16


class IndexOrder(Protocol):
    """Gives units: indices, or batches of them for a batch sampler."""

    samples: int
    """How many indices have been taken or skipped."""

    def take(self, count: int) -> Sequence[Any]:
        """The next units. They are fewer at the end of the epoch."""

    def skip(self, count: int) -> None:
        """Pass over some units."""

    def head(self, count: int) -> Sequence[Any]:
        """The epoch's first units, which fill up its last step."""

    def progress(self) -> tuple[int | None, PickledState]:
        """The digest of the indices so far, and the sampler's state."""


class SeekableOrder(IndexOrder):
    """An order that can be read at any place."""

    def __init__(self, indices: range | Permutation, samples: int, is_read_sparsely: bool = False) -> None:
        """`is_read_sparsely` says that this process looks at only a small share of what is taken."""
        self._indices = indices
        self._sparse = indices if is_read_sparsely and isinstance(indices, Permutation) else None
        self.samples = samples

    def take(self, count: int) -> Sequence[Any]:
        indices = self._part(self.samples, self.samples + count)
        self.samples += len(indices)
        return indices

    def skip(self, count: int) -> None:
        self.samples = min(self.samples + count, len(self._indices))

    def head(self, count: int) -> Sequence[Any]:
        return self._part(0, count)

    def progress(self) -> tuple[int | None, PickledState]:
        return None, None

    def _part(self, start: int, stop: int) -> Sequence[Any]:
        return self._indices[start:stop] if self._sparse is None else self._sparse.part(start, stop)


class ReplayedOrder(IndexOrder):
    """A sampler run from the start of its epoch, under RNGs that nothing else draws from.

    The global RNGs and the sampler's own are swapped in for each pull, and out again after it.
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        batched: bool,
        head_size: int,
        state: SamplerState,
        key: int,
        first_draw: torch.Generator | None,
    ) -> None:
        self.samples = 0
        self._batched = batched
        self._state = state
        self._units = _units_of(sampler, batched, bool(state.stateful), first_draw)
        self._digest = xxhash.xxh3_64()
        self._head: list[Any] = []
        self._head_size = head_size
        self._cut: list[Any] = []
        """The rest of a batch inside which the saved position lay."""
        self._sampler_rngs = state.rng_states()
        self._sampler_state: PickledState = None
        with rng.RngSnapshot():
            rng.seed_host(key)
            self._global_rngs = rng.RngSnapshot()

    def take(self, count: int) -> Sequence[Any]:
        units = self._cut[:count]
        del self._cut[:count]
        units += self._pull(count - len(units))
        self._count([index for unit in units for index in unit] if self._batched else units)
        return units

    def skip(self, count: int) -> None:
        while count > 0 and (taken := len(self.take(min(count, _SEEK_CHUNK)))):
            count -= taken

    def head(self, count: int) -> Sequence[Any]:
        return self._head

    def progress(self) -> tuple[int | None, PickledState]:
        return self._digest.intdigest(), self._sampler_state

    def whole_state(self) -> PickledState:
        """The sampler's state with its `state_dict`, which `progress` has only at the end of the epoch."""
        self._pull(0, whole_state=True)
        return self._sampler_state

    def seek(self, position: Position) -> None:
        """Replay up to a saved position. Raises `ResumeError` if the indices are not those of the saving run."""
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
        while (missing := samples - self.samples) > 0:
            # Few enough batches to stay before the position, so that the sampler's state is not ahead of it.
            batches = self._pull(max(1, min(missing // (4 * largest), 256)))
            if not batches:
                return
            largest = max(map(len, batches)) or 1
            for batch in batches:
                used = batch[: samples - self.samples]
                self._count(used)
                if len(used) < len(batch):
                    self._cut.append(batch[len(used) :])

    def _pull(self, count: int, whole_state: bool = False) -> list[Any]:
        with rng.RngSnapshot(), self._state.rngs_kept():
            self._global_rngs.go_back()
            self._state.set_rngs(self._sampler_rngs)
            units = list(islice(self._units, count))
            self._global_rngs = rng.RngSnapshot()
            self._sampler_rngs = self._state.rng_states()
            self._sampler_state = self._state.get(samplers=whole_state or len(units) < count)
        self._head += units[: self._head_size - len(self._head)]
        return units

    def _count(self, indices: list[Any]) -> None:
        self.samples += len(indices)
        if not all(type(index) is int for index in indices):
            indices = [_as_number(index) for index in indices]
        self._digest.update(array("q", indices))


def _units_of(
    sampler: Iterable[Any], batched: bool, has_state: bool, first_draw: torch.Generator | None
) -> Iterator[Any]:
    """No method of the order, which would then be part of a cycle, and keep a left epoch's indices in memory."""
    if first_draw is not None:
        # torch's loader takes its workers' seed from this RNG before the sampler draws from it.
        torch.empty((), dtype=torch.int64, device=first_draw.device).random_(generator=first_draw)
    empty = True
    for unit in sampler:
        empty = False
        yield index_batch.of(unit) if batched else unit
    if empty and has_state:
        # It was given the state of a finished epoch, and has now run out that epoch.
        yield from map(index_batch.of, sampler) if batched else sampler


def open_order(
    sampling: Sampling,
    plan: BatchPlan,
    state: SamplerState,
    seed: int,
    position: Position,
    first_draw: torch.Generator | None,
    ranks_read: int,
) -> IndexOrder:
    """The order, standing at `position`. For Accelerate's seedable order, `seed` is the one that its rule adds to.

    This process reads the batches of `ranks_read` ranks.
    """
    key = rng.derive(seed, position.epoch, "order")
    sampler = sampling.sampler
    if sampling.order is Order.SEQUENTIAL:
        return SeekableOrder(range(len(sampler)), position.samples)
    if sampling.order is Order.SHUFFLED:
        return SeekableOrder(Permutation(len(sampler), key), position.samples, plan.ranks >= _SPARSE * ranks_read)
    if sampling.order is Order.SEEDABLE:
        generator = torch.Generator().manual_seed(seed + position.epoch)
        sampler = RandomSampler(sampler.data_source, sampler.replacement, len(sampler), generator)
    elif sampling.order is Order.DISTRIBUTED:
        undivided: DistributedSampler[int] = DistributedSampler(sampler.dataset, 1, 0, sampler.shuffle, sampler.seed)
        undivided.set_epoch(position.epoch)
        ranks = plan.ranks if plan.window is None else 1
        sampler = islice(undivided, max(distributed_length(sampler, ranks), position.samples))
    with state.rngs_kept():
        if position.started:
            state.put(position.origin.sampler)
        batched = sampling.order is Order.BATCH_SAMPLER
        order = ReplayedOrder(sampler, batched, max(plan.ranks, plan.as_on or 1) * plan.size, state, key, first_draw)
    if position.samples:
        order.seek(position)
    return order


def distributed_length(sampler: Any, ranks: int) -> int:
    """The samples that a `DistributedSampler` gives to `ranks` ranks together, without its filling."""
    length = len(sampler.dataset)
    return length - length % ranks if sampler.drop_last else length


def _as_number(index: Any) -> int:
    try:
        return operator.index(index)
    except TypeError:
        return fingerprint(index) >> 1
