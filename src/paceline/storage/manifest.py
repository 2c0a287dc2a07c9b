"""The file that says what a checkpoint consists of. This module does not import torch."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from paceline.core.errors import CheckpointError, DamagedCheckpointError

MANIFEST = "paceline.json"
FORMAT = "paceline.checkpoint"
VERSION = 2

_LARGEST = 64 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    """A file's size and checksum."""

    size: int
    xxh3: str

    @staticmethod
    def of(path: Path) -> "Entry":
        """Read a file, and describe it."""
        digest = xxhash.xxh3_128()
        size = 0
        with path.open("rb", buffering=0) as file:
            while block := file.read(1 << 20):
                digest.update(block)
                size += len(block)
        return Entry(size, digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Manifest:
    """A checkpoint's files by name, and what can be said of it without reading them."""

    files: dict[str, Entry]
    info: dict[str, Any]

    @property
    def version(self) -> int:
        """The oldest format that can hold this checkpoint. Version 2 adds sharded tensors."""
        return 2 if "shards" in self.info.get("parts", ()) else 1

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
        for name in files if isinstance(files, dict) else ():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
                raise DamagedCheckpointError(f"{path} names {name!r}, which lies outside its directory.")
        if body.pop("checksum", None) != _checksum(body):
            raise DamagedCheckpointError(f"{path} is changed: its checksum does not match.")
        entries = {name: Entry(entry["size"], entry["xxh3"]) for name, entry in body["files"].items()}
        return Manifest(entries, body["info"])


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
