"""Keeping a value as it is now, at each update, for less than a save would cost.

Pickle copies everything but the tensors. For those it depends on how large the state is:

| State | Tensors | A mark holds until |
|---|---|---|
| Small | All are copied, into two sets of buffers in turn | The mark after the next |
| Large | The large ones are only referred to, since nothing changes them between two steps | The next step |
| Large, if asked | Likewise, and they are copied just before the next step | The step after the next |

A tensor that is referred to is watched: torch's count of its changes, and a sample of its values. So a change outside
a step makes the mark invalid, and never wrong.
"""

import io
import pickle
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import torch
from torch import Tensor

from paceline.core import composite, dtensor, ties, torch_private
from paceline.core.errors import CheckpointError

SMALL_STATE_BYTES = 128 << 20
_SMALL_TENSOR_BYTES = 64 << 10
_SAMPLES = 1024


class Unchanging:
    """Wraps a value that nothing will change, and that so needs no copy. It comes back unwrapped."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Prepickled:
    """Wraps a value of which only the tensors' contents will change, and is pickled once. It comes back unwrapped."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        freezer = _Freezer(file)
        freezer.dump(value)
        self.pickled = file.getvalue()
        self.tensors = freezer.tensors


def are_same(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


@dataclass
class Kept:
    """A value as it was."""

    pickled: bytes
    tensors: list[Tensor]
    unchanging: list[Any]
    watched: dict[int, tuple[int, Tensor]] = field(default_factory=dict)
    """For each tensor that is still the run's own: its count of changes, and its sample."""
    is_overwritten: bool = False

    @property
    def is_valid(self) -> bool:
        """Whether `value` gives what was kept."""
        now = ((_glance(self.tensors[number]), then) for number, then in self.watched.items())
        return not self.is_overwritten and all(own[0] == then[0] and torch.equal(own[1], then[1]) for own, then in now)

    def value(self) -> Any:
        """A new copy, apart from its tensors."""
        return _Thawer(self.pickled, self.tensors, self.unchanging).load()


class Keeper:
    """One run's buffers."""

    def __init__(self) -> None:
        self._sets = [_Buffers(), _Buffers()]
        self._small_kinds: list[Any] = []
        """Those of the last state that was small."""

    def keep(self, value: Any, changing: Collection[int], replaces_last: bool = False) -> Kept:
        """`changing` has the ids of the tensors that a forward pass may change."""
        file = io.BytesIO()
        pickler = _Freezer(file)
        try:
            pickler.dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CheckpointError(
                f"on_failure=True has met a value that cannot be saved ({error}). Keep it out of the variables and "
                "the state_dicts."
            ) from error
        tensors = pickler.tensors
        kept = Kept(file.getvalue(), tensors, pickler.unchanging)
        kinds = _kinds_of(tensors)
        is_as_before = kinds == self._small_kinds
        if is_as_before or sum(map(_own_bytes, tensors)) <= SMALL_STATE_BYTES:
            self._small_kinds = self._small_kinds if is_as_before else kinds
            if not replaces_last:
                self._sets.reverse()
            kept.tensors = self._sets[0].copy(tensors, self._small_kinds, kept)
            return kept
        for number, tensor in enumerate(tensors):
            if id(tensor) in changing or _own_bytes(tensor) <= _SMALL_TENSOR_BYTES or not _can_watch(tensor):
                tensors[number] = _clone(tensor)
            else:
                kept.watched[number] = _glance(tensor)
        return kept

    def copy_before_step(self, kept: Kept, frozen: Collection[int]) -> bool:
        """Copy what a step changes. `frozen` has the ids of what it does not. Returns False if memory is short."""
        numbers = [number for number in kept.watched if id(kept.tensors[number]) not in frozen]
        tensors = [kept.tensors[number] for number in numbers]
        buffers = self._sets[0]
        kinds = _kinds_of(tensors)
        if not (kinds == buffers.kinds or _has_room_for(tensors)):
            return False
        for number, copy in zip(numbers, buffers.copy(tensors, kinds, kept), strict=True):
            changes, sample = kept.watched[number]
            kept.is_overwritten |= changes != torch_private.write_count(kept.tensors[number])
            kept.tensors[number] = copy
            kept.watched[number] = torch_private.write_count(copy), sample
        return True


class _Buffers:
    """Memory that is reused for as long as the tensors keep their shapes."""

    def __init__(self) -> None:
        self.kinds: list[Any] | None = None
        self._copies: list[Tensor] = []
        self._are_simple = False
        self._user: Kept | None = None

    def copy(self, tensors: list[Tensor], kinds: list[Any], user: Kept) -> list[Tensor]:
        if self._user is not None and self._user is not user:
            self._user.is_overwritten = True
        self._user = user
        if kinds is not self.kinds and kinds != self.kinds:
            self._copies = []  # The old ones are freed first.
            self._copies = list(map(_clone, tensors))
            self._are_simple = all(map(_is_simple, tensors))
            self.kinds = kinds
        else:
            with torch.no_grad():
                self._copy_in_place(tensors)
        return list(self._copies)

    def _copy_in_place(self, tensors: list[Tensor]) -> None:
        if self._are_simple:
            torch_private.copy_all(self._copies, tensors)
            return
        for number, tensor in enumerate(tensors):
            if _is_simple(dtensor.local(tensor)):
                dtensor.local(self._copies[number]).copy_(dtensor.local(tensor))
            else:
                self._copies[number] = _clone(tensor)


class _Freezer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.unchanging: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks once for each object, and not at all for built-in ones."""
        if isinstance(value, Tensor):
            if type(value) is not Tensor and composite.is_one(value):
                return composite.put_together, tuple(composite.taken_apart(value))
            self.tensors.append(value)
            return _tensor_at, (len(self.tensors) - 1,)
        if type(value) is Prepickled:
            self.unchanging.append(value.pickled)
            self.tensors += value.tensors
            return _prepickled_at, (len(self.unchanging) - 1, len(self.tensors) - len(value.tensors))
        if type(value) is Unchanging:
            self.unchanging.append(value.value)
            return _unchanging_at, (len(self.unchanging) - 1,)
        return NotImplemented


class _Thawer(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[Tensor], unchanging: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._meanings: dict[Any, Any] = {
            _tensor_at: tensors.__getitem__,
            _unchanging_at: unchanging.__getitem__,
            _prepickled_at: lambda number, first: _Thawer(unchanging[number], tensors[first:], []).load(),
        }

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._meanings[found] if module == __name__ else found


def _tensor_at(number: int) -> None:
    """A name in the pickle, for which `_Thawer` has the meaning."""


def _unchanging_at(number: int) -> None:
    """Likewise."""


def _prepickled_at(number: int, first_tensor: int) -> None:
    """Likewise."""


def _kinds_of(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _is_simple(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _clone(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):  # A later copy into it may come outside that mode.
        copy = tensor.detach().clone()
    return torch.nn.Parameter(copy, tensor.requires_grad) if type(tensor) is torch.nn.Parameter else copy


def _own_bytes(tensor: Tensor) -> int:
    own = dtensor.local(tensor)
    return own.numel() * own.element_size()


def _can_watch(tensor: Tensor) -> bool:
    return ties.is_plain(dtensor.local(tensor))


def _glance(tensor: Tensor) -> tuple[int, Tensor]:
    own = dtensor.local(tensor).detach()
    in_memory = own.permute(sorted(range(own.ndim), key=own.stride().__getitem__, reverse=True)).reshape(-1)
    sample = in_memory[:: len(in_memory) // _SAMPLES | 1].clone(memory_format=torch.contiguous_format)
    return torch_private.write_count(tensor), sample.view(torch.uint8)  # As bytes, since a NaN equals nothing.


def _has_room_for(tensors: list[Tensor]) -> bool:
    """Half of what is free must stay so. On a GPU, the memory that torch has cached is for the activations."""
    import psutil

    for device in {dtensor.local(tensor).device for tensor in tensors}:
        needed = sum(_own_bytes(tensor) for tensor in tensors if dtensor.local(tensor).device == device)
        is_host = device.type == "cpu"
        free = psutil.virtual_memory().available if is_host else torch.get_device_module(device).mem_get_info(device)[0]
        if 2 * needed > free:
            return False
    return True
