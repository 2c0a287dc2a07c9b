"""`Storage`, which is where a checkpoint's bytes go, with `Draft` for one save to it and `Stored` for one load.

The seam is a transaction and not a file system, because an object store has no rename. A save is:

1. `Storage.begin`, on each rank. With the same token they get the same draft, if they share the storage.
2. `Draft.open` on the rank that will commit, then any number of `put`s, from any rank that sees the draft.
3. `Draft.commit`, or `Draft.abort`.

Until the commit, readers see the checkpoint that was there before, whole. After it they see the new one, whole.
Files that Paceline did not write are never deleted. A *location* is a `str`, since `Path` turns `s3://` into `s3:/`.
Only "does not exist" counts as absence: any other failure to look raises `OSError`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from paceline.core.errors import CheckpointError
from paceline.storage import local_files
from paceline.storage.manifest import MANIFEST, Entry, Manifest


class Status(Enum):
    """What Paceline has done at a location."""

    UNTOUCHED = auto()
    UNCOMMITTED = auto()
    """A save began, and has not committed. It may have been killed."""
    COMMITTED = auto()
    BEING_REMOVED = auto()


class Draft(Protocol):
    """The files of one save, which no reader sees yet."""

    def reserve(self) -> None:
        """Make the checkpoint's location exist, for a script that writes its own files there during the save."""

    def open(self) -> None:
        """Get ready for files, and clear what killed saves left at this location."""

    def put(self, file: str, tensors: Mapping[str, Any]) -> Entry:
        """Write a file of tensors for good, in the format that its suffix names."""

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> Entry:
        """Write a file for good."""

    def put_file(self, file: str, path: Path) -> Entry:
        """Write a copy of a local file for good."""
        return self.put_bytes(file, local_files.chunks_of(path))

    def local_folder(self) -> Path:
        """A folder on this machine whose files join the draft, for save hooks."""

    def local_files(self) -> list[str]:
        """Those in `local_folder` that the commit of another rank would not find."""
        return []

    def hand_in_local_files(self, names: Iterable[str]) -> dict[str, Entry]:
        """Write some of those, and drop the rest. A commit does this for its own rank."""
        return {}

    def set_marker(self, is_set: bool) -> None:
        """Show or hide a sign by which other ranks can tell that they see this very draft."""

    def has_marker(self) -> bool:
        """Whether this rank sees that sign."""

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        """Make the files that all ranks have `written` the checkpoint. Files in `replaces` would contradict them."""

    def abort(self) -> None:
        """Delete the draft's files. It never raises, and does nothing after a commit."""


@contextmanager
def writing(draft: Draft) -> Iterator[None]:
    """Open a draft that one process writes alone. Unless the block commits it, nothing of it stays."""
    try:
        draft.open()
        yield
    finally:
        draft.abort()


class Stored(Protocol):
    """One committed save, for as long as it is being read."""

    manifest: Manifest

    def copy_id(self) -> str:
        """A text that two ranks have in common only if they read the same stored bytes, and not a copy each."""

    def faults(self, files: Iterable[str], keeps: Callable[[str], bool]) -> dict[str, str]:
        """What is wrong with each of these files. `read` gives those that it `keeps` as they were checked."""

    def read(self, file: str, in_part: bool = False) -> Mapping[str, Any]:
        """A file's tensors. With `in_part` they are only ever sliced, and need not be tensors before that."""

    def local_folder(self) -> AbstractContextManager[Path]:
        """A folder on this machine that has all the files, for load hooks."""

    def copy_to(self, folder: Path) -> None:
        """Write all files into a local folder, or raise `DamagedCheckpointError`."""

    def close(self) -> None:
        """Let go of what `faults` has kept."""


def taken(location: str, by: str = "Another job") -> CheckpointError:
    """The refusal for a second job."""
    return CheckpointError(
        f"{by} is saving to {location}, and two jobs would delete each other's checkpoints. Stop one of them, or give "
        "each a place of its own."
    )


class JobClaim(Protocol):
    """This job's right to save to a place. It ends with the process."""

    def confirm(self) -> None:
        """Raise `CheckpointError` if another job has taken it since."""

    def release(self) -> None:
        """Give it up. It never raises."""


class Storage(Protocol):
    """A place for checkpoints."""

    def check(self, location: str) -> None:
        """Raise `ConfigurationError` if no save here could succeed. This leaves nothing behind."""

    def claim(self, location: str, is_project: bool) -> JobClaim:
        """Take a project or one checkpoint for this job, or raise `CheckpointError` if a living job has it."""

    def join(self, location: str, *names: str) -> str:
        """A location below another. Without `names`, its usual spelling."""

    def absolute(self, location: str) -> str:
        """A spelling that does not depend on the working directory."""

    def above(self, location: str, levels: int) -> str:
        """The location so many folders further up."""

    def exists(self, location: str) -> bool:
        """Whether anything is there."""

    def folders(self, location: str) -> list[str]:
        """The sorted names of the folders at a location."""

    def has_file(self, location: str, pattern: str) -> bool:
        """Whether the name of a file at a location matches a regular expression."""

    def modified(self, location: str) -> int:
        """When a location last changed, in nanoseconds since 1970."""

    def status(self, checkpoint: str, manifest_name: str = MANIFEST) -> Status:
        """How far a save or a removal has come."""

    def open(self, checkpoint: str, manifest_name: str = MANIFEST) -> Stored:
        """Read a checkpoint's manifest, or raise `CheckpointError`."""

    def begin(self, checkpoint: str, token: str, manifest_name: str = MANIFEST) -> Draft:
        """Name a save. This writes nothing. Saves with different `manifest_name`s share a location in peace."""

    def clear_leftovers(self, checkpoint: str) -> None:
        """Finish or delete what killed saves left beside a checkpoint."""

    def remove(self, checkpoint: str, manifest_name: str = MANIFEST) -> None:
        """Delete the files that Paceline wrote, without reading them, and the location if nothing else is there."""
