"""The prepared models, optimizers and schedulers of one accelerator, and the steps that drive them."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from paceline.core import checks, torch_private
from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.distributed import topology
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop
from paceline.training import loss_weighting
from paceline.training import wrappers as models
from paceline.training.loss_weighting import WeightedMean
from paceline.training.optimizer import PreparedOptimizer
from paceline.training.scheduler import PreparedScheduler
from paceline.training.strategies import ddp, fsdp
from paceline.training.strategies.fsdp import Sharding
from paceline.training.strategies.reproducible import Reproducible
from paceline.training.wrappers import ModelSettings

_ONE_LOADER = "Train on one loader, over a StackDataset for instance."


class Engine:
    def __init__(
        self,
        step: Loop,
        sharding: Sharding,
        settings: ModelSettings,
        global_batch_size: int | None,
        reproducible: bool,
    ) -> None:
        self.step, self.sharding, self.settings = step, sharding, settings
        self.runtime = sharding.grid.data
        """The ranks that train on different batches."""
        self.global_batch_size = global_batch_size
        step.weighs_losses = global_batch_size is not None
        self.reproducible = Reproducible(self.runtime) if reproducible else None
        self.clear()

    def clear(self) -> None:
        self.sharding = Sharding(self.sharding.grid, self.sharding.plugin, self.step)
        self.models: list[Module] = []
        self.optimizers: list[PreparedOptimizer] = []
        self.schedulers: list[PreparedScheduler] = []
        self.mean = WeightedMean()
        self.weighted: bool | None = None
        """Whether the open window's micro-batches have weights."""
        self.joining = False
        self.prepared_alone: list[Module] = []
        """Trained models that have no DDP because there was one process. A pickle may bring them to several."""
        self.driver: Iteration | None = None
        self._entered = 0
        """The driver's batch that last entered `accumulate()`."""
        self._strays_checked = False
        self.accumulated: Sequence[Any] = ()
        if self.reproducible:
            self.reproducible.load_state({})

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "driver": None, "accumulated": ()}
        if self.sharding.models:
            state["models"] = [fsdp.LeftOut() if models.bare(it) in self.sharding.models else it for it in self.models]
            state["optimizers"] = kept = [it for it in self.optimizers if not self.sharding.owns(it)]
            state["schedulers"] = [it for it in self.schedulers if all(own in kept for own in it.optimizers)]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "sharding" not in state:  # Stored pickles may lack it.
            self.sharding = Sharding(topology.flat(self.runtime), None, self.step)

    def prepare_model(self, model: Module, place: bool, evaluation_mode: bool) -> Module:
        module = models.bare(checks.instance("model", model, Module))
        known = next((at for at, it in enumerate(self.models) if models.bare(it) is module), None)
        if known is not None and (model is not module or evaluation_mode):
            return model
        if known is not None and models.replicated(self.models[known]):
            return self.models[known]  # A second DDP over the same parameters would average them twice.
        if self.reproducible and models.replicated(model):
            raise ConfigurationError(
                "reproducible=True sums gradients itself. Prepare the model without DDP around it."
            )
        prepared = models.prepare(model, self.runtime, self.settings, place, evaluation_mode, self.sharding)
        if module in self.sharding.models:
            for optimizer in self.optimizers:
                self.sharding.relink(optimizer.optimizer)
        elif not evaluation_mode and self.reproducible:
            self.reproducible.adopt(module)
        elif not evaluation_mode and self.runtime.size == 1 and known is None:
            self.prepared_alone.append(module)
        if known is None:
            self.models.append(prepared)
        else:
            self.models[known] = prepared
        return prepared

    def prepare_optimizer(self, optimizer: Optimizer, place: bool) -> PreparedOptimizer:
        checks.instance("optimizer", optimizer, Optimizer)
        for known in self.optimizers:
            if optimizer is known or optimizer is known.optimizer:
                return known
        if isinstance(optimizer, PreparedOptimizer):
            if optimizer._step_state is not self.step and not optimizer._step_state.is_orphan:
                warn(
                    "An optimizer that another Accelerator prepared now belongs to this one, and follows its "
                    "accumulation.",
                    TrainingWarning,
                )
            optimizer.join(self.step)
        else:
            self.sharding.relink(optimizer)
            if place and optimizer.state and self.runtime.device.type != "cpu":
                optimizer.load_state_dict(optimizer.state_dict())  # This moves each state to its parameter's device.
            optimizer = PreparedOptimizer(optimizer, self.step)
        self.optimizers.append(optimizer)
        for scheduler in self.schedulers:
            scheduler.optimizers = scheduler.optimizers or self._optimizers_of(scheduler.scheduler)
        return optimizer

    def prepare_scheduler(self, scheduler: Any, follows_optimizer: bool, per_process: bool) -> PreparedScheduler:
        for known in self.schedulers:
            if scheduler is known or scheduler is known.scheduler:
                return known
        if isinstance(scheduler, PreparedScheduler):
            scheduler._step_state = self.step
        elif not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise ConfigurationError(
                f"scheduler must have step, state_dict and load_state_dict, but is a {type(scheduler).__name__}."
            )
        else:
            per_process = per_process and not self.global_batch_size
            scheduler = PreparedScheduler(
                scheduler, self._optimizers_of(scheduler), self.step, self.runtime, follows_optimizer, per_process
            )
        self.schedulers.append(scheduler)
        return scheduler  # type: ignore[no-any-return]

    @property
    def window_is_open(self) -> bool:
        """Whether gradients are waiting for an optimizer, through `accumulate()` or the script's own counting."""
        step = self.step
        if step.micro_step or (step.accumulating and not step.counted):
            return True
        waiting = step.backwards > step.backwards_stepped
        return waiting and bool(self.optimizers) and any(it.grad is not None for it in self.parameters())

    def parameters(self) -> list[Parameter]:
        return [parameter for parameter in self.all_parameters() if parameter.requires_grad]

    def all_parameters(self) -> list[Parameter]:
        """Those of the models and the optimizers, once each."""
        modules = [*self.models, *(it for it in self.accumulated if isinstance(it, Module) and it not in self.models)]
        groups = [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]
        # By identity, because a tensor's own hash is a call into Python.
        return list(
            {id(it): it for some in (*map(torch_private.parameters_in, modules), *groups) for it in some}.values()
        )

    def enter(self, given: Sequence[Any]) -> None:
        """Begin a micro-batch of these models."""
        step = self.step
        if self.sharding.models:
            self.sharding.grid.level_rngs()
        driver = self._governed_pass() if self.global_batch_size else step.current_iteration()
        receipt = driver.batch_info if driver else None
        again = driver is not None and bool(self.global_batch_size) and self._is_same_batch(driver)
        if self.reproducible:
            assert driver is not None and receipt is not None and receipt.window is not None
            self.reproducible.enter(receipt.window, driver.key, self.models, again)
        if again:  # One block for each model, in turn, is one micro-batch.
            step.accumulating = True
        else:
            step.begin_micro_batch(receipt)
        if self.runtime.size > 1 and not again:
            for wrapper in map(models.replicated, self.models):
                if isinstance(wrapper, ddp.Replicated):
                    wrapper.has_run = False
        self.driver, self._entered, self.accumulated = driver, driver.delivered if driver else 0, given

    def backward(self, loss: torch.Tensor, weight: Any, options: dict[str, Any]) -> None:
        step = self.step
        step.note_backward()
        if (
            self.runtime.size > 1
            and not self.joining
            and (current := step.current_iteration())
            and current.batch_info
            and current.batch_info.uneven
        ):
            warn(
                "Some processes have no batch in this step, so DDP will wait for their gradients. Use "
                "even_batches=True, or run the loop inside accelerator.join_uneven_inputs.",
                TrainingWarning,
            )
        if weight is None and not self.global_batch_size:
            self._note_weighting(False)
            self._backward(loss / step.num_steps if step.num_steps > 1 else loss, options)
        else:
            self._weighted_backward(loss, weight, options)
        if self.runtime.size > 1 and not self._strays_checked:
            self._warn_of_strays()
        if self.runtime.size > 1 and step.sync_gradients and (alone := self._without_ddp()):
            ddp.average_gradients(self.runtime, (it for model in alone for it in model.parameters()))

    def unscale(self, optimizers: Iterable[Optimizer]) -> None:
        # Inside a window more scaled gradients are still to be added.
        if self.step.scaling and self.step.sync_gradients:
            for optimizer in optimizers:
                self.step.scaling.unscale(
                    optimizer.optimizer if isinstance(optimizer, PreparedOptimizer) else optimizer
                )

    def clip_grad_norm(self, parameters: Any, max_norm: float, norm_type: float) -> torch.Tensor:
        parameters, step = self._unscaled(parameters), self.step
        if self.sharding.models:
            norm = self.sharding.norm(parameters, norm_type)
            if step.sync_gradients:
                fsdp.clip(parameters, norm, max_norm)
                return norm
        elif step.sync_gradients:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        else:
            norm = torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None], norm_type)
        return norm / step.scaling.scaler.get_scale() if step.scaling else norm

    def clip_grad_value(self, parameters: Any, clip_value: float) -> None:
        parameters = self._unscaled(parameters)
        if self.step.sync_gradients and self.sharding.models:
            fsdp.clamp(parameters, clip_value)
        elif self.step.sync_gradients and any(parameter.grad is not None for parameter in parameters):
            torch.nn.utils.clip_grad_value_(parameters, clip_value)

    def _unscaled(self, parameters: Any) -> list[torch.Tensor]:
        self.sharding.settle()
        listed = self.sharding.current([parameters] if isinstance(parameters, torch.Tensor) else list(parameters))
        if self.step.scaling and self.step.sync_gradients:
            self.step.scaling.unscale_owners(listed)
        return listed

    def _backward(self, loss: torch.Tensor, options: dict[str, Any]) -> None:
        scaled = self.step.scaling.scale(loss) if self.step.scaling else loss
        if self.sharding.models:
            with self.sharding.backward(self.optimizers):
                scaled.backward(**options)
        else:
            scaled.backward(**options)

    def _weighted_backward(self, loss: torch.Tensor, given: Any, options: dict[str, Any]) -> None:
        step = self.step
        if not step.accumulating and (self.global_batch_size or (step.num_steps > 1 and step.sync_gradients)):
            raise ConfigurationError(
                "With global_batch_size, or with weights and accumulation, backward() must be called inside "
                "`with accelerator.accumulate(model):`, which knows where an update ends."
            )
        current = self.driver if step.accumulating else step.current_iteration()
        receipt = current.batch_info if current else None
        share = receipt.row_counts[self.runtime.rank] if receipt else None
        self._note_weighting(given is not None)
        weight = share.rows if given is None and share else loss_weighting.checked(given)
        if share and share.real < share.rows:
            if share.real:
                warn(
                    "A weighted batch is filled up with repeated samples, and they count in its loss. "
                    "Use global_batch_size, which leaves a short batch short.",
                    TrainingWarning,
                )
            weight *= bool(share.real)
        if self.reproducible:
            assert receipt is not None and receipt.window is not None
            self._backward(loss * self.reproducible.next_factor(weight, receipt.window, self.all_parameters), options)
            self.reproducible.collect(weight, receipt.window, self.models)
            return
        factor = self.mean.next_factor(weight, step, self.runtime, self.parameters, receipt.ranks if receipt else None)
        with (
            nullcontext()
            if weight
            else loss_weighting.gradients_discarded({*self.parameters(), *self.sharding.gathered().values()})
        ):
            self._backward(loss * factor, options)

    def _note_weighting(self, weighted: bool) -> None:
        if self.weighted not in (None, weighted):
            raise ConfigurationError(
                "Some micro-batches of this update have a weight and some have none. Give all one."
            )
        self.weighted = None if self.step.sync_gradients else weighted

    def _governed_pass(self) -> Iteration:
        live = self.step.live_iterations()
        laid_out = [it for it in live if it.is_training_loader or (it.batch_info and it.batch_info.window)]
        if not live:
            raise ConfigurationError(
                "global_batch_size needs accumulate() to run inside a loop over a prepared loader."
            )
        driver = (laid_out or live)[-1]
        if not driver.is_training_loader and driver.make_training_loader and (govern := driver.make_training_loader()):
            govern()
        return driver

    def _is_same_batch(self, driver: Iteration) -> bool:
        """Raise unless this entry is for the batch after the last one's, or for that batch again."""
        entered = self._entered if driver is self.driver else 0
        if driver.delivered == entered:
            return True
        if driver.delivered != entered + 1:
            raise ConfigurationError(
                "With global_batch_size every batch must enter accumulate() before the next is taken. Do not read "
                "ahead. To leave a batch out, call backward(loss, weight=0), or use skip_first_batches."
            )
        window = driver.batch_info.window if driver.batch_info else None
        if window is not None and window.step != self.step.micro_step:
            raise ConfigurationError(
                f"This batch is number {window.step} of its update, but {self.step.micro_step} are accumulated. With "
                "global_batch_size, leave or enter a loop only between updates, when sync_gradients is true."
            )
        for other in self.step.live_iterations():
            if other is not driver and other.work_at_batch == self.step.work:
                if other in driver.companions and other.delivered == driver.delivered:
                    raise ConfigurationError(f"global_batch_size cannot govern zipped loaders. {_ONE_LOADER}")
                if other.delivered > 1:  # Otherwise it is an iterator that was kept after a look.
                    warn(
                        "A second loader feeds the loop, with samples that depend on the number of processes. "
                        f"{_ONE_LOADER}",
                        TrainingWarning,
                    )
        return False

    def _without_ddp(self) -> list[Module]:
        """Trained models whose gradients no DDP has averaged. skorch goes on with the bare module, or a copy of it."""
        bare = [it for it in self.accumulated if isinstance(it, Module) and not models.replicated(it)]
        if self.prepared_alone:
            return [*self.prepared_alone, *bare]
        wrappers = [it for it in map(models.replicated, self.models) if isinstance(it, ddp.Replicated)] if bare else []
        ran = {id(parameter) for it in wrappers if it.has_run for parameter in it.parameters()}
        kinds = {type(models.bare(it)) for it in wrappers}
        return [it for it in bare if type(it) in kinds and not any(id(own) in ran for own in it.parameters())]

    def _warn_of_strays(self) -> None:
        self._strays_checked = True
        wrapped = [model for model in (*self.models, *self.accumulated) if models.replicated(model)]
        wrapped += self.sharding.models
        averaged = {parameter for model in wrapped for parameter in model.parameters()}
        trained = [it for optimizer in self.optimizers for group in optimizer.param_groups for it in group["params"]]
        strays = sum(it.grad is not None and it not in averaged for it in trained)
        if strays and averaged and not self.prepared_alone:
            warn(
                f"{strays} trained parameters belong to no prepared model, so their gradients are not averaged over "
                "the processes. Put them in a module, and pass that to prepare().",
                TrainingWarning,
            )

    def _optimizers_of(self, scheduler: Any) -> list[PreparedOptimizer]:
        own = getattr(scheduler, "optimizer", None)
        return [it for it in self.optimizers if own is it or own is it.optimizer]
