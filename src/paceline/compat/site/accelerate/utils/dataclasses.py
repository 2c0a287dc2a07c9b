"""The classes of settings, with those that Paceline refuses."""

from paceline.compat.enums import ComputeEnvironment, DynamoBackend, PrecisionType, RNGType
from paceline.compat.fsdp import get_module_class_from_name
from paceline.compat.refusals import Refused
from paceline.config.options import KwargsHandler
from paceline.config.parallelism import TorchTensorParallelConfig
from paceline.utils import (
    AutocastKwargs,
    CustomDtype,
    DataLoaderConfiguration,
    DDPCommunicationHookType,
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


class AORecipeKwargs(Refused): ...


class BnbQuantizationConfig(Refused): ...


class DeepSpeedPlugin(Refused): ...


class DeepSpeedSequenceParallelConfig(Refused): ...


class FP8RecipeKwargs(Refused): ...


class MegatronLMPlugin(Refused): ...


class MSAMPRecipeKwargs(Refused): ...


class TERecipeKwargs(Refused): ...


class TorchContextParallelConfig(Refused): ...


class TorchTensorParallelPlugin(Refused): ...
