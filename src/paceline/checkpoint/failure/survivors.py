"""The survivors as a job of their own, whose checkpoint has an entry for each rank of the job that failed."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.failure.roll_call import Decision
from paceline.core import dtensor
from paceline.distributed import alarm
from paceline.distributed.process import Runtime
from paceline.storage import tensor_files
from paceline.storage.base import Draft
from paceline.storage.codec import Encoded
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.manifest import Entry


def replicas_of(rank: int, size: int, tensors: Iterable[torch.Tensor]) -> range:
    """The ranks that hold what this one does of all these tensors."""
    ranks = set(range(size))
    layouts = {(tensor.device_mesh, tensor.placements) for tensor in tensors if dtensor.is_sharded(tensor)}  # type: ignore[attr-defined]
    for mesh, placements in layouts:
        along = [
            slice(None) if how.is_replicate() else at for how, at in zip(placements, mesh.get_coordinate(), strict=True)
        ]
        ranks &= set(mesh.mesh[tuple(along)].flatten().tolist())
    first, *others = sorted(ranks)
    evenly = range(first, max(ranks) + 1, others[0] - first if others else 1)
    return evenly if list(evenly) == [first, *others] else range(rank, rank + 1)


class Survivors(Runtime):
    """The ranks that take part in a `Decision`. They have a store, and no collectives."""

    def __init__(self, world: Runtime, decision: Decision, store: Any) -> None:
        vars(self).update(vars(world))
        self.decision = decision
        self.job_size = world.size
        self.rank = self.place_of(world.rank)
        self.size = world.size - len(decision.absent)
        self._store = store

    def place_of(self, job_rank: int) -> int:
        """The number among the survivors of one of them, or of the one that stands in for an absent rank."""
        absent = self.decision.absent
        below = bisect.bisect_left(absent, job_rank)
        is_absent = below < len(absent) and absent[below] == job_rank
        return self.place_of(self.decision.stand_ins[below]) if is_absent else job_rank - below

    @property
    def timeout(self) -> float:
        """A survivor may first have to finish a file of the save that was in flight."""
        return 600

    def store(self, prefix: str) -> Any:
        return torch.distributed.PrefixStore(prefix, self._store)  # type: ignore[attr-defined]


class AmongSurvivors(SaveCoordinator):
    """It gives up only if one of the survivors is lost too."""

    def __init__(self, survivors: Survivors) -> None:
        super().__init__(survivors, "failure")
        self._absent = set(survivors.decision.absent)

    def _is_peer_lost(self, looks_at_neighbours: bool) -> bool:
        return not alarm.ended_ranks() <= self._absent


class DraftForAll(Draft):
    """Commits the survivors' files under the ranks of the whole job. `bequeathed` has some parts of absent ranks."""

    def __init__(self, draft: Draft, survivors: Survivors, bequeathed: Mapping[int, dict[str, Encoded]]) -> None:
        self._draft = draft
        self._survivors = survivors
        self._bequeathed = bequeathed

    def reserve(self) -> None:
        self._draft.reserve()

    def open(self) -> None:
        self._draft.open()

    def put(self, file: str, tensors: Mapping[str, Any]) -> Entry:
        return self._draft.put(file, tensors)

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> Entry:
        return self._draft.put_bytes(file, chunks)

    def local_folder(self) -> Path:
        return self._draft.local_folder()

    def set_marker(self, is_set: bool) -> None:
        self._draft.set_marker(is_set)

    def has_marker(self) -> bool:
        return self._draft.has_marker()

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        places: Sequence[int] = list(map(self._survivors.place_of, range(self._survivors.job_size)))
        parts = {part: [files[place] for place in places] for part, files in info["parts"].items()}
        written = dict(written)
        for rank, own in self._bequeathed.items():
            for part in own.keys() & parts.keys():
                file = parts[part][rank] = f"{part}_left_by_{rank}.safetensors"
                written[file] = self.put(file, tensor_files.with_structure(own[part]))
        self._draft.commit({**info, "parts": parts}, written, replaces)

    def abort(self) -> None:
        self._draft.abort()
