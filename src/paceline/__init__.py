"""Run a plain PyTorch training loop on any number of processes, and resume it exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from paceline import _old_paths
from paceline._version import __version__

_old_paths.install()

__all__ = [
    "Accelerator",
    "AutocastKwargs",
    "CheckpointError",
    "CheckpointWarning",
    "ConfigurationError",
    "ConfigurationWarning",
    "CustomDtype",
    "DDPCommunicationHookType",
    "DamagedCheckpointError",
    "DataError",
    "DataLoaderConfiguration",
    "DataWarning",
    "DistributedDataParallelKwargs",
    "DistributedType",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "InitProcessGroupKwargs",
    "LoggerType",
    "OffloadedWeightsLoader",
    "PacelineError",
    "PacelineWarning",
    "ParallelismConfig",
    "PartialState",
    "PrefixedDataset",
    "ProfileKwargs",
    "ProjectConfiguration",
    "ResumeError",
    "ResumeWarning",
    "TorchDynamoPlugin",
    "TrackingWarning",
    "TrainingWarning",
    "UnsupportedError",
    "__version__",
    "align_module_device",
    "broadcast",
    "broadcast_object_list",
    "calculate_maximum_sizes",
    "check_device_map",
    "check_tied_parameters_in_config",
    "check_tied_parameters_on_same_device",
    "compute_module_sizes",
    "convert_file_size_to_int",
    "cpu_offload",
    "cpu_offload_with_hook",
    "debug_launcher",
    "disk_offload",
    "dispatch_model",
    "dtype_byte_size",
    "extract_model_from_parallel",
    "extract_submodules_state_dict",
    "find_device",
    "find_executable_batch_size",
    "find_tied_parameters",
    "gather",
    "gather_object",
    "get_balanced_memory",
    "get_logger",
    "get_max_layer_size",
    "get_max_memory",
    "has_offloaded_params",
    "id_tensor_storage",
    "infer_auto_device_map",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
    "load_offloaded_weight",
    "load_offloaded_weights",
    "load_state_dict",
    "named_module_tensors",
    "notebook_launcher",
    "offload_state_dict",
    "offload_weight",
    "pad_across_processes",
    "reduce",
    "release_memory",
    "retie_parameters",
    "save_offload_index",
    "send_to_device",
    "set_module_tensor_to_device",
    "set_seed",
    "skip_first_batches",
    "tqdm",
    "wait_for_everyone",
]
_MODULES = ("big_modeling", "compat", "hooks", "logging", "tracking", "utils")

if TYPE_CHECKING:
    from paceline._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"paceline.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        return getattr(importlib.import_module("paceline._api"), name)

    def __dir__() -> list[str]:
        return [*__all__, *_MODULES]
