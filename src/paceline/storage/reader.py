"""Reading the parts of a checkpoint."""

import json
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from paceline.storage import codec, frozen_store, sharded_tensors, tensor_files
from paceline.storage.opened import OpenCheckpoint


def needed_by(checkpoint: OpenCheckpoint, rank: int) -> Callable[[str], bool]:
    """Tells the files of tensors that a rank reads on the saved layout, from those of the other ranks."""
    parts: dict[str, list[str | None]] = checkpoint.manifest.info["parts"]
    others = {file for files in parts.values() for file in files}
    others -= {file for files in parts.values() for file in files[rank : rank + 1]}
    others -= {files[0] for part, files in parts.items() if part != sharded_tensors.PART}
    return lambda name: name.endswith(".safetensors") and name not in others and checkpoint.files[name].size > 0


class CheckpointReader:
    """Decodes the parts of a verified checkpoint. Tensors that were sharded come back as `SavedTensor`s."""

    def __init__(self, checkpoint: OpenCheckpoint, weights_only: bool, rank: int = 0, folder: str = "") -> None:
        """The parts lie in `folder`, which is empty or ends with a slash."""
        self.location = checkpoint.location
        self.manifest = checkpoint.manifest
        self._checkpoint = checkpoint
        self._weights_only = weights_only
        self._folder = folder
        files = self.manifest.info["parts"].get(sharded_tensors.PART, [])
        # It must not refer to this reader, or the files would stay mapped until the garbage is next collected.
        self._shards = sharded_tensors.ShardIndex(files, rank, lambda file: _read(checkpoint, file, in_part=True))

    def has(self, name: str) -> bool:
        """Whether there is a part of this name that all ranks share."""
        return f"{self._folder}{name}.safetensors" in self.manifest.files

    def part(self, name: str, file: str | None = None, copy: bool = True) -> Any:
        """A part that all ranks share, or the one in `file`. Without `copy` its tensors may be mapped from the file."""
        structure, tensors = _read(self._checkpoint, self._folder + (file or f"{name}.safetensors"))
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
        tensors: Any = self._checkpoint.read(file)
        if frozen_store.FILE in self._checkpoint.files:
            tensors = ChainMap(tensors, frozen_store.of_file(self._checkpoint.read(frozen_store.FILE), file))
        decoded = codec.decode(structure, tensors, self._weights_only, False, self._shards.opener(file))
        state = OrderedDict(decoded)
        vars(state)["_metadata"] = described["versions"]
        return state

    def local_folder(self) -> AbstractContextManager[Path]:
        """A folder on this machine that has all the files."""
        return self._checkpoint.local_folder()


def _read(checkpoint: OpenCheckpoint, file: str, in_part: bool = False) -> tuple[Any, Mapping[str, Any]]:
    tensors = checkpoint.read(file, in_part)
    return tensor_files.structure_in(tensors), tensors
