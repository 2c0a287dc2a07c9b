"""The settings that an `Accelerator` takes, with Accelerate's names and defaults."""

import os
from dataclasses import dataclass, field, fields
from datetime import timedelta
from enum import StrEnum
from typing import Any

from paceline.config import environment
from paceline.core import checks, files
from paceline.core.pickling import pickled_with_added

StrPath = str | os.PathLike[str]


class DistributedType(StrEnum):
    """How a job is spread over processes: the value of `Accelerator.distributed_type`.

    `NO` is one process, `MULTI_*` is several on that kind of device, and `FSDP` is several that shard their models.
    `DEEPSPEED` is any job with a DeepSpeed config. `MEGATRON_LM` and `XLA` never occur. They exist because
    scripts compare with them.
    """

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
    """How DDP compresses gradients before it averages them: see `DistributedDataParallelKwargs`.

    `FP16` and `BF16` send them in that type. `POWER_SGD` sends a low-rank approximation of each gradient, and
    `BATCHED_POWER_SGD` one of each bucket.
    """

    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"


@pickled_with_added(
    "split_batches",
    "dispatch_batches",
    "even_batches",
    "use_seedable_sampler",
    "data_seed",
    "non_blocking",
    "use_stateful_dataloader",
    "seed_samples",
)
@dataclass
class DataLoaderConfiguration:
    """How loaders are prepared. Pass it as the `dataloader_config` of an `Accelerator`, which keeps a copy.

    A change to `accelerator.dataloader_config` applies to the loaders that are prepared after it.

    Args:
        split_batches: Cut each of the loader's batches into one part for each rank, so that `batch_size` counts for
            all ranks together and must be a multiple of their number. Otherwise each rank gets batches of that size.
        dispatch_batches: Have the main rank read the data, and send the others their batches. By default it does so
            for an `IterableDataset`, and each rank reads its own batches of any other dataset.
        even_batches: Fill up an epoch's last step with repeated samples, so that all ranks get equally many batches.
            `gather_for_metrics` drops the repeats. Without it, train inside `join_uneven_inputs`.
        use_seedable_sampler: Give a loader with `shuffle=True` the order that Accelerate gives it with this setting.
            A resume is exact without it.
        data_seed: The seed of the loaders' shuffling and of their datasets' random draws, from 0 to 2**63 - 1. By
            default it comes from the loader's `generator`, or else from torch's RNG on the main rank.
        non_blocking: Copy batches to the device without waiting for the copy. On CUDA, ordinary tensors are copied
            that way in any case.
        use_stateful_dataloader: Have `load_state` move loaders to the batch at which they were saved, as `resume`
            always does. Otherwise it moves them to the start of that epoch, for `skip_first_batches`.
        seed_samples: Seed torch's, numpy's and Python's RNGs from each sample's place in the epoch before it is read,
            so that random augmentations resume exactly. Without it, draws in workers and streams do not.

    Raises:
        ConfigurationError: A field has the wrong type, or `data_seed` is out of range.
    """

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


@pickled_with_added(
    "project_dir",
    "logging_dir",
    "automatic_checkpoint_naming",
    "total_limit",
    "iteration",
    "save_on_each_node",
    "save_frozen_once",
)
@dataclass
class ProjectConfiguration:
    """Where checkpoints and logs go. Pass it as the `project_config` of an `Accelerator`.

    Args:
        project_dir: The run's folder, or a bucket's URL. Numbered checkpoints go to `checkpoints/checkpoint_N` in it.
        logging_dir: Where trackers write their files. By default, `project_dir`.
        automatic_checkpoint_naming: Have `save_state` write the next numbered checkpoint, and `load_state` without a
            folder load the newest intact one. `checkpoint` and `resume` do so in any case.
        total_limit: How many of the numbered checkpoints that `save_state` writes are kept, the oldest being deleted
            first. By default, all. `checkpoint` has its own `keep`.
        iteration: The least number that the next numbered checkpoint gets. Each such save advances it.
        save_on_each_node: Have the first rank of each machine write an entire copy of each save, for machines that
            share no file system.
        save_frozen_once: Store the parameters that are not trained once for the project, and not in each checkpoint.

    Raises:
        ConfigurationError: A switch is no bool, `iteration` is below 0, or `total_limit` is below 1.
    """

    project_dir: StrPath | None = None
    logging_dir: StrPath | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False
    save_frozen_once: bool = False

    def __post_init__(self) -> None:
        checks.flag("automatic_checkpoint_naming", self.automatic_checkpoint_naming)
        checks.flag("save_on_each_node", self.save_on_each_node)
        checks.flag("save_frozen_once", self.save_frozen_once)
        checks.integer("iteration", self.iteration, 0)
        if self.total_limit is not None:
            checks.integer("total_limit", self.total_limit, 1)
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: StrPath | None = None) -> None:
        """Set `project_dir`, and `logging_dir` too unless that is set or this is a URL.

        Args:
            project_dir: The run's folder, or `None` for a run without one.
        """
        self.project_dir = project_dir
        if self.logging_dir is None and not files.is_url(project_dir):
            self.logging_dir = project_dir


class KwargsHandler:
    """The base class of settings that can be turned into keyword arguments, mostly for one of torch's objects."""

    def to_dict(self) -> dict[str, Any]:
        """List all settings.

        Returns:
            A new dict of the object's attributes. The values are not copied.
        """
        return dict(vars(self))

    def to_kwargs(self) -> dict[str, Any]:
        """List the settings that were changed.

        Returns:
            The entries of `to_dict` that differ from those of an object made without arguments.
        """
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


@pickled_with_added("num_steps", "adjust_scheduler", "sync_with_dataloader", "sync_each_batch")
@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    """How `accumulate()` groups micro-batches into updates. It is an `Accelerator`'s `gradient_accumulation_plugin`.

    Args:
        num_steps: The micro-batches of each rank in one update. `None` is 1, or what `global_batch_size` needs.
        adjust_scheduler: It has no effect on the learning rate. `GradientState` reports it.
        sync_with_dataloader: Make an update at a loader's last batch, even if it has fewer micro-batches. Otherwise
            the gradients go on adding up into the next epoch.
        sync_each_batch: Average the gradients over the ranks after every micro-batch, and not only after an update's
            last one.

    Raises:
        ConfigurationError: `num_steps` is no integer of at least 1, or a switch is no bool.
    """

    num_steps: int | None = None
    adjust_scheduler: bool = True
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False

    def __post_init__(self) -> None:
        if self.num_steps is not None:
            checks.integer("num_steps", self.num_steps, 1)
        for name in ("adjust_scheduler", "sync_with_dataloader", "sync_each_batch"):
            checks.flag(name, getattr(self, name))


@pickled_with_added(
    "dim",
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "check_reduction",
    "gradient_as_bucket_view",
    "static_graph",
    "comm_hook",
    "comm_wrapper",
    "comm_state_option",
)
@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    """Arguments of torch's `DistributedDataParallel`. Pass it in the `kwargs_handlers` of an `Accelerator`.

    It does not apply on one process, to sharded models, or with `reproducible=True`.

    Args:
        dim: The batch dimension of the model's inputs.
        broadcast_buffers: Give all ranks the main rank's buffers, such as batch-norm statistics, before forward passes.
        bucket_cap_mb: How many MiB of gradients are averaged in one message.
        find_unused_parameters: Allow parameters that get no gradient in some steps, at the cost of a search for them.
        check_reduction: torch has deprecated it, and it has no effect.
        gradient_as_bucket_view: Keep the gradients inside the messages' buffers, which saves one copy of them.
        static_graph: Promise that every step uses the same parameters in the same way.
        comm_hook: How gradients are compressed: a `DDPCommunicationHookType`, or its value.
        comm_wrapper: `"fp16"` or `"bf16"` casts the gradients to that type around `comm_hook`.
        comm_state_option: Arguments of torch's `PowerSGDState`, for the two PowerSGD hooks.

    Raises:
        ConfigurationError: `comm_hook` or `comm_wrapper` is none of these.
    """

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
        wrappers = ["no", "fp16", "bf16"]
        self.comm_hook = DDPCommunicationHookType(checks.choice("comm_hook", self.comm_hook, hooks))
        self.comm_wrapper = DDPCommunicationHookType(checks.choice("comm_wrapper", self.comm_wrapper, wrappers))


@pickled_with_added("backend", "init_method", "timeout")
@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    """Arguments of torch's `init_process_group`. Pass it in the `kwargs_handlers` of an `Accelerator`.

    The first `Accelerator` or `PartialState` of a process makes the group, unless the script has. Later ones use it.

    Args:
        backend: The back end's name. `"nccl"` and `None` stand for whichever serves the device, such as gloo on CPUs.
        init_method: The URL at which the ranks meet. By default they use `MASTER_ADDR` and `MASTER_PORT`.
        timeout: How long a rank waits for the others in a collective call. By default, torch's for the back end.

    Raises:
        ConfigurationError: `timeout` is no `timedelta`.
    """

    backend: str | None = "nccl"
    init_method: str | None = None
    timeout: timedelta | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checks.instance("timeout", self.timeout, timedelta)


@pickled_with_added("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
@dataclass
class GradScalerKwargs(KwargsHandler):
    """Arguments of `torch.amp.GradScaler`, for fp16. Pass it in the `kwargs_handlers` of an `Accelerator`.

    Args:
        init_scale: What the loss is multiplied by at first.
        growth_factor: What the scale is multiplied by after `growth_interval` updates without an overflow.
        backoff_factor: What the scale is multiplied by after an overflow.
        growth_interval: How many updates in a row must have finite gradients for the scale to grow.
        enabled: Whether the loss is scaled at all.
    """

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@pickled_with_added("enabled", "cache_enabled")
@dataclass
class AutocastKwargs(KwargsHandler):
    """Arguments of `torch.autocast`. Pass it in an `Accelerator`'s `kwargs_handlers`, or to its `autocast`.

    Args:
        enabled: Whether operations are cast to the type of `mixed_precision`.
        cache_enabled: Whether a weight is cast once for each autocast block, and not at each use. By default, torch's
            present setting.
    """

    enabled: bool = True
    cache_enabled: bool | None = None


@pickled_with_added("backend", "mode", "fullgraph", "dynamic", "options", "disable", "use_regional_compilation")
@dataclass
class TorchDynamoPlugin(KwargsHandler):
    """Arguments of `torch.compile`, for each prepared model. Pass it as the `dynamo_plugin` of an `Accelerator`.

    Fields that are `None`, but for `options`, are read from the `ACCELERATE_DYNAMO_*` variables, which the
    launcher's `--dynamo_*` options set.

    Args:
        backend: The compiler, such as `"inductor"`. With `"no"`, or without one, models are not compiled.
        mode: `"default"`, `"reduce-overhead"`, `"max-autotune"` or `"max-autotune-no-cudagraphs"`.
        fullgraph: Raise if a model cannot be compiled as one graph.
        dynamic: Compile for varying shapes from the start (true), or again for each shape (false). By default torch
            does the former once it has seen a shape change.
        options: A dict of settings for the compiler.
        disable: Leave models uncompiled, whatever the other fields say.
        use_regional_compilation: Compile only the blocks that a model repeats, such as a transformer's layers. They
            share one compilation, so it takes less time. A model without such blocks is compiled as a whole.
    """

    backend: str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        self.backend = self.backend or environment.text(environment.DYNAMO_BACKEND)
        self.mode = self.mode or environment.text(environment.DYNAMO_MODE)
        if self.fullgraph is None and environment.switch(environment.DYNAMO_FULLGRAPH):
            self.fullgraph = True
        if self.dynamic is None and environment.switch(environment.DYNAMO_DYNAMIC):
            self.dynamic = True
        if self.use_regional_compilation is None and environment.switch(environment.DYNAMO_REGIONAL):
            self.use_regional_compilation = True

    def to_kwargs(self) -> dict[str, Any]:
        """List the settings that an argument or a variable has changed.

        Returns:
            The entries of `to_dict` that differ from the class's defaults.
        """
        return {name: value for name, value in self.to_dict().items() if value != getattr(type(self), name, None)}
