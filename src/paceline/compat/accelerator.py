"""The `Accelerator` of `import accelerate`: Paceline's, with what clients reach into."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paceline import accelerator
from paceline.compat import loaders, state
from paceline.compat.refusals import refused
from paceline.data.loader import PreparedLoader
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.scheduler import PreparedScheduler


class Accelerator(accelerator.Accelerator):
    __doc__ = accelerator.Accelerator.__doc__

    deepspeed_plugin = fp8_backend = None
    lomo_backward = staticmethod(refused("lomo_backward"))
    deepspeed_ulysses_dl_adapter = staticmethod(refused("DeepSpeed's sequence parallelism"))

    @functools.wraps(accelerator.Accelerator.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # `TrainingArguments(use_cpu=True)` says so to a PartialState, and to no one else.
        shared = state.PartialState._shared_state.get("runtime")
        if shared is not None and shared.cpu and len(args) < 5:
            kwargs["cpu"] = True
        super().__init__(*args, **kwargs)
        state.PartialState._shared_state.setdefault("runtime", self._runtime)
        vars(self).pop("state", None)  # A clone starts from its original's attributes.
        state.publish(self.state, self._step)

    @functools.cached_property
    def state(self) -> "state.AcceleratorState":
        shown = object.__new__(state.AcceleratorState)
        vars(shown).update(vars(super().state), dynamo_plugin=self._engine.settings.dynamo)
        return shown

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "state"}

    @property
    def _models(self) -> list[Module]:
        return self._engine.models

    @property
    def _optimizers(self) -> list[PreparedOptimizer]:
        return self._engine.optimizers

    @property
    def _schedulers(self) -> list[PreparedScheduler]:
        return self._engine.schedulers

    @property
    def _dataloaders(self) -> list[PreparedLoader]:
        return self._run.loaders.all()

    @property
    def _custom_objects(self) -> list[Any]:
        return self._run.registered

    @property
    def is_composable_parallelism_enabled(self) -> bool:
        return self.is_fsdp2

    @property
    def should_save_model(self) -> bool:
        return self.is_main_process or self._engine.sharding.grid.splits_models

    def maybe_context_parallel(
        self, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
    ) -> AbstractContextManager[None]:
        """`ParallelismConfig` refuses a `cp_size` above 1, so there is never anything to split."""
        return nullcontext()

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
        """`Trainer` repeats a batch's loss once for each sample of a full batch, and expects a short one cut."""
        current, runtime = self._step.current_iteration(), self._engine.runtime
        share = (
            current.batch_info.row_counts[runtime.rank] if current and current.batch_info and loader is None else None
        )
        if current and share and isinstance(input_data, torch.Tensor):
            full = [(size,) for size in (current.batch_size, current.batch_size // runtime.size) if size > share.rows]
            if input_data.shape in full and input_data.is_floating_point() and not input_data.diff().nan_to_num().any():
                input_data = input_data[: share.rows]
        return super().gather_for_metrics(input_data, use_gather_object, loader=loader)


class AcceleratedOptimizer(PreparedOptimizer, metaclass=loaders.StandsFor):
    def __init__(self, optimizer: Optimizer, device_placement: bool = True, scaler: Any = None) -> None:
        step = state.GradientState()._step
        if scaler is not None and scaler is not (step.scaling and step.scaling.scaler):
            refused("an AcceleratedOptimizer with a scaler of its own")()
        super().__init__(optimizer, step)

    @staticmethod
    def _includes(value: Any) -> bool:
        return isinstance(value, PreparedOptimizer)


class AcceleratedScheduler(PreparedScheduler, metaclass=loaders.StandsFor):
    def __init__(
        self, scheduler: Any, optimizers: Any, step_with_optimizer: bool = True, split_batches: bool = False
    ) -> None:
        given = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
        prepared = [it for it in given if isinstance(it, PreparedOptimizer)]
        step, runtime = state.GradientState()._step, state.PartialState()._runtime
        super().__init__(scheduler, prepared, step, runtime, step_with_optimizer, not split_batches)

    @staticmethod
    def _includes(value: Any) -> bool:
        return isinstance(value, PreparedScheduler)
