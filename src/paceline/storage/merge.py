"""Exporting a checkpoint's weights, however they were sharded."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from paceline.core.errors import ConfigurationError
from paceline.storage import catalog, export, reader
from paceline.storage.opened import OpenCheckpoint


def merge(source: str, target: str, limit: int, safe: bool = True, model: int = 0) -> str:
    """Write one model's weights as `save_model` does, with one file's worth in memory. Returns what was read."""
    if Path(source, ".metadata").is_file():
        export.save_model(_from_torch(source), target, limit, safe)
        return source
    source = catalog.at_or_under(source)[0]
    with OpenCheckpoint(source) as checkpoint:
        checkpoint.verify(checkpoint.files)
        saved = reader.CheckpointReader(checkpoint, weights_only=True)
        described = saved.part("state")["models"]
        if model >= len(described):
            raise ConfigurationError(f"{source} has {len(described)} models, numbered from 0, so there is no {model}.")
        export.save_model(saved.weights(described[model]), target, limit, safe)
        checkpoint.confirm()
    return source


def _from_torch(source: str) -> dict[str, Any]:
    """A folder of `torch.distributed.checkpoint`, as transformers' `Trainer` writes. Its metadata is a pickle."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with TemporaryDirectory() as folder:
        dcp_to_torch_save(source, Path(folder, "unsharded"))
        state = torch.load(Path(folder, "unsharded"), weights_only=True, mmap=True)
    return dict(state["model"] if list(state) == ["model"] else state)
