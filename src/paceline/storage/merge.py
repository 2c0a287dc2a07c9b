"""Exporting a checkpoint's weights, however they were sharded."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from paceline.core import ties
from paceline.core.errors import ConfigurationError
from paceline.storage import catalog, export, reader
from paceline.storage.opened import OpenCheckpoint
from paceline.storage.sharded_tensors import SavedTensor

OWN_DTYPES = "paceline_own_dtypes.json"
"""In a folder of torch's that holds master weights: the types that the model came in."""


def merge(source: str, target: str, limit: int, safe: bool = True, model: int = 0) -> str:
    """Write one model's weights as `save_model` does, with one file's worth in memory. Returns what was read."""
    if Path(source, ".metadata").is_file():
        export.save_model(_from_torch(source), target, limit, safe)
        return source
    source = catalog.at_or_under(source)[0]
    with OpenCheckpoint(source) as checkpoint:
        checkpoint.verify(checkpoint.files)
        saved = reader.CheckpointReader(checkpoint, weights_only=True)
        state = saved.part("state")
        described = state["models"]
        if model >= len(described):
            raise ConfigurationError(f"{source} has {len(described)} models, numbered from 0, so there is no {model}.")
        own_dtypes = state["own_dtypes"][model] if "own_dtypes" in state else {}
        export.save_model(_converted(saved.weights(described[model]), own_dtypes), target, limit, safe)
        checkpoint.confirm()
    return source


def _from_torch(source: str) -> dict[str, Any]:
    """A folder of `torch.distributed.checkpoint`, as transformers' `Trainer` writes. Its metadata is a pickle."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with TemporaryDirectory() as folder:
        dcp_to_torch_save(source, Path(folder, "unsharded"))
        state = torch.load(Path(folder, "unsharded"), weights_only=True, mmap=True)
    record = Path(source, OWN_DTYPES)
    own_dtypes = json.loads(record.read_text()) if record.is_file() else {}
    return _converted(dict(state["model"] if list(state) == ["model"] else state), own_dtypes)


def _converted(weights: dict[str, Any], dtypes: dict[str, str]) -> dict[str, Any]:
    """The weights, of which those in `dtypes` are converted as they are read. Ties stay."""
    converted: dict[Any, SavedTensor] = {}
    result = weights.copy()
    for key in weights.keys() & dtypes.keys():
        value = weights[key]
        is_read = isinstance(value, torch.Tensor)
        unread = replace(SavedTensor.of(value) if is_read else value, dtype=getattr(torch, dtypes[key]))
        result[key] = converted.setdefault(ties.identity(value) if is_read else value, unread)
    return result
