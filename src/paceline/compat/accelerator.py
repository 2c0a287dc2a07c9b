"""The `Accelerator` of `import accelerate`: Paceline's, with what clients reach into."""

import functools
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paceline import accelerator
from paceline.compat import deepspeed, loaders, state
from paceline.compat.refusals import refused
from paceline.compat.trainer import attach
from paceline.data.loader import PreparedLoader
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.scheduler import PreparedScheduler


class Accelerator(accelerator.Accelerator):
    __doc__ = accelerator.Accelerator.__doc__

    lomo_backward = staticmethod(refused("lomo_backward"))
    deepspeed_ulysses_dl_adapter = staticmethod(refused("DeepSpeed's sequence parallelism"))

    @functools.wraps(accelerator.Accelerator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `TrainingArguments(use_cpu=True)` says so to a PartialState, and to no one else.
        shared = state.PartialState._shared_state.get("runtime")
        if shared is not None and shared.cpu and len(args) < 5:
            kwargs["cpu"] = True
        trainer = attach.trainer_that_is_calling()
        trainers_plugin = None if trainer is None else kwargs.get("deepspeed_plugin")
        if trainers_plugin is not None:
            kwargs["deepspeed_plugin"] = deepspeed.plugin_for(trainer, trainers_plugin)
        super().__init__(*args, **kwargs)
        state.PartialState._shared_state.setdefault("runtime", self._runtime)
        vars(self).pop("state", None)  # A clone starts from its original's attributes.
        if trainers_plugin is not None:
            deepspeed.adopt(trainer, self, trainers_plugin)
        state.publish(self.state, self._loop)
        if trainer is not None:
            attach.adopt(trainer, self)

    @functools.cached_property
    def state(self) -> "state.AcceleratorState":
        """The process's place in the job, as one object that clients may add to."""
        shown = object.__new__(state.AcceleratorState)
        vars(shown).update(vars(super().state), dynamo_plugin=self._engine.settings.dynamo)
        return shown

    @property
    def _models(self) -> list[Module]:
        return self._engine.prepared.models

    @property
    def _optimizers(self) -> list[PreparedOptimizer]:
        return self._engine.prepared.optimizers

    @property
    def _schedulers(self) -> list[PreparedScheduler]:
        return self._engine.prepared.schedulers

    @property
    def _dataloaders(self) -> list[PreparedLoader]:
        return self._run.loaders.all()

    @property
    def _custom_objects(self) -> list[Any]:
        return self._run.registered

    @property
    def num_processes(self) -> int:
        """The job's processes. Inside a step of a `Trainer` that was resized, those that its run began on."""
        return int(vars(self).get("_processes_shown") or super().num_processes)

    @property
    def fp8_backend(self) -> str | None:
        """`"AO"`, for torchao, under fp8."""
        return "AO" if self.mixed_precision == "fp8" else None

    @property
    def native_amp(self) -> bool:
        """Whether the models run under autocast."""
        return self.mixed_precision != "no"

    @property
    def is_composable_parallelism_enabled(self) -> bool:
        """The same as `is_fsdp2`."""
        return self.is_fsdp2

    @property
    def should_save_model(self) -> bool:
        """Whether this rank has to take part in saving the weights."""
        return self.is_main_process or self._engine.topology.splits_models

    def prepare_model(
        self, model: Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Module:
        prepared = super().prepare_model(model, device_placement, evaluation_mode)
        vars(prepared).update(_is_accelerate_prepared=True, _is_accelerator_prepared=True)
        return prepared

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
        *,
        presharded: bool = False,
    ) -> PreparedLoader:
        prepared = super().prepare_data_loader(
            data_loader, device_placement, slice_fn_for_dispatch, presharded=presharded
        )
        return loaders.with_shown_shard(prepared)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False, *, loader: Any = None) -> Any:
        if loader is None and isinstance(input_data, torch.Tensor):
            input_data = self._without_surplus_losses(input_data)
        return super().gather_for_metrics(input_data, use_gather_object, loader=loader)

    def _without_surplus_losses(self, values: torch.Tensor) -> torch.Tensor:
        """`Trainer` repeats a batch's loss once for each sample of a full batch, and expects a short one cut."""
        group = self._engine.topology.data
        iteration = self._loop.current_iteration()
        if not (iteration and iteration.batch_info and (counts := iteration.batch_info.row_counts[group.rank])):
            return values
        full_sizes = iteration.batch_size, iteration.batch_size // group.size
        is_too_long = values.shape in [(size,) for size in full_sizes if size > counts.rows]
        if is_too_long and values.is_floating_point() and not values.diff().nan_to_num().any():
            return values[: counts.rows]
        return values


def fsdp2_prepare_model(accelerator: Accelerator, model: Module) -> Module:
    """Shard a model that checkpoints are not to hold, such as trl's reference model. Every rank must call this.

    Args:
        accelerator: Its `fsdp_plugin` says how.
        model: The model, which is changed in place.

    Returns:
        The model to call from now on.
    """
    known = list(accelerator._models)
    prepared = accelerator.prepare_model(model)
    # `Trainer` takes any model in this list for its own, and would then evaluate that without preparing it.
    accelerator._models[:] = known
    return prepared


class AcceleratedOptimizer(PreparedOptimizer, metaclass=loaders.StandsFor):
    """An optimizer that follows the newest accelerator's windows. Every prepared optimizer is an instance.

    Args:
        optimizer: The optimizer to wrap.
        device_placement: Accepted, and has no effect.
        scaler: None, or the newest accelerator's `scaler`.

    Raises:
        UnsupportedError: `scaler` is another one.
    """

    def __init__(self, optimizer: Optimizer, device_placement: bool = True, scaler: Any = None) -> None:
        loop = state.GradientState()._loop
        if scaler is not None and scaler is not (loop.scaling and loop.scaling.scaler):
            refused("an AcceleratedOptimizer with a scaler of its own")()
        super().__init__(optimizer, loop)

    @staticmethod
    def _includes(value: Any) -> bool:
        return isinstance(value, PreparedOptimizer)


class AcceleratedScheduler(PreparedScheduler, metaclass=loaders.StandsFor):
    """A scheduler that follows the newest accelerator's windows. Every prepared scheduler is an instance.

    Args:
        scheduler: The scheduler to wrap.
        optimizers: The prepared optimizer that it belongs to, or a list of them.
        step_with_optimizer: Step only when those have.
        split_batches: Step once in each update, and not once for each rank.
    """

    def __init__(
        self, scheduler: Any, optimizers: Any, step_with_optimizer: bool = True, split_batches: bool = False
    ) -> None:
        given = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
        prepared = [optimizer for optimizer in given if isinstance(optimizer, PreparedOptimizer)]
        loop = state.GradientState()._loop
        runtime = state.PartialState()._runtime
        super().__init__(scheduler, prepared, loop, runtime, step_with_optimizer, not split_batches)

    @staticmethod
    def _includes(value: Any) -> bool:
        return isinstance(value, PreparedScheduler)
