"""The public names. `paceline` imports this on first use, so that the command line starts without torch."""

from paceline.accelerator import Accelerator
from paceline.core.config import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)
from paceline.core.errors import (
    CheckpointError,
    ConfigurationError,
    DamagedCheckpointError,
    DataError,
    PacelineError,
    PacelineWarning,
    ResumeError,
    UnsupportedError,
)
from paceline.core.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.core.nested import send_to_device
from paceline.core.parallelism import ParallelismConfig
from paceline.data.skip import skip_first_batches
from paceline.logging import get_logger
from paceline.runtime.control import PartialState
from paceline.runtime.functions import (
    broadcast,
    broadcast_object_list,
    find_executable_batch_size,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    release_memory,
    set_seed,
    tqdm,
    wait_for_everyone,
)
from paceline.training.models import extract_model_from_parallel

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
