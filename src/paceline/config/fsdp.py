"""The settings of sharded training. They have Accelerate's names, and FSDP1's are mapped onto FSDP2."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from paceline.config import environment
from paceline.config.choices import BACKWARD_PREFETCHES, SHARDING_STRATEGIES, STATE_DICT_TYPES, WRAP_POLICIES
from paceline.core import checks
from paceline.core.errors import ConfigurationError, ConfigurationWarning, warn
from paceline.core.pickling import pickled_with_added

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_DEFAULT_MIN_NUM_PARAMS = 10**8

_STRATEGY_FIELDS = ("sharding_strategy", "reshard_after_forward")
"""Two names for one choice."""
_TEXT_FIELDS = (
    "backward_prefetch",
    "auto_wrap_policy",
    "ignored_modules",
    "state_dict_type",
    "transformer_cls_names_to_wrap",
)
_BOOLEAN_FIELDS = (
    "use_orig_params",
    "sync_module_states",
    "forward_prefetch",
    "activation_checkpointing",
    "activation_checkpointing_offload",
    "cpu_ram_efficient_loading",
)
_IRREGULAR_VARIABLES = {
    "cpu_offload": "FSDP_OFFLOAD_PARAMS",
    "transformer_cls_names_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
}


@pickled_with_added(
    "fsdp_version",
    "sharding_strategy",
    "reshard_after_forward",
    "backward_prefetch",
    "mixed_precision_policy",
    "auto_wrap_policy",
    "cpu_offload",
    "ignored_modules",
    "state_dict_type",
    "state_dict_config",
    "optim_state_dict_config",
    "limit_all_gathers",
    "use_orig_params",
    "param_init_fn",
    "sync_module_states",
    "forward_prefetch",
    "activation_checkpointing",
    "activation_checkpointing_offload",
    "cpu_ram_efficient_loading",
    "transformer_cls_names_to_wrap",
    "min_num_params",
)
@dataclass
class FullyShardedDataParallelPlugin:
    """How models are sharded with torch's FSDP2. Pass it as the `fsdp_plugin` of an `Accelerator`.

    A field that is left at `None` is read from its `FSDP_*` variable, if it has one. The launcher's `--fsdp_*` options
    and a config file's `fsdp_config` set those. Names may come in any letter case.

    Args:
        fsdp_version: 1 or 2: the version that the other fields were written for. FSDP2 runs in both cases, and the
            field then reads 2.
        sharding_strategy: FSDP1's strategy, as a name, its number from 1 to 5, or torch's `ShardingStrategy`.
            `"FULL_SHARD"`, the default, shards over all ranks. `"HYBRID_SHARD"` shards within each machine, and
            replicates across machines. `"SHARD_GRAD_OP"` and `"HYBRID_SHARD_ZERO2"` are those two with
            `reshard_after_forward=False`. `"NO_SHARD"` is DDP.
        reshard_after_forward: Whether a module's gathered weights are freed after its forward pass, and gathered again
            for the backward pass. True by default. It also takes a strategy. If this or `sharding_strategy` is given,
            neither is read from the environment.
        backward_prefetch: `"BACKWARD_PRE"` and `"NO_PREFETCH"` have no effect, since FSDP2 prefetches by itself.
            `"BACKWARD_POST"` is refused.
        mixed_precision_policy: The types of gathered weights and of summed gradients, in any form that
            `set_mixed_precision` takes. By default, the accelerator's `mixed_precision` and fp32.
        auto_wrap_policy: Which modules are gathered as one unit: `"TRANSFORMER_BASED_WRAP"`, `"SIZE_BASED_WRAP"`,
            `"NO_WRAP"`, or a function `(module, recurse, nonwrapped_numel) -> bool`. By default it goes by size if
            only `min_num_params` is given, and else by class.
        cpu_offload: Keep the shards, and run the optimizer's step, on the CPU. A bool, or torch's `CPUOffload` or
            `OffloadPolicy`.
        ignored_modules: Modules that are not sharded, or a regular expression that matches their entire names. Their
            gradients are still averaged.
        state_dict_type: `"SHARDED_STATE_DICT"`, the default, has each rank save its shards. `"FULL_STATE_DICT"`
            gathers each checkpoint in the main rank's host memory. `"LOCAL_STATE_DICT"` is refused.
        state_dict_config: It is replaced by torch's configuration for `state_dict_type`. One with `rank0_only=False`
            is refused.
        optim_state_dict_config: The same, for optimizers.
        limit_all_gathers: FSDP1's setting. It has no effect.
        use_orig_params: FSDP1's setting. It has no effect.
        param_init_fn: Called on the main rank, to fill the modules whose weights are on the meta device there.
        sync_module_states: It has no effect: all ranks always start from the main rank's weights.
        forward_prefetch: FSDP1's setting. It has no effect.
        activation_checkpointing: Run each unit's forward pass again during the backward pass, to save memory.
        activation_checkpointing_offload: Refused if true.
        cpu_ram_efficient_loading: Tell transformers that only the main rank needs to load weights. This sets
            `FSDP_CPU_RAM_EFFICIENT_LOADING` in the process's environment.
        transformer_cls_names_to_wrap: The names of the units' classes, as a list or as text with commas. By default,
            those in the model's `_no_split_modules`.
        min_num_params: The number of parameters from which a module is a unit, when wrapping by size. 100,000,000 by
            default.

    Raises:
        ConfigurationError: A field, or its variable, has a value that is not valid.
        UnsupportedError: A field asks for something that is refused above.
    """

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
        version = environment.number("FSDP_VERSION", 2) if self.fsdp_version is None else self.fsdp_version
        checks.integer("fsdp_version", version, 1, 2)
        self.fsdp_version = 2
        self._fill_from_environment()
        self.cpu_offload = _offload_policy(self.cpu_offload)
        for name in _BOOLEAN_FIELDS:
            setattr(self, name, checks.flag(name, getattr(self, name)))
        checks.unsupported(activation_checkpointing_offload=self.activation_checkpointing_offload)
        if self.backward_prefetch is not None:
            prefetch = _member_name("backward_prefetch", self.backward_prefetch, BACKWARD_PREFETCHES)
            checks.unsupported(**{"backward_prefetch='BACKWARD_POST'": prefetch == "BACKWARD_POST"})
        self._normalize_wrapping()
        if self.mixed_precision_policy is not None:
            self.set_mixed_precision(self.mixed_precision_policy, override=True)
        self._normalize_strategy()
        self.set_state_dict_type()
        if self.cpu_ram_efficient_loading:  # transformers looks here.
            environment.update({"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"})

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        """Choose between checkpoints of shards, and full ones, which the main rank gathers in host memory.

        This also replaces `state_dict_config` and `optim_state_dict_config`.

        Args:
            state_dict_type: `"SHARDED_STATE_DICT"` or `"FULL_STATE_DICT"`, as a name or as torch's `StateDictType`.
                By default, the plugin's present one.

        Raises:
            ConfigurationError: There is no such type.
            UnsupportedError: It is `"LOCAL_STATE_DICT"`, or one of the two configurations has `rank0_only=False`.
        """
        from torch.distributed import fsdp

        given = state_dict_type or self.state_dict_type or "SHARDED_STATE_DICT"
        name = _member_name("state_dict_type", given, STATE_DICT_TYPES)
        checks.unsupported(**{"state_dict_type='LOCAL_STATE_DICT'": name == "LOCAL_STATE_DICT"})
        for field in ("state_dict_config", "optim_state_dict_config"):
            rank0_only = getattr(getattr(self, field), "rank0_only", True)
            checks.unsupported(**{f"{field} with rank0_only=False": not rank0_only})
        self.state_dict_type = fsdp.StateDictType[name]
        if name == "FULL_STATE_DICT":
            self.state_dict_config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
            self.optim_state_dict_config = fsdp.FullOptimStateDictConfig(offload_to_cpu=True, rank0_only=True)
        else:
            self.state_dict_config = fsdp.ShardedStateDictConfig(offload_to_cpu=True)
            self.optim_state_dict_config = fsdp.ShardedOptimStateDictConfig(offload_to_cpu=True)

    def set_mixed_precision(self, mixed_precision: Any, buffer_autocast: bool = False, override: bool = False) -> None:
        """Choose the type in which weights are gathered and used, for the models that are prepared afterwards.

        Args:
            mixed_precision: `"fp16"`, `"bf16"`, `"fp32"` or a `torch.dtype`, with which gradients are summed in fp32.
                Or torch's `MixedPrecisionPolicy`, a dict of its `param_dtype`, `reduce_dtype` and `output_dtype`, or
                FSDP1's `MixedPrecision`.
            buffer_autocast: Refused if true: buffers keep their type.
            override: Replace a `mixed_precision_policy` that is already set. Otherwise that one stays.

        Raises:
            ConfigurationError: `mixed_precision` is none of these.
            UnsupportedError: It asks for buffers in a type other than fp32, or for `keep_low_precision_grads`.
        """
        from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy

        policy = mixed_precision
        buffer_dtype = None
        if isinstance(policy, str):
            policy = _DTYPES[checks.choice("mixed_precision_policy", policy, _DTYPES)]
        if isinstance(policy, torch.dtype):
            policy = MixedPrecisionPolicy(policy, torch.float32)
        elif isinstance(policy, dict):
            if unknown := set(policy) - {"param_dtype", "reduce_dtype", "output_dtype", "buffer_dtype"}:
                raise ConfigurationError(
                    f"mixed_precision_policy has {sorted(unknown)}. Use param_dtype, reduce_dtype."
                )
            dtypes = dict(policy)
            buffer_dtype = dtypes.pop("buffer_dtype", None)
            policy = MixedPrecisionPolicy(**dtypes)
        elif isinstance(policy, MixedPrecision):
            checks.unsupported(keep_low_precision_grads=policy.keep_low_precision_grads)
            buffer_dtype = policy.buffer_dtype
            policy = MixedPrecisionPolicy(policy.param_dtype, policy.reduce_dtype)
        checks.unsupported(buffer_dtype=buffer_autocast or buffer_dtype not in (None, torch.float32))
        if override or self.mixed_precision_policy is None:
            self.mixed_precision_policy = checks.instance("mixed_precision_policy", policy, MixedPrecisionPolicy)

    def set_auto_wrap_policy(self, model: Module) -> None:
        """Replace `auto_wrap_policy` with torch's function for a model, or with `None` if the model is one unit.

        `prepare` does not need this call.

        Args:
            model: The model in which the classes to wrap are looked up.

        Raises:
            ConfigurationError: `transformer_cls_names_to_wrap` names a class that the model does not hold.
        """
        self.auto_wrap_policy = self._policy_for(model)

    def _policy_for(self, model: Module) -> Callable[..., bool] | None:
        """The function that picks this model's units, or None if all of it is one."""
        from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

        policy = self.auto_wrap_policy
        only_size_is_given = policy is None and self.min_num_params and not self.transformer_cls_names_to_wrap
        if only_size_is_given or policy in ("SIZE_BASED_WRAP", size_based_auto_wrap_policy):
            size = self.min_num_params or _DEFAULT_MIN_NUM_PARAMS
            return functools.partial(size_based_auto_wrap_policy, min_num_params=size)
        if policy not in (None, "TRANSFORMER_BASED_WRAP", transformer_auto_wrap_policy):
            return None if policy == "NO_WRAP" else policy
        if classes := _classes_to_wrap(model, self.transformer_cls_names_to_wrap or ()):
            return functools.partial(transformer_auto_wrap_policy, transformer_layer_cls=classes)
        if policy is not None:
            warn(
                f"{type(model).__name__} names no layers in _no_split_modules, so all of it is gathered at once. Set "
                "transformer_cls_names_to_wrap.",
                ConfigurationWarning,
            )
        return None

    def _ignored_in(self, model: Module) -> list[Module]:
        """The modules that `ignored_modules` means."""
        if not isinstance(pattern := self.ignored_modules, str):
            return list(pattern or ())
        if found := [module for name, module in model.named_modules() if re.fullmatch(pattern, name)]:
            return found
        raise ConfigurationError(f"ignored_modules={pattern!r} matches the whole name of no module. Correct it.")

    def _fill_from_environment(self) -> None:
        def fill(names: Collection[str], read: Callable[[str], object]) -> None:
            for name in names:
                if getattr(self, name) is None:
                    setattr(self, name, read(_IRREGULAR_VARIABLES.get(name, f"FSDP_{name.upper()}")))

        if self.sharding_strategy is None and self.reshard_after_forward is None:
            fill(_STRATEGY_FIELDS, environment.text)
        fill(_TEXT_FIELDS, environment.text)
        fill(("cpu_offload", *_BOOLEAN_FIELDS), environment.switch)
        if self.min_num_params is None:
            self.min_num_params = environment.number("FSDP_MIN_NUM_PARAMS", 0) or None

    def _normalize_wrapping(self) -> None:
        if self.min_num_params is not None:
            checks.integer("min_num_params", self.min_num_params, 0)
        if not (self.auto_wrap_policy is None or callable(self.auto_wrap_policy)):
            self.auto_wrap_policy = checks.choice("auto_wrap_policy", self.auto_wrap_policy, WRAP_POLICIES)
        if isinstance(names := self.transformer_cls_names_to_wrap, str):
            self.transformer_cls_names_to_wrap = [name.strip() for name in names.split(",") if name.strip()]

    def _normalize_strategy(self) -> None:
        """Make `sharding_strategy` torch's member, and `reshard_after_forward` a bool."""
        from torch.distributed.fsdp import ShardingStrategy

        given = {field: getattr(self, field) for field in _STRATEGY_FIELDS}
        named = [_strategy_name(field, value) for field, value in given.items() if value is not None]
        # The launchers of Accelerate write both, and the one that was not chosen is the default.
        chosen = next((name for name in named if name != "FULL_SHARD"), "FULL_SHARD")
        self.sharding_strategy = ShardingStrategy["_HYBRID_SHARD_ZERO2" if chosen == "HYBRID_SHARD_ZERO2" else chosen]
        self.reshard_after_forward = "SHARD_GRAD_OP" not in named and "HYBRID_SHARD_ZERO2" not in named


def _strategy_name(field: str, value: Any) -> str:
    text = str(value)
    if field == "reshard_after_forward" and (reshards := checks.parse_boolean(text)) is not None:
        return "FULL_SHARD" if reshards else "SHARD_GRAD_OP"
    if text.isdecimal() and 1 <= int(text) <= len(SHARDING_STRATEGIES):
        return SHARDING_STRATEGIES[int(text) - 1]
    return _member_name(field, value, SHARDING_STRATEGIES)


def _member_name(field: str, value: Any, valid: Collection[str]) -> str:
    """torch's enumerations go by their members' names."""
    return checks.choice(field, value.name.lstrip("_") if hasattr(value, "name") else value, valid)


def _offload_policy(given: Any) -> Any:
    """FSDP2's policy, from a bool, FSDP1's `CPUOffload`, or such a policy."""
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

    if isinstance(given, OffloadPolicy):
        return given
    offloads = checks.flag("cpu_offload", getattr(given, "offload_params", given))
    return CPUOffloadPolicy() if offloads else OffloadPolicy()


def _classes_to_wrap(model: Module, names: Collection[str]) -> set[type[Module]]:
    """The classes of the model's modules that have these names, or else the names that the model itself lists."""
    classes = {type(module) for module in model.modules()}
    present = {kind.__name__ for kind in classes}
    if missing := [name for name in names if name not in present]:
        raise ConfigurationError(
            f"transformer_cls_names_to_wrap has {', '.join(map(str, missing))}, but the model has no such module. "
            f"Use any of: {', '.join(sorted(present))}."
        )
    if not names:
        names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return {kind for kind in classes if kind.__name__ in names}
