"""The facade that training scripts use."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from paceline import _setup
from paceline.bigmodel.dispatch import why_not_wrappable
from paceline.checkpoint.save import Run
from paceline.checkpoint.schedule import Saver
from paceline.config import environment
from paceline.config.fsdp import FullyShardedDataParallelPlugin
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
from paceline.core import checks
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.data import loader as loaders
from paceline.data.loader import PreparedLoader
from paceline.data.registry import Loaders
from paceline.data.skip import skip_first_batches
from paceline.data.spec import LoaderOptions
from paceline.distributed import functions
from paceline.distributed.partial_state import AcceleratorState
from paceline.distributed.process import Runtime
from paceline.distributed.topology import make_newest
from paceline.facade.collectives import Collectives
from paceline.facade.saving import Saving
from paceline.facade.tracking import Tracking
from paceline.loop.state import Loop
from paceline.tracking.registry import LogWith, filter_trackers
from paceline.training import join, wrappers
from paceline.training.accumulation import MicroBatch
from paceline.training.engine import Engine
from paceline.training.gradient_state import GradientState
from paceline.training.loss_scaling import LossScaling
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.precision import Precision
from paceline.training.scheduler import PreparedScheduler
from paceline.training.strategies.fsdp import Sharding
from paceline.training.wrappers import ModelSettings


def _loader_setting(name: str) -> Any:
    return property(
        lambda self: getattr(self.dataloader_config, name),
        lambda self, value: setattr(self.dataloader_config, name, value),
        doc=f"`dataloader_config.{name}`",
    )


class Accelerator(Collectives, Tracking, Saving):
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
        self._handlers = handlers = _setup.handlers(kwargs_handlers)
        precision = Precision(_setup.precision_mode(mixed_precision), handlers[AutocastKwargs])
        plugin = _setup.accumulation(gradient_accumulation_steps, gradient_accumulation_plugin, global_batch_size)
        ddp = None if reproducible else handlers[DistributedDataParallelKwargs]
        settings = ModelSettings(precision, ddp, _setup.dynamo(dynamo_backend, dynamo_plugin))
        project = _setup.project(project_dir, project_config)
        fsdp_plugin, self.parallelism_config = _setup.sharding_settings(fsdp_plugin, parallelism_config, reproducible)
        self._runtime = runtime = Runtime(checks.flag("cpu", cpu), handlers[InitProcessGroupKwargs])
        self.rng_types = _setup.rng_types(rng_types, runtime.device)
        runtime.start()
        scaler = _setup.scaler(precision.mode, handlers[GradScalerKwargs], runtime.device)
        self._step = Loop(plugin, LossScaling(scaler) if scaler else None)
        self._step.owner = weakref.ref(self)
        grid = _setup.grid(runtime, fsdp_plugin, self.parallelism_config)
        self._engine = Engine(
            self._step, Sharding(grid, fsdp_plugin, self._step), settings, global_batch_size, reproducible
        )
        self._run = Run(runtime, self._step, self._engine, Loaders(self._step, grid))
        make_newest(grid)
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
        return self.data_parallel_rank % self._engine.sharding.grid.axes["dp_shard"]

    @property
    def tensor_parallel_rank(self) -> int:
        return self.process_index % self._engine.sharding.grid.axes["tp"]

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
            self._run.loaders.designate_training_loader([it for it in prepared if isinstance(it, PreparedLoader)])
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        """Place a model, and add mixed precision, compilation and, unless it only evaluates, DDP or FSDP."""
        spread = why_not_wrappable(checks.instance("model", model, Module))
        if spread and self.use_distributed and not evaluation_mode:
            raise ConfigurationError(spread)
        device_placement = False if spread else device_placement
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
        options = LoaderOptions(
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

    def verify_device_map(self, model: Module) -> bool:
        """Whether a model is spread over devices, or offloaded, and so cannot be replicated."""
        return why_not_wrappable(model) is not None

    def unwrap_model(self, model: Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Module:
        """The model without DDP."""
        return wrappers.extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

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
        return wrappers.unsynced([model])

    @staticmethod
    def trigger_sync_in_backward(model: Module) -> AbstractContextManager[None]:
        """A backward pass inside averages the gradients, although its forward pass ran under `no_sync`."""
        return wrappers.synced(model)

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

    def _places(self, device_placement: bool | None) -> bool:
        return self.device_placement if device_placement is None else checks.flag("device_placement", device_placement)

    @contextmanager
    def _claiming(self, kind: str) -> Iterator[None]:
        before = len(getattr(self._engine, kind))
        yield
        if before < min(len(getattr(self._engine, kind)), self._run.unclaimed.get(kind, 0)):
            warn(
                f"One of the checkpoint's {kind} was prepared after load_state, and so starts afresh. Prepare it first.",
                ConfigurationWarning,
            )
