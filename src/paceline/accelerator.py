"""`Accelerator`, the class that training scripts use. It checks arguments, and delegates.

| Its part | Does |
|---|---|
| `Runtime` | the process, its device and its job |
| `Loop` | the count of updates, the accumulation window and the epochs |
| `Engine` | models, optimizers and schedulers, and the backward pass |
| `RunState` | all that checkpoints hold, with the loaders and the trackers |
| `Checkpointer` | saves |
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from tqdm.auto import tqdm

from paceline import _deepspeed, _preparing, _setup
from paceline._preparing import ObjectKind
from paceline.bigmodel.dispatch import why_not_wrappable
from paceline.checkpoint import load, model_state, reshard, schedule
from paceline.checkpoint.components.base import LoadOptions
from paceline.checkpoint.components.models import Hooks
from paceline.checkpoint.run_state import RunState
from paceline.checkpoint.schedule import Checkpointer
from paceline.config import environment
from paceline.config.deepspeed.plugin import DeepSpeedPlugin
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.low_precision import AORecipeKwargs
from paceline.config.options import (
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    DistributedType,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProjectConfiguration,
    StrPath,
    TorchDynamoPlugin,
)
from paceline.config.parallelism import ParallelismConfig
from paceline.core import checks, pickling
from paceline.core.errors import ConfigurationError, DataError, ResumeWarning, warn
from paceline.data import looping, metrics
from paceline.data.loader import PreparedLoader, batches_behind
from paceline.data.loader_options import LoaderOptions
from paceline.data.prepare import as_data_loader
from paceline.data.registry import Loaders
from paceline.data.skip import skip_first_batches
from paceline.data.user_state import has_state
from paceline.distributed import collectives, debug, functions, objects
from paceline.distributed.partial_state import AcceleratorState, ProcessControl
from paceline.distributed.process import Runtime
from paceline.loop.gradient_state import GradientState
from paceline.loop.state import Loop
from paceline.storage import export
from paceline.tracking.general import GeneralTracker
from paceline.tracking.profiler import ProfileKwargs, profiling
from paceline.tracking.registry import LoggerType, LogWith, filter_trackers
from paceline.tracking.session import Options as TrackerOptions, Trackers
from paceline.training import fp8, quantized, wrappers
from paceline.training.engine import AccumulateBlock, Engine
from paceline.training.optimizer import PreparedOptimizer, is_optimizer
from paceline.training.precision import Precision
from paceline.training.scheduler import PreparedScheduler
from paceline.training.strategies.base import ModelSettings


def _loader_setting(name: str) -> Any:
    return property(
        lambda self: getattr(self.dataloader_config, name),
        lambda self, value: setattr(self.dataloader_config, name, value),
        doc=f"`dataloader_config.{name}`. A new value holds for the loaders that are prepared after it.",
    )


class Accelerator(ProcessControl):
    """Runs a plain PyTorch training loop on any number of processes, and resumes it exactly.

    A job has one *rank* for each process, and rank 0 is the main one. Every rank must make the accelerator, with the
    same arguments. It can be pickled, and the copy attaches to the job that loads it.

    Example:
        ```python
        accelerator = Accelerator(project_dir="run")
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        accelerator.resume()
        for epoch in accelerator.epochs(10):
            for inputs, targets in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(criterion(model(inputs), targets))
                    optimizer.step()
                    optimizer.zero_grad()
                accelerator.checkpoint(every=100)
        ```

    Args:
        device_placement: Whether `prepare` moves models, optimizers' state and batches to `device`.
        split_batches: Sets the field of that name in `dataloader_config`.
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or, with torchao, `"fp8"`. By default the launcher's setting, or
            else `"no"`.
        gradient_accumulation_steps: The micro-batches that each rank adds up for one update. If it is 1, the launcher's
            setting holds.
        cpu: Train on the CPU even if there is a GPU.
        dataloader_config: How prepared loaders divide and shuffle their data. It is copied.
        deepspeed_plugin: A DeepSpeed config, which is translated to FSDP2. By default the launcher's setting.
        fsdp_plugin: Shard the trained models with FSDP2, in this way. By default the launcher's setting.
        torch_tp_plugin: Not implemented. Use `parallelism_config`.
        megatron_lm_plugin: Not implemented.
        rng_types: The random generators that take the main rank's state at the start of each epoch of a loader:
            `"torch"`, `"generator"`, or the device's type. Shuffles agree among the ranks without this.
        log_with: The trackers for `log`: a name such as `"tensorboard"`, `"all"`, a `GeneralTracker`, or a list.
        project_dir: The directory for checkpoints and, by default, for trackers' files. Or a bucket's URL.
        project_config: The same, with more options. Give the directory in one of the two.
        gradient_accumulation_plugin: `gradient_accumulation_steps` with more options. Give one of the two.
        step_scheduler_with_optimizer: Whether a prepared scheduler steps only when its optimizer has, and then once
            for each rank. If false, each call is one step.
        kwargs_handlers: At most one each of `AutocastKwargs`, `DistributedDataParallelKwargs`, `GradScalerKwargs`,
            `InitProcessGroupKwargs`, `ProfileKwargs` and `AORecipeKwargs`.
        dynamo_backend: Compile each prepared model with this back end of `torch.compile`, such as `"inductor"`.
        dynamo_plugin: The same, with more options. Give one of the two.
        deepspeed_plugins: The same, or a dict with one such plugin. Give one of the two.
        parallelism_config: How many ranks replicate a model, shard it, and split its layers and sequences.
        global_batch_size: The samples in each update, on any number of ranks. It must be a multiple of the training
            loader's batch size, and it decides `gradient_accumulation_steps`.
        reproducible: Give the same weights, bit for bit, on any number of ranks. It needs `global_batch_size`, and
            turns on torch's deterministic algorithms.

    Raises:
        ConfigurationError: An argument is invalid, or contradicts another.
        UnsupportedError: An argument or the launcher asks for something that Paceline does not implement, such as
            Megatron-LM or a URL of an unknown scheme.
    """

    parallelism_config: ParallelismConfig | None = None

    _PICKLED = (
        *("dataloader_config", "device_placement", "step_scheduler_with_optimizer", "rng_types"),
        *("_runtime", "_handlers", "_loop", "_engine", "_run", "_checkpointer", "_trigger"),
    )
    _NOT_PICKLED = ("parallelism_config", "state")  # A copy attaches to a job of any size.

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: DeepSpeedPlugin | None = None,
        fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
        torch_tp_plugin: None = None,
        megatron_lm_plugin: None = None,
        rng_types: Sequence[str] | None = None,
        log_with: LogWith = None,
        project_dir: StrPath | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[KwargsHandler] | None = None,
        dynamo_backend: str | None = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: DeepSpeedPlugin | dict[str, DeepSpeedPlugin] | None = None,
        parallelism_config: ParallelismConfig | None = None,
        *,
        global_batch_size: int | None = None,
        reproducible: bool = False,
    ) -> None:
        # All arguments are checked before the ranks meet.
        checks.unsupported(torch_tp_plugin=torch_tp_plugin, megatron_lm_plugin=megatron_lm_plugin)
        environment.refuse_other_back_ends()
        global_batch_size, reproducible = _setup.global_batch(global_batch_size, reproducible)
        self.dataloader_config = _setup.loader_config(dataloader_config, split_batches)
        self.device_placement = checks.flag("device_placement", device_placement)
        self.step_scheduler_with_optimizer = checks.flag("step_scheduler_with_optimizer", step_scheduler_with_optimizer)
        self._handlers = handlers = _setup.handlers(kwargs_handlers)
        mode = _setup.precision_mode(mixed_precision)
        self._deepspeed = deepspeed = _deepspeed.translator(deepspeed_plugin, deepspeed_plugins, mode)
        if deepspeed:
            mode = deepspeed.precision
            fsdp_plugin = deepspeed.sharding(fsdp_plugin)
        _setup.check_fp8(mode, has_recipe=AORecipeKwargs in handlers)
        precision = Precision(mode, handlers[AutocastKwargs])
        plugin = _setup.accumulation(gradient_accumulation_steps, gradient_accumulation_plugin, global_batch_size)
        dynamo = _setup.dynamo(dynamo_backend, dynamo_plugin)
        project = _setup.project(project_dir, project_config)
        fsdp_plugin, self.parallelism_config = _setup.sharding_settings(fsdp_plugin, parallelism_config, reproducible)
        settings = ModelSettings(precision, handlers[DistributedDataParallelKwargs], dynamo, reproducible, fsdp_plugin)
        self._runtime = Runtime(checks.flag("cpu", cpu), handlers[InitProcessGroupKwargs])
        self.rng_types = _setup.rng_types(rng_types, self.device)

        self._runtime.start()
        if deepspeed:
            deepspeed.check_job(self._runtime)
        topology = _setup.topology(self._runtime, fsdp_plugin, self.parallelism_config)
        scaling = _setup.loss_scaling(precision.mode, handlers[GradScalerKwargs], self.device)
        if deepspeed and mode == "fp16":
            scaling = deepspeed.loss_scaling(handlers[GradScalerKwargs], self.device)
        self._loop = Loop(plugin, scaling, weighs_losses=global_batch_size is not None)
        self._loop.owner = weakref.ref(self)
        self._engine = Engine(self._loop, topology, settings, global_batch_size)
        self._run = RunState(self._engine, Loaders(self._loop, topology), Trackers(self._loop))
        self._run.trackers.chosen = filter_trackers(log_with, project.logging_dir)
        self._checkpointer = Checkpointer(self._run, project)
        self._loop.observer = _setup.observer(self._engine, self._checkpointer)
        self._trigger = False
        if deepspeed:
            deepspeed.start(self._engine)

    # Copies

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack_with_added(self, (*Accelerator._PICKLED, "_deepspeed"), Accelerator._NOT_PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, Accelerator._PICKLED)
        self._deepspeed = state.get("_deepspeed")  # Older pickles lack it.
        self.parallelism_config = None
        self._loop.owner = weakref.ref(self)

    def __copy__(self) -> "Accelerator":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        """The same object. A separate one would not know the loaders that this one prepared."""
        return self

    def __sklearn_clone__(self) -> "Accelerator":
        """A fresh accelerator with the same settings."""
        plugin = copy.copy(self._loop.plugin)
        plugin.num_steps = None if self.global_batch_size else self._loop.num_steps
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))  # What a subclass has added.
        Accelerator.__init__(
            clone,
            device_placement=self.device_placement,
            mixed_precision=self.mixed_precision,
            cpu=self._runtime.cpu,
            dataloader_config=self.dataloader_config,
            rng_types=self.rng_types,
            log_with=self.log_with,
            project_config=copy.copy(self.project_configuration),
            gradient_accumulation_plugin=plugin,
            step_scheduler_with_optimizer=self.step_scheduler_with_optimizer,
            kwargs_handlers=copy.deepcopy(list(self._handlers.values())),
            dynamo_plugin=self._engine.settings.dynamo,
            deepspeed_plugin=self.deepspeed_plugin,
            fsdp_plugin=None if self._deepspeed else self._engine.settings.fsdp,
            parallelism_config=self.parallelism_config,
            global_batch_size=self.global_batch_size,
            reproducible=self.reproducible,
        )
        clone._loop.family = self._loop.family
        return clone

    # Settings

    split_batches = _loader_setting("split_batches")
    dispatch_batches = _loader_setting("dispatch_batches")
    even_batches = _loader_setting("even_batches")
    use_seedable_sampler = _loader_setting("use_seedable_sampler")
    non_blocking = _loader_setting("non_blocking")
    use_stateful_dataloader = _loader_setting("use_stateful_dataloader")

    @property
    def state(self) -> AcceleratorState:
        """The process's place in the job, with this accelerator's precision and sharding."""
        plugin = self._engine.settings.fsdp
        return AcceleratorState(
            self._runtime, self.mixed_precision, plugin, self.parallelism_config, self.deepspeed_plugin
        )

    @property
    def deepspeed_plugin(self) -> DeepSpeedPlugin | None:
        """The DeepSpeed config that this accelerator has translated, if it has one."""
        return self._deepspeed.plugin if self._deepspeed else None

    @property
    def distributed_type(self) -> DistributedType:
        """How the job trains: on one process, on several CPUs or GPUs, with FSDP, or by a DeepSpeed config."""
        return self.state.distributed_type

    @property
    def multi_device(self) -> bool:
        """Whether the job has several ranks, on devices other than the CPU."""
        return self.use_distributed and self.device.type != "cpu"

    @property
    def is_fsdp2(self) -> bool:
        """Whether the job has several ranks and an `fsdp_plugin`."""
        return self.distributed_type == DistributedType.FSDP

    @property
    def torch_device_mesh(self) -> Any:
        """The ranks by `dp_replicate`, `dp_shard`, `cp` and `tp`, if models are sharded or a config arranges them.

        The first use makes process groups, so every rank must make it.
        """
        topology = self._engine.topology
        return topology.mesh if topology.splits_models or (self.parallelism_config and self.use_distributed) else None

    @property
    def data_parallel_rank(self) -> int:
        """Which part of the data this rank gets. Ranks that split the layers between them have the same."""
        return self._engine.topology.data.rank

    @property
    def data_parallel_shard_rank(self) -> int:
        """Which of FSDP's shards this rank holds."""
        return self._engine.topology.coordinate("dp_shard")

    @property
    def tensor_parallel_rank(self) -> int:
        """Which part of each split layer this rank holds."""
        return self._engine.topology.coordinate("tp")

    @property
    def mixed_precision(self) -> str:
        """`"no"`, `"fp16"`, `"bf16"` or `"fp8"`."""
        return self._engine.settings.precision.mode

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        """Under fp16, torch's scaler of the loss. Paceline steps and updates it."""
        return self._loop.scaling.scaler if self._loop.scaling else None

    @property
    def global_batch_size(self) -> int | None:
        """The samples in each update, if the accelerator was given that."""
        return self._engine.global_batch_size

    @property
    def reproducible(self) -> bool:
        """Whether the weights are the same, bit for bit, on any number of ranks."""
        return self._engine.settings.reproducible

    @property
    def project_configuration(self) -> ProjectConfiguration:
        """Where checkpoints and logs go, and how checkpoints are named."""
        return self._checkpointer.project

    @property
    def project_dir(self) -> StrPath | None:
        """The directory for checkpoints."""
        return self.project_configuration.project_dir

    @property
    def logging_dir(self) -> StrPath | None:
        """The directory for trackers' files."""
        return self.project_configuration.logging_dir

    @property
    def save_iteration(self) -> int:
        """The least number that the next numbered checkpoint can get."""
        return self.project_configuration.iteration

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Prepare models, optimizers, schedulers and loaders for this job, and add them to what checkpoints hold.

        Every rank must call this, with the same objects in the same order.

        Args:
            *args: The objects, or lists, tuples and dicts of them. Optimizers, schedulers and loaders of other
                libraries are told by what they can do. Any other object is returned as it is, and checkpoints hold it
                if it has `state_dict` and `load_state_dict`.
            device_placement: For each object, whether to move it to `device`. None leaves that to the accelerator's
                setting.

        Returns:
            The prepared objects in order, to be used in place of the given ones. A single one is not in a tuple.

        Raises:
            ConfigurationError: `device_placement` has another length, an object does not fit the settings, or the
                ranks' loaders differ, so that samples would be lost or repeated.
        """
        places = [None] * len(args) if device_placement is None else device_placement
        if not isinstance(places, list | tuple) or len(places) != len(args):
            raise ConfigurationError(f"device_placement={places!r} is not valid. Use a list of {len(args)} booleans.")
        _preparing.warn_of_unprepared(args, self.num_processes)
        loaders: list[PreparedLoader] = []

        def prepare_loader(loader: DataLoader[Any], place: bool | None) -> PreparedLoader:
            loaders.append(self.prepare_data_loader(loader, place))
            return loaders[-1]

        preparers: dict[ObjectKind, _preparing.Preparer] = {
            ObjectKind.MODEL: self.prepare_model,
            ObjectKind.OPTIMIZER: self.prepare_optimizer,
            ObjectKind.SCHEDULER: lambda scheduler, _: self._prepare_any_scheduler(scheduler),
            ObjectKind.LOADER: prepare_loader,
            ObjectKind.LOADER_WRAPPER: partial(_preparing.with_prepared_loaders, prepare_loader),
            ObjectKind.STATEFUL: lambda holder, _: self._run.carry(holder),
        }
        prepare_all = partial(_preparing.prepare_all, places=places, preparers=preparers)
        with _preparing.noting_what_once_passed_through(args, self._engine.prepared):
            if self._deepspeed:
                prepared = self._deepspeed.prepare(args, prepare_all, self._engine, self.split_batches)
            else:
                _deepspeed.refuse_stand_ins(args)
                prepared = prepare_all(args)
        has_optimizer = any(map(is_optimizer, _preparing.members_of(prepared)))
        if self.global_batch_size and has_optimizer:
            self._run.loaders.designate_training_loader(loaders)
        if self._deepspeed and has_optimizer:
            self._deepspeed.check_batch_sizes(self._engine, loaders, self.split_batches)
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def _prepare_any_scheduler(self, scheduler: Any) -> PreparedScheduler:
        if isinstance(scheduler, LRScheduler | PreparedScheduler):
            return self.prepare_scheduler(scheduler)
        # Accelerate leaves such a one alone, so scripts size it in steps of one process.
        with self._claiming("schedulers"):
            return self._engine.prepare_scheduler(scheduler, self.step_scheduler_with_optimizer, per_process=False)

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        """Place a model, and add mixed precision, compilation, and DDP or FSDP. Every rank must call this.

        Args:
            model: The model. It is changed in place, and a trained one gets the main rank's weights.
            device_placement: Whether to move it to `device`. By default the accelerator's setting.
            evaluation_mode: The model is not trained, so it needs no DDP or FSDP.

        Returns:
            The model to call from now on, which may be a wrapper.

        Raises:
            ConfigurationError: The model is spread over devices or offloaded, and several ranks are to train it; or
                it cannot be sharded or made reproducible as the settings ask.
        """
        why_spread = why_not_wrappable(checks.instance("model", model, Module))
        if why_spread and self.use_distributed and not evaluation_mode:
            raise ConfigurationError(why_spread)
        place = not why_spread and self._places(device_placement)
        if not evaluation_mode:
            quantized.get_ready(wrappers.bare(model), self._runtime, place)
            if self.mixed_precision == "fp8":
                fp8.convert(wrappers.bare(model), self._handlers.get(AORecipeKwargs) or AORecipeKwargs(), self.device)
        units = self._deepspeed.choosing_units(model, self._engine) if self._deepspeed else nullcontext()
        with self._claiming("models"), units:
            prepared = self._engine.prepare_model(model, place, evaluation_mode)
        quantized.check_optimizers(self._engine.prepared.optimizers)
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> PreparedOptimizer:
        """Make an optimizer follow accumulation and loss scaling. Every rank must call this.

        Args:
            optimizer: The optimizer.
            device_placement: Whether to move the state that it has to `device`. By default the accelerator's setting.

        Returns:
            The optimizer to step from now on.

        Raises:
            ConfigurationError: `optimizer` lacks the `param_groups` or the methods of a `torch.optim.Optimizer`.
        """
        wrap = self._deepspeed.wrap if self._deepspeed else PreparedOptimizer
        with self._claiming("optimizers"):
            prepared = self._engine.prepare_optimizer(optimizer, self._places(device_placement), wrap)
        quantized.check_optimizers([prepared])
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> PreparedScheduler:
        """Make a learning-rate scheduler step when its optimizer has. Every rank must call this.

        Args:
            scheduler: Any object with `step`, `state_dict` and `load_state_dict`.

        Returns:
            The scheduler to step from now on.

        Raises:
            ConfigurationError: It lacks one of those methods.
        """
        with self._claiming("schedulers"):
            return self._engine.prepare_scheduler(scheduler, self.step_scheduler_with_optimizer, not self.split_batches)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
        *,
        presharded: bool = False,
    ) -> PreparedLoader:
        """Divide a loader's batches among the ranks, and make its position resumable. Every rank must call this.

        Args:
            data_loader: The loader.
            device_placement: Whether its batches are moved to `device`. By default the accelerator's setting.
            slice_fn_for_dispatch: With `split_batches`, cuts a rank's part out of a stream's finished batch:
                `slice_fn(batch, rows, process_index=, num_processes=)`, where `rows` is a slice.
            presharded: Each rank's loader already has its own part of the data.

        Returns:
            The loader of this rank's batches.

        Raises:
            ConfigurationError: The loader does not fit `dataloader_config` or `global_batch_size`, or the ranks'
                loaders differ, so that samples would be lost or repeated.
        """
        options = LoaderOptions(
            self.dataloader_config,
            checks.flag("presharded", presharded),
            slice_fn=slice_fn_for_dispatch,
            global_batch_size=self.global_batch_size,
            reproducible=self.reproducible,
        )
        loader = checks.instance("data_loader", as_data_loader(data_loader), DataLoader)
        return self._run.loaders.prepare(loader, options, self._places(device_placement), self.rng_types)

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
        """Make a loader that begins later in the epoch. Every rank must skip the same number.

        After `resume()` there is nothing to skip. This is for scripts that use `load_state` and count for themselves.

        Args:
            dataloader: A loader, prepared or not.
            num_batches: How many of this rank's batches to leave out, from the start of the epoch.

        Returns:
            The new loader.

        Raises:
            ConfigurationError: `num_batches` is negative, or no integer.
        """
        return skip_first_batches(dataloader, num_batches)

    def verify_device_map(self, model: Module) -> bool:
        """Tell whether a model is spread over devices or offloaded. It needs no other rank.

        Args:
            model: The model.

        Returns:
            True if it is, and so cannot be replicated for training.
        """
        return why_not_wrappable(model) is not None

    def unwrap_model(self, model: Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Module:
        """Get a model out of DDP. It needs no other rank.

        Args:
            model: A prepared model.
            keep_fp32_wrapper: If false, the model loses its mixed precision, also inside its wrapper.
            keep_torch_compile: If false, the wrapper of `torch.compile` goes too.

        Returns:
            The model itself, and not a copy.
        """
        return wrappers.extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget all prepared objects and the loop's counts, and empty the device's cache.

        Every rank must call this, if more is to be prepared or saved.

        Args:
            *objects: Objects that the script wants to drop: `model, optimizer = free_memory(model, optimizer)`.

        Returns:
            A None for each of `objects`.

        Raises:
            CheckpointError: The save in flight has failed.
        """
        self._checkpointer.reset()
        self._engine.clear()
        self._run.loaders.clear()
        self._run.unclaimed.clear()
        self._run.carried = ()
        self._run.local_rounds.clear()
        self._loop.reset()
        return functions.release_memory(*objects)

    clear = free_memory

    def _places(self, device_placement: bool | None) -> bool:
        return self.device_placement if device_placement is None else checks.flag("device_placement", device_placement)

    @contextmanager
    def _claiming(self, kind: str) -> Iterator[None]:
        prepared = getattr(self._engine.prepared, kind)
        before = len(prepared)
        yield
        if before < min(len(prepared), self._run.unclaimed.get(kind, 0)):
            warn(
                f"One of the checkpoint's {kind} was prepared after load_state, and so starts afresh. Prepare it "
                "first.",
                ResumeWarning,
            )

    # The loop

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends an update. A script that counts for itself may set it."""
        return self._loop.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._loop.set_sync_gradients(value)

    @property
    def gradient_accumulation_steps(self) -> int:
        """This rank's micro-batches in a full window. It can be set, unless `global_batch_size` decides it."""
        return self._loop.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, value: int) -> None:
        if self.global_batch_size:
            raise ConfigurationError("global_batch_size decides gradient_accumulation_steps, so it cannot be set.")
        self._loop.set_window_size(checks.integer("gradient_accumulation_steps", value, 1))

    @property
    def gradient_state(self) -> GradientState:
        """Where the accumulation and the current loader stand, under Accelerate's names."""
        return GradientState(self._loop)

    @property
    def step(self) -> int:
        """Micro-batches in the open accumulation window. Setting it to 0 begins the count again."""
        value, turns = vars(self).get("_step_as_set", (0, None))
        return int(value) if turns == self._loop.turns else self._loop.micro_step

    @step.setter
    def step(self, micro_batches: int) -> None:
        self._loop.restore_micro_step(checks.integer("step", micro_batches, 0))
        self._step_as_set = micro_batches, self._loop.turns

    @property
    def updates(self) -> int:
        """Accumulation windows completed, those that fp16 skipped included. Checkpoints hold it."""
        return self._loop.updates

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether fp16 gradients overflowed in the last step of any optimizer."""
        return any(optimizer.step_was_skipped for optimizer in self._engine.prepared.optimizers)

    def epochs(self, num_epochs: int) -> Iterator[int]:
        """Count epochs as `range` does, from the one that the run has reached. Every rank loops over this.

        Args:
            num_epochs: The epochs of the whole run, those before a resume included.

        Returns:
            The numbers of the epochs that are left. Checkpoints hold the count.

        Raises:
            ConfigurationError: `num_epochs` is negative, or no integer.
        """
        return self._loop.count_epochs(checks.integer("num_epochs", num_epochs, 0))

    def steps(self, loader: DataLoader[Any], max_updates: int) -> Iterator[Any]:
        """Give a loader's batches, through as many epochs as it takes for `updates` to reach a limit.

        Every rank loops over this. A later call with a higher limit goes on in the same epoch. In a loop without an
        optimizer, each batch counts as an update.

        Args:
            loader: A prepared loader.
            max_updates: The updates of the whole run, those before a resume included.

        Returns:
            The batches. A run that has reached the limit gets none.

        Raises:
            ConfigurationError: `loader` is not prepared, or `max_updates` is negative or no integer.
            DataError: In the loop, if whole epochs go by without an update.
        """
        return looping.up_to(looping.checked("steps()", loader), checks.integer("max_updates", max_updates, 0))

    def enumerate(self, loader: DataLoader[Any]) -> Iterator[tuple[int, Any]]:
        """Give one pass's batches with their indices, which go on after a resume. Every rank loops over this.

        Args:
            loader: A prepared loader.

        Returns:
            Pairs of an index in the epoch, from 0, and a batch. A pass that is left by `break` counts as finished.

        Raises:
            ConfigurationError: `loader` is not prepared.
        """
        return looping.numbered(looping.checked("enumerate()", loader))

    def variables(self, **initial: Any) -> SimpleNamespace:
        """Get a namespace whose attributes each checkpoint holds. It needs no other rank, and each rank has its own.

        After a resume they are restored once more when the script is back in the interrupted loop. So it does no harm
        to reset one at the top of each epoch. A tensor that was on a GPU comes back on this rank's device.

        Args:
            **initial: Names and their first values. A name that has a value, such as a loaded one, keeps it.

        Returns:
            The accelerator's one namespace. Attributes that you add to it later are saved too.
        """
        return self._loop.variables.declare(initial)

    def progress(self, loader: Iterable[Any], **options: Any) -> "tqdm[Any]":
        """Show a progress bar that starts at the restored position. Only the main rank draws it.

        Args:
            loader: A prepared loader, or any iterable.
            **options: For tqdm.

        Returns:
            A tqdm object, which gives the loader's batches on every rank.
        """
        shown: dict[str, Any] = {"dynamic_ncols": True, "unit": "batch"}
        if isinstance(loader, PreparedLoader):
            shown["initial"] = batches_behind(loader)
        if self._loop.epochs.body is not None:
            shown["desc"] = f"epoch {self._loop.epochs.epoch}"
        shown.update(options)
        if not self.is_main_process:
            shown["disable"] = True
        return tqdm(loader, **{"disable": False, **shown})

    def accumulate(self, *models: Module) -> AbstractContextManager[None]:
        """Mark one micro-batch. Every rank must enter this for each batch that it trains on.

        Until a window's last micro-batch, gradients stay on their rank, and optimizers and schedulers do nothing. A
        window has `gradient_accumulation_steps` of them, or ends with the loader.

        Args:
            *models: The models that are trained in the block.

        Returns:
            A context for the forward pass, `backward`, and the optimizer's `step` and `zero_grad`.

        Raises:
            ConfigurationError: On entry, under `global_batch_size`: a batch was left out, or comes from no prepared
                loader.
        """
        return AccumulateBlock(self._engine, models)

    def maybe_context_parallel(
        self, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
    ) -> AbstractContextManager[None]:
        """Give each of `cp_size` or `sp_size` ranks one stretch of a batch's sequences. Every rank must enter this.

        Inside, `scaled_dot_product_attention` covers the whole sequences. Without such a size it does nothing.

        Args:
            buffers: A list of all tensors that have the sequence, such as tokens, positions and shifted labels. They
                are cut in place.
            buffer_seq_dims: The dimension of the sequence in each.
            no_restore_buffers: Those that stay cut after the block.

        Returns:
            A context for the forward pass and `backward`. Give that the count of this rank's tokens as its `weight`.

        Raises:
            ConfigurationError: An argument is invalid, the ranks do not divide attention's heads, or the model works
                along the sequence in another way than by that function.
            DataError: The ranks do not divide a sequence's length, or have different buffers.
        """
        return self._engine.sequences.split(buffers, buffer_seq_dims, no_restore_buffers)

    def no_sync(self, model: Module) -> AbstractContextManager[None]:
        """Keep gradients on this rank, for a script that accumulates by itself. Every rank must do so alike.

        Args:
            model: A prepared model.

        Returns:
            A context for both the forward and the backward pass.
        """
        return wrappers.unsynced([model])

    @staticmethod
    def trigger_sync_in_backward(model: Module) -> AbstractContextManager[None]:
        """Average the gradients of a forward pass that ran under `no_sync`. Every rank must do so alike.

        Args:
            model: A prepared model.

        Returns:
            A context for the backward pass.
        """
        return wrappers.synced(model)

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **kwargs: Any) -> None:
        """Add a loss's gradient to the update's mean, in place of `loss.backward()`. Every rank must call this.

        Args:
            loss: The mean over this micro-batch. It is divided by `gradient_accumulation_steps`, and scaled under fp16.
            weight: What `loss` is the mean over, such as its number of tokens. The update is then the weighted mean
                over all micro-batches and ranks. With 0 the loss adds nothing, even if it is NaN.
            **kwargs: For `Tensor.backward`.

        Raises:
            ConfigurationError: The weight is negative or not finite, only some micro-batches of an update have one, or
                the call needs an `accumulate()` block and is in none.
        """
        if self._deepspeed:
            self._deepspeed.before_backward(self._engine)
        self._engine.backward(loss, weight, kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Clip the norm of an update's whole gradient. Every rank must call this.

        It undoes fp16's loss scaling first. Inside a window it changes nothing, so it needs no `if`.

        Args:
            parameters: A tensor, or an iterable of them.
            max_norm: The largest norm to let through. Under a DeepSpeed config, its `gradient_clipping` decides.
            norm_type: The norm's order, which may be `inf`.

        Returns:
            The norm before clipping. Inside a window, that of the gradients so far.
        """
        if self._deepspeed:
            return self._deepspeed.clip_grad_norm(self._engine, parameters, max_norm, norm_type)
        return self._engine.clip_grad_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Clamp each value of an update's whole gradient. Every rank must call this.

        It undoes fp16's loss scaling first. Inside a window it changes nothing, so it needs no `if`.

        Args:
            parameters: A tensor, or an iterable of them.
            clip_value: The largest magnitude to let through.
        """
        self._engine.clip_grad_value(parameters, clip_value)

    def unscale_gradients(self, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> None:
        """Undo fp16's loss scaling, for a script that reads or edits the gradients. Every rank must call this.

        Inside a window, and under any other precision, it does nothing.

        Args:
            optimizer: The optimizer or optimizers whose gradients are meant. By default all that are prepared.
        """
        chosen = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
        self._engine.unscale(self._engine.prepared.optimizers if chosen is None else chosen)

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        """Use mixed precision outside a prepared model, as for a loss. It needs no other rank.

        Args:
            autocast_handler: Options in place of those in `kwargs_handlers`.

        Returns:
            torch's context for `mixed_precision`, or one that does nothing.
        """
        return self._engine.settings.precision.autocast(self.device, autocast_handler)

    @contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Iterator[None]:
        """Let the ranks train on different numbers of batches. Every rank must enter this around its loop.

        Args:
            joinables: The prepared models.
            even_batches: The setting of that name for all prepared loaders, while the context lasts.

        Yields:
            Nothing. A rank that has no more batches waits at the end of the context, and joins the others' averages.

        Raises:
            ConfigurationError: The models are sharded.
        """
        with self._run.loaders.overriding(even_batches), self._engine.join_uneven_inputs(joinables):
            yield

    # Between ranks

    def gather(self, tensor: Any) -> Any:
        """Concatenate all ranks' tensors along the first dimension. Every rank must call this.

        The result keeps samples that were repeated to fill the last batch. `gather_for_metrics` drops them.

        Args:
            tensor: A tensor, or containers of them. The ranks' tensors may differ in their first dimension.

        Returns:
            The same structure, with the rows of rank 0 first.

        Raises:
            ConfigurationError: There are several ranks, and a value is neither a tensor nor `None`.
            DataError: The ranks passed different numbers of tensors, or shapes that differ after the first dimension.
        """
        return collectives.gather(self._checked_runtime("gather"), tensor, self._ranks_in_step())

    def gather_object(self, object: Any) -> Any:
        """Collect an object from each rank. Every rank must call this.

        Args:
            object: Anything that can be pickled.

        Returns:
            The ranks' lists joined into one. For objects that are no lists, a list with one for each rank.
        """
        return collectives.gather_object(self._checked_runtime("gather_object"), object, self._ranks_in_step())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, *, loader: Any = None) -> Any:
        """Gather the current batch's results, so that each sample counts once. Every rank must call this.

        Args:
            input_data: Tensors with one row for each sample, or containers of them, or a list of objects.
            use_gather_object: Gather it as objects, even if it holds only tensors.
            loader: The loader whose batch is meant, for zipped loaders and loops that read ahead. Calls are then
                matched with its batches in turn.

        Returns:
            The rows of all ranks in the data's order, without those that were repeated to fill the last batch.
            Inside `maybe_context_parallel`, those of each stretch of the sequences in turn.

        Raises:
            DataError: It cannot be told which rows are repeats.
        """
        self._checked_runtime("gather_for_metrics")
        rows = metrics.gather(self._loop, self._engine.topology.data, input_data, use_gather_object, loader)
        return self._engine.sequences.of_all_stretches(rows, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Combine tensors over all ranks. Every rank must call this.

        Args:
            tensor: A tensor, or containers of them. It is not changed.
            reduction: `"sum"`, `"mean"` or `"max"`.
            scale: A factor for the result.

        Returns:
            The same structure, with the same values on all ranks.

        Raises:
            DataError: Some rank has no batch in this step, and so will not come.
        """
        return collectives.reduce(self._all_ranks("reduce"), tensor, reduction, scale)

    def broadcast(self, tensor: Any, from_process: int = 0) -> Any:
        """Overwrite tensors with one rank's. Every rank must call this.

        Args:
            tensor: A tensor, or containers of them. Its shape must be the same on all ranks.
            from_process: The rank whose values all get.

        Returns:
            The same structure, with those values.

        Raises:
            DataError: Some rank has no batch in this step, and so will not come.
        """
        return collectives.broadcast(self._all_ranks("broadcast"), tensor, from_process)

    def broadcast_object_list(self, object_list: list[Any], from_process: int = 0) -> list[Any]:
        """Overwrite a list's items with one rank's. Every rank must call this.

        Args:
            object_list: A list of objects that can be pickled. It is changed in place.
            from_process: The rank whose items all get.

        Returns:
            `object_list`.

        Raises:
            DataError: Some rank has no batch in this step, and so will not come.
        """
        return collectives.broadcast_object_list(self._all_ranks("broadcast_object_list"), object_list, from_process)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        """Pad tensors to the largest size that any rank has, so that they can be gathered. Every rank must call this.

        Args:
            tensor: A tensor, or containers of them.
            dim: The dimension to pad.
            pad_index: The value to pad with.
            pad_first: Pad at the start, and not at the end.

        Returns:
            The same structure, padded.

        Raises:
            DataError: The ranks passed different numbers of tensors.
        """
        runtime = self._checked_runtime("pad_across_processes")
        return collectives.pad_across_processes(runtime, tensor, dim, pad_index, pad_first, self._ranks_in_step())

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every rank, as to stop early. One rank may call this by itself."""
        self._trigger = True

    def check_trigger(self) -> bool:
        """Ask whether any rank has called `set_trigger`, and clear that. Every rank must call this.

        Returns:
            The same answer on all ranks.

        Raises:
            DataError: Some rank has no batch in this step, and so will not come.
        """
        runtime = self._all_ranks("check_trigger")
        is_set = self._trigger
        self._trigger = False
        return any(objects.exchange(runtime, is_set))

    def _ranks_in_step(self) -> list[int] | None:
        """The ranks that have a batch in this step, or None if all have."""
        batch = self._loop.current_batch()
        return self._engine.topology.ranks_with_batches_of(batch.ranks) if batch and batch.uneven else None

    def _all_ranks(self, caller: str) -> Runtime:
        if self._ranks_in_step() is not None:
            raise DataError(
                f"{caller} needs every process, and some have no batch in this step. Use even_batches=True."
            )
        self._checked_runtime(caller)
        return self._runtime

    def _checked_runtime(self, caller: str) -> Runtime:
        return debug.check(self._runtime, caller, self._ranks_in_step()) if self._runtime.debug else self._runtime

    # Checkpoints

    def checkpoint(
        self,
        every: int | timedelta | None = None,
        keep: int | None = 2,
        *,
        metric: Any = None,
        keep_best: int | None = None,
        mode: str | None = None,
        keep_every: int | None = None,
        on_failure: bool = False,
    ) -> str | None:
        """Save under `project_dir`, in the background, if a save is due.

        Every rank must call this, at the end of the loop's body. It saves at most once for each update, and never
        inside an accumulation window. From the first call on, SIGTERM or SIGUSR1 to any rank makes all save and exit.

        Args:
            every: The updates, or the time, between saves. By default each call saves.
            keep: How many of the newest checkpoints by this method stay. None keeps all.
            metric: How good the model is now. If this update is saved already, its checkpoint gets the metric. Every
                rank passes one, and the main rank's counts.
            keep_best: How many of those with the best metrics stay too. It holds for later calls, and later runs.
            mode: Whether the least metric is the best, `"min"`, or the greatest, `"max"`. By default, what an
                earlier call or run has said, and otherwise `"min"`.
            keep_every: Each multiple of so many updates is saved, and stays. It holds for later calls too.
            on_failure: If a process dies or raises, the others save the last update at which this was called. It
                holds for later calls too, until `end_training`.

        Returns:
            The checkpoint's path if a save has begun or a metric was attached, and otherwise None.

        Raises:
            ConfigurationError: There is no `project_dir`, an argument is invalid, or `on_failure` meets a save hook.
            CheckpointError: The save before this one has failed, or another job saves here. Earlier checkpoints are
                intact.
            SystemExit: With code 75, once the run is saved after a signal.
        """
        is_plain = metric is None and keep_best is None and keep_every is None and mode is None
        asked = None if is_plain else schedule.checked_keeping(metric, keep_best, mode, keep_every)
        return self._checkpointer.checkpoint(every, keep, asked, checks.flag("on_failure", on_failure))

    @property
    def best_checkpoint(self) -> str | None:
        """The path of the checkpoint with the best `metric`, or None. It waits for the save in flight."""
        return self._checkpointer.best()

    def resume(
        self,
        path: StrPath | None = None,
        *,
        parts: Iterable[str] | None = None,
        hyperparameters: str = "saved",
        skip_batches: int = 0,
        restart_epoch: bool = False,
        weights_only: bool = True,
    ) -> str | None:
        """Load the newest intact checkpoint under `project_dir`, and move each loader to the batch where it was saved.

        Every rank must call this, after `prepare`. The number of ranks and of loader workers may have changed.

        Args:
            path: The checkpoint to load, in place of the newest.
            parts: Load only some of `"models"`, `"optimizers"`, `"schedulers"`, `"registered"`, `"generators"` and
                `"loaders"`. The last is the loop's place: the data, the counts of updates and epochs, and `variables`.
            hyperparameters: With `"script"`, a learning rate or the like that the script has changed since the save
                replaces the saved one.
            skip_batches: Leave out so many of this rank's next training batches, as to get past bad data.
            restart_epoch: Begin the saved epoch again, for data that has changed since the save.
            weights_only: If false, unpickle what the save could store in no other way. That runs code from the files.

        Returns:
            The checkpoint's path, or None if the run has none yet.

        Raises:
            ConfigurationError: There is no `project_dir`.
            DamagedCheckpointError: There are checkpoints, and none is intact.
            ResumeError: The checkpoint does not fit the prepared objects. Nothing has been changed, other than by
                load hooks. A stream whose samples have changed shows that only as it is read: its first batch raises.
        """
        options = load.resume_options(parts, hyperparameters, skip_batches, restart_epoch, weights_only)
        location = load.resume(self._checkpointer, path, options)
        self._run.finish_cut_off_rounds()
        return location

    def save_state(
        self,
        output_dir: StrPath | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        **save_model_func_kwargs: Any,
    ) -> str:
        """Save the whole run now, atomically.

        Every rank must call this, with the same directory. If only the main rank does, it waits 10 seconds for the
        others, saves without their state, and warns.

        Args:
            output_dir: The checkpoint's directory. Leave it out under `automatic_checkpoint_naming`.
            safe_serialization: Write the models' weights as safetensors, and not in torch's format.
            blocking: If false, return once the state is copied to host memory, and write in the background.
            **save_model_func_kwargs: Not implemented. In Accelerate they are for DeepSpeed.

        Returns:
            The checkpoint's path.

        Raises:
            ConfigurationError: There is no directory to save to.
            CheckpointError: This save, or the one in flight, has failed. Earlier checkpoints are intact.
        """
        checks.unsupported(**{f"save_state({name}=...)": True for name in save_model_func_kwargs})
        safe = checks.flag("safe_serialization", safe_serialization)
        self._loop.observer.on_save_state()
        return self._checkpointer.save_state(output_dir, safe, blocking)

    def load_state(
        self,
        input_dir: StrPath | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        restart_epoch: bool = False,
        weights_only: bool = True,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Load one checkpoint, which Paceline or Accelerate wrote.

        Loaders return to the start of their epoch, unless `use_stateful_dataloader` is set. A script that only
        evaluates may leave out the optimizers and schedulers. Every rank that goes on to train must call this, after
        `prepare`. It needs no other rank, except under `save_on_each_node`. For a sharded model it waits some seconds
        for them, to share the checksums.

        Args:
            input_dir: The checkpoint. Under `automatic_checkpoint_naming`, by default the newest intact one.
            load_kwargs: `weights_only` or `strict` as a dict. `map_location` is accepted, and has no effect: each
                tensor goes where the one that it replaces is.
            restart_epoch: Begin the saved epoch again, for data that has changed since the save.
            weights_only: If false, unpickle what the save could store in no other way. That runs code from the files.
            **load_model_func_kwargs: `strict=False` lets a model have other names than the saved one.

        Raises:
            CheckpointError: There is no checkpoint there.
            DamagedCheckpointError: One of its files is missing, cut or changed.
            ResumeError: It does not fit the prepared objects. Nothing has been changed, other than by load hooks.
        """
        given = {"weights_only": weights_only, "strict": True, **(load_kwargs or {}), **load_model_func_kwargs}
        given.pop("map_location", None)
        options = LoadOptions(
            seek=self.dataloader_config.use_stateful_dataloader,
            is_resume=False,
            restart_epoch=restart_epoch,
            weights_only=given.pop("weights_only"),
            strict=given.pop("strict"),
        )
        checks.unsupported(**{f"load_state({name}=...)": True for name in given})
        load.load_state(self._checkpointer, input_dir, options)

    def wait_for_checkpoint(self) -> None:
        """Return once the save in flight is on disk. It needs no other rank to call it.

        Raises:
            CheckpointError: That save has failed. Earlier checkpoints are intact.
        """
        self._checkpointer.wait()

    def end_training(self) -> None:
        """Wait for the save in flight, stop catching signals, and finish the trackers.

        Every rank should call this. The process stays in its job, and can go on to use collectives.

        Raises:
            CheckpointError: The save in flight has failed. Earlier checkpoints are intact.
        """
        try:
            self._checkpointer.close()
        finally:
            self._run.trackers.finish()

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Add objects to what checkpoints hold. Every rank must call this, in the same order, before any load.

        Args:
            *objects: Each needs `state_dict` and `load_state_dict`. Its state may differ from rank to rank.

        Raises:
            ConfigurationError: One of them lacks these methods.
        """
        if lacking := [type(holder).__name__ for holder in objects if not has_state(holder)]:
            raise ConfigurationError(
                f"A registered object needs state_dict and load_state_dict, and these lack them: {lacking}."
            )
        self._run.registered += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Run a function in each save, before anything is written. It runs on every rank that registers it.

        Args:
            hook: Called as `hook(models, weights, output_dir)`. State dicts that it takes off `weights` are not saved.
                Files that it writes inside `output_dir` are checksummed and committed with the rest.

        Returns:
            A handle, whose `remove` takes the hook off again.
        """
        return _add_hook(self._run.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Run a function in each load, before anything is restored. It runs on every rank that registers it.

        Args:
            hook: Called as `hook(models, input_dir)`. Models that it takes off `models` are left to it.

        Returns:
            A handle, whose `remove` takes the hook off again.
        """
        return _add_hook(self._run.load_hooks, hook)

    # Weights for other tools

    def get_state_dict(self, model: Module, unwrap: bool = True) -> dict[str, Any]:
        """Get a model's whole weights. For a sharded model every rank must call this.

        Args:
            model: The model.
            unwrap: Use the names that the unprepared model has, without those of its wrappers.

        Returns:
            The model's `state_dict`. If it is sharded, the main rank gets it on the CPU, and the others get `{}`.
        """
        state = reshard.whole_weights(wrappers.bare(model) if unwrap else model, self.is_main_process)
        return model_state.plain(state) if unwrap else state

    def save_model(
        self,
        model: Module,
        save_directory: StrPath,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write a model's weights alone, atomically, in the files that transformers loads.

        The main rank writes. For a sharded model every rank must call this.

        Args:
            model: The model.
            save_directory: Where to write.
            max_shard_size: Larger weights go into several files with an index. Bytes, or a text such as `"500MB"`.
            safe_serialization: Write safetensors, and not torch's format.

        Raises:
            ConfigurationError: The directory or the size is invalid.
            CheckpointError: safetensors cannot hold one of the values, or the save in flight has failed.
        """
        location = self._checkpointer.output_location("save_directory", save_directory)
        limit = export.size_in_bytes(max_shard_size)
        self._checkpointer.wait()
        writes = self._runtime.is_writer(self.project_configuration.save_on_each_node)
        state = model_state.plain(reshard.whole_weights(wrappers.bare(model), writes))
        if writes:
            export.save_model(state, location, limit, safe_serialization)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Like `torch.save`, on the main rank only. Every rank may call it, and none waits for another.

        Args:
            obj: What to save.
            f: An open binary file, or a path. A path holds the old object or the new one at every instant.
            safe_serialization: Write safetensors. `obj` must then be a dict of tensors, and `f` a path.

        Raises:
            ConfigurationError: `f` is a URL, a pipe or a device, or is an open file and `safe_serialization` is set.
            CheckpointError: safetensors cannot hold one of the values.
        """
        if not self._loop.observer.is_rehearsal:
            export.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    # Trackers and the profiler

    @property
    def log_with(self) -> list[LoggerType | GeneralTracker]:
        """The trackers that were asked for, and are installed."""
        return self._run.trackers.chosen

    @property
    def trackers(self) -> list[GeneralTracker]:
        """The trackers that `init_trackers` started on this rank."""
        return self._run.trackers.active

    def init_trackers(
        self, project_name: str, config: dict[str, Any] | None = None, init_kwargs: TrackerOptions = None
    ) -> None:
        """Start the trackers of `log_with`. A job that resumes goes on with the same runs.

        The main rank must call this, and the others may.

        Args:
            project_name: The name of the trackers' project, experiment or folder.
            config: Hyperparameters to store with the run.
            init_kwargs: For each tracker by name, options for its library.

        Raises:
            ConfigurationError: An argument is invalid.
        """
        newest = partial(_setup.expected_trackers, self.project_dir)
        self._run.trackers.start(project_name, config, init_kwargs, self.logging_dir, newest)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: TrackerOptions = None) -> None:
        """Give values to each tracker. The main rank's are logged, and no other rank need call this.

        Args:
            values: Numbers, texts or one-element tensors, by name.
            step: Their place on the horizontal axis. By default it follows `updates`.
            log_kwargs: For each tracker by name, options for its `log`.

        Raises:
            ConfigurationError: An argument is invalid.
        """
        self._run.trackers.log(values, step, log_kwargs)
        self._loop.observer.on_log(values, step)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """Get one of the trackers. It needs no other rank.

        Args:
            name: The tracker's name, as in `log_with`.
            unwrap: Return its library's own object, such as a `SummaryWriter`.

        Returns:
            The tracker. On a rank where it does not run, one that does nothing.

        Raises:
            ConfigurationError: `log_with` has no tracker of that name.
        """
        return self._run.trackers.get(name, unwrap)

    def profile(self, profile_handler: ProfileKwargs | None = None) -> AbstractContextManager[Any]:
        """Run torch's profiler over a block. It needs no other rank.

        Args:
            profile_handler: Options in place of those in `kwargs_handlers`.

        Returns:
            A context that gives the profiler, and writes this rank's trace if the options name a directory.

        Raises:
            ConfigurationError: That directory is a URL, or no path.
        """
        options = profile_handler or self._handlers.get(ProfileKwargs) or ProfileKwargs()

        def folder_for(name: str, given: object) -> Path:
            return Path(self._checkpointer.output_location(name, given))

        return profiling(options, self.process_index, folder_for)


def _add_hook(hooks: Hooks, hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
