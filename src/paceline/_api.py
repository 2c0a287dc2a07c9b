"""The public names. `paceline` imports this on first use, so that the command line starts without torch."""

from paceline.accelerator import Accelerator
from paceline.bigmodel.align import align_module_device, has_offloaded_params
from paceline.bigmodel.budgets import get_balanced_memory, get_max_memory
from paceline.bigmodel.device_map import check_device_map
from paceline.bigmodel.dispatch import (
    cpu_offload,
    cpu_offload_with_hook,
    disk_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
)
from paceline.bigmodel.empty import init_empty_weights, init_on_device
from paceline.bigmodel.formats import load_state_dict
from paceline.bigmodel.load_checkpoint import load_checkpoint_in_model
from paceline.bigmodel.offload import (
    OffloadedWeightsLoader,
    PrefixedDataset,
    extract_submodules_state_dict,
    load_offloaded_weight,
    load_offloaded_weights,
    offload_state_dict,
    offload_weight,
    save_offload_index,
)
from paceline.bigmodel.placement import infer_auto_device_map
from paceline.bigmodel.sizes import (
    CustomDtype,
    calculate_maximum_sizes,
    compute_module_sizes,
    convert_file_size_to_int,
    dtype_byte_size,
    get_max_layer_size,
)
from paceline.bigmodel.tensors import find_device, id_tensor_storage, named_module_tensors, set_module_tensor_to_device
from paceline.bigmodel.ties import (
    check_tied_parameters_in_config,
    check_tied_parameters_on_same_device,
    find_tied_parameters,
    retie_parameters,
)
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.options import (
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
from paceline.config.parallelism import ParallelismConfig
from paceline.core.errors import (
    CheckpointError,
    CheckpointWarning,
    ConfigurationError,
    ConfigurationWarning,
    DamagedCheckpointError,
    DataError,
    DataWarning,
    PacelineError,
    PacelineWarning,
    ResumeError,
    ResumeWarning,
    TrackingWarning,
    TrainingWarning,
    UnsupportedError,
)
from paceline.core.nested import send_to_device
from paceline.data.skip import skip_first_batches
from paceline.distributed.functions import (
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
from paceline.distributed.partial_state import PartialState
from paceline.launchers import debug_launcher, notebook_launcher
from paceline.logging import get_logger
from paceline.tracking import LoggerType
from paceline.tracking.profiler import ProfileKwargs
from paceline.training.wrappers import extract_model_from_parallel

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
