"""Run a plain PyTorch training loop on any number of processes, and resume it exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from paceline._version import __version__

__all__ = [
    "Accelerator",
    "AutocastKwargs",
    "CheckpointError",
    "ConfigurationError",
    "DDPCommunicationHookType",
    "DamagedCheckpointError",
    "DataError",
    "DataLoaderConfiguration",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "PacelineError",
    "PacelineWarning",
    "ParallelismConfig",
    "PartialState",
    "ProjectConfiguration",
    "ResumeError",
    "TorchDynamoPlugin",
    "UnsupportedError",
    "__version__",
    "broadcast",
    "broadcast_object_list",
    "extract_model_from_parallel",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "get_logger",
    "pad_across_processes",
    "reduce",
    "release_memory",
    "send_to_device",
    "set_seed",
    "skip_first_batches",
    "tqdm",
    "wait_for_everyone",
]

if TYPE_CHECKING:
    from paceline._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in ("logging", "utils"):
            return importlib.import_module(f"paceline.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        return getattr(importlib.import_module("paceline._api"), name)

    def __dir__() -> list[str]:
        return [*__all__, "logging", "utils"]
