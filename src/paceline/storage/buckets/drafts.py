"""Writing to a bucket.

A checkpoint's files go into a *save folder* with a name of its own, and writing the manifest, which names that folder,
is the commit. So a save over an older one is atomic too. While no manifest vouches for a save folder, it holds the
object `.open`. Without that sign a folder is never deleted as a leftover: its manifest may have been lost.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError
from paceline.storage import local_files
from paceline.storage.base import Draft, taken
from paceline.storage.buckets.client import Client, ConflictError, Version
from paceline.storage.manifest import MANIFEST, Checksum, Entry, Manifest

SAVE_FOLDER = re.compile(r"paceline-save-[0-9a-f]{16}")
OPEN = ".open"


def manifest_at(client: Client, url: str) -> tuple[Manifest | None, Version | None]:
    """A manifest, if it is there and intact, and its object's version."""
    data, version = client.get(url)
    with suppress(CheckpointError):
        return None if data is None else Manifest.parse(data, url), version
    return None, version


def delete_folder(client: Client, url: str) -> None:
    """Delete a save folder. Its sign goes last."""
    client.delete(url, [path for path in client.sizes(url) if path != OPEN])
    client.delete(url, [OPEN])


def delete_listed(client: Client, location: str, manifest: Manifest | None, keep: Iterable[str] = ()) -> None:
    """Delete the files that a manifest without a save folder lists, if they have their sizes."""
    if manifest is not None and "folder" not in manifest.info:
        names = manifest.files.keys() - set(keep)
        client.delete(location, [one for one in names if client.size(f"{location}/{one}") == manifest.files[one].size])


def clear_leftovers(client: Client, location: str, keep: str | None = None) -> None:
    """Delete the save folders that are not the manifest's. Only the job that has the claim may call this."""
    folders = [name for name in client.list(location).folders if SAVE_FOLDER.fullmatch(name) and name != keep]
    manifest, _ = manifest_at(client, f"{location}/{MANIFEST}") if folders else (None, None)
    for name in folders:
        url = f"{location}/{name}"
        if manifest is not None and name == manifest.info.get("folder"):
            client.delete(url, [OPEN])
        elif manifest is not None or client.size(f"{url}/{OPEN}") is not None:
            delete_folder(client, url)


class _Uploads(Draft):
    """Files go to the prefix `_target` as they are written."""

    def __init__(self, client: Client, location: str, target: str, manifest_name: str) -> None:
        self._client = client
        self._location = location
        self._target = target
        self._manifest_url = f"{location}/{manifest_name}"
        self._old: Manifest | None = None
        self._version: Version | None = None
        self._hooks_folder: TemporaryDirectory[str] | None = None

    def reserve(self) -> None:
        pass

    def open(self) -> None:
        self._old, self._version = manifest_at(self._client, self._manifest_url)

    def put(self, file: str, tensors: Mapping[str, Any]) -> Entry:
        from paceline.storage import tensor_files

        size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
        return self._upload(file, size, partial(tensor_files.chunks_of, dict(tensors), file))

    def put_bytes(self, file: str, chunks: Iterable[bytes]) -> Entry:
        held = list(chunks)  # For a second attempt.
        return self._upload(file, sum(map(len, held)), lambda: held)

    def put_file(self, file: str, path: Path) -> Entry:
        return self._upload(file, path.stat().st_size, partial(local_files.chunks_of, path))

    def local_folder(self) -> Path:
        self._hooks_folder = self._hooks_folder or TemporaryDirectory()
        folder = Path(self._hooks_folder.name, "checkpoint")
        folder.mkdir(exist_ok=True)
        return folder

    def local_files(self) -> list[str]:
        if self._hooks_folder is None:
            return []
        folder = self.local_folder()
        return [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file()]

    def hand_in_local_files(self, names: Iterable[str]) -> dict[str, Entry]:
        with self._hooks_folder or nullcontext():
            return {name: self.put_file(name, self.local_folder() / name) for name in names}

    def set_marker(self, is_set: bool) -> None:
        pass

    def has_marker(self) -> bool:
        return True

    def _upload(self, file: str, size: int, chunks: Callable[[], Iterable[Any]]) -> Entry:
        attempts: list[Checksum] = []

        def attempt() -> Iterable[Any]:
            attempts.append(Checksum())
            return attempts[-1].through(chunks())

        self._client.put(f"{self._target}/{file}", size, attempt)
        return attempts[-1].entry()

    def _write_manifest(self, manifest: Manifest) -> None:
        try:
            self._client.swap(self._manifest_url, manifest.text().encode(), self._version)
        except ConflictError:
            raise taken(self._location) from None


class BucketDraft(_Uploads):
    """A checkpoint."""

    def __init__(self, client: Client, location: str, token: str) -> None:
        self._folder = f"paceline-save-{xxhash.xxh3_64_hexdigest(token.encode())}"
        super().__init__(client, location, f"{location}/{self._folder}", MANIFEST)
        self._may_be_committed = False

    def open(self) -> None:
        clear_leftovers(self._client, self._location, keep=self._folder)
        super().open()
        self._client.put(f"{self._target}/{OPEN}", 0, list)

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        files = {**written, **self.hand_in_local_files(set(self.local_files()) - set(written))}
        self._may_be_committed = True  # An attempt that seems to fail may still arrive.
        self._write_manifest(Manifest(dict(sorted(files.items())), {**info, "folder": self._folder}))
        with suppress(OSError):  # The next save here tries again.
            delete_listed(self._client, self._location, self._old)
            clear_leftovers(self._client, self._location)

    def abort(self) -> None:
        if not self._may_be_committed:
            with suppress(OSError):
                delete_folder(Client(patience=0), self._target)


class PlainDraft(_Uploads):
    """Files that others read by their names, such as a model's. Each is atomic, and an index comes last."""

    def __init__(self, client: Client, location: str, manifest_name: str) -> None:
        super().__init__(client, location, location, manifest_name)

    def open(self) -> None:
        super().open()
        old_files = self._old.files if self._old else ()
        self._client.delete(self._location, [name for name in old_files if name.endswith(".index.json")])

    def commit(self, info: dict[str, Any], written: Mapping[str, Entry], replaces: Iterable[str] = ()) -> None:
        delete_listed(self._client, self._location, self._old, keep=written)
        self._write_manifest(Manifest(dict(written), info))

    def abort(self) -> None:
        pass
