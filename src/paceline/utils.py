"""The names that scripts import from `accelerate.utils`. `paceline` has all of them too."""

import typing as _typing

from paceline.bigmodel.align import (
    align_module_device as align_module_device,
    has_offloaded_params as has_offloaded_params,
)
from paceline.bigmodel.budgets import get_balanced_memory as get_balanced_memory, get_max_memory as get_max_memory
from paceline.bigmodel.device_map import check_device_map as check_device_map
from paceline.bigmodel.formats import load_state_dict as load_state_dict
from paceline.bigmodel.load_checkpoint import load_checkpoint_in_model as load_checkpoint_in_model
from paceline.bigmodel.offload import (
    OffloadedWeightsLoader as OffloadedWeightsLoader,
    PrefixedDataset as PrefixedDataset,
    extract_submodules_state_dict as extract_submodules_state_dict,
    load_offloaded_weight as load_offloaded_weight,
    load_offloaded_weights as load_offloaded_weights,
    offload_state_dict as offload_state_dict,
    offload_weight as offload_weight,
    save_offload_index as save_offload_index,
)
from paceline.bigmodel.placement import infer_auto_device_map as infer_auto_device_map
from paceline.bigmodel.quantize import load_and_quantize_model as load_and_quantize_model
from paceline.bigmodel.sizes import (
    CustomDtype as CustomDtype,
    calculate_maximum_sizes as calculate_maximum_sizes,
    compute_module_sizes as compute_module_sizes,
    convert_file_size_to_int as convert_file_size_to_int,
    dtype_byte_size as dtype_byte_size,
    get_max_layer_size as get_max_layer_size,
)
from paceline.bigmodel.tensors import (
    find_device as find_device,
    id_tensor_storage as id_tensor_storage,
    named_module_tensors as named_module_tensors,
    set_module_tensor_to_device as set_module_tensor_to_device,
)
from paceline.bigmodel.ties import (
    check_tied_parameters_in_config as check_tied_parameters_in_config,
    check_tied_parameters_on_same_device as check_tied_parameters_on_same_device,
    find_tied_parameters as find_tied_parameters,
    retie_parameters as retie_parameters,
)
from paceline.config.deepspeed.plugin import (
    DeepSpeedPlugin as DeepSpeedPlugin,
    DummyOptim as DummyOptim,
    DummyScheduler as DummyScheduler,
    HfDeepSpeedConfig as HfDeepSpeedConfig,
)
from paceline.config.fsdp import FullyShardedDataParallelPlugin as FullyShardedDataParallelPlugin
from paceline.config.low_precision import (
    AORecipeKwargs as AORecipeKwargs,
    BnbQuantizationConfig as BnbQuantizationConfig,
)
from paceline.config.options import (
    AutocastKwargs as AutocastKwargs,
    DataLoaderConfiguration as DataLoaderConfiguration,
    DDPCommunicationHookType as DDPCommunicationHookType,
    DistributedDataParallelKwargs as DistributedDataParallelKwargs,
    DistributedType as DistributedType,
    GradientAccumulationPlugin as GradientAccumulationPlugin,
    GradScalerKwargs as GradScalerKwargs,
    InitProcessGroupKwargs as InitProcessGroupKwargs,
    ProjectConfiguration as ProjectConfiguration,
    TorchDynamoPlugin as TorchDynamoPlugin,
)
from paceline.config.parallelism import ParallelismConfig as ParallelismConfig
from paceline.core.nested import send_to_device as send_to_device
from paceline.distributed.functions import (
    broadcast as broadcast,
    broadcast_object_list as broadcast_object_list,
    find_executable_batch_size as find_executable_batch_size,
    gather as gather,
    gather_object as gather_object,
    pad_across_processes as pad_across_processes,
    reduce as reduce,
    release_memory as release_memory,
    set_seed as set_seed,
    tqdm as tqdm,
    wait_for_everyone as wait_for_everyone,
)
from paceline.tracking import LoggerType as LoggerType
from paceline.tracking.profiler import ProfileKwargs as ProfileKwargs
from paceline.training.wrappers import extract_model_from_parallel as extract_model_from_parallel

if not _typing.TYPE_CHECKING:  # Type checkers cannot follow this, and would find no name.
    __all__ = [name for name in dir() if not name.startswith("_")]
