"""The prepared models, optimizers and schedulers of one accelerator, and the steps of a micro-batch.

The engine keeps the `Loop` informed, weighs and scales the loss, and leaves all work among the ranks to its `Strategy`.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from contextvars import Token
from typing import Any, NoReturn

import torch
from torch.nn import Module
from torch.optim import Optimizer

from paceline.core import nested, pickling
from paceline.core.errors import ConfigurationError, ConfigurationWarning, TrainingWarning, warn
from paceline.distributed.topology import Topology
from paceline.loop.batch_info import BatchInfo
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import global_batch, hidden_state, loss_weighting, master_weights, wrappers
from paceline.training.late_masters import LateMasters
from paceline.training.optimizer import PreparedOptimizer, accumulating, has_shards, is_optimizer
from paceline.training.prepared import Prepared
from paceline.training.scheduler import PreparedScheduler, is_scheduler
from paceline.training.sequences.splitter import SequenceSplitter
from paceline.training.strategies import choose
from paceline.training.strategies.base import ModelSettings
from paceline.training.strategies.unit_inputs import InputOrder


class Engine:
    """Prepares objects, and runs backward passes and clipping for them."""

    _PICKLED = ("loop", "topology", "settings", "global_batch_size", "weighted")

    def __init__(self, loop: Loop, topology: Topology, settings: ModelSettings, global_batch_size: int | None) -> None:
        self.loop = loop
        self.topology = topology
        self.settings = settings
        self.global_batch_size = global_batch_size
        self.clear()

    def clear(self) -> None:
        """Forget all prepared objects."""
        self.weighted: bool | None = None
        """Whether the open window's micro-batches have weights."""
        self._start_with(Prepared())

    def _start_with(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.strategy = choose.for_whole_models(self.loop, self.topology, self.settings, prepared)
        self.late_masters = LateMasters(prepared, self.settings.reproducible)
        self.input_order = InputOrder()
        self.sequences = SequenceSplitter(self.topology, prepared)
        self._iteration: Iteration | None = None
        """The one whose batch last entered `accumulate()`."""
        self._entered = 0
        """The number of that batch."""
        self._models_in_batch: set[int] = set()
        """The ids of the models that have entered `accumulate()` with it."""
        self._repeats = False
        """The micro-batch before that one had the same models."""

    def __getstate__(self) -> dict[str, Any]:
        prepared = self.prepared
        optimizers = [optimizer for optimizer in prepared.optimizers if not has_shards(optimizer)]
        left_out = [optimizer for optimizer in prepared.optimizers if optimizer not in optimizers]
        return pickling.pack(
            self,
            self._PICKLED,
            models=[model if self.strategy.can_pickle(model) else LeftOut() for model in prepared.models],
            optimizers=optimizers,
            schedulers=[scheduler for scheduler in prepared.schedulers if not set(scheduler.optimizers) & {*left_out}],
            classes_before_marks=prepared.classes_before_marks,
            once_passed_through=[
                member for member in prepared.once_passed_through if self._is_pickled(member, optimizers)
            ],
            freezing=prepared.freezing,
            window=self.strategy.window_state(),
        )

    def _is_pickled(self, member: Any, optimizers: list[PreparedOptimizer]) -> bool:
        if isinstance(member, Module):
            return self.strategy.can_pickle(member)
        return all(optimizer in optimizers for optimizer in getattr(member, "optimizers", [member]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, self._PICKLED)
        prepared = Prepared(state["models"], state["optimizers"], state["schedulers"])
        prepared.classes_before_marks = state["classes_before_marks"]
        prepared.once_passed_through = state.get("once_passed_through", [])
        prepared.freezing = state.get("freezing", prepared.freezing)
        self._start_with(prepared)  # The job that loads this may have another size, and so another strategy.
        self.strategy.load_window_state(state["window"])

    # Preparing

    def prepare_model(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        """A model that was prepared before keeps its place in checkpoints."""
        models = self.prepared.models
        module = wrappers.bare(model)
        known = next((index for index, other in enumerate(models) if wrappers.bare(other) is module), None)
        if known is not None and (model is not module or evaluation_mode):
            return model
        if known is not None and wrappers.ddp_of(models[known]):
            return models[known]  # A second DDP over the same parameters would average them twice.
        strategy = choose.with_model(
            self.strategy,
            model,
            evaluation_mode,
            loop=self.loop,
            topology=self.topology,
            settings=self.settings,
            prepared=self.prepared,
        )
        model = strategy.prepare(model, place, evaluation_mode)
        self.strategy = strategy
        wrappers.accept_plain_names(module)
        if known is None:
            models.append(model)
        else:
            models[known] = model
        self.late_masters.note_prepared(module)
        for optimizer in self.prepared.optimizers:
            master_weights.widen_state(optimizer.optimizer, [module])
        self.prepared.freezing.note_prepared(self.prepared.named_parameters())
        return model

    def prepare_optimizer(
        self,
        optimizer: Optimizer,
        place: bool,
        wrap: Callable[[Optimizer, Loop], PreparedOptimizer] = PreparedOptimizer,
    ) -> PreparedOptimizer:
        """Wrap an optimizer, or take over one that is wrapped."""
        if not is_optimizer(optimizer):
            raise ConfigurationError(
                f"optimizer must be an Optimizer, or have its param_groups and methods, but is a "
                f"{type(optimizer).__name__}."
            )
        for known in self.prepared.optimizers:
            if optimizer is known or optimizer is known.optimizer:
                return known
        if isinstance(optimizer, PreparedOptimizer):
            if optimizer._loop is not self.loop and optimizer._loop.is_in_use:
                warn(
                    "An optimizer that another Accelerator prepared now belongs to this one, and follows its "
                    "accumulation.",
                    ConfigurationWarning,
                )
            optimizer.join(self.loop)
        else:
            self.strategy.adopt(optimizer)
            master_weights.widen_state(optimizer, self.prepared.models)
            if place and self.topology.world.device.type != "cpu":
                _move_state(optimizer)
            optimizer = wrap(optimizer, self.loop)
        self.prepared.optimizers.append(optimizer)
        for scheduler in self.prepared.schedulers:
            scheduler.optimizers = scheduler.optimizers or self._optimizers_of(scheduler.scheduler)
        return optimizer

    def prepare_scheduler(self, scheduler: Any, follows_optimizer: bool, per_process: bool) -> PreparedScheduler:
        """Wrap a scheduler, or take over one that is wrapped."""
        for known in self.prepared.schedulers:
            if scheduler is known or scheduler is known.scheduler:
                return known
        if isinstance(scheduler, PreparedScheduler):
            wrapped = scheduler
            wrapped._loop = self.loop
        elif is_scheduler(scheduler) or all(
            hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")
        ):
            optimizers = self._optimizers_of(scheduler)
            per_process = per_process and not self.global_batch_size
            wrapped = PreparedScheduler(
                scheduler, optimizers, self.loop, self.topology.data, follows_optimizer, per_process
            )
        else:
            raise ConfigurationError(
                f"scheduler must have step, state_dict and load_state_dict, but is a {type(scheduler).__name__}."
            )
        self.prepared.schedulers.append(wrapped)
        return wrapped

    def _optimizers_of(self, scheduler: Any) -> list[PreparedOptimizer]:
        own = getattr(scheduler, "optimizer", None)
        return [optimizer for optimizer in self.prepared.optimizers if _is_or_holds(optimizer, own)]

    # A micro-batch

    @property
    def window_is_open(self) -> bool:
        """Whether gradients are waiting for an optimizer, through `accumulate()` or the script's own counting."""
        loop = self.loop
        if loop.micro_step or (loop.accumulating and not loop.counted):
            return True
        is_waiting = loop.backwards > loop.backwards_stepped and bool(self.prepared.optimizers)
        return is_waiting and any(parameter.grad is not None for parameter in self.prepared.parameters())

    def enter(self, models: Sequence[Any]) -> None:
        """Begin a micro-batch of these models."""
        loop = self.loop
        iteration: Iteration | None
        if self.global_batch_size:
            iteration = global_batch.training_iteration(loop)
            entered = self._entered if iteration is self._iteration else 0
            is_reentry = iteration.delivered == entered
            if not is_reentry:
                global_batch.check_next_batch(loop, iteration, entered)
            elif not self._is_another_models_block(iteration, models):
                global_batch.check_same_batch(loop, iteration)
        else:
            iteration = loop.current_iteration()
            is_reentry = self._is_another_models_block(iteration, models)
        self._note_models(models, is_reentry)
        self.strategy.begin_micro_batch(iteration, is_reentry, models)
        if is_reentry:
            loop.reenter_micro_batch()
        else:
            loop.begin_micro_batch(iteration.batch_info if iteration else None)
        self._iteration = iteration
        self._entered = iteration.delivered if iteration else 0
        self.prepared.accumulated = models

    def _is_another_models_block(self, iteration: Iteration | None, models: Sequence[Any]) -> bool:
        """One block for each of several models, in turn, is one micro-batch."""
        if not (models and self._models_in_batch and self._models_in_batch.isdisjoint(map(id, models))):
            return False
        if iteration is None:
            # No loader says whether the batch is the same. After a model's own run of blocks, a new phase begins.
            return self._iteration is None and not self._repeats
        return iteration is self._iteration and iteration.delivered == self._entered

    def _note_models(self, models: Sequence[Any], is_reentry: bool) -> None:
        entering = set(map(id, models))
        self._repeats = not is_reentry and entering == self._models_in_batch
        self._models_in_batch = self._models_in_batch | entering if is_reentry else entering

    def backward(self, loss: torch.Tensor, given_weight: Any, options: dict[str, Any]) -> None:
        """Add a loss's gradient to the update."""
        loop = self.loop
        self.late_masters.before_pass()
        if self.settings.reproducible:
            self.input_order.look(loss)
        loop.note_backward()
        if not self.prepared.freezing.has_begun:
            self.prepared.freezing.begin(self.prepared.named_parameters())
        weight = None
        if given_weight is None and not self.global_batch_size:
            self._note_weighting(False)
            if loop.num_steps > 1:
                loss = loss / loop.num_steps
        else:
            batch = self._weighted_batch()
            self._note_weighting(given_weight is not None)
            weight = self._weight_of(batch, given_weight)
            loss = loss * self.strategy.loss_factor(weight, batch)
        if loop.scaling:
            loss = loop.scaling.scale(loss)
        if self.topology.sequence.size == 1:
            self.strategy.backward(loss, weight, options)
        else:
            self.sequences.backward(self.strategy, loss, weight, options)
        self.late_masters.after_backward()

    def _weighted_batch(self) -> BatchInfo | None:
        loop = self.loop
        if loop.accumulating:
            return self._iteration.batch_info if self._iteration else None
        if self.global_batch_size or (loop.num_steps > 1 and loop.sync_gradients):
            raise ConfigurationError(
                "With global_batch_size, or with weights and accumulation, backward() must be called inside "
                "`with accelerator.accumulate(model):`, which knows where an update ends."
            )
        return loop.current_batch()

    def _weight_of(self, batch: BatchInfo | None, given: Any) -> float:
        counts = batch.row_counts[self.topology.data.rank] if batch else None
        weight = counts.rows if given is None and counts else loss_weighting.checked(given)
        if counts is None or counts.real == counts.rows:
            return weight
        if counts.real == 0:
            return 0.0
        warn(
            "A weighted batch is filled up with repeated samples, and they count in its loss. "
            "Use global_batch_size, which leaves a short batch short.",
            TrainingWarning,
        )
        return weight

    def _note_weighting(self, weighted: bool) -> None:
        if self.weighted not in (None, weighted):
            raise ConfigurationError(
                "Some micro-batches of this update have a weight and some have none. Give all one."
            )
        self.weighted = None if self.loop.sync_gradients else weighted

    # Using the gradients

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        """Undo loss scaling, except inside a window, where more scaled gradients are still to be added."""
        if self.loop.scaling and self.loop.sync_gradients:
            for optimizer in optimizers:
                own = optimizer.optimizer if isinstance(optimizer, PreparedOptimizer) else optimizer
                self.loop.scaling.unscale(own)

    def clip_grad_norm(self, parameters: Any, max_norm: float, norm_type: float) -> torch.Tensor:
        """Clip at the end of a window. Inside one, only measure."""
        loop = self.loop
        parameters = self._settled(parameters)
        if loop.sync_gradients:
            return self.strategy.clip_norm(parameters, max_norm, norm_type)
        norm = self.strategy.gradient_norm(parameters, norm_type)
        return norm / loop.scaling.scaler.get_scale() if loop.scaling else norm

    def clip_grad_value(self, parameters: Any, clip_value: float) -> None:
        """Clip at the end of a window."""
        parameters = self._settled(parameters)
        if self.loop.sync_gradients:
            self.strategy.clip_value(parameters, clip_value)

    def _settled(self, parameters: Any) -> list[torch.Tensor]:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        settled = self.strategy.settle_gradients(given)
        if self.loop.scaling and self.loop.sync_gradients:
            self.loop.scaling.unscale_owners(settled)
        return settled

    def join_uneven_inputs(self, joinables: Sequence[Any]) -> AbstractContextManager[None]:
        """With `global_batch_size` all ranks loop equally often anyway."""
        return nullcontext() if self.global_batch_size else self.strategy.join_uneven_inputs(joinables)


def _is_or_holds(optimizer: PreparedOptimizer, other: Any) -> bool:
    inner = hidden_state.inner_optimizers(optimizer.optimizer).values()
    return any(other is candidate for candidate in (optimizer, optimizer.optimizer, *inner))


def _move_state(optimizer: Optimizer) -> None:
    """Bring each state to its parameter's device. `load_state_dict` would do that, and also change its dtype."""
    for part in (optimizer, *hidden_state.inner_optimizers(optimizer).values()):
        for group in part.param_groups:
            # As torch has it: only these two kinds count their steps on the device.
            stays = () if group.get("fused") or group.get("capturable") else ("step",)
            for parameter in group["params"]:
                if state := getattr(part, "state", {}).get(parameter):
                    state.update(nested.send_to_device(state, parameter.device, skip_keys=stays))


class AccumulateBlock(ContextDecorator):
    """The block of `accumulate()`. A generator's machinery would take a hundredth of a small model's step."""

    _token: Token[Any] | None = None
    _unsynced: AbstractContextManager[None] | None = None

    def __init__(self, engine: Engine, models: Sequence[Any]) -> None:
        self._engine = engine
        self._models = models

    def __enter__(self) -> None:
        engine = self._engine
        loop = engine.loop
        if not loop.accumulating:  # One block for each model, nested, is one micro-batch.
            engine.enter(self._models)
            self._token = accumulating.set(loop)
        if not loop.sync_gradients and not loop.plugin.sync_each_batch:
            self._unsynced = engine.strategy.defer_sync(self._models)
            if self._unsynced is not None:
                self._unsynced.__enter__()

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self._unsynced is not None:
            self._unsynced.__exit__(None, None, None)
            self._unsynced = None
        if self._token is not None:
            accumulating.reset(self._token)
            self._token = None
            self._engine.strategy.end_block()
            self._engine.prepared.accumulated = ()
            self._engine.loop.end_micro_batch(succeeded=error_type is None)


class LeftOut(Module):
    """Stands for a sharded model in a pickled accelerator."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Say that the model is gone."""
        raise ConfigurationError(
            "This accelerator is a copy, and sharded models and their optimizers cannot be copied. Build and prepare "
            "them again on a new one, and load a checkpoint."
        )

    state_dict = load_state_dict = forward
