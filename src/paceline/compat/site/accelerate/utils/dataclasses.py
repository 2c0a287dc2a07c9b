"""The classes of settings, with those that Paceline refuses."""

from logging import getLogger
from typing import Literal

from paceline.compat.enums import BaseEnum, ComputeEnvironment, DynamoBackend, EnumWithContains, PrecisionType, RNGType
from paceline.compat.fsdp import get_module_class_from_name
from paceline.compat.refusals import Refused, stand_ins
from paceline.compat.shapes import TensorInformation
from paceline.config.options import KwargsHandler
from paceline.config.parallelism import (
    DeepSpeedSequenceParallelConfig,
    TorchContextParallelConfig,
    TorchTensorParallelConfig,
)
from paceline.utils import (
    AORecipeKwargs,
    AutocastKwargs,
    BnbQuantizationConfig,
    CustomDtype,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
    DeepSpeedPlugin,
    DistributedDataParallelKwargs,
    DistributedType,
    FullyShardedDataParallelPlugin,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    LoggerType,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)


class FP8RecipeKwargs(Refused): ...


class MegatronLMPlugin(Refused): ...


class MSAMPRecipeKwargs(Refused): ...


class TERecipeKwargs(Refused): ...


class TorchTensorParallelPlugin(Refused): ...


logger = getLogger(__name__)
ProfilerActivity = Literal["cpu", "xpu", "mtia", "cuda", "hpu"]
globals().update(
    stand_ins(
        "AmaxComputeAlgorithm FP8BackendType= FP8Format MODEL_CONFIGS_TO_MEGATRON_PARSERS "
        "SageMakerDistributedType= add_model_config_to_megatron_parser parse_bert_config parse_glm4_moe_config "
        "parse_gpt2_config parse_llama_config parse_t5_config"
    )
)
