"""The ranks write one checkpoint.

A *writer* is a rank that writes and commits a copy of the checkpoint: the main rank and, with `save_on_each_node`, the
first rank of each machine that does not see the main one's draft. A *part* is one file's worth of state.

1. Each rank says that it has arrived. If the others do not come in time, the main rank commits alone, and the
   checkpoint says so.
2. Each rank offers the digests of its own parts, and says whether it sees the main rank's draft.
3. The main rank chooses the *owner* of each distinct part, so equal parts are stored once. Each rank gets only its own
   task, and the writers get the whole plan.
4. Owners that see the main rank's draft write into it, all at once, while the writers add the parts that all share.
   What a writer would lack is sent to it through the job's key-value store.
5. Once every writer has all files, each commits.
6. Once every writer has committed, each rotates. So the machines always have a checkpoint in common.

No step is a collective, so all of this can run beside the training. A rank that fails says so, and then all raise.
Only writers handle a message for each rank.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safetensors import SafetensorError

from paceline.core import threads
from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.distributed import alarm
from paceline.storage import codec, tensor_files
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
    frozen: dict[str, list[str]] = field(default_factory=dict)
    """For each of `weights`, the keys of the tensors that are not trained."""
    why_not_alone: str | None = None
    """Why the main rank's parts would be of no use without the others'."""

    def parts(self) -> dict[str, Encoded]:
        """All three kinds, by name."""
        return {**self.weights, **self.shared, **self.own}


class _Offer(NamedTuple):
    is_writer: bool
    sees_main: bool
    digests: dict[str, str]
    hooks_files: list[str]


class _Task(NamedTuple):
    """What one rank does with the parts that it owns."""

    parts: list[str]
    is_direct: bool
    """It writes them into the main rank's draft."""
    writers: list[int]
    hooks_files: list[str]
    """Those of its `Draft.local_files` that no earlier rank has too."""


class _WritePlan(NamedTuple):
    info: dict[str, Any]
    owners: dict[str, list[int | None]]
    """For each part and rank, the first rank that has the same contents. None where the rank lacks the part."""
    indirect: list[int]
    """The ranks that do not see the main rank's draft."""

    def files(self) -> dict[str, list[str | None]]:
        """For each part, the file that each rank is to load."""
        return {part: [None if one is None else _file(part, one) for one in self.owners[part]] for part in self.owners}


class Custodian:
    """What a writer does around its files. This one does nothing."""

    def before_writing(self, snapshot: Snapshot) -> None:
        """It may take tensors out of the snapshot."""

    def before_commit(self) -> None:
        """It may raise."""

    def after_commit(self) -> None:
        """Rotate."""

    def at_the_end(self) -> None:
        """Called whatever the outcome."""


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
    custodian: Custodian
    _all_came: bool = False
    _has_shared: bool = False
    _written: dict[str, Entry] = field(default_factory=dict)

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
            with alarm.writing():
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
        finally:
            self.custodian.at_the_end()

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
            self._open(snapshot)
            if self.deadline is not None and not self._all_came:  # The others get this time too.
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

    def _open(self, snapshot: Snapshot) -> None:
        self.custodian.before_writing(snapshot)
        self.draft.open()

    def _write_shared(self, snapshot: Snapshot) -> None:
        if self._has_shared:
            return
        self._has_shared = True
        # torch's own format keeps ties, so its readers expect every name.
        weights = snapshot.weights.items()
        files = {file: codec.with_ties(one) if file.endswith(".bin") else one.tensors for file, one in weights}
        files |= {f"{part}.safetensors": tensor_files.with_structure(one) for part, one in snapshot.shared.items()}
        large = [file for file, tensors in files.items() if _is_worth_a_thread(tensors)]
        written = threads.in_parallel(lambda file: self.draft.put(file, files[file]), large)
        self._written |= dict(zip(large, written, strict=True))
        self._written |= {file: self.draft.put(file, tensors) for file, tensors in files.items() if file not in large}

    def _write_alone(self, snapshot: Snapshot, absent: int) -> None:
        if absent and snapshot.why_not_alone:
            raise CheckpointError(f"Only the main process called save_state. {snapshot.why_not_alone}")
        self._write_shared(snapshot)
        for part, encoded in snapshot.own.items():
            self._put(_file(part, 0), encoded)
        files = {part: [_file(part, 0), *[None] * absent] for part in snapshot.own}
        self._commit({**snapshot.info, "parts": files})
        self.custodian.after_commit()
        if absent:
            warn(
                f"The checkpoint {ALONE} Call it on every process with the same directory, which also spares a "
                f"first wait of {self.wait:g} s.",
                CheckpointWarning,
            )

    def _write_together(self, coordinator: SaveCoordinator, snapshot: Snapshot) -> None:
        plan = self._agree_on_plan(coordinator, snapshot)
        task = _Task(*coordinator.read(f"task/{coordinator.rank}"))
        if self.may_write:
            self._write_as_writer(coordinator, snapshot, task, plan)
        else:
            for part in task.parts:
                self._hand_in(coordinator, part, snapshot.own[part], task)
            self._written |= self.draft.hand_in_local_files(task.hooks_files)
            coordinator.report("written", {name: [one.size, one.xxh3] for name, one in self._written.items()})
        coordinator.read("ended")
        coordinator.leave(self.wait)

    def _agree_on_plan(self, coordinator: SaveCoordinator, snapshot: Snapshot) -> _WritePlan | None:
        """The main rank posts each one's task, and returns the plan."""
        if coordinator.rank == 0:
            self.draft.set_marker(True)
            coordinator.post("ready", True)
        own = {part: tensor_files.with_structure(encoded) for part, encoded in snapshot.own.items()}
        digests = {part: tensor_files.digest(tensors) for part, tensors in own.items()}
        coordinator.read("ready")
        sees_main = self.draft.has_marker()
        if coordinator.rank > 0 and sees_main:  # The main rank's checkpoint is this machine's too.
            self.may_write = False
        own_offer = _Offer(self.may_write, sees_main, digests, self.draft.local_files())
        offers = [_Offer(*offer) for offer in coordinator.report("offer", own_offer)]
        if coordinator.rank > 0:
            return None
        self.draft.set_marker(False)
        plan = _plan(snapshot.info, offers)
        tasks = _tasks(plan, offers)
        for rank, task in enumerate(tasks):
            coordinator.post(f"task/{rank}", task)
        for writer in tasks[0].writers[1:]:
            coordinator.send("plan", json.dumps(plan).encode(), writer)
        return plan

    def _write_as_writer(
        self, coordinator: SaveCoordinator, snapshot: Snapshot, task: _Task, plan: _WritePlan | None
    ) -> None:
        if plan is None:
            plan = _WritePlan(*json.loads(b"".join(coordinator.receive("plan"))))
            self._open(snapshot)
        self._write_shared(snapshot)
        senders = set(plan.indirect) if coordinator.rank == 0 else range(coordinator.size)
        for part, owners in plan.owners.items():
            for owner in sorted({owner for owner in owners if owner is not None}):
                file = _file(part, owner)
                if owner == coordinator.rank:
                    self._hand_in(coordinator, part, snapshot.own[part], task)
                elif owner in senders:
                    self._written[file] = self.draft.put_bytes(file, coordinator.receive(file))
        for entries in coordinator.report("written", {}):
            self._written |= {name: Entry(*entry) for name, entry in entries.items()}
        if coordinator.rank == 0:
            coordinator.post("commit", True)
        coordinator.read("commit")
        coordinator.raise_if_failed()
        self._commit({**plan.info, "parts": plan.files()})
        coordinator.count("committed")
        coordinator.wait_for_count("committed", len(task.writers))
        self.custodian.after_commit()
        coordinator.count("rotated")
        if coordinator.rank == 0:
            coordinator.wait_for_count("rotated", len(task.writers))
            coordinator.post("ended", True)

    def _hand_in(self, coordinator: SaveCoordinator, part: str, encoded: Encoded, task: _Task) -> None:
        file = _file(part, coordinator.rank)
        if task.is_direct or self.may_write:
            self._put(file, encoded)
        for writer in task.writers:
            if writer != coordinator.rank and not (writer == 0 and task.is_direct):
                coordinator.send(file, tensor_files.to_bytes(encoded), writer)

    def _put(self, file: str, encoded: Encoded) -> None:
        self._written[file] = self.draft.put(file, tensor_files.with_structure(encoded))

    def _commit(self, info: dict[str, Any]) -> None:
        self.custodian.before_commit()
        self.draft.commit(info, self._written)


def _is_worth_a_thread(tensors: dict[str, Any]) -> bool:
    """Not for tensors on a device, which another thread would read on another stream."""
    return all(tensor.is_cpu for tensor in tensors.values()) and sum(one.nbytes for one in tensors.values()) > 1 << 25


def _plan(info: dict[str, Any], offers: list[_Offer]) -> _WritePlan:
    owners = {}
    for part in dict.fromkeys(part for offer in offers for part in offer.digests):
        first_with: dict[str | None, int | None] = {None: None}
        owners[part] = [first_with.setdefault(offer.digests.get(part), rank) for rank, offer in enumerate(offers)]
    return _WritePlan(info, owners, [rank for rank, offer in enumerate(offers) if not offer.sees_main])


def _tasks(plan: _WritePlan, offers: list[_Offer]) -> list[_Task]:
    writers = [rank for rank, offer in enumerate(offers) if offer.is_writer]
    first_with: dict[str, int] = {}
    tasks = []
    for rank, offer in enumerate(offers):
        parts = [part for part, owners in plan.owners.items() if owners[rank] == rank]
        hooks_files = [name for name in offer.hooks_files if first_with.setdefault(name, rank) == rank]
        tasks.append(_Task(parts, offer.sees_main, writers, hooks_files))
    return tasks


def _file(part: str, rank: int) -> str:
    return f"{part}_{rank}.safetensors"
