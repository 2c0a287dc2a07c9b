"""What an `Accelerator` does otherwise under a DeepSpeed config.

| When | The `Translator` |
|---|---|
| The accelerator is made | Gives its precision, sharding, loss scale and accumulation, and says so in one line |
| `prepare` | Reads the config again, makes its optimizer and scheduler, and checks its batch sizes |
| `backward` | Warns if the last update was not made. DeepSpeed makes it here, and Paceline in `optimizer.step()`. |
| `clip_grad_norm_` | Clips to the config's norm, and not to the call's |
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from paceline.config import environment
from paceline.config.deepspeed import keys, translation
from paceline.config.deepspeed.plugin import DeepSpeedPlugin, DummyOptim, DummyScheduler, HfDeepSpeedConfig
from paceline.config.fsdp import FullyShardedDataParallelPlugin
from paceline.config.options import GradScalerKwargs
from paceline.core import checks, nested, pickling
from paceline.core.errors import ConfigurationError, ConfigurationWarning, TrainingWarning, UnsupportedError, warn
from paceline.distributed.process import Runtime
from paceline.loop.state import Loop
from paceline.training import repeated, wrappers
from paceline.training.deepspeed import building
from paceline.training.deepspeed.loss_scale import HysteresisScaler
from paceline.training.deepspeed.stepping import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper, UpdateRules
from paceline.training.engine import Engine
from paceline.training.loss_scaling import LossScaling, has_gradients
from paceline.training.optimizer import PreparedOptimizer, is_optimizer, parameters_of
from paceline.training.scheduler import PreparedScheduler, is_scheduler


def chosen_plugin(plugin: Any, plugins: Any) -> DeepSpeedPlugin | None:
    """The one of the accelerator's two arguments, or else the launcher's."""
    if plugin is not None and plugins is not None:
        raise ConfigurationError("Pass deepspeed_plugin or deepspeed_plugins, not both.")
    given = plugins if plugin is None else plugin
    if isinstance(given, Mapping) and given and all(isinstance(one, DeepSpeedPlugin) for one in given.values()):
        if len(given) > 1:
            raise UnsupportedError(
                "Paceline does not implement several deepspeed_plugins. Pass one, which then holds for all models."
            )
        (given,) = given.values()
    if given is None:
        return DeepSpeedPlugin() if environment.switch(environment.USE_DEEPSPEED) else None
    return checks.instance("deepspeed_plugin", given, DeepSpeedPlugin)


def translator(plugin: Any, plugins: Any, precision: str) -> "Translator | None":
    """None unless the accelerator's arguments or the launcher give a config."""
    chosen = chosen_plugin(plugin, plugins)
    return None if chosen is None else Translator(chosen, precision)


def refuse_stand_ins(arguments: Sequence[Any]) -> None:
    """For `prepare` without a DeepSpeed config."""
    for value in _leaves(arguments):
        if isinstance(value, DummyOptim | DummyScheduler):
            raise ConfigurationError(
                f"{type(value).__name__} stands for a part of a DeepSpeed config, and this accelerator has none. Pass "
                "a deepspeed_plugin, or launch with --deepspeed_config_file."
            )


@pickling.pickled("plugin", "settings", "precision", "_steps_in_config", "_has_closed_window", "_expected")
class Translator:
    """One accelerator's DeepSpeed config. Making it fills in the config's precision."""

    def __init__(self, plugin: DeepSpeedPlugin, precision: str) -> None:
        self.plugin = plugin
        plugin.set_mixed_precision(precision)
        self.settings = translation.translate(self._config)
        self.precision = "fp8" if (precision, self.settings.precision) == ("fp8", "bf16") else self.settings.precision
        """The accelerator's. A config has no word for fp8, which goes with its bf16."""
        self._steps_in_config: int | None = None
        """The accumulation that the config had when it was last read."""
        self._has_closed_window = False
        """The last backward pass was the last of its window."""
        self._expected: list[Any] = []
        """The optimizers of the `prepare` that is in progress."""
        self._check_precision(precision)

    @property
    def _config(self) -> HfDeepSpeedConfig:
        config: HfDeepSpeedConfig = self.plugin.hf_ds_config
        return config

    # As the accelerator is made

    def _check_precision(self, asked: str) -> None:
        decided = self.precision
        if asked in ("no", decided):
            return
        if decided != "no":
            raise ConfigurationError(
                f"mixed_precision is {asked}, but the DeepSpeed config enables {decided}. Make them agree, or set "
                f'{decided}.enabled to "auto".'
            )
        warn(
            f'mixed_precision={asked!r} has no effect, because the DeepSpeed config switches it off. Set its "enabled" '
            'to "auto".',
            ConfigurationWarning,
        )

    def sharding(self, given: FullyShardedDataParallelPlugin | None) -> FullyShardedDataParallelPlugin:
        """The plugin for the config's stage. `given` is the accelerator's argument."""
        if given is not None:
            raise ConfigurationError("A DeepSpeed config and an fsdp_plugin both say how to shard. Give one of them.")
        return self.settings.fsdp_plugin()

    def check_job(self, world: Runtime) -> None:
        """Refuse what FSDP2 cannot do in this job, in the config's own words."""
        if self.settings.offloads and world.size == 1 and world.device.type != "cpu":
            raise UnsupportedError(
                f"{self._config.name} offloads to the CPU, which Paceline does for shards, and one process has none. "
                'Set the devices of offload_optimizer and offload_param to "none", or use several processes.'
            )

    def loss_scaling(self, options: GradScalerKwargs, device: torch.device) -> LossScaling:
        """For a config that enables fp16."""
        if options.to_kwargs():
            warn("GradScalerKwargs have no effect, because the DeepSpeed config's fp16 decides.", ConfigurationWarning)
        return LossScaling(HysteresisScaler(device.type, **self.settings.loss_scale))

    def start(self, engine: Engine) -> None:
        """Set the accumulation, and say what runs."""
        self._follow_accumulation(engine)
        world = engine.topology.world
        if world.rank == 0:
            limit = translation.clipping(self._config._values())
            clipping = f"gradients clipped to {limit:g}" if limit else "no clipping"
            print(
                f"Paceline: the DeepSpeed config is translated, and DeepSpeed is not used. "
                f"{self.settings.described(world.size)}, with mixed_precision={self.precision} and {clipping}.",
                file=sys.stderr,
            )

    def _follow_accumulation(self, engine: Engine) -> None:
        found = self._config._values()
        steps = translation.accumulation(found, engine.topology.data.size)
        if steps is None or steps == self._steps_in_config:
            return
        self._steps_in_config = steps
        if engine.global_batch_size:
            if steps > 1 and "gradient_accumulation_steps" in found:
                raise ConfigurationError(
                    f"global_batch_size decides the accumulation, but the DeepSpeed config has {steps} "
                    'gradient_accumulation_steps. Set those to "auto".'
                )
            return
        if engine.loop.num_steps not in (1, steps):
            warn(
                f"gradient_accumulation_steps={engine.loop.num_steps} has no effect, because the DeepSpeed config "
                f'decides on {steps}. Set its gradient_accumulation_steps to "auto".',
                ConfigurationWarning,
            )
        engine.loop.plugin.num_steps = steps
        engine.loop.set_window_size(steps)

    # Preparing

    def prepare(
        self, arguments: Sequence[Any], prepare_all: Callable[[list[Any]], list[Any]], engine: Engine, splits: bool
    ) -> list[Any]:
        """Call `prepare_all`, and replace the stand-ins. `splits` is the accelerator's `split_batches`."""
        if translation.translate(self._config) != self.settings:
            raise ConfigurationError(
                "The DeepSpeed config's stage, offload or precision was changed after the Accelerator was made. Change "
                "it before that."
            )
        self._follow_accumulation(engine)
        members = _leaves(arguments)
        known = {id(one) for wrapper in engine.prepared.optimizers for one in (wrapper, wrapper.optimizer)}
        given = [one for one in members if (isinstance(one, DummyOptim) or is_optimizer(one)) and id(one) not in known]
        stand_ins = self._scheduler_stand_ins(members, given)
        optimizers = {id(one): self._optimizer_for(one) for one in given}
        self._expected = list(optimizers.values())
        try:
            prepared = prepare_all(_replaced(list(arguments), optimizers))
        finally:
            self._expected = []
        wrappers = {id(wrapper.optimizer): wrapper for wrapper in engine.prepared.optimizers}
        ranks = 1 if splits or engine.global_batch_size else engine.topology.data.size
        schedulers = {
            id(stand_in): self._scheduler_for(wrappers[id(optimizers[id(stand_in.optimizer)])], stand_in, engine, ranks)
            for stand_in in stand_ins
        }
        return list(_replaced(prepared, schedulers))

    @contextmanager
    def choosing_units(self, model: Module, engine: Engine) -> Iterator[None]:
        """Stage 3 never gathers a whole model. Where nothing names its layers, they are the blocks that it repeats."""
        plugin = engine.settings.fsdp or self.settings.fsdp_plugin()
        is_set = plugin.auto_wrap_policy or plugin.transformer_cls_names_to_wrap or plugin.min_num_params
        if self.settings.stage < 3 or is_set or plugin._policy_for(model):
            yield
            return
        blocks = set(repeated.blocks(model, self._leaf_modules(model)))
        plugin.auto_wrap_policy = lambda module, recurse, nonwrapped_numel: recurse or module in blocks
        try:
            yield
        finally:
            plugin.auto_wrap_policy = None

    def _leaf_modules(self, model: Module) -> set[Module]:
        """Those that are to be gathered as one, because ranks may take different paths inside them."""
        given = keys.section(self._config._values(), "zero_optimization.leaf_module")
        classes = {*given.get("classes", ()), *map(str.strip, (self.plugin.transformer_moe_cls_names or "").split(","))}
        suffixes = tuple(given.get("name_suffixes", ()))

        def is_leaf(name: str, module: Module) -> bool:
            kinds = type(module).__mro__
            spellings = (text for kind in kinds for text in (kind.__name__, f"{kind.__module__}.{kind.__qualname__}"))
            return name in given.get("names", ()) or name.endswith(suffixes) or not classes.isdisjoint(spellings)

        return {module for name, module in wrappers.bare(model).named_modules() if is_leaf(name, module)}

    def wrap(self, optimizer: Optimizer, loop: Loop) -> PreparedOptimizer:
        """The wrapper that makes an optimizer's step follow the config."""
        found = self._config._values()
        if found.keys() & {"optimizer.type", "scheduler.type"} and all(optimizer is not one for one in self._expected):
            raise ConfigurationError(
                "The DeepSpeed config has an optimizer or a scheduler, which only prepare() makes. Use that in place "
                "of prepare_optimizer()."
            )
        is_half = (
            one.requires_grad and one.dtype in (torch.float16, torch.bfloat16) for one in parameters_of(optimizer)
        )
        if self.settings.precision == "no" and any(is_half):
            warn(
                "The DeepSpeed config enables neither bf16 nor fp16, so this half-precision model gets no fp32 master "
                "weights, and small updates are rounded away. Enable one of the two, or load the model in fp32.",
                TrainingWarning,
            )
        rules = UpdateRules(translation.clipping(found), self.settings.skips_overflows)
        return DeepSpeedOptimizerWrapper(optimizer, loop, rules)

    def _optimizer_for(self, given: Any) -> Any:
        is_configured = "optimizer.type" in self._config._values()
        if is_configured and not isinstance(given, DummyOptim):
            raise ConfigurationError(
                "Both the script and the DeepSpeed config have an optimizer. Remove the config's, or pass "
                "DummyOptim(model.parameters()) to prepare()."
            )
        if isinstance(given, DummyOptim) and not is_configured:
            raise ConfigurationError(
                "DummyOptim stands for the DeepSpeed config's optimizer, and the config has none. Add one, or pass an "
                "optimizer of torch's."
            )
        if isinstance(given, PreparedOptimizer):
            return given.optimizer  # Another accelerator's wrapper would not follow this config.
        if not is_configured:
            return given
        automatic = {"lr": given.lr, "weight_decay": given.weight_decay, **given.kwargs}
        return building.optimizer(self._config, given.params, automatic)

    def _scheduler_stand_ins(self, members: list[Any], optimizers: list[Any]) -> list[DummyScheduler]:
        """The script's, and one for each other optimizer if the config has a scheduler, which runs in any case."""
        stand_ins = [member for member in members if isinstance(member, DummyScheduler)]
        served = {id(stand_in.optimizer) for stand_in in stand_ins}
        if not served <= set(map(id, optimizers)):
            raise ConfigurationError("A DummyScheduler must go to the same call of prepare() as its optimizer.")
        if "scheduler.type" not in self._config._values():
            if any(stand_in.lr_scheduler_callable is None for stand_in in stand_ins):
                raise ConfigurationError(
                    "DummyScheduler stands for the DeepSpeed config's scheduler, and the config has none. Add one, or "
                    "pass lr_scheduler_callable."
                )
            return stand_ins
        if any(map(is_scheduler, members)):
            raise ConfigurationError(
                "Both the script and the DeepSpeed config have a scheduler. Remove the config's, or pass a "
                "DummyScheduler."
            )
        return stand_ins + [DummyScheduler(optimizer) for optimizer in optimizers if id(optimizer) not in served]

    def _scheduler_for(self, wrapper: Any, stand_in: DummyScheduler, engine: Engine, ranks: int) -> PreparedScheduler:
        if stand_in.lr_scheduler_callable is not None:
            scheduler = stand_in.lr_scheduler_callable(wrapper.optimizer)
        else:
            scheduler = building.scheduler(self._config, wrapper.optimizer, _schedule_of(stand_in, ranks))
        wrapper._rules.schedulers.append(scheduler)
        follower = DeepSpeedSchedulerWrapper(scheduler, [wrapper], engine.loop, engine.topology.data, True, False)
        return engine.prepare_scheduler(follower, follows_optimizer=True, per_process=False)

    def check_batch_sizes(self, engine: Engine, loaders: Sequence[Any], split_batches: bool) -> None:
        """The config's batch sizes must be the run's. `loaders` were prepared together with an optimizer."""
        found = self._config._values()
        name = self._config.name
        ranks = engine.topology.data.size
        sizes = [loader.batch_size // (ranks if split_batches else 1) for loader in loaders if loader.batch_size]
        micro = translation.explicit(found, "train_micro_batch_size_per_gpu")
        if sizes and micro is None:
            micro = min(sizes) if self.plugin.is_train_batch_min else max(sizes)
        elif sizes and micro not in sizes:
            warn(
                f"{name} has a train_micro_batch_size_per_gpu of {micro}, but the loader's batch size of {sizes[0]} is "
                'what counts. Set it to "auto".',
                ConfigurationWarning,
            )
        total = translation.explicit(found, "train_batch_size")
        steps = engine.loop.num_steps
        actual = engine.global_batch_size or (micro and micro * steps * ranks)
        if total and actual and total != actual:
            cause = "global_batch_size" if engine.global_batch_size else f"{ranks} processes x {steps} steps x {micro}"
            raise ConfigurationError(
                f"{name} has a train_batch_size of {total}, but an update has {actual} samples ({cause}). Set it to "
                '"auto". To keep a size on any number of processes, use global_batch_size.'
            )

    # The loop

    def before_backward(self, engine: Engine) -> None:
        """A script that was written for DeepSpeed alone may never step."""
        optimizers = engine.prepared.optimizers
        is_waiting = all(optimizer.holds_unused_gradients and has_gradients(optimizer) for optimizer in optimizers)
        if self._has_closed_window and is_waiting:
            warn(
                "DeepSpeed would have made an update in the last backward(). Paceline makes it in the step() of a "
                "prepared optimizer, and none has stepped. Call that after each backward().",
                TrainingWarning,
            )
        self._has_closed_window = engine.loop.sync_gradients

    def clip_grad_norm(self, engine: Engine, parameters: Any, max_norm: float, norm_type: float) -> torch.Tensor:
        """The norm of all that these parameters' optimizers train, before the config's clipping."""
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        wanted = set(map(id, engine.strategy.settle_gradients(given)))
        configured = (one for one in engine.prepared.optimizers if isinstance(one, DeepSpeedOptimizerWrapper))
        owners = [one for one in configured if not wanted.isdisjoint(map(id, parameters_of(one)))]
        if not (owners and engine.loop.sync_gradients):
            return engine.clip_grad_norm(given, max_norm, norm_type)
        limit = owners[0]._rules.max_norm
        if max_norm != math.inf and (max_norm != limit or norm_type != 2):
            warn(
                f"clip_grad_norm_ asks for a norm of {max_norm:g}, of order {norm_type:g}, but as under DeepSpeed the "
                f"config's gradient_clipping of {limit:g} decides, with order 2. Make them agree.",
                ConfigurationWarning,
            )
        norms = [owner._clip() for owner in owners]
        return norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))


def _schedule_of(stand_in: DummyScheduler, ranks: int) -> dict[str, Any]:
    """The values for a scheduler's `"auto"`."""
    optimizer = stand_in.optimizer
    total = stand_in.total_num_steps
    return {
        "warmup_max_lr": optimizer.lr if isinstance(optimizer, DummyOptim) else optimizer.defaults["lr"],
        "warmup_num_steps": stand_in.warmup_num_steps,
        "total_num_steps": None if total is None else math.ceil(total / ranks),
        **stand_in.kwargs,
    }


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict):
        return [value]
    return [leaf for item in nested.children(value) for leaf in _leaves(item)]


def _replaced(value: Any, made: dict[int, Any]) -> Any:
    if id(value) in made or made.keys().isdisjoint(map(id, _leaves(value))):
        return made.get(id(value), value)
    return nested.map_children(lambda item: _replaced(item, made), value)
