"""Sharded tensors in a checkpoint: each rank stores the pieces that it holds, and any part can be read back."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, product
from typing import Any

import torch

from paceline.core import dtensor
from paceline.core.dtensor import Runs
from paceline.core.errors import DamagedCheckpointError
from paceline.storage.codec import Encoded

PART = "shards"

Piece = tuple[list[Runs], Any]
"""Where it lies, and what can be sliced for its values."""


def collect(parts: Mapping[str, Encoded]) -> Encoded:
    """This rank's pieces of all parts. The structure says where each lies in its tensor."""
    locator = dtensor.ShardLocator()
    own = Encoded({})
    for name, part in parts.items():
        for key, tensor in part.sharded.items():
            if (piece := dtensor.local(tensor)).numel():
                own.tensors[f"{name}/{key}"] = piece
                own.structure[f"{name}/{key}"] = locator.of(tensor)
    return own


class ShardIndex:
    """The pieces in the ranks' files. A file is opened only if those before it have not given all that is wanted."""

    def __init__(self, files: Sequence[str], rank: int, read: Callable[[str], tuple[Any, Mapping[str, Any]]]) -> None:
        self._own = files[rank : rank + 1]
        self._files = list(dict.fromkeys(files))
        self._read = cache(read)

    def pieces(self, key: str, shape: Sequence[int], wanted: list[Runs]) -> Iterator[Piece]:
        """A tensor's distinct pieces: this rank's, and then outwards from where FSDP would have put what is wanted."""
        count = len(self._files)
        first_row = wanted[0][0][0] if wanted and wanted[0] else 0
        guess = min(first_row // math.ceil(shape[0] / count), count - 1) if first_row else 0
        outwards = (number for step in range(count) for number in (guess + step, guess - step - 1))
        seen = set()
        for file in chain(self._own, (self._files[number] for number in outwards if 0 <= number < count)):
            places, tensors = self._read(file)
            if key in places and str(places[key]) not in seen:
                seen.add(str(places[key]))
                yield places[key], tensors[key]

    def opener(self, part: str) -> Callable[[dict[str, Any]], "SavedTensor"]:
        """A function from the codec's node for a sharded tensor of this part to that tensor. Tied ones stay one."""
        made: dict[str, SavedTensor] = {}

        def open_tensor(node: dict[str, Any]) -> SavedTensor:
            key = f"{part}/{node['shard']}"
            dtype = getattr(torch, node["dtype"].removeprefix("torch."))
            shape = torch.Size(node["shape"])
            return made.setdefault(key, SavedTensor(key, shape, dtype, partial(self.pieces, key, shape)))

        return open_tensor


@dataclass(frozen=True, eq=False)
class SavedTensor:
    """A tensor that has not been read yet."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    pieces: Callable[[list[Runs]], Iterable[Piece]]
    """Takes what is wanted."""

    @staticmethod
    def of(tensor: torch.Tensor) -> "SavedTensor":
        """An unsharded tensor, from which ranges can then be read too."""
        return SavedTensor("a tensor", tensor.shape, tensor.dtype, lambda _: [(_everything(tensor.shape), tensor)])

    def read(self, wanted: list[Runs] | None = None) -> torch.Tensor:
        """The indices that are `wanted` along each dimension, or all."""
        wanted = _everything(self.shape) if wanted is None else wanted
        result = torch.empty(dtensor.extent(wanted), dtype=self.dtype, device="cpu")
        filled = 0
        for held, values in self.pieces(wanted) if result.numel() else ():
            for box in product(*(list(_overlaps(*along)) for along in zip(wanted, held, strict=True))):
                result[tuple(target for target, _ in box)] = values[tuple(source for _, source in box)]
                filled += math.prod(target.stop - target.start for target, _ in box)
            if filled >= result.numel():
                break
        if filled != result.numel():
            raise DamagedCheckpointError(
                f"The checkpoint's pieces of {self.name} give {filled:,} of {result.numel():,} values. Every process "
                "must hold the same sharded tensors when it saves."
            )
        return result


def _everything(shape: Sequence[int]) -> list[Runs]:
    return [[[0, size]] for size in shape]


def _overlaps(wanted: Runs, held: Runs) -> Iterator[tuple[slice, slice]]:
    """Each common stretch, as a slice of what is wanted and a slice of what is held."""
    for (start, stop, target), (first, last, source) in product(_with_offsets(wanted), _with_offsets(held)):
        low = max(start, first)
        high = min(stop, last)
        if low < high:
            yield slice(low + target, high + target), slice(low + source, high + source)


def _with_offsets(runs: Runs) -> Iterator[tuple[int, int, int]]:
    used = 0
    for start, stop in runs:
        yield start, stop, used - start
        used += stop - start
