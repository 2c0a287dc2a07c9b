"""A DeepSpeed config under transformers' `Trainer`, which is shown a job with FSDP or DDP.

1. `TrainingArguments` makes a `PartialState`, which calls `stand_in_for_transformers`.
2. It reads its `deepspeed` with a `TrainerConfig`, and makes a `DeepSpeedPlugin` of that or the launcher's settings.
3. `Trainer` passes the plugin to its accelerator, which takes `plugin_for` it: `Trainer` accumulates and steps the
   schedule by itself.
4. `adopt` has `Trainer` make the config's optimizer and scheduler, and hides the plugin. With one in sight, `Trainer`
   and trl would call DeepSpeed's engine.
"""

import copy
import importlib
import importlib.metadata
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from paceline.config import environment
from paceline.config.deepspeed import translation
from paceline.config.deepspeed.keys import Values
from paceline.config.deepspeed.plugin import DeepSpeedPlugin, HfDeepSpeedConfig
from paceline.config.deepspeed.values import AUTO
from paceline.core.errors import ConfigurationError
from paceline.training import master_weights
from paceline.training.deepspeed import building


class TrainerConfig(HfDeepSpeedConfig):
    """In place of transformers' `HfTrainerDeepSpeedConfig`, which needs DeepSpeed to be installed."""

    def __init__(self, config_file_or_dict: Any) -> None:
        super().__init__(config_file_or_dict)
        _show_a_version()

    def trainer_config_process(self, args: Any, auto_find_batch_size: bool = False) -> None:
        """Fill in the values that scripts read from here. `Trainer` fills all from its arguments as they are then."""
        self._fill("fp16.enabled", args.mixed_precision == "fp16")
        self._fill("bf16.enabled", args.mixed_precision in ("bf16", "fp8"))


def stand_in_for_transformers() -> None:
    """Let `TrainingArguments` take a config, if those have been imported."""
    if "transformers.training_args" not in sys.modules:
        return
    vars(importlib.import_module("transformers.integrations.deepspeed"))["HfTrainerDeepSpeedConfig"] = TrainerConfig
    if environment.switch(environment.USE_DEEPSPEED):
        _show_a_version()


def _show_a_version() -> None:
    """trl looks up DeepSpeed's version where it sees a config. The folder has that, and nothing to import."""
    if not any(importlib.metadata.distributions(name="deepspeed")):
        sys.path.append(str(Path(__file__).with_name("deepspeed_metadata")))


def plugin_for(trainer: Any, given: DeepSpeedPlugin) -> DeepSpeedPlugin:
    """A copy with only what the accelerator is to do. The config must agree with the trainer's arguments."""
    args = trainer.args
    found = given.hf_ds_config._values()
    wanted = {
        "gradient_accumulation_steps": ("gradient_accumulation_steps", args.gradient_accumulation_steps),
        "gradient_clipping": ("max_grad_norm", args.max_grad_norm),
        **_optimizer_arguments(args),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
    }
    if not args.auto_find_batch_size:
        total = args.world_size * args.per_device_train_batch_size * args.gradient_accumulation_steps
        wanted["train_micro_batch_size_per_gpu"] = ("per_device_train_batch_size", args.per_device_train_batch_size)
        wanted["train_batch_size"] = ("the global batch", total)
    _check_agreement(given.hf_ds_config.name, found, wanted)
    plugin = copy.deepcopy(given)
    plugin.hf_ds_config._fill("gradient_clipping", max(args.max_grad_norm or 0, 0))
    for key in ("optimizer", "scheduler", "train_batch_size", "train_micro_batch_size_per_gpu"):
        plugin.hf_ds_config.del_config_sub_tree(key)
    plugin.deepspeed_config["gradient_accumulation_steps"] = AUTO
    return plugin


def adopt(trainer: Any, accelerator: Any, given: DeepSpeedPlugin) -> None:
    """Finish an accelerator that was made with `plugin_for` this trainer."""
    state = accelerator.state
    vars(state)["deepspeed_plugin"] = None
    if accelerator._deepspeed.settings.stage:
        state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")  # With any other, `save_model` writes nothing.
    else:
        _show_ddp(trainer, accelerator)
    found = given.hf_ds_config._values()
    # As under DeepSpeed, the config comes before a subclass's methods.
    if "optimizer.type" in found:
        trainer.create_optimizer = partial(_create_optimizer, trainer, given.hf_ds_config)
    if "scheduler.type" in found:
        trainer.create_scheduler = partial(_create_scheduler, trainer, given.hf_ds_config)


def _show_ddp(trainer: Any, accelerator: Any) -> None:
    """With an FSDP plugin in sight, `Trainer` would take DDP's wrapper for the model."""
    vars(accelerator.state)["fsdp_plugin"] = None
    if accelerator.mixed_precision != "no":
        # Without one it loads a checkpoint before `prepare`, which would round the master weights.
        _with_master_weights(lambda: trainer.model)
        trainer.call_model_init = partial(_with_master_weights, trainer.call_model_init)


def _with_master_weights(get_model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    model = get_model(*args, **kwargs)
    if model is not None:
        master_weights.widen(model.modules())
    return model


def _create_optimizer(trainer: Any, config: HfDeepSpeedConfig, model: Any = None) -> Any:
    """One group has all trained weights, so biases and norms decay too."""
    parameters = (trainer.model if model is None else model).parameters()
    automatic = _values_of(_optimizer_arguments(trainer.args))
    trainer.optimizer = building.optimizer(config, [one for one in parameters if one.requires_grad], automatic)
    return trainer.optimizer


def _create_scheduler(trainer: Any, config: HfDeepSpeedConfig, num_training_steps: int, optimizer: Any = None) -> Any:
    args = trainer.args
    wanted = {
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        "scheduler.params.total_num_steps": ("the number of updates", num_training_steps),
        "scheduler.params.warmup_num_steps": ("warmup_steps", max(args.get_warmup_steps(num_training_steps), 1)),
    }
    found = config._values()
    if found.get("scheduler.params.warmup_num_steps") == 0:
        found["scheduler.params.warmup_num_steps"] = 1  # The two give one curve.
    _check_agreement(config.name, found, wanted)
    trainer.lr_scheduler = building.scheduler(config, optimizer or trainer.optimizer, _values_of(wanted))
    return trainer.lr_scheduler


_Wanted = dict[str, tuple[str, Any]]
"""For each path in a config: what `Trainer` calls it, and its value there."""


def _optimizer_arguments(args: Any) -> _Wanted:
    return {
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("(adam_beta1, adam_beta2)", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
    }


def _values_of(wanted: _Wanted) -> Values:
    return {path.rpartition(".")[2]: value for path, (_, value) in wanted.items()}


def _check_agreement(name: str, found: Values, wanted: _Wanted) -> None:
    mismatches = [
        f"{path} is {found[path]}, but {argument} is {value}"
        for path, (argument, value) in wanted.items()
        if translation.explicit(found, path, value) != value
    ]
    if mismatches:
        raise ConfigurationError(
            f'{name} contradicts TrainingArguments: {"; ".join(mismatches)}. Set these to "auto" in the config.'
        )
