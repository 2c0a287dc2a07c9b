"""Verifying a checkpoint, and reading its parts."""

import json
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from paceline.core.errors import DamagedCheckpointError
from paceline.storage import codec, sharded_tensors, tensor_files
from paceline.storage.choose import storage_for
from paceline.storage.manifest import Entry, Manifest
from paceline.storage.tensor_files import Tensors


def verified_manifest(checkpoint: str) -> Manifest:
    """A checkpoint's manifest, once every file has been checked against it."""
    manifest = storage_for(checkpoint).manifest(checkpoint)
    verify(checkpoint, manifest.files)
    return manifest


def verify(checkpoint: str, files: Mapping[str, Entry]) -> None:
    """Raise `DamagedCheckpointError` unless these files are as they were written."""
    storage = storage_for(checkpoint)
    faults = [f"{storage.join(checkpoint, name)} {fault}." for name, fault in storage.faults(checkpoint, files).items()]
    if faults:
        raise DamagedCheckpointError(" ".join(faults))


class CheckpointReader:
    """Decodes the parts of a verified checkpoint. Tensors that were sharded come back as `SavedTensor`s."""

    def __init__(self, location: str, manifest: Manifest, weights_only: bool, rank: int = 0) -> None:
        self.location = location
        self.manifest = manifest
        self._storage = storage_for(location)
        self._weights_only = weights_only
        files = manifest.info["parts"].get(sharded_tensors.PART, [])
        own_first = [*files[rank : rank + 1], *files]
        self._shards = sharded_tensors.ShardIndex(own_first, self._read_part)

    def part(self, name: str, file: str | None = None, copy: bool = True) -> Any:
        """A part that all ranks share, or the one in `file`. Without `copy` its tensors may be mapped from the file."""
        structure, tensors = self._read_part(file or f"{name}.safetensors")
        return codec.decode(structure, tensors, self._weights_only, copy, self._shards.opener(name))

    def of_rank(self, name: str, rank: int) -> Any:
        """A rank's part, or the main one's where that rank saved none."""
        files = self.manifest.info["parts"][name]
        own = files[rank] if rank < len(files) else None
        return self.part(name, own or files[0])

    def weights(self, described: dict[str, Any]) -> dict[str, Any]:
        """A model's state, from its entry in the part `state`."""
        file = described["file"]
        structure = json.loads(described["structure"])
        decoded = codec.decode(structure, self._read(file), self._weights_only, False, self._shards.opener(file))
        state = OrderedDict(decoded)
        vars(state)["_metadata"] = described["versions"]
        return state

    def local_folder(self) -> AbstractContextManager[Path]:
        """A folder on this machine that has all the files."""
        return self._storage.local_folder(self.location, self.manifest)

    def _read_part(self, file: str) -> tuple[Any, Tensors]:
        tensors = self._read(file)
        return tensor_files.structure_in(tensors), tensors

    def _read(self, file: str) -> Tensors:
        if file not in self.manifest.files:
            raise DamagedCheckpointError(f"{self.location} refers to {file!r}, which its manifest does not list.")
        return self._storage.read(self.location, file, self.manifest.files[file])
