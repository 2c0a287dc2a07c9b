"""Where the weights lie that the checkpoints of a project share. This module needs no torch.

`PROJECT/frozen_weights/NAME` holds one file, with the tensors under `FILE/KEY`, and a manifest with each one's digest.
A checkpoint's `info["frozen"]` has that `name`, and how many `levels` above the checkpoint the project is.
"""

import re
from collections.abc import Mapping
from typing import Any

from paceline.core.errors import DamagedCheckpointError
from paceline.storage.base import Stored
from paceline.storage.choose import storage_for

FOLDER = "frozen_weights"
FILE = "frozen.safetensors"
MANIFEST = "paceline-frozen.json"
NAME = re.compile("[0-9a-f]{32}")


def location_of(project: str, name: str) -> str:
    """Of the frozen weights of this name."""
    return storage_for(project).join(project, FOLDER, name)


def open_for(checkpoint: str, reference: dict[str, Any]) -> Stored:
    """The frozen weights that a checkpoint refers to."""
    storage = storage_for(checkpoint)
    if not NAME.fullmatch(reference["name"]):
        raise DamagedCheckpointError(f"{checkpoint} names frozen weights that lie outside its project.")
    try:
        return storage.open(location_of(storage.above(checkpoint, reference["levels"]), reference["name"]), MANIFEST)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"{error} {checkpoint} was saved with save_frozen_once, and must lie as far below its project as it did."
        ) from None


def of_file(tensors: Mapping[str, Any], file: str) -> dict[str, Any]:
    """Those that belong to one model's file, by their keys in that."""
    return {key.removeprefix(f"{file}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{file}/")}
