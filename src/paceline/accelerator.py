"""The facade that training scripts use."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from tqdm.auto import tqdm

from paceline.checkpoint import weights
from paceline.core import checks, environment
from paceline.core.config import (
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
from paceline.core.errors import ConfigurationError, DataError, warn
from paceline.core.fsdp_plugin import FullyShardedDataParallelPlugin
from paceline.core.parallelism import ParallelismConfig
from paceline.core.step import StepState
from paceline.data import loader as loaders
from paceline.data.layout import Options
from paceline.data.loader import PreparedLoader
from paceline.data.owned import has_state
from paceline.data.registry import Loaders
from paceline.data.skip import skip_first_batches
from paceline.run import layouts, loading, metrics, setup
from paceline.run.contents import Hooks, Run
from paceline.run.restore import Request
from paceline.run.saver import Saver
from paceline.runtime import collectives, functions, messages
from paceline.runtime.control import AcceleratorState, ProcessControl
from paceline.runtime.process import Runtime
from paceline.tracking.choose import LoggerType, LogWith, filter_trackers
from paceline.tracking.general import GeneralTracker
from paceline.tracking.profiler import ProfileKwargs, profiling
from paceline.tracking.session import Options as TrackerOptions
from paceline.training import join, models
from paceline.training.accumulation import MicroBatch
from paceline.training.engine import Engine
from paceline.training.gradient_state import GradientState
from paceline.training.models import ModelSettings
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.precision import Precision
from paceline.training.scheduler import PreparedScheduler
from paceline.training.sharded import Sharding


def _loader_setting(name: str) -> Any:
    return property(
        lambda self: getattr(self.dataloader_config, name),
        lambda self, value: setattr(self.dataloader_config, name, value),
        doc=f"`dataloader_config.{name}`",
    )


class Accelerator(ProcessControl):
    """Runs a plain PyTorch training loop on any number of processes, and resumes it exactly.

    The arguments are Accelerate's, and two more. `global_batch_size` makes each update cover that many samples on
    any number of processes. With it, `reproducible=True` gives the same weights bit for bit on any number.
    """

    parallelism_config: ParallelismConfig | None = None

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: None = None,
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
        deepspeed_plugins: None = None,
        parallelism_config: ParallelismConfig | None = None,
        *,
        global_batch_size: int | None = None,
        reproducible: bool = False,
    ) -> None:
        checks.unsupported(
            deepspeed_plugin=deepspeed_plugin,
            deepspeed_plugins=deepspeed_plugins,
            torch_tp_plugin=torch_tp_plugin,
            megatron_lm_plugin=megatron_lm_plugin,
        )
        environment.refuse_other_back_ends()
        checks.flag("reproducible", reproducible)
        if global_batch_size is not None:
            global_batch_size = checks.integer("global_batch_size", global_batch_size, 1)
        elif reproducible:
            raise ConfigurationError("reproducible=True needs global_batch_size, which fixes the samples of an update.")
        config = DataLoaderConfiguration() if dataloader_config is None else dataloader_config
        self.dataloader_config = copy.copy(checks.instance("dataloader_config", config, DataLoaderConfiguration))
        if split_batches is not None:
            self.dataloader_config.split_batches = checks.flag("split_batches", split_batches)
        self.device_placement = checks.flag("device_placement", device_placement)
        self.step_scheduler_with_optimizer = checks.flag("step_scheduler_with_optimizer", step_scheduler_with_optimizer)
        self._handlers = handlers = setup.handlers(kwargs_handlers)
        precision = Precision(setup.precision_mode(mixed_precision), handlers[AutocastKwargs])
        plugin = setup.accumulation(gradient_accumulation_steps, gradient_accumulation_plugin, global_batch_size)
        ddp = None if reproducible else handlers[DistributedDataParallelKwargs]
        settings = ModelSettings(precision, ddp, setup.dynamo(dynamo_backend, dynamo_plugin))
        project = setup.project(project_dir, project_config)
        fsdp_plugin, self.parallelism_config = setup.sharding_settings(fsdp_plugin, parallelism_config, reproducible)
        self._runtime = runtime = Runtime(checks.flag("cpu", cpu), handlers[InitProcessGroupKwargs])
        self.rng_types = setup.rng_types(rng_types, runtime.device)
        runtime.start()
        self._step = StepState(plugin, setup.scaler(precision.mode, handlers[GradScalerKwargs], runtime.device))
        self._step.owner = weakref.ref(self)
        grid = setup.grid(runtime, fsdp_plugin, self.parallelism_config)
        self._engine = Engine(
            self._step, Sharding(grid, fsdp_plugin, self._step), settings, global_batch_size, reproducible
        )
        self._run = Run(runtime, self._step, self._engine, Loaders(self._step, grid.data))
        self._run.trackers.chosen = filter_trackers(log_with, project.logging_dir)
        self._saver = Saver(self._run, project)
        self._saver.watch()
        self._trigger = False

    # Copies

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, parallelism_config=None)  # A copy attaches to a job of any size.
        self._step.owner = weakref.ref(self)

    def __copy__(self) -> "Accelerator":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        """The same object. A separate one would not know the loaders that this one prepared."""
        return self

    def __sklearn_clone__(self) -> "Accelerator":
        """A fresh accelerator with the same settings."""
        engine, plugin = self._engine, copy.copy(self._step.plugin)
        plugin.num_steps = None if engine.global_batch_size else self._step.num_steps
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
            dynamo_plugin=engine.settings.dynamo,
            fsdp_plugin=engine.sharding.plugin,
            parallelism_config=self.parallelism_config,
            global_batch_size=engine.global_batch_size,
            reproducible=self.reproducible,
        )
        clone._step.family = self._step.family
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
        """The process's place in the job, with this accelerator's `mixed_precision`."""
        return AcceleratorState(
            self._runtime, self.mixed_precision, self._engine.sharding.plugin, self.parallelism_config
        )

    @property
    def distributed_type(self) -> DistributedType:
        return self.state.distributed_type

    @property
    def multi_device(self) -> bool:
        return self.use_distributed and self.device.type != "cpu"

    @property
    def is_fsdp2(self) -> bool:
        return self.distributed_type == DistributedType.FSDP

    @property
    def torch_device_mesh(self) -> Any:
        """The processes by `dp_replicate`, `dp_shard` and `tp`, if models are sharded or a config arranges them."""
        grid = self._engine.sharding.grid
        return grid.mesh if grid.splits_models or (self.parallelism_config and self.use_distributed) else None

    @property
    def data_parallel_rank(self) -> int:
        """Which part of the data this process gets. Processes that split the layers between them have the same."""
        return self._engine.runtime.rank

    @property
    def data_parallel_shard_rank(self) -> int:
        return self.data_parallel_rank % self._engine.sharding.grid.shard

    @property
    def tensor_parallel_rank(self) -> int:
        return self.process_index % self._engine.sharding.grid.tensor

    @property
    def mixed_precision(self) -> str:
        return self._engine.settings.precision.mode

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return self._step.scaling.scaler if self._step.scaling else None

    @property
    def global_batch_size(self) -> int | None:
        return self._engine.global_batch_size

    @property
    def reproducible(self) -> bool:
        return self._engine.reproducible is not None

    @property
    def project_configuration(self) -> ProjectConfiguration:
        return self._saver.project

    @property
    def project_dir(self) -> StrPath | None:
        return self._saver.project.project_dir

    @property
    def logging_dir(self) -> StrPath | None:
        return self._saver.project.logging_dir

    @property
    def save_iteration(self) -> int:
        return self._saver.project.iteration

    # Preparing

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Prepare models, optimizers, schedulers and loaders, and return them in order. Other objects pass through."""
        places = [None] * len(args) if device_placement is None else device_placement
        if not isinstance(places, list | tuple) or len(places) != len(args):
            raise ConfigurationError(f"device_placement={places!r} is not valid. Use a list of {len(args)} booleans.")
        prepared = list(args)
        steps: list[tuple[Any, Callable[[Any, bool | None], Any]]] = [
            (Module, self.prepare_model),
            (Optimizer, self.prepare_optimizer),
            (LRScheduler | PreparedScheduler, lambda scheduler, _: self.prepare_scheduler(scheduler)),
            (DataLoader, self.prepare_data_loader),
        ]
        for kind, prepare_one in steps:
            prepared = [
                prepare_one(it, at) if isinstance(it, kind) else it for it, at in zip(prepared, places, strict=True)
            ]
        if self.global_batch_size and any(isinstance(it, Optimizer) for it in args):
            self._run.loaders.designate_driver([it for it in prepared if isinstance(it, PreparedLoader)])
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        """Move a model to the device, and add mixed precision, compilation and, unless it only evaluates, DDP."""
        with self._claiming("models"):
            return self._engine.prepare_model(model, self._places(device_placement), evaluation_mode)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> PreparedOptimizer:
        """An optimizer that follows accumulation and loss scaling."""
        with self._claiming("optimizers"):
            return self._engine.prepare_optimizer(optimizer, self._places(device_placement))

    def prepare_scheduler(self, scheduler: Any) -> PreparedScheduler:
        """A scheduler that steps when its optimizer has."""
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
        """A loader of this process's batches. Pass `presharded=True` if each process already has its own data."""
        options = Options(
            self.dataloader_config,
            checks.flag("presharded", presharded),
            slice_fn=slice_fn_for_dispatch,
            global_batch_size=self.global_batch_size,
            reproducible=self.reproducible,
        )
        loader = checks.instance("data_loader", data_loader, DataLoader)
        return self._run.loaders.prepare(loader, options, self._places(device_placement), self.rng_types)

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
        """A loader whose passes begin `num_batches` after the start of the epoch."""
        return skip_first_batches(dataloader, num_batches)

    def unwrap_model(self, model: Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Module:
        """The model without DDP."""
        return models.extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget all prepared objects and the loop's counts. Returns a None for each of `objects`."""
        self._saver.reset()
        self._engine.clear()
        self._run.loaders.clear()
        self._run.unclaimed.clear()
        self._step.reset()
        return functions.release_memory(*objects)

    clear = free_memory

    # The loop

    @property
    def sync_gradients(self) -> bool:
        """Whether this micro-batch ends an update."""
        return self._step.sync_gradients

    @sync_gradients.setter
    def sync_gradients(self, value: bool) -> None:
        self._step.sync_gradients = value

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._step.num_steps

    @gradient_accumulation_steps.setter
    def gradient_accumulation_steps(self, value: int) -> None:
        if self.global_batch_size:
            raise ConfigurationError("global_batch_size decides gradient_accumulation_steps, so it cannot be set.")
        self._step.num_steps = checks.integer("gradient_accumulation_steps", value, 1)

    @property
    def gradient_state(self) -> GradientState:
        return GradientState(self._step)

    @property
    def step(self) -> int:
        """Micro-batches in the open accumulation window."""
        return self._step.micro_step

    @property
    def updates(self) -> int:
        """Accumulation windows completed, those that fp16 skipped included. Checkpoints hold it."""
        self._step.epochs.is_ignored = False
        return self._step.updates

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether fp16 gradients overflowed in the last step of any optimizer."""
        return any(optimizer.step_was_skipped for optimizer in self._engine.optimizers)

    def epochs(self, num_epochs: int) -> Iterator[int]:
        """Like `range(num_epochs)`, from the epoch that the run has reached."""
        return self._step.epochs.count(checks.integer("num_epochs", num_epochs, 0))

    def progress(self, loader: Iterable[Any], **options: Any) -> "tqdm[Any]":
        """A tqdm bar over `loader`, on the main process, from the restored position. `options` go to tqdm."""
        shown: dict[str, Any] = {"dynamic_ncols": True, "unit": "batch"}
        if isinstance(loader, PreparedLoader):
            shown["initial"] = loaders.batches_behind(loader)
        if self._step.epochs.body is not None:
            shown["desc"] = f"epoch {self._step.epochs.epoch}"
        shown.update(options, disable=options.get("disable", False) if self.is_main_process else True)
        return tqdm(loader, **shown)

    def accumulate(self, *models: Module) -> AbstractContextManager[None]:
        """One micro-batch. Until an update's last one, gradients stay on their process and optimizers do nothing."""
        return MicroBatch(self._engine, models)

    def no_sync(self, model: Module) -> AbstractContextManager[None]:
        """Forward and backward passes inside leave their gradients on this process."""
        return models.unsynced([model])

    def trigger_sync_in_backward(self, model: Module) -> AbstractContextManager[None]:
        """A backward pass inside averages the gradients, although its forward pass ran under `no_sync`."""
        return models.synced(model)

    def backward(self, loss: torch.Tensor, *, weight: float | torch.Tensor | None = None, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, with loss scaling, as one part of the update's mean.

        With `weight`, such as the number of tokens that `loss` is the mean of, the update is the weighted mean over
        all micro-batches and processes.
        """
        self._engine.backward(loss, weight, kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Clip an update's whole gradient, and return its norm. Inside a window it only returns the norm so far."""
        return self._engine.clip_grad_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Clip each value of an update's whole gradient. Inside a window it does nothing."""
        self._engine.clip_grad_value(parameters, clip_value)

    def unscale_gradients(self, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> None:
        """Undo fp16 loss scaling, before the gradients are used for anything but the step."""
        chosen = [optimizer] if isinstance(optimizer, Optimizer) else optimizer
        self._engine.unscale(self._engine.optimizers if chosen is None else chosen)

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        """Mixed precision for code outside a prepared model."""
        return self._engine.settings.precision.autocast(self.device, autocast_handler)

    @contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Iterator[None]:
        """Let processes train on different numbers of batches. `even_batches` overrides the loaders' meanwhile."""
        with self._run.loaders.overriding(even_batches), join.joined(self._engine, joinables):
            yield

    # Between processes

    def gather(self, tensor: Any) -> Any:
        """Concatenate every process's tensors, nested or not, along the first dimension."""
        return collectives.gather(self._runtime, tensor, self._ranks_in_step())

    def gather_object(self, object: Any) -> Any:
        """Concatenate every process's list. Other objects come back as a list of one for each process."""
        return collectives.gather_object(self._runtime, object, self._ranks_in_step())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, *, loader: Any = None) -> Any:
        """Gather one row for each sample of the current batch, in order, without those that filled it up.

        For zipped loaders and loops that read ahead, pass `loader`. Calls are then matched with its batches in turn.
        """
        return metrics.gather(self._step, self._engine.runtime, input_data, use_gather_object, loader)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The `sum`, `mean` or `max` of tensors over all processes, times `scale`."""
        self._need_all_ranks("reduce")
        return collectives.reduce(self._runtime, tensor, reduction, scale)

    def broadcast(self, tensor: Any, from_process: int = 0) -> Any:
        """Overwrite tensors, nested or not, with one process's."""
        self._need_all_ranks("broadcast")
        return collectives.broadcast(self._runtime, tensor, from_process)

    def broadcast_object_list(self, object_list: list[Any], from_process: int = 0) -> list[Any]:
        """Overwrite a list's items with one process's."""
        self._need_all_ranks("broadcast_object_list")
        return collectives.broadcast_object_list(self._runtime, object_list, from_process)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: float = 0, pad_first: bool = False) -> Any:
        """Pad tensors along `dim` to the largest size that any process has."""
        return collectives.pad_across_processes(self._runtime, tensor, dim, pad_index, pad_first, self._ranks_in_step())

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every process."""
        self._trigger = True

    def check_trigger(self) -> bool:
        """Whether any process has called `set_trigger` since the last check. All must call this together."""
        self._need_all_ranks("check_trigger")
        triggered, self._trigger = self._trigger, False
        return any(messages.exchange(self._runtime, triggered))

    # Tracking

    @property
    def log_with(self) -> list[LoggerType | GeneralTracker]:
        return self._run.trackers.chosen

    @property
    def trackers(self) -> list[GeneralTracker]:
        """The trackers that `init_trackers` started on this process."""
        return self._run.trackers.active

    def init_trackers(
        self, project_name: str, config: dict[str, Any] | None = None, init_kwargs: TrackerOptions = None
    ) -> None:
        """Start the trackers of `log_with`, and store `config`. A job that resumes goes on with the same runs."""
        newest = partial(setup.expected_trackers, self.project_dir)
        self._run.trackers.start(project_name, config, init_kwargs, self.logging_dir, newest)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: TrackerOptions = None) -> None:
        """Give the main process's `values` to every tracker."""
        self._run.trackers.log(values, step, log_kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """A tracker, or with `unwrap` its library's own object. On other processes, one that does nothing."""
        return self._run.trackers.get(name, unwrap)

    def profile(self, profile_handler: ProfileKwargs | None = None) -> AbstractContextManager[Any]:
        """Run torch's profiler over a block, with these settings or those in `kwargs_handlers`."""
        options = profile_handler or self._handlers.get(ProfileKwargs) or ProfileKwargs()
        return profiling(options, self.process_index, self._saver.output)

    # Saving and loading

    def checkpoint(self, every: int | timedelta | None = None, keep: int | None = 2) -> str | None:
        """Save under `project_dir`, in the background, if `every` updates or that much time have passed.

        Every process calls this, at the end of the loop's body. It saves at most once for each update, and never
        inside a window. After SIGTERM or SIGUSR1 to any process, it saves and exits with code 75. Returns the path
        if it began a save.
        """
        saved = self._saver.checkpoint(every, keep)
        return None if saved is None else str(saved)

    def resume(self, *, restart_epoch: bool = False, weights_only: bool = True) -> str | None:
        """Go on from the newest whole checkpoint under `project_dir`. Returns its path, or None if there is none."""
        found = loading.resume(self._saver, Request(True, True, restart_epoch, weights_only))
        return None if found is None else str(found)

    def save_state(
        self,
        output_dir: StrPath | None = None,
        safe_serialization: bool = True,
        *,
        blocking: bool = True,
        **save_model_func_kwargs: Any,
    ) -> str:
        """Save the whole run, atomically, and return the path. With `blocking=False`, return once it is copied."""
        checks.unsupported(**{f"save_state({name}=...)": True for name in save_model_func_kwargs})
        return str(self._saver.save_state(output_dir, checks.flag("safe_serialization", safe_serialization), blocking))

    def load_state(
        self,
        input_dir: StrPath | None = None,
        load_kwargs: dict[str, Any] | None = None,
        *,
        restart_epoch: bool = False,
        weights_only: bool = True,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Load a checkpoint. Loaders return to the start of their epoch, unless `use_stateful_dataloader` is set."""
        options = {"weights_only": weights_only, "strict": True, **(load_kwargs or {}), **load_model_func_kwargs}
        options.pop("map_location", None)  # Each tensor goes where the one that it replaces is.
        request = Request(
            self.use_stateful_dataloader, False, restart_epoch, options.pop("weights_only"), options.pop("strict")
        )
        checks.unsupported(**{f"load_state({name}=...)": True for name in options})
        loading.load_state(self._saver, input_dir, request)

    def wait_for_checkpoint(self) -> None:
        """Return once the save in flight is on disk, or raise its error."""
        self._saver.wait()

    def end_training(self) -> None:
        """Wait for the save in flight, stop catching signals, and finish the trackers. The process stays in its job."""
        try:
            self._saver.close()
        finally:
            self._run.trackers.finish()

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Save and load these objects too, through their `state_dict` and `load_state_dict`."""
        if lacking := [type(it).__name__ for it in objects if not has_state(it)]:
            raise ConfigurationError(
                f"A registered object needs state_dict and load_state_dict, and these lack them: {lacking}."
            )
        self._run.registered += objects

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, weights, output_dir)` in each save. Files that it writes there join the checkpoint."""
        return _add_hook(self._run.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Call `hook(models, input_dir)` in each load. Models that it takes off the list are left to it."""
        return _add_hook(self._run.load_hooks, hook)

    def get_state_dict(self, model: Module, unwrap: bool = True) -> dict[str, Any]:
        """The model's weights, under the names that the unprepared model has.

        For a sharded model every process calls this. The main one gets all of them on the CPU, and the others `{}`.
        """
        return layouts.whole_weights(models.bare(model) if unwrap else model, self.is_main_process)

    def save_model(
        self,
        model: Module,
        save_directory: StrPath,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write the weights alone, in the files that transformers loads."""
        directory, limit = self._saver.output("save_directory", save_directory), weights.size_in_bytes(max_shard_size)
        self._saver.wait()
        writes = self.is_main_process or (self.project_configuration.save_on_each_node and self.is_local_main_process)
        state = layouts.whole_weights(models.bare(model), writes)
        if writes:
            weights.save_model(state, directory, limit, safe_serialization)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Like `torch.save`, on the main process only."""
        if not self._saver.probe:
            weights.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    def _places(self, device_placement: bool | None) -> bool:
        return self.device_placement if device_placement is None else checks.flag("device_placement", device_placement)

    def _ranks_in_step(self) -> list[int] | None:
        current = self._step.current_pass()
        if not (current and current.receipt and current.receipt.uneven):
            return None
        width = self._engine.sharding.grid.tensor
        return [rank * width + place for rank in current.receipt.ranks for place in range(width)]

    def _need_all_ranks(self, name: str) -> None:
        if self._ranks_in_step() is not None:
            raise DataError(f"{name} needs every process, and some have no batch in this step. Use even_batches=True.")

    @contextmanager
    def _claiming(self, kind: str) -> Iterator[None]:
        before = len(getattr(self._engine, kind))
        yield
        if before < min(len(getattr(self._engine, kind)), self._run.unclaimed.get(kind, 0)):
            warn(
                f"One of the checkpoint's {kind} was prepared after load_state, and so starts afresh. Prepare it first."
            )


def _add_hook(hooks: Hooks, hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle
