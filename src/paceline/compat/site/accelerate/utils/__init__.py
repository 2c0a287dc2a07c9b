"""The names of all submodules in one place."""

from accelerate.utils.ao import *
from accelerate.utils.bnb import *
from accelerate.utils.constants import *
from accelerate.utils.dataclasses import *
from accelerate.utils.deepspeed import *
from accelerate.utils.environment import *
from accelerate.utils.fsdp_utils import *
from accelerate.utils.imports import *
from accelerate.utils.launch import *
from accelerate.utils.megatron_lm import (
    AbstractTrainStep,
    BertTrainStep,
    GPTTrainStep,
    MegatronEngine,
    MegatronLMDummyDataLoader,
    MegatronLMDummyScheduler,
    MegatronLMOptimizerWrapper,
    MegatronLMSchedulerWrapper,
    T5TrainStep,
    avg_losses_across_data_parallel_group,
    gather_across_data_parallel_groups,
)
from accelerate.utils.memory import *
from accelerate.utils.modeling import *
from accelerate.utils.offload import *
from accelerate.utils.operations import *
from accelerate.utils.other import *
from accelerate.utils.random import *
from accelerate.utils.torch_xla import *
from accelerate.utils.tqdm import *
from accelerate.utils.transformer_engine import *
from accelerate.utils.versions import *
from paceline import ParallelismConfig
from paceline.cli.config import write_basic_config
from paceline.compat.refusals import stand_ins

globals().update(
    stand_ins(
        "megatron_lm_initialize megatron_lm_prepare_data_loader megatron_lm_prepare_model_optimizer_scheduler "
        "megatron_lm_prepare_optimizer megatron_lm_prepare_scheduler"
    )
)
