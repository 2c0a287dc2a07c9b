"""The settings' classes, and the functions that need no `Accelerator`."""

from paceline._old_pickles.tables import Moved, Upgrades, now_in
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

UPGRADES: Upgrades = {
    "paceline.distributed.partial_state.PartialState": lambda state: pickling.with_added(state, ["_runtime"]),
    "paceline.distributed.partial_state.AcceleratorState": lambda state: pickling.with_added(
        state, ["_runtime", "mixed_precision", "fsdp_plugin", "parallelism_config"]
    ),
    "paceline.compat.operations.ConvertOutputsToFp32": lambda state: pickling.with_added(state, ["model_forward"]),
}
