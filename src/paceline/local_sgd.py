"""`LocalSGD`: each rank trains by itself, and now and then all take the mean of their weights."""

from typing import Any, Self

from torch.nn import Module

from paceline.accelerator import Accelerator
from paceline.core import checks
from paceline.core.errors import ConfigurationError
from paceline.core.pickling import pickled_with_added
from paceline.training import wrappers
from paceline.training.local_rounds import Round


@pickled_with_added("accelerator", "model", "local_sgd_steps", "enabled", "_number")
class LocalSGD:
    """A context in which a model's gradients stay on their rank, and its weights are averaged every few steps.

    Every rank must enter it, and call `step` equally often. Leaving it averages once more. A checkpoint that is saved
    inside holds each rank's weights and the count of steps, so the run resumes exactly.

    Example:
        ```python
        with LocalSGD(accelerator, model, local_sgd_steps=8) as local_sgd:
            for batch in loader:
                train_on(batch)
                local_sgd.step()
                accelerator.checkpoint(every=100)
        ```

    Args:
        accelerator: The accelerator that has prepared the model.
        model: The prepared model.
        local_sgd_steps: The calls of `step` from one average to the next.
        enabled: If false, or on one process, the context does nothing.

    Raises:
        ConfigurationError: `local_sgd_steps` is below 1, the model is not prepared or is sharded, or the accelerator
            has `global_batch_size` or DDP's `static_graph`.
    """

    def __init__(self, accelerator: Accelerator, model: Module, local_sgd_steps: int, enabled: bool = True) -> None:
        self.accelerator = checks.instance("accelerator", accelerator, Accelerator)
        self.model = model
        self.enabled = checks.flag("enabled", enabled) and accelerator.use_distributed
        self.local_sgd_steps = checks.integer("local_sgd_steps", local_sgd_steps, 1) if enabled else local_sgd_steps
        self._number = _place_among_models(accelerator, model) if self.enabled else -1

    def __enter__(self) -> Self:
        if self.enabled:
            if self._round.entry is not None:
                raise ConfigurationError("This model is inside a LocalSGD already. Leave that first.")
            self.accelerator._run.finish_cut_off_rounds()
            self._round.open(self.accelerator._loop)
            self._let_part(True)
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if not self.enabled:
            return
        # After an error the other ranks may not come.
        if error_type is None and not self._round.is_on_the_way(self.accelerator._loop):
            self._average()
        self._round.was_apart = self._round.is_apart(self.accelerator._loop)
        self._round.close()
        self._let_part(False)

    def step(self) -> None:
        """Count one step, and average the weights if it is the round's last. Every rank must call this.

        Call it before `checkpoint()`, because a resumed run goes on with the next batch.

        Raises:
            ConfigurationError: The call is outside the `with` block.
        """
        if not self.enabled:
            return
        current = self._round
        if current.entry is None:
            raise ConfigurationError("LocalSGD.step() must be called inside `with LocalSGD(...)`.")
        current.count_step(self.accelerator._loop)
        if current.steps >= self.local_sgd_steps:
            self._average()

    @property
    def _round(self) -> Round:
        return self.accelerator._run.local_rounds.setdefault(self._number, Round())

    def _average(self) -> None:
        engine = self.accelerator._engine
        self._round.finish(engine.prepared.models[self._number], engine.loop, engine.topology.loss)

    def _let_part(self, may_part: bool) -> None:
        wrapper = wrappers.ddp_of(self.accelerator._engine.prepared.models[self._number])
        vars(wrapper).update(is_local=may_part, require_backward_grad_sync=not may_part)


def _place_among_models(accelerator: Accelerator, model: Module) -> int:
    engine = accelerator._engine
    if engine.global_batch_size:
        raise ConfigurationError(
            "LocalSGD gives each process updates of its own, so there is no global batch. Leave out global_batch_size."
        )
    if (
        engine.topology.splits_models
        or engine.strategy.has_shards
        or engine.topology.data.size < accelerator.num_processes
    ):
        raise ConfigurationError("LocalSGD needs a whole model and a batch of its own on each process. Use plain DDP.")
    module = wrappers.bare(checks.instance("model", model, Module))
    for number, prepared in enumerate(engine.prepared.models):
        if wrappers.bare(prepared) is module and (wrapper := wrappers.ddp_of(prepared)) is not None:
            if wrapper.static_graph:
                raise ConfigurationError(
                    "LocalSGD needs DDP's no_sync, which static_graph=True rules out. Leave that out."
                )
            return number
    raise ConfigurationError(
        "LocalSGD needs a model that this accelerator has prepared for training. Prepare it first."
    )
