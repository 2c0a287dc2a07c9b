"""Accelerate's names for values that Paceline takes as text."""

from enum import EnumType, StrEnum


class EnumWithContains(EnumType):
    """With it, `in` takes values as well as members."""

    def __contains__(cls, value: object) -> bool:
        return any(value == member.value for member in cls.__members__.values())  # type: ignore[var-annotated]


class BaseEnum(StrEnum, metaclass=EnumWithContains):
    """Choices that are text."""

    @classmethod
    def list(cls) -> list[str]:
        """List the choices.

        Returns:
            The values of all members, as plain text.
        """
        return [member.value for member in cls]


class PrecisionType(BaseEnum):
    """The names for `mixed_precision`."""

    NO = "no"
    FP8 = "fp8"
    FP16 = "fp16"
    BF16 = "bf16"


class RNGType(BaseEnum):
    """The RNGs that `synchronize_rng_state` can be asked for. Paceline refuses `XLA`."""

    TORCH = "torch"
    CUDA = "cuda"
    XPU = "xpu"
    XLA = "xla"
    GENERATOR = "generator"


class DynamoBackend(BaseEnum):
    """The names for `dynamo_backend`: a back end of `torch.compile`, or `NO`."""

    NO = "NO"
    EAGER = "EAGER"
    AOT_EAGER = "AOT_EAGER"
    INDUCTOR = "INDUCTOR"
    CUDAGRAPHS = "CUDAGRAPHS"
    ONNXRT = "ONNXRT"
    TENSORRT = "TENSORRT"
    IPEX = "IPEX"
    TVM = "TVM"
    AOT_TS_NVFUSER = "AOT_TS_NVFUSER"
    NVPRIMS_NVFUSER = "NVPRIMS_NVFUSER"
    OFI = "OFI"
    FX2TRT = "FX2TRT"


class ComputeEnvironment(BaseEnum):
    """The names for `compute_environment` in a config file. Paceline runs on `LOCAL_MACHINE` only."""

    LOCAL_MACHINE = "LOCAL_MACHINE"
    AMAZON_SAGEMAKER = "AMAZON_SAGEMAKER"
