"""`Storage`, which is where a checkpoint's bytes go, and `Draft`, which is one save to it.

The seam is a transaction and not a file system, because an object store has no rename. A save is:

1. `Storage.begin`, on each rank. With the same token they get the same draft, if they share the storage.
2. `Draft.open` on the rank that will commit, then any number of `put`s, from any rank that sees the draft.
3. `Draft.commit`, or `Draft.abort`.

Until the commit, readers see the checkpoint that was there before, whole. After it they see the new one, whole.
Files that Paceline did not write are never deleted. A *location* is a `str`, since `Path` turns `s3://` into `s3:/`.
"""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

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

    def put(self, file: str, tensors: Mapping[str, Any]) -> None:
        """Write a file of tensors, in the format that its suffix names."""

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> None:
        """Write a file."""

    def seal(self, file: str) -> Entry:
        """Make a file durable, so that the rank that commits need not read it."""

    def local_folder(self) -> Path:
        """A folder on this machine whose files join the draft, for save hooks."""

    def set_marker(self, is_set: bool) -> None:
        """Show or hide a sign by which other ranks can tell that they see this very draft."""

    def has_marker(self) -> bool:
        """Whether this rank sees that sign."""

    def commit(self, info: dict[str, Any], sealed: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        """Write the manifest, and make the files the checkpoint. Files named in `replaces` would contradict them."""

    def abort(self) -> None:
        """Delete the draft's files. It never raises, and does nothing after a commit."""


class Storage(Protocol):
    """A place for checkpoints."""

    def join(self, location: str, *names: str) -> str:
        """A location below another. Without `names`, its usual spelling."""

    def absolute(self, location: str) -> str:
        """A spelling that does not depend on the working directory."""

    def exists(self, location: str) -> bool:
        """Whether anything is there."""

    def folders(self, location: str) -> list[str]:
        """The sorted names of the folders at a location."""

    def has_file(self, location: str, pattern: str) -> bool:
        """Whether the name of a file at a location matches a regular expression."""

    def modified(self, location: str) -> int:
        """When a location last changed, in nanoseconds since 1970."""

    def status(self, checkpoint: str) -> Status:
        """How far a save or a removal has come."""

    def manifest(self, checkpoint: str) -> Manifest:
        """Read a checkpoint's manifest, or raise `CheckpointError`."""

    def copy_id(self, checkpoint: str) -> str:
        """A text that two ranks have in common only if they read the same stored bytes, and not a copy each."""

    def faults(self, checkpoint: str, files: Mapping[str, Entry]) -> dict[str, str]:
        """What is wrong with each of these files that is not as it was written."""

    def read(self, checkpoint: str, file: str, entry: Entry) -> dict[str, Any]:
        """A file's tensors. Their values are read when they are used."""

    def local_folder(self, checkpoint: str, manifest: Manifest) -> AbstractContextManager[Path]:
        """A folder on this machine that has all of a checkpoint's files, for load hooks."""

    def begin(self, checkpoint: str, token: str, manifest_name: str = MANIFEST) -> Draft:
        """Name a save. This writes nothing. Saves with different `manifest_name`s share a location in peace."""

    def clear_leftovers(self, checkpoint: str) -> None:
        """Finish or delete what killed saves left beside a checkpoint."""

    def remove(self, checkpoint: str) -> None:
        """Delete the files that Paceline wrote, and the location if nothing else is there."""
