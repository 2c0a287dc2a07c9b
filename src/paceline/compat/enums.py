"""Accelerate's names for values that Paceline takes as text."""

from enum import StrEnum


class _Listed(StrEnum):
    @classmethod
    def list(cls) -> list[str]:
        """List the choices.

        Returns:
            The values of all members, as plain text.
        """
        return [member.value for member in cls]


class PrecisionType(_Listed):
    """The names for `mixed_precision`. Paceline refuses `FP8`."""

    NO = "no"
    FP8 = "fp8"
    FP16 = "fp16"
    BF16 = "bf16"


class RNGType(_Listed):
    """The RNGs that `synchronize_rng_state` can be asked for. Paceline refuses `XLA`."""

    TORCH = "torch"
    CUDA = "cuda"
    XPU = "xpu"
    XLA = "xla"
    GENERATOR = "generator"


class DynamoBackend(_Listed):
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


class ComputeEnvironment(_Listed):
    """The names for `compute_environment` in a config file. Paceline runs on `LOCAL_MACHINE` only."""

    LOCAL_MACHINE = "LOCAL_MACHINE"
    AMAZON_SAGEMAKER = "AMAZON_SAGEMAKER"
