"""Exporting a checkpoint's weights, however they were sharded."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from paceline.core.errors import CheckpointError, ConfigurationError
from paceline.storage import catalog, export
from paceline.storage.local import Store
from paceline.storage.reader import Reader


def merge(source: Path, target: Path, limit: int, safe: bool = True, model: int = 0) -> Path:
    """Write one model's weights as `save_model` does, with one file's worth in memory. Returns what was read."""
    if (source / ".metadata").is_file():
        state = _from_torch(source)
    else:
        found = [source] if catalog.is_checkpoint(source) else catalog.newest_first(source)
        if not found:
            raise CheckpointError(f"{source} {'holds no checkpoint' if source.exists() else 'does not exist'}.")
        reader = Reader(source := found[0], Store(source).verified(), weights_only=True)
        described = reader.part("state")["models"]
        if model >= len(described):
            raise ConfigurationError(f"{source} has {len(described)} models, numbered from 0, so there is no {model}.")
        state = reader.weights(described[model])
    export.save_model(state, target, limit, safe)
    return source


def _from_torch(source: Path) -> dict[str, Any]:
    """A folder of `torch.distributed.checkpoint`, as transformers' `Trainer` writes. Its metadata is a pickle."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with TemporaryDirectory() as folder:
        dcp_to_torch_save(source, Path(folder, "whole"))
        state = torch.load(Path(folder, "whole"), weights_only=True, mmap=True)
    return dict(state["model"] if list(state) == ["model"] else state)
