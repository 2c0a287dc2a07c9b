"""The settings of sharded training. They have Accelerate's names, and FSDP1's are mapped onto FSDP2."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from paceline.config import environment
from paceline.core import checks
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn

SHARDING_STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]
WRAP_POLICIES = ["TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP"]

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_VARIABLES = {"cpu_offload": "FSDP_OFFLOAD_PARAMS", "transformer_cls_names_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP"}
_TEXTS = (
    *("sharding_strategy", "reshard_after_forward", "backward_prefetch", "auto_wrap_policy", "ignored_modules"),
    *("state_dict_type", "transformer_cls_names_to_wrap"),
)
_SWITCHES = (
    *("cpu_offload", "use_orig_params", "sync_module_states", "forward_prefetch", "activation_checkpointing"),
    *("activation_checkpointing_offload", "cpu_ram_efficient_loading"),
)


@dataclass
class FullyShardedDataParallelPlugin:
    """What is not given comes from the `FSDP_*` variables, which the launcher's flags and files set."""

    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Any = None
    cpu_offload: Any = None
    ignored_modules: Any = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Callable[[Module], None] | None = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: Any = None
    min_num_params: int | None = None

    def __post_init__(self) -> None:
        from torch.distributed import fsdp

        version = environment.number("FSDP_VERSION", 2) if self.fsdp_version is None else self.fsdp_version
        checks.integer("fsdp_version", version, 1, 2)
        self.fsdp_version = 2
        chosen = self.sharding_strategy is not None or self.reshard_after_forward is not None
        for name in (*_TEXTS[2 * chosen :], *_SWITCHES):
            if getattr(self, name) is None:
                read = environment.text if name in _TEXTS else environment.switch
                setattr(self, name, read(_VARIABLES.get(name, f"FSDP_{name.upper()}")))
        if self.min_num_params is None:
            self.min_num_params = environment.number("FSDP_MIN_NUM_PARAMS", 0) or None
        else:
            checks.integer("min_num_params", self.min_num_params, 0)
        offload = getattr(self.cpu_offload, "offload_params", self.cpu_offload)
        if not isinstance(offload, fsdp.OffloadPolicy):
            self.cpu_offload = fsdp.CPUOffloadPolicy() if checks.flag("cpu_offload", offload) else fsdp.OffloadPolicy()
        for name in _SWITCHES[1:]:
            setattr(self, name, checks.flag(name, getattr(self, name)))
        checks.unsupported(activation_checkpointing_offload=self.activation_checkpointing_offload)
        if self.backward_prefetch is not None:
            prefetch = _named("backward_prefetch", self.backward_prefetch, "BACKWARD_PRE BACKWARD_POST NO_PREFETCH")
            checks.unsupported(**{"backward_prefetch='BACKWARD_POST'": prefetch == "BACKWARD_POST"})
        if not (self.auto_wrap_policy is None or callable(self.auto_wrap_policy)):
            self.auto_wrap_policy = checks.choice("auto_wrap_policy", self.auto_wrap_policy, WRAP_POLICIES)
        if isinstance(names := self.transformer_cls_names_to_wrap, str):
            self.transformer_cls_names_to_wrap = [name.strip() for name in names.split(",") if name.strip()]
        if self.mixed_precision_policy is not None:
            self.set_mixed_precision(self.mixed_precision_policy, override=True)
        self._set_strategy()
        self.set_state_dict_type()
        if self.cpu_ram_efficient_loading:  # transformers looks here.
            environment.update({"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"})

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        """Choose between checkpoints of shards, and full ones, which the main process gathers in host memory."""
        from torch.distributed import fsdp

        given = state_dict_type or self.state_dict_type or "SHARDED_STATE_DICT"
        name = _named("state_dict_type", given, "FULL_STATE_DICT LOCAL_STATE_DICT SHARDED_STATE_DICT")
        checks.unsupported(**{"state_dict_type='LOCAL_STATE_DICT'": name == "LOCAL_STATE_DICT"})
        self.state_dict_type = fsdp.StateDictType[name]
        configs: list[Any] = [fsdp.ShardedStateDictConfig(True), fsdp.ShardedOptimStateDictConfig(True)]
        if name == "FULL_STATE_DICT":
            configs = [fsdp.FullStateDictConfig(True, True), fsdp.FullOptimStateDictConfig(True, True)]
        for field, config in zip(("state_dict_config", "optim_state_dict_config"), configs, strict=True):
            if not getattr(getattr(self, field), "rank0_only", True):
                checks.unsupported(**{f"{field} with rank0_only=False": True})
            setattr(self, field, config)

    def set_mixed_precision(self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False) -> None:
        """Choose the type in which weights are gathered and used. A name or a type has gradients summed in fp32."""
        from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

        policy = mixed_precision
        if isinstance(policy, str):
            policy = _DTYPES[checks.choice("mixed_precision_policy", policy, _DTYPES)]
        if isinstance(policy, torch.dtype):
            policy = MixedPrecisionPolicy(policy, torch.float32)
        if isinstance(policy, dict):
            if unknown := set(policy) - {"param_dtype", "reduce_dtype", "output_dtype", "buffer_dtype"}:
                raise ConfigurationError(
                    f"mixed_precision_policy has {sorted(unknown)}. Use param_dtype, reduce_dtype."
                )
            buffer_autocast |= policy.get("buffer_dtype") not in (None, torch.float32)
            policy = MixedPrecisionPolicy(**{name: it for name, it in policy.items() if name != "buffer_dtype"})
        if isinstance(policy, MixedPrecision):
            checks.unsupported(keep_low_precision_grads=policy.keep_low_precision_grads)
            buffer_autocast |= policy.buffer_dtype not in (None, torch.float32)
            policy = MixedPrecisionPolicy(policy.param_dtype, policy.reduce_dtype)
        checks.unsupported(buffer_dtype=buffer_autocast)
        if override or self.mixed_precision_policy is None:
            self.mixed_precision_policy = checks.instance("mixed_precision_policy", policy, MixedPrecisionPolicy)

    def set_auto_wrap_policy(self, model: Module) -> None:
        """Replace a policy's name with torch's function for this model."""
        self.auto_wrap_policy = self._policy_for(model)

    def _policy_for(self, model: Module) -> Callable[..., bool] | None:
        from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

        policy, names = self.auto_wrap_policy, self.transformer_cls_names_to_wrap
        if policy in ("SIZE_BASED_WRAP", size_based_auto_wrap_policy) or (
            policy is None and self.min_num_params and not names
        ):
            return functools.partial(size_based_auto_wrap_policy, min_num_params=self.min_num_params or 10**8)
        if policy not in (None, "TRANSFORMER_BASED_WRAP", transformer_auto_wrap_policy):
            return None if policy == "NO_WRAP" else policy
        present = {type(it) for it in model.modules()}
        if missing := [it for it in names or () if it not in {kind.__name__ for kind in present}]:
            raise ConfigurationError(
                f"transformer_cls_names_to_wrap has {', '.join(map(str, missing))}, but the model has no such module. "
                f"Use any of: {', '.join(sorted({kind.__name__ for kind in present}))}."
            )
        names = names or {name for it in model.modules() for name in getattr(it, "_no_split_modules", None) or ()}
        if classes := {kind for kind in present if kind.__name__ in names}:
            return functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=classes)
        if policy is not None:
            warn(
                f"{type(model).__name__} names no layers in _no_split_modules, so all of it is gathered at once. Set "
                "transformer_cls_names_to_wrap.",
                ConfigurationWarning,
            )
        return None

    def _ignored_in(self, model: Module) -> list[Module]:
        if not isinstance(pattern := self.ignored_modules, str):
            return list(pattern or ())
        if found := [module for name, module in model.named_modules() if re.fullmatch(pattern, name)]:
            return found
        raise ConfigurationError(f"ignored_modules={pattern!r} matches the whole name of no module. Correct it.")

    def _set_strategy(self) -> None:
        from torch.distributed.fsdp import ShardingStrategy

        def strategy(name: str, value: Any) -> str:
            text = str(value).lower()
            if name == "reshard_after_forward" and text in ("true", "1", "yes", "false", "0", "no"):
                return SHARDING_STRATEGIES[text in ("false", "0", "no")]
            numbered = dict(enumerate(SHARDING_STRATEGIES, 1)).get(int(text)) if text.isdecimal() else None
            return numbered or _named(name, value, " ".join(SHARDING_STRATEGIES))

        given = {name: getattr(self, name) for name in _TEXTS[:2]}
        named = [strategy(name, value) for name, value in given.items() if value is not None] or ["FULL_SHARD"]
        # The launchers of Accelerate write both, and the one that was not chosen is the default.
        chosen = next((it for it in named if it != "FULL_SHARD"), "FULL_SHARD")
        self.sharding_strategy = ShardingStrategy["_" * chosen.endswith("ZERO2") + chosen]
        self.reshard_after_forward = not {"SHARD_GRAD_OP", "HYBRID_SHARD_ZERO2"} & set(named)


def _named(setting: str, value: Any, valid: str) -> str:
    """torch's enumerations go by their members' names."""
    return checks.choice(setting, value.name.lstrip("_") if hasattr(value, "name") else value, valid.split())
