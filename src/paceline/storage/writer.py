"""Writing one checkpoint. The main rank writes and commits it; the others hand in what only they have.

Shards are large, so a rank that sees the main one's directory writes its own there.
"""

import shutil
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from paceline.core.errors import CheckpointError, CheckpointWarning, warn
from paceline.storage import codec, local, sharded_tensors, tensor_files
from paceline.storage.codec import Encoded
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.local import Store
from paceline.storage.manifest import Entry

ALONE = (
    "holds only the main process's state, because the others did not call save_state in time. It lacks their random "
    "generators, buffers, gradients of an open window and own data positions, so a resume from it is not exact."
)
_MARKER = ".main"


@dataclass
class Contents:
    weights: dict[str, Encoded]
    """Files that hold a model's tensors and nothing else."""
    shared: dict[str, Encoded]
    own: dict[str, Encoded]
    """What may differ from rank to rank."""
    info: dict[str, Any]

    def parts(self) -> dict[str, Encoded]:
        return {**self.weights, **self.shared, **self.own}


@dataclass
class Save:
    store: Store
    staging: Path
    meeting: SaveCoordinator | None
    may_write: bool
    """This rank is the main one or, with `save_on_each_node`, the main one of its machine."""
    wait: float
    """Seconds that the main rank gives the others to come."""
    deadline: float | None
    """After this it saves alone. Without one, all must come."""
    after_commit: Callable[[], None]
    contents: Contents = field(init=False)
    _all_came: bool = False

    def insist(self) -> None:
        """Wait until all ranks have come, as they must for a sharded model."""
        meeting = self.meeting
        assert meeting is not None
        self._all_came = meeting.admit(self.deadline) if meeting.rank == 0 else meeting.is_admitted(self.wait)
        if not self._all_came:
            raise CheckpointError(
                f"Not every process called save_state within {self.wait:g} s, and each holds a part of the sharded "
                "model. Call it on all of them, with the same directory, and not under `if is_main_process`."
            )

    def run(self, contents: Contents) -> None:
        self.contents = contents
        try:
            self._run()
        except BaseException as error:
            self.abandon(error)
            if isinstance(error, OSError | SafetensorError):
                # The main rank clears the folder when any rank fails, and then those that write there fail too.
                cause = self.meeting.failure() if self.meeting else error
                raise CheckpointError(
                    f"The checkpoint {self.store.directory} could not be written ({cause}). Earlier ones are intact."
                ) from error
            raise

    def abandon(self, error: BaseException) -> None:
        if self.may_write:
            shutil.rmtree(self.staging, ignore_errors=True)
        if self.meeting is not None:
            self.meeting.fail(error)

    def _run(self) -> None:
        meeting = self.meeting
        if meeting is None or meeting.rank == 0:
            self._write_shared()
            if meeting is not None and (self._all_came or meeting.admit(self.deadline)):
                self._together(meeting, writes=True)
                return
            for part, encoded in self.contents.own.items():
                tensor_files.write_tensors(tensor_files.with_structure(encoded), self.staging / _file(part, 0))
            absent = [None] * (meeting.size - 1 if meeting else 0)
            self.store.commit(
                self.staging, {**self.contents.info, "parts": {it: [_file(it, 0), *absent] for it in self.contents.own}}
            )
            self.after_commit()
            if absent:
                warn(
                    f"The checkpoint {ALONE} Call it on every process with the same directory, which also spares a "
                    f"wait of {self.wait:g} s.",
                    CheckpointWarning,
                )
        elif self._all_came or meeting.is_admitted(self.wait):
            self._together(meeting, writes=self.may_write)
        else:
            warn(
                f"This process came to save_state too late, so the checkpoint {ALONE} Call wait_for_everyone() first.",
                CheckpointWarning,
            )

    def _write_shared(self) -> None:
        self.staging.mkdir(parents=True, exist_ok=True)
        self.store.clear_leftovers(keep=self.staging)
        for name, encoded in self.contents.weights.items():
            # torch's own format keeps ties, so its readers expect every name.
            tensor_files.write_tensors(
                codec.with_ties(encoded) if name.endswith(".bin") else encoded.tensors, self.staging / name
            )
        for name, encoded in self.contents.shared.items():
            tensor_files.write_tensors(tensor_files.with_structure(encoded), self.staging / f"{name}.safetensors")

    def _together(self, meeting: SaveCoordinator, writes: bool) -> None:
        if meeting.rank == 0:
            (self.staging / _MARKER).touch()
            meeting.post("info", self.contents.info)
        meeting.read("info")
        sees_main = (self.staging / _MARKER).exists()
        if meeting.rank > 0:  # On a shared file system the main rank's checkpoint is this machine's too.
            writes = self.may_write = writes and not sees_main
        digests = {name: tensor_files.digest(part) for name, part in self.contents.own.items()}
        meeting.post(f"offer/{meeting.rank}", [writes, sees_main, digests])
        if meeting.rank == 0:
            offers = [meeting.read(f"offer/{rank}") for rank in range(meeting.size)]
            (self.staging / _MARKER).unlink()
            meeting.post("plan", _plan(offers))
        elif writes:
            self._write_shared()
        writers, owners, direct = meeting.read("plan")
        sealed = self._write_shards(meeting, direct)
        self._exchange(meeting, writers, owners, sealed)
        self._all_writers(meeting, writers, "written", lambda: None)
        files = {name: [_file(name, owner) for owner in ranks] for name, ranks in owners.items()}
        info = {**meeting.read("info"), "parts": files}
        known = sealed if meeting.rank == 0 else {}
        self._all_writers(meeting, writers, "committed", lambda: self.store.commit(self.staging, info, sealed=known))
        # Only now does every machine have a checkpoint that the others have too.
        self._all_writers(meeting, writers, "rotated", self.after_commit)
        meeting.leave(self.wait)

    def _write_shards(self, meeting: SaveCoordinator, ranks: list[int]) -> dict[str, Entry]:
        """These ranks write theirs into the main one's directory, all at the same time."""
        if meeting.rank in ranks:
            path = self.staging / _file(sharded_tensors.PART, meeting.rank)
            tensor_files.write_tensors(tensor_files.with_structure(self.contents.own[sharded_tensors.PART]), path)
            meeting.post(f"sealed/{meeting.rank}", astuple(local.seal(path)))
        return {_file(sharded_tensors.PART, rank): Entry(*meeting.read(f"sealed/{rank}")) for rank in ranks}

    def _exchange(
        self, meeting: SaveCoordinator, writers: list[int], owners: dict[str, list[int]], with_main: Collection[str]
    ) -> None:
        for name, ranks in owners.items():
            for owner in sorted(set(ranks)):
                file = _file(name, owner)
                lacking = [writer for writer in writers if writer > 0 or file not in with_main]
                if owner == meeting.rank:
                    if owner in lacking:
                        tensor_files.write_tensors(
                            tensor_files.with_structure(self.contents.own[name]), self.staging / file
                        )
                    for writer in (writer for writer in lacking if writer != owner):
                        meeting.send(file, tensor_files.to_bytes(self.contents.own[name]), writer)
                elif meeting.rank in lacking:
                    with (self.staging / file).open("wb") as target:
                        target.writelines(meeting.receive(file))

    def _all_writers(
        self, meeting: SaveCoordinator, writers: list[int], stage: str, action: Callable[[], None]
    ) -> None:
        if meeting.rank in writers:
            meeting.raise_if_failed()
            action()
            meeting.post(f"{stage}/{meeting.rank}", True)
        for writer in writers:
            meeting.read(f"{stage}/{writer}")


def _plan(offers: list[tuple[bool, bool, dict[str, str]]]) -> tuple[list[int], dict[str, list[int]], list[int]]:
    """Who writes; for each part and rank, the first rank that has the same contents; and who writes its own shards."""
    owners = {}
    for name in offers[0][2]:
        first: dict[str, int] = {}
        owners[name] = [first.setdefault(digests[name], rank) for rank, (*_, digests) in enumerate(offers)]
    direct = [rank for rank in sorted(set(owners.get(sharded_tensors.PART, ()))) if offers[rank][1]]
    return [rank for rank, (writes, *_) in enumerate(offers) if writes], owners, direct


def _file(part: str, rank: int) -> str:
    return f"{part}_{rank}.safetensors"
