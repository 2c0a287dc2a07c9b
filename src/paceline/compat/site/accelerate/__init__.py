"""Paceline, under the names of Hugging Face Accelerate. It is on the path only when asked for."""

from accelerate import (
    big_modeling,
    data_loader,
    hooks,
    launchers,
    logging,
    optimizer,
    parallelism_config,
    scheduler,
    state,
    tracking,
    utils,
)
from accelerate.accelerator import Accelerator
from accelerate.state import PartialState
from accelerate.utils import DeepSpeedPlugin, is_rich_available, rich, synchronize_rng_states
from paceline import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    ParallelismConfig,
    ProfileKwargs,
    cpu_offload,
    cpu_offload_with_hook,
    debug_launcher,
    disk_offload,
    dispatch_model,
    find_executable_batch_size,
    infer_auto_device_map,
    init_empty_weights,
    init_on_device,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
    notebook_launcher,
    skip_first_batches,
)
from paceline.compat import absent

__version__ = "1.16.0+paceline"

absent.install()
