"""Reading the parts of a verified checkpoint."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

from paceline.core.errors import DamagedCheckpointError
from paceline.storage import codec, sharded_tensors, tensor_files
from paceline.storage.local import Store
from paceline.storage.manifest import Manifest


class Reader:
    """Tensors that were sharded come back as `pieces.Stored`."""

    def __init__(self, directory: Path, manifest: Manifest, weights_only: bool, rank: int = 0) -> None:
        self.store, self.manifest, self._weights_only = Store(directory), manifest, weights_only
        files = manifest.info["parts"].get(sharded_tensors.PART, [])
        self._shelf = sharded_tensors.ShardIndex(
            [*files[rank : rank + 1], *files], lambda file: tensor_files.read(self._path(file))
        )

    def part(self, name: str, file: str | None = None, copy: bool = True) -> Any:
        structure, tensors = tensor_files.read(self._path(file or f"{name}.safetensors"))
        return codec.decode(structure, tensors, self._weights_only, copy, self._shelf.opener(name))

    def of_rank(self, name: str, rank: int) -> Any:
        """A rank's part, or the main one's where that rank saved none."""
        files = self.manifest.info["parts"][name]
        return self.part(name, (files[rank] if rank < len(files) else None) or files[0])

    def weights(self, described: dict[str, Any]) -> dict[str, Any]:
        file, structure = described["file"], json.loads(described["structure"])
        tensors = tensor_files.read_tensors(self._path(file))
        state = OrderedDict(codec.decode(structure, tensors, self._weights_only, False, self._shelf.opener(file)))
        vars(state)["_metadata"] = described["versions"]
        return state

    def _path(self, file: str) -> Path:
        if file not in self.manifest.files:
            raise DamagedCheckpointError(
                f"{self.store.directory} refers to {file!r}, which its manifest does not list."
            )
        return self.store.find(file, self.manifest.files[file])
