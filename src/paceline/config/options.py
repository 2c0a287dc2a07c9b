"""The settings that an `Accelerator` takes, with Accelerate's names and defaults."""

import os
from dataclasses import dataclass, field, fields
from datetime import timedelta
from enum import StrEnum
from typing import Any

from paceline.core import checks

StrPath = str | os.PathLike[str]


class DistributedType(StrEnum):
    """How a job is spread. Scripts compare with the members for other back ends, so those exist too."""

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_XPU = "MULTI_XPU"
    MULTI_NPU = "MULTI_NPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_SDAA = "MULTI_SDAA"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_HPU = "MULTI_HPU"
    MULTI_NEURON = "MULTI_NEURON"
    FSDP = "FSDP"
    DEEPSPEED = "DEEPSPEED"
    MEGATRON_LM = "MEGATRON_LM"
    XLA = "XLA"


class DDPCommunicationHookType(StrEnum):
    """How DDP compresses gradients."""

    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"


@dataclass
class DataLoaderConfiguration:
    """How loaders are prepared. A change to a field applies to the loaders prepared after it."""

    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False
    seed_samples: bool = True

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is None and option.default is None:
                continue
            if option.name == "data_seed":
                self.data_seed = checks.integer("data_seed", value, 0, 2**63 - 1)
            else:
                checks.flag(option.name, value)


@dataclass
class ProjectConfiguration:
    """Where checkpoints go, and how many are kept."""

    project_dir: StrPath | None = None
    logging_dir: StrPath | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        checks.flag("automatic_checkpoint_naming", self.automatic_checkpoint_naming)
        checks.flag("save_on_each_node", self.save_on_each_node)
        checks.integer("iteration", self.iteration, 0)
        if self.total_limit is not None:
            checks.integer("total_limit", self.total_limit, 1)
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: StrPath | None = None) -> None:
        self.project_dir = project_dir
        if self.logging_dir is None:
            self.logging_dir = project_dir


class KwargsHandler:
    """Settings that are passed on to one of torch's objects."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_kwargs(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    """How `accumulate()` forms its windows."""

    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False

    def __post_init__(self) -> None:
        if self.num_steps is not None:
            checks.integer("num_steps", self.num_steps, 1)
        for name in ("adjust_scheduler", "sync_with_dataloader", "sync_each_batch"):
            checks.flag(name, getattr(self, name))


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    """Arguments of `DistributedDataParallel`, and its gradient compression."""

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: float = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        hooks = [hook.value for hook in DDPCommunicationHookType]
        self.comm_hook = DDPCommunicationHookType(checks.choice("comm_hook", self.comm_hook, hooks))
        self.comm_wrapper = DDPCommunicationHookType(checks.choice("comm_wrapper", self.comm_wrapper, hooks[:3]))


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    """Arguments of `init_process_group`. The default back end stands for whichever serves the device."""

    backend: str | None = "nccl"
    init_method: str | None = None
    timeout: timedelta | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checks.instance("timeout", self.timeout, timedelta)


@dataclass
class GradScalerKwargs(KwargsHandler):
    """Arguments of `torch.amp.GradScaler`, for fp16."""

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class AutocastKwargs(KwargsHandler):
    """Arguments of `torch.autocast`."""

    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class TorchDynamoPlugin(KwargsHandler):
    """Arguments of `torch.compile`."""

    backend: str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        checks.unsupported(use_regional_compilation=self.use_regional_compilation)
