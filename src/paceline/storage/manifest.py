"""The file that says what a checkpoint consists of. This module does not import torch."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError, DamagedCheckpointError

MANIFEST = "paceline.json"
FORMAT = "paceline.checkpoint"
VERSION = 3
CHANGED = "is changed: its checksum does not match"

_LARGEST = 64 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    """A file's size and checksum."""

    size: int
    xxh3: str

    @staticmethod
    def of(path: Path) -> "Entry":
        """Read a file, and describe it."""
        with path.open("rb", buffering=0) as file:
            return Entry.of_file(file)

    @staticmethod
    def of_file(file: Any) -> "Entry":
        """The same for one that is open, without buffering."""
        checksum = Checksum()
        block = memoryview(bytearray(1 << 18))
        while count := file.readinto(block):
            checksum.add(block[:count])
        return checksum.entry()


class Checksum:
    """Describes a file as its bytes go by."""

    def __init__(self) -> None:
        self._digest = xxhash.xxh3_128()
        self.size = 0

    def add(self, chunk: Any) -> None:
        """Take the next bytes."""
        self._digest.update(chunk)
        self.size += len(chunk)

    def through(self, chunks: Iterable[Any]) -> Iterator[Any]:
        """Take each chunk, and pass it on."""
        for chunk in chunks:
            self.add(chunk)
            yield chunk

    def entry(self) -> Entry:
        """Of the bytes so far."""
        return Entry(self.size, self._digest.hexdigest())


def size_fault(size: int | None, entry: Entry) -> str | None:
    """What a file's size shows to be wrong with it. None stands for a file that is not there."""
    if size is None:
        return "is missing"
    if size != entry.size:
        return f"is {'cut' if size < entry.size else 'changed'}: it has {size:,} bytes, and had {entry.size:,}"
    return None


@dataclass(frozen=True, slots=True)
class Manifest:
    """A checkpoint's files by name, and what can be said of it without reading them."""

    files: dict[str, Entry]
    info: dict[str, Any]

    @property
    def version(self) -> int:
        """The oldest format that can hold this checkpoint. Version 2 adds shards, and 3 files that lie elsewhere."""
        if "folder" in self.info or "frozen" in self.info:
            return 3
        return 2 if self.has_shards else 1

    @property
    def has_shards(self) -> bool:
        """Whether some tensors are stored in pieces."""
        return "shards" in self.info.get("parts", ())

    def path_of(self, name: str) -> str:
        """Where a file lies, below the checkpoint's location."""
        return f"{self.info['folder']}/{name}" if "folder" in self.info else name

    def text(self) -> str:
        """The manifest's file, which holds its own checksum."""
        files = {name: {"size": entry.size, "xxh3": entry.xxh3} for name, entry in self.files.items()}
        body = {"format": FORMAT, "version": self.version, "info": self.info, "files": files}
        return json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n"

    @staticmethod
    def read(path: Path) -> "Manifest":
        """Read and check a local file."""
        try:
            if path.stat().st_size > _LARGEST or not path.is_file():
                raise DamagedCheckpointError(f"{path} is not a manifest: it is no file, or is over 64 MB.")
            data = path.read_bytes()
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{path} is missing.") from None
        return Manifest.parse(data, str(path))

    @staticmethod
    def parse(data: bytes, path: str) -> "Manifest":
        """Check what was read from `path`."""
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise DamagedCheckpointError(f"{path} is cut or changed: it is not JSON ({error}).") from error
        if not isinstance(body, dict) or body.get("format") != FORMAT or not isinstance(body.get("version"), int):
            raise DamagedCheckpointError(f"{path} is changed: it does not name the format {FORMAT!r} and a version.")
        if body["version"] > VERSION:
            raise CheckpointError(
                f"{path} has the newer format version {body['version']}, and this release reads up to {VERSION}. "
                "Upgrade Paceline."
            )
        files = body.get("files")
        folder = body["info"].get("folder", "") if isinstance(body.get("info"), dict) else ""
        for name in (*files, str(folder)) if isinstance(files, dict) else ():
            if name.startswith("/") or ".." in name.split("/") or "\0" in name:
                raise DamagedCheckpointError(f"{path} names {name!r}, which lies outside its directory.")
        if body.pop("checksum", None) != _checksum(body):
            raise DamagedCheckpointError(f"{path} is changed: its checksum does not match.")
        entries = {name: Entry(entry["size"], entry["xxh3"]) for name, entry in body["files"].items()}
        return Manifest(entries, body["info"])


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
