"""`save_frozen_once`: leaving the weights that do not change out of a checkpoint, and making sure that they have not.

The first save copies them like any others, and they go to the project's frozen weights, unless some there are equal.
A later save takes only a *glance* at each: its address, torch's count of its changes, and a sample of its bytes. One
that looks as it did is not copied. In the background, its whole digest is compared too.
"""

import re
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import xxhash

from paceline.core import raw_memory, torch_private
from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.storage import frozen_store, tensor_files
from paceline.storage.base import writing
from paceline.storage.choose import storage_for
from paceline.storage.writer import Snapshot

_SAMPLES = 16

Tensors = dict[str, torch.Tensor]
"""By `FILE/KEY`."""


class FrozenWeights:
    """One run's, on the rank that writes."""

    def __init__(self) -> None:
        self._name = ""
        """Of the project's frozen weights that it uses."""
        self._location = ""
        self._digests: dict[str, str] = {}
        """Of the tensors that are stored there."""
        self._glances: dict[str, Any] = {}
        """Of the run's tensors that had those digests."""

    def hold_back(self, snapshot: Snapshot, project: str, levels: int) -> Callable[[Snapshot], None]:
        """Take out what need not be copied. The result is to be called with the snapshot before that is written."""
        live = _frozen_in(snapshot)
        glances = {name: _glance(tensor) for name, tensor in live.items()}
        held = {name: tensor for name, tensor in live.items() if self._glances.get(name) == glances[name]}
        _take_out(snapshot, held)
        return partial(self._settle, held, glances, project, levels)

    def _settle(self, held: Tensors, glances: dict[str, Any], project: str, levels: int, snapshot: Snapshot) -> None:
        copied = _frozen_in(snapshot)
        digests = {name: _digest(tensor) for name, tensor in copied.items()}
        for name, tensor in held.items():
            if _digest(tensor) == self._digests[name] or _glance(tensor) != glances[name]:
                digests[name] = self._digests[name]  # If it has changed, then since the call that saves.
            else:
                _put_in(snapshot, name, tensor.to("cpu", copy=True))
                warn(
                    f"The frozen weight {name.partition('/')[2]} has been changed in a few places, and not through "
                    "autograd's view of it, as by `.data`. It is saved as it was a moment after the call. From now on "
                    "each save copies it.",
                    CheckpointWarning,
                )
        tensors = copied | held
        if digests and not self._is_stored(project):
            self._choose_store(project, {name: tensors[name] for name in digests}, digests)
        shared = [name for name in digests if self._digests.get(name) == digests[name]]
        for name in held.keys() & digests.keys() - set(shared):
            _put_in(snapshot, name, copy := held[name].to("cpu", copy=True))
            self._require_unchanged({name: copy}, digests)
        self._digests = {name: self._digests[name] for name in shared}
        self._glances = {name: glances[name] for name in shared}
        _take_out(snapshot, copied.keys() & set(shared))
        if shared:
            snapshot.info["frozen"] = {"name": self._name, "levels": levels}

    @staticmethod
    def _require_unchanged(tensors: Tensors, digests: dict[str, str]) -> None:
        if any(_digest(tensor) != digests[name] for name, tensor in tensors.items()):
            raise CheckpointError("The project's frozen weights are gone, and the run's changed as they were saved.")

    def _is_stored(self, project: str) -> bool:
        is_here = self._location == frozen_store.location_of(project, self._name)
        storage = storage_for(project)
        names = frozen_store.MANIFEST, frozen_store.FILE
        return is_here and all(storage.has_file(self._location, re.escape(name)) for name in names)

    def _choose_store(self, project: str, tensors: Tensors, digests: dict[str, str]) -> None:
        """That of an earlier run of the project, if it has most of these bytes and is intact. Or else a new one."""
        storage = storage_for(project)
        total = sum(tensor.nbytes for tensor in tensors.values())
        for name in filter(frozen_store.NAME.fullmatch, storage.folders(storage.join(project, frozen_store.FOLDER))):
            location = frozen_store.location_of(project, name)
            try:
                stored = storage.open(location, frozen_store.MANIFEST)
            except CheckpointError:
                continue
            known = stored.manifest.info["digests"]
            common = sum(tensor.nbytes for key, tensor in tensors.items() if known.get(key) == digests[key])
            if 2 * common > total and not stored.faults(stored.manifest.files, keeps=lambda _: False):
                self._name = name
                self._location = location
                self._digests = known
                return
        name = xxhash.xxh3_128_hexdigest(repr(sorted(digests.items())).encode())
        location = frozen_store.location_of(project, name)
        draft = storage.begin(location, uuid.uuid4().hex, frozen_store.MANIFEST)
        with writing(draft):
            written = {frozen_store.FILE: draft.put(frozen_store.FILE, tensors)}
            self._require_unchanged(tensors, digests)
            draft.commit({"digests": digests}, written)
        self._name = name
        self._location = location
        self._digests = dict(digests)


def _frozen_in(snapshot: Snapshot) -> Tensors:
    files = {file: snapshot.weights[file].tensors for file in snapshot.frozen}
    return {f"{file}/{key}": files[file][key] for file in files for key in snapshot.frozen[file] if key in files[file]}


def _take_out(snapshot: Snapshot, names: Iterable[str]) -> None:
    for name in names:
        file, _, key = name.partition("/")
        del snapshot.weights[file].tensors[key]


def _put_in(snapshot: Snapshot, name: str, tensor: torch.Tensor) -> None:
    file, _, key = name.partition("/")
    snapshot.weights[file].tensors[key] = tensor


def _digest(tensor: torch.Tensor) -> str:
    return tensor_files.digest({"": tensor})


def _glance(tensor: torch.Tensor) -> tuple[Any, ...]:
    if raw_memory.is_plain(tensor):
        sample = bytes(raw_memory.view(tensor)[:: tensor.nbytes // _SAMPLES | 1])
    else:
        sample = _digest(tensor.reshape(-1)[:: tensor.numel() // _SAMPLES | 1]).encode()
    return tensor.data_ptr(), tensor.shape, tensor.dtype, torch_private.write_count(tensor), sample
