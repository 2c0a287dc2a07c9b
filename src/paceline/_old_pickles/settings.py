"""The settings' classes, and the functions that need no `Accelerator`."""

from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, naming, now_in
from paceline.core import pickling

MOVED: Moved = {
    "paceline.checkpoint.weights": now_in("storage.export", "save"),
    "paceline.core.config": now_in(
        "config.options",
        "DistributedType",
        "DDPCommunicationHookType",
        "DataLoaderConfiguration",
        "ProjectConfiguration",
        "KwargsHandler",
        "GradientAccumulationPlugin",
        "DistributedDataParallelKwargs",
        "InitProcessGroupKwargs",
        "GradScalerKwargs",
        "AutocastKwargs",
        "TorchDynamoPlugin",
    ),
    "paceline.core.fsdp_plugin": now_in("config.fsdp", "FullyShardedDataParallelPlugin"),
    "paceline.core.parallelism": now_in("config.parallelism", "TorchTensorParallelConfig", "ParallelismConfig"),
    "paceline.core.environment": now_in("config.environment", "Placement"),
    "paceline.runtime.functions": now_in(
        "distributed.functions",
        "gather",
        "gather_object",
        "reduce",
        "broadcast",
        "broadcast_object_list",
        "pad_across_processes",
        "wait_for_everyone",
        "set_seed",
        "tqdm",
        "release_memory",
        "should_reduce_batch_size",
        "find_executable_batch_size",
        "_NothingFitsError",
    ),
    "paceline.runtime.process": now_in("distributed.process", "Runtime"),
    "paceline.runtime.control": now_in(
        "distributed.partial_state", "ProcessControl", "PartialState", "AcceleratorState"
    ),
}


def _attributes(state: Any) -> dict[str, Any]:
    """Python's default state, which is a pair for a subclass with `__slots__`. No field has been renamed since."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return pickling.with_added({**(attributes or {}), "__slots__": slots}, own=["__slots__"])


UPGRADES: Upgrades = {
    "paceline.cli.config_file.Config": naming("path", "contents"),
    "paceline.config.environment.Placement": naming("rank", "size", "local_rank"),
    "paceline.config.fsdp.FullyShardedDataParallelPlugin": _attributes,
    "paceline.config.options.AutocastKwargs": _attributes,
    "paceline.config.options.DataLoaderConfiguration": _attributes,
    "paceline.config.options.DistributedDataParallelKwargs": _attributes,
    "paceline.config.options.GradientAccumulationPlugin": _attributes,
    "paceline.config.options.GradScalerKwargs": _attributes,
    "paceline.config.options.InitProcessGroupKwargs": _attributes,
    "paceline.config.options.ProjectConfiguration": _attributes,
    "paceline.config.options.TorchDynamoPlugin": _attributes,
    "paceline.config.parallelism.ParallelismConfig": _attributes,
    "paceline.config.parallelism.TorchTensorParallelConfig": _attributes,
    "paceline.tracking.profiler.ProfileKwargs": _attributes,
    "paceline.logging.MultiProcessAdapter": _attributes,
    "paceline.distributed.partial_state.PartialState": lambda state: pickling.with_added(state, ["_runtime"]),
    "paceline.distributed.partial_state.AcceleratorState": lambda state: pickling.with_added(
        state, ["_runtime", "mixed_precision", "fsdp_plugin", "parallelism_config"]
    ),
    "paceline.compat.operations.ConvertOutputsToFp32": lambda state: pickling.with_added(state, ["model_forward"]),
}
