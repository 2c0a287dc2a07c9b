"""The classes in which a script gives a DeepSpeed config. They have Accelerate's names."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from paceline.config import choices, environment
from paceline.config.deepspeed import files, keys, values
from paceline.config.deepspeed.values import AUTO
from paceline.core import checks
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.core.pickling import pickled_with_added

_PATHS = {
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_param_device": "zero_optimization.offload_param.device",
}
"""The plugin's fields that stand for a key of the config."""
_DEFAULTS = {
    "gradient_accumulation_steps": AUTO,
    "gradient_clipping": AUTO,
    "zero_stage": 2,
    "offload_optimizer_device": "none",
    "offload_param_device": "none",
}


@pickled_with_added("config", "name")
class HfDeepSpeedConfig:
    """A DeepSpeed config, whose values are found by paths such as `"zero_optimization.stage"`.

    Args:
        config_file_or_dict: The path of a JSON file, a dict, which is copied, or JSON as text or in base64.

    Attributes:
        config: The config, as a dict.
        name: What messages call it.

    Raises:
        ConfigurationError: The file is missing or is no JSON, or a key or a value is not valid.
        UnsupportedError: A key asks for something that Paceline does not implement.
    """

    def __init__(self, config_file_or_dict: Any) -> None:
        self.config, self.name = files.read(config_file_or_dict)
        self._values()

    def find_config_node(self, ds_key_long: str) -> tuple[dict[str, Any] | None, str]:
        """Find the section in which a key belongs. It needs no other rank.

        Args:
            ds_key_long: The key's path.

        Returns:
            The section, or None if the config lacks it, and the last part of the path.
        """
        *sections, key = ds_key_long.split(".")
        node: Any = self.config
        for name in sections:
            node = node.get(name) if isinstance(node, dict) else None
        return node, key

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        """Look a value up. It needs no other rank.

        Args:
            ds_key_long: The key's path.
            default: The result if the config lacks the key.

        Returns:
            The value as it is written.
        """
        node, key = self.find_config_node(ds_key_long)
        return (node or {}).get(key, default)

    def del_config_sub_tree(self, ds_key_long: str, must_exist: bool = False) -> None:
        """Remove a key or a section. It needs no other rank.

        Args:
            ds_key_long: Its path.
            must_exist: Raise if the config lacks it.

        Raises:
            ConfigurationError: It must exist, and does not.
        """
        node, key = self.find_config_node(ds_key_long)
        if node and key in node:
            del node[key]
        elif must_exist:
            raise ConfigurationError(f"{self.name} has no {ds_key_long}.")

    def is_auto(self, ds_key_long: str) -> bool:
        """Tell whether a value is left to the script. It needs no other rank.

        Args:
            ds_key_long: The key's path.

        Returns:
            Whether it is `"auto"`.
        """
        return values.is_auto(self.get_value(ds_key_long))

    def is_true(self, ds_key_long: str) -> bool:
        """Tell whether a switch is on. It needs no other rank.

        Args:
            ds_key_long: The key's path.

        Returns:
            Whether the config has the key, with a true value.
        """
        return bool(self.get_value(ds_key_long))

    def is_false(self, ds_key_long: str) -> bool:
        """Tell whether a switch is off. It needs no other rank.

        Args:
            ds_key_long: The key's path.

        Returns:
            Whether the config has the key, with a false value.
        """
        return self.get_value(ds_key_long) is not None and not self.is_true(ds_key_long)

    def is_zero2(self) -> bool:
        """Tell whether the stage is 2. It needs no other rank.

        Returns:
            Whether it is.
        """
        return self._values().get("zero_optimization.stage") == 2

    def is_zero3(self) -> bool:
        """Tell whether DeepSpeed partitions the weights. It needs no other rank.

        Returns:
            False at every stage, because callers would go on to use DeepSpeed. The plugin's `zero_stage` is the stage.
        """
        return False

    def is_offload(self) -> bool:
        """Tell whether the config puts weights or the optimizer on the CPU. It needs no other rank.

        Returns:
            Whether it does, at a stage at which that counts.
        """
        zero = keys.section(self._values(), "zero_optimization")
        optimizer = zero.get("offload_optimizer.device") == "cpu" or zero.get("cpu_offload") is True
        has_old_key = True in (zero.get("cpu_offload_param"), zero.get("cpu_offload_params"))
        weights = zero.get("offload_param.device") == "cpu" or has_old_key
        return (optimizer and zero.get("stage", 0) != 0) or (weights and zero.get("stage") == 3)

    def _values(self) -> keys.Values:
        """As the config is now: scripts edit it."""
        return keys.checked(self.config, self.name)

    def _fill(self, path: str, value: Any) -> None:
        """Replace `"auto"`, if that is the key's value."""
        node, key = self.find_config_node(path)
        if node and self.is_auto(path):
            node[key] = value


@pickled_with_added(
    "hf_ds_config",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "zero_stage",
    "is_train_batch_min",
    "offload_optimizer_device",
    "offload_param_device",
    "offload_optimizer_nvme_path",
    "offload_param_nvme_path",
    "zero3_init_flag",
    "zero3_save_16bit_model",
    "transformer_moe_cls_names",
)
@dataclass
class DeepSpeedPlugin:
    """A DeepSpeed config, which Paceline translates to FSDP2. Pass it as the `deepspeed_plugin` of an `Accelerator`.

    A field that is left at `None` is read from the launcher's settings. If there is a config, the fields fill its
    `"auto"` values, and then show what it says.

    Args:
        hf_ds_config: The path of a JSON file, a dict, or an `HfDeepSpeedConfig`. By default one is made of the fields.
        gradient_accumulation_steps: The micro-batches in an update. By default the accelerator's.
        gradient_clipping: The largest norm of an update's gradient, or 0 for no limit. 1.0 by default.
        zero_stage: 0 for DDP. 1 and 2, the default, shard and keep the gathered weights until the backward pass. 3 also
            frees them after the forward pass.
        is_train_batch_min: Of several loaders that are prepared together, the one with the smallest batches is the
            training loader. If false, it is the one with the largest.
        offload_optimizer_device: `"none"` or `"cpu"`. `"nvme"` is refused.
        offload_param_device: The same for the weights, at stage 3. FSDP2 offloads both if either is asked for.
        offload_optimizer_nvme_path: It has no effect.
        offload_param_nvme_path: It has no effect.
        zero3_init_flag: It has no effect: a model is whole in host memory until it is prepared.
        zero3_save_16bit_model: It has no effect: whole weights can always be saved.
        transformer_moe_cls_names: At stage 3, the classes whose modules are gathered with all their experts, with
            commas between them. They add to the config's `zero_optimization.leaf_module`.

    Raises:
        ConfigurationError: The file is missing or is no JSON, or a field, a key or a value is not valid.
        UnsupportedError: The config asks for something that Paceline does not implement, such as NVMe.
    """

    hf_ds_config: Any = None
    gradient_accumulation_steps: int | str | None = None
    gradient_clipping: float | str | None = None
    zero_stage: int | None = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    def __post_init__(self) -> None:
        if self.transformer_moe_cls_names is None:
            self.transformer_moe_cls_names = environment.text(environment.DEEPSPEED_MOE_CLASSES)
        asked = self._given_fields()
        fields = _DEFAULTS | asked
        source = environment.text(environment.DEEPSPEED_CONFIG_FILE) if self.hf_ds_config is None else self.hf_ds_config
        if source is None or source == "none":
            source = _config_of(fields)
        self.hf_ds_config = source if isinstance(source, HfDeepSpeedConfig) else HfDeepSpeedConfig(source)
        for field, path in _PATHS.items():
            self.hf_ds_config._fill(path, fields[field])
        found = self.hf_ds_config._values()
        for field, path in _PATHS.items():
            if field in asked and asked[field] not in (AUTO, found.get(path, "none" if "device" in field else None)):
                warn(
                    f"{field}={asked[field]!r} has no effect, because the DeepSpeed config decides it. Set {path} "
                    'there, to that value or to "auto".',
                    ConfigurationWarning,
                )
            setattr(self, field, found.get(path, 0 if field == "zero_stage" else _DEFAULTS[field]))

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        """The config. All but its stage, offload and precision may be edited until `prepare`."""
        config: dict[str, Any] = self.hf_ds_config.config
        return config

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        """Look a value up in the config. It needs no other rank.

        Args:
            ds_key_long: A path such as `"zero_optimization.stage"`.
            default: The result if the config lacks the key.

        Returns:
            The value as it is written.
        """
        return self.hf_ds_config.get_value(ds_key_long, default)

    def is_auto(self, ds_key_long: str) -> bool:
        """Tell whether the config leaves a value to the script. It needs no other rank.

        Args:
            ds_key_long: A path such as `"optimizer.params.lr"`.

        Returns:
            Whether it is `"auto"`.
        """
        return bool(self.hf_ds_config.is_auto(ds_key_long))

    def set_mixed_precision(self, mixed_precision: str) -> None:
        """Fill in the config's precision, where it says `"auto"` or nothing. It needs no other rank.

        Args:
            mixed_precision: A value of the accelerator's argument of that name.

        Raises:
            ConfigurationError: There is no such precision.
        """
        mode = checks.choice("mixed_precision", mixed_precision, choices.PRECISIONS)
        found = self.hf_ds_config._values()
        is_decided = True in (found.get("fp16.enabled"), found.get("bf16.enabled"))
        for name in ("fp16", "bf16"):
            enabled = found.get(f"{name}.enabled", AUTO)
            wanted = not is_decided and name == ("bf16" if mode == "fp8" else mode)
            section = self.deepspeed_config.get(name) or (name == "bf16" and self.get_value("bfloat16")) or {}
            self.deepspeed_config[name] = section | {"enabled": wanted if enabled == AUTO else enabled}

    def set_deepspeed_weakref(self) -> None:
        """Do nothing. In Accelerate this has transformers build models with DeepSpeed. It needs no other rank."""

    def is_zero3_init_enabled(self) -> bool:
        """Tell whether DeepSpeed partitions models as they are built. It needs no other rank.

        Returns:
            False.
        """
        return False

    def zero3_init_context_manager(self, enable: bool = False) -> AbstractContextManager[None]:
        """Get a context in which models are built whole, as they always are here. It needs no other rank.

        Args:
            enable: It has no effect.

        Returns:
            A context that does nothing.
        """
        return nullcontext()

    def _given_fields(self) -> dict[str, Any]:
        """Those that the script or the launcher has set, each in its one spelling."""
        given = {field: getattr(self, field) for field in _PATHS}
        for field, variable in environment.DEEPSPEED_FIELDS.items():
            if given[field] is None:
                given[field] = environment.text(variable)
        if str(given["gradient_clipping"]).lower() == "none":  # Also as text, from Accelerate's launcher.
            given["gradient_clipping"] = AUTO
        found = keys.checked(_config_of(given), "DeepSpeedPlugin")
        return {field: found[path] for field, path in _PATHS.items() if found.get(path, AUTO) != AUTO}


def _config_of(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "train_batch_size": AUTO,
        "train_micro_batch_size_per_gpu": AUTO,
        "gradient_accumulation_steps": fields["gradient_accumulation_steps"],
        "gradient_clipping": fields["gradient_clipping"],
        "zero_optimization": {
            "stage": fields["zero_stage"],
            "offload_optimizer": {"device": fields["offload_optimizer_device"]},
            "offload_param": {"device": fields["offload_param_device"]},
        },
    }


@pickled_with_added("params", "lr", "weight_decay", "kwargs")
class DummyOptim:
    """Stands for the `optimizer` of a DeepSpeed config, which `Accelerator.prepare` gives in its place.

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate, if the config's is `"auto"`.
        weight_decay: The weight decay, if the config's is `"auto"`.
        **kwargs: Other values that are `"auto"` there, such as `betas` and `eps`.
    """

    def __init__(self, params: Iterable[Any], lr: float = 0.001, weight_decay: float = 0, **kwargs: Any) -> None:
        self.params = list(params)
        self.lr = lr
        self.weight_decay = weight_decay
        self.kwargs = kwargs


@pickled_with_added("optimizer", "total_num_steps", "warmup_num_steps", "lr_scheduler_callable", "kwargs")
class DummyScheduler:
    """Stands for the `scheduler` of a DeepSpeed config. Pass it to `Accelerator.prepare` together with its optimizer.

    The scheduler that `prepare` gives in its place steps with the optimizer, so its own `step` does nothing.

    Args:
        optimizer: The optimizer, or a `DummyOptim`.
        total_num_steps: The schedule's length, if the config's is `"auto"`. As for any scheduler, it counts the steps
            of all processes, except under `split_batches` and `global_batch_size`.
        warmup_num_steps: The updates of the warm-up, if the config's are `"auto"`.
        lr_scheduler_callable: Makes a scheduler for the optimizer that it is given, in place of the config's.
        **kwargs: Other values that are `"auto"` there.
    """

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer = optimizer
        self.total_num_steps = total_num_steps
        self.warmup_num_steps = warmup_num_steps
        self.lr_scheduler_callable = lr_scheduler_callable
        self.kwargs = kwargs
