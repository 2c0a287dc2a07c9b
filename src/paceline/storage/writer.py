"""The ranks write one checkpoint.

A *writer* is a rank that writes and commits a copy of the checkpoint: the main rank and, with `save_on_each_node`, the
first rank of each machine that does not see the main one's draft. A *part* is one file's worth of state.

1. Each rank says that it has arrived. The main rank writes the parts that all share, and waits for the others.
   If they do not come in time, it commits alone, and the checkpoint says so.
2. Each rank offers the digests of its own parts, and says whether it sees the main rank's draft.
3. The main rank posts the plan: the writers, and the *owner* of each distinct part. Equal parts are stored once.
4. Owners that see the main rank's draft write their shards into it, all at once. Every other part is sent to the
   writers through the job's key-value store.
5. Once every writer has all files, each commits.
6. Once every writer has committed, each rotates. So the machines always have a checkpoint in common.

No step is a collective, so all of this can run beside the training. A rank that fails says so, and then all raise.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import SafetensorError

from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.storage import codec, sharded_tensors, tensor_files
from paceline.storage.base import Draft
from paceline.storage.codec import Encoded
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.manifest import Entry

ALONE = (
    "holds only the main process's state, because the others did not call save_state in time. It lacks their random "
    "generators, buffers, gradients of an open window and own data positions, so a resume from it is not exact."
)


@dataclass
class Snapshot:
    """What one rank has to write."""

    weights: dict[str, Encoded] = field(default_factory=dict)
    """Files that hold a model's tensors and nothing else."""
    shared: dict[str, Encoded] = field(default_factory=dict)
    """Parts that are the same on all ranks."""
    own: dict[str, Encoded] = field(default_factory=dict)
    """Parts that may differ from rank to rank."""
    info: dict[str, Any] = field(default_factory=dict)
    """For the manifest."""
    why_not_alone: str | None = None
    """Why the main rank's parts would be of no use without the others'."""

    def parts(self) -> dict[str, Encoded]:
        """All three kinds, by name."""
        return {**self.weights, **self.shared, **self.own}


class _Offer(NamedTuple):
    is_writer: bool
    sees_main: bool
    digests: dict[str, str]


class _WritePlan(NamedTuple):
    writers: list[int]
    owners: dict[str, list[int | None]]
    """For each part and rank, the first rank that has the same contents. None where the rank lacks the part."""
    direct: list[int]
    """The ranks that write their shards into the main rank's draft."""


@dataclass
class CheckpointWriter:
    """One rank's side of one save."""

    location: str
    draft: Draft
    coordinator: SaveCoordinator | None
    """None on a single process."""
    may_write: bool
    """This rank is the main one or, with `save_on_each_node`, the first of its machine."""
    wait: float
    """Seconds that the main rank gives the others to come."""
    deadline: float | None
    """After this it saves alone. Without one, all must come."""
    after_commit: Callable[[], None]
    _all_came: bool = False

    def arrive(self, needs_every_rank: bool) -> None:
        """Tell the others. If taking the snapshot `needs_every_rank`, wait until they have all come."""
        coordinator = self.coordinator
        if coordinator is None:
            return
        coordinator.arrive()
        if needs_every_rank and not self._meet(coordinator):
            raise CheckpointError(
                f"Not every process called save_state within {self.wait:g} s, and each holds a part of the sharded "
                "model. Call it on all of them, with the same directory, and not under `if is_main_process`."
            )

    def of_main_rank(self, key: str, value: Any) -> Any:
        """The value that the main rank passes under this key, while the ranks take their snapshots."""
        return value if self.coordinator is None else self.coordinator.of_main_rank(key, value)

    def write(self, snapshot: Snapshot) -> bool:
        """Write, commit and rotate. Returns whether this rank came in time to be a part of the checkpoint."""
        try:
            return self._write(snapshot)
        except BaseException as error:
            self.abandon(error)
            if isinstance(error, OSError | SafetensorError):
                # The main rank clears the draft when any rank fails, and then those that write there fail too.
                cause = self.coordinator.failure() if self.coordinator else error
                raise CheckpointError(
                    f"The checkpoint {self.location} could not be written ({cause}). Earlier ones are intact."
                ) from error
            raise

    def abandon(self, error: BaseException) -> None:
        """Give the save up, on every rank."""
        if self.may_write:
            self.draft.abort()
        if self.coordinator is not None:
            self.coordinator.fail(error)

    def _meet(self, coordinator: SaveCoordinator) -> bool:
        if not self._all_came:
            is_main = coordinator.rank == 0
            self._all_came = coordinator.admit(self.deadline) if is_main else coordinator.is_admitted(self.wait)
        return self._all_came

    def _write(self, snapshot: Snapshot) -> bool:
        coordinator = self.coordinator
        is_main = coordinator is None or coordinator.rank == 0
        if is_main:
            self._write_shared(snapshot)
        if coordinator is not None and self._meet(coordinator):
            self._write_together(coordinator, snapshot)
        elif is_main:
            self._write_alone(snapshot, absent=coordinator.size - 1 if coordinator else 0)
        else:
            warn(
                f"This process came to save_state too late, so the checkpoint {ALONE} Call wait_for_everyone() first.",
                CheckpointWarning,
            )
            return False
        return True

    def _write_shared(self, snapshot: Snapshot) -> None:
        self.draft.open()
        for file, encoded in snapshot.weights.items():
            # torch's own format keeps ties, so its readers expect every name.
            self.draft.put(file, codec.with_ties(encoded) if file.endswith(".bin") else encoded.tensors)
        for part, encoded in snapshot.shared.items():
            self._put(f"{part}.safetensors", encoded)

    def _write_alone(self, snapshot: Snapshot, absent: int) -> None:
        if absent and snapshot.why_not_alone:
            raise CheckpointError(f"Only the main process called save_state. {snapshot.why_not_alone}")
        for part, encoded in snapshot.own.items():
            self._put(_file(part, 0), encoded)
        files = {part: [_file(part, 0), *[None] * absent] for part in snapshot.own}
        self.draft.commit({**snapshot.info, "parts": files}, sealed={})
        self.after_commit()
        if absent:
            warn(
                f"The checkpoint {ALONE} Call it on every process with the same directory, which also spares a "
                f"first wait of {self.wait:g} s.",
                CheckpointWarning,
            )

    def _write_together(self, coordinator: SaveCoordinator, snapshot: Snapshot) -> None:
        if coordinator.rank == 0:
            self.draft.set_marker(True)
            coordinator.post("info", snapshot.info)
        info = coordinator.read("info")
        plan = self._agree_on_plan(coordinator, snapshot)
        sealed = self._write_shards(coordinator, snapshot, plan.direct)
        self._exchange_parts(coordinator, snapshot, plan)
        info["parts"] = {
            part: [None if owner is None else _file(part, owner) for owner in owners]
            for part, owners in plan.owners.items()
        }
        _on_all_writers(coordinator, plan.writers, "written", lambda: None)
        _on_all_writers(coordinator, plan.writers, "committed", lambda: self.draft.commit(info, sealed))
        _on_all_writers(coordinator, plan.writers, "rotated", self.after_commit)
        coordinator.leave(self.wait)

    def _agree_on_plan(self, coordinator: SaveCoordinator, snapshot: Snapshot) -> _WritePlan:
        sees_main = self.draft.has_marker()
        if coordinator.rank > 0 and sees_main:  # The main rank's checkpoint is this machine's too.
            self.may_write = False
        digests = {part: tensor_files.digest(encoded) for part, encoded in snapshot.own.items()}
        coordinator.post(f"offer/{coordinator.rank}", _Offer(self.may_write, sees_main, digests))
        if coordinator.rank == 0:
            offers = [_Offer(*coordinator.read(f"offer/{rank}")) for rank in range(coordinator.size)]
            self.draft.set_marker(False)
            coordinator.post("plan", _plan(offers))
        elif self.may_write:
            self._write_shared(snapshot)
        return _WritePlan(*coordinator.read("plan"))

    def _write_shards(self, coordinator: SaveCoordinator, snapshot: Snapshot, direct: list[int]) -> dict[str, Entry]:
        """Returns, on the main rank, the files that these ranks have put into its draft."""
        if coordinator.rank in direct:
            file = _file(sharded_tensors.PART, coordinator.rank)
            self._put(file, snapshot.own[sharded_tensors.PART])
            entry = self.draft.seal(file)
            coordinator.post(f"sealed/{coordinator.rank}", [entry.size, entry.xxh3])
        if coordinator.rank > 0:
            return {}
        return {_file(sharded_tensors.PART, rank): Entry(*coordinator.read(f"sealed/{rank}")) for rank in direct}

    def _exchange_parts(self, coordinator: SaveCoordinator, snapshot: Snapshot, plan: _WritePlan) -> None:
        with_main = {_file(sharded_tensors.PART, rank) for rank in plan.direct}
        for part, owners in plan.owners.items():
            for owner in _distinct(owners):
                file = _file(part, owner)
                lacking = [writer for writer in plan.writers if writer > 0 or file not in with_main]
                if owner == coordinator.rank:
                    self._hand_in(coordinator, file, snapshot.own[part], lacking)
                elif coordinator.rank in lacking:
                    self.draft.put_bytes(file, coordinator.receive(file))

    def _hand_in(self, coordinator: SaveCoordinator, file: str, encoded: Encoded, writers: Collection[int]) -> None:
        if coordinator.rank in writers:
            self._put(file, encoded)
        for writer in writers:
            if writer != coordinator.rank:
                coordinator.send(file, tensor_files.to_bytes(encoded), writer)

    def _put(self, file: str, encoded: Encoded) -> None:
        self.draft.put(file, tensor_files.with_structure(encoded))


def _plan(offers: list[_Offer]) -> _WritePlan:
    owners = {}
    for part in dict.fromkeys(part for offer in offers for part in offer.digests):
        first_with: dict[str | None, int | None] = {None: None}
        owners[part] = [first_with.setdefault(offer.digests.get(part), rank) for rank, offer in enumerate(offers)]
    writers = [rank for rank, offer in enumerate(offers) if offer.is_writer]
    direct = [rank for rank in _distinct(owners.get(sharded_tensors.PART, [])) if offers[rank].sees_main]
    return _WritePlan(writers, owners, direct)


def _distinct(owners: list[int | None]) -> list[int]:
    return sorted({owner for owner in owners if owner is not None})


def _on_all_writers(coordinator: SaveCoordinator, writers: list[int], stage: str, action: Callable[[], None]) -> None:
    """Every rank returns once each writer has done `action`."""
    if coordinator.rank in writers:
        coordinator.raise_if_failed()
        action()
        coordinator.post(f"{stage}/{coordinator.rank}", True)
    for writer in writers:
        coordinator.read(f"{stage}/{writer}")


def _file(part: str, rank: int) -> str:
    return f"{part}_{rank}.safetensors"
