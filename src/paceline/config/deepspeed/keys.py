"""The keys of a config of DeepSpeed 0.20. Each is translated, has no effect on the result, or is refused.

DeepSpeed passes over a key that it does not know, so there a mistyped one silently does nothing. Here it is an error.
"""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paceline.config.deepspeed import files, values
from paceline.config.deepspeed.values import AUTO, Refusal, number, numbers, switch, whole
from paceline.core.errors import ConfigurationError, UnsupportedError

Rules = dict[str, Any]
"""For each key: its `Reader`, its `Refusal`, the rules of its section, or None if it has no effect on the result."""

Values = dict[str, Any]
"""The values that are translated, in their one spelling or `AUTO`, by paths such as `zero_optimization.stage`."""


def _no_effect(names: str) -> Rules:
    return dict.fromkeys(names.split())


def _refused(feature: str, names: str, remedy: str = "Leave it out.") -> Rules:
    return dict.fromkeys(names.split(), Refusal(feature, remedy))


_OFFLOAD: Rules = {
    "device": values.one_of("none", "cpu", "nvme"),
    **_no_effect(
        "nvme_path buffer_count buffer_size max_in_cpu pin_memory pipeline pipeline_read pipeline_write fast_init "
        "ratio super_offload cpuadam_cores_perc"
    ),
}
_ZERO: Rules = {
    "stage": whole(0, 3),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    "leaf_module": dict.fromkeys(("classes", "names", "name_suffixes"), values.names),
    **dict.fromkeys(("cpu_offload", "cpu_offload_param", "cpu_offload_params"), switch),
    **_no_effect(
        "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
        "allgather_bucket_size overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step sub_group_size "
        "load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 "
        "round_robin_gradients parameter_alignment zero_hpz_partition_size mics_shard_size "
        "mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint override_module_apply "
        "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory"
    ),
    **{
        f"{prefix}{name}": None
        for prefix in ("stage3_", "")
        for name in _no_effect(
            "prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters "
            "max_reuse_distance gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
            "module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"
        )
    },
    **_refused(
        "the quantized communication of ZeRO++",
        "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param",
    ),
    **dict.fromkeys(
        ("zenflow", "reflow"), Refusal("updates that run beside the training", is_harmless=lambda value: value is False)
    ),
}
_FP16: Rules = {
    "enabled": switch,
    "loss_scale": number,
    "initial_scale_power": whole(0, 126),
    "loss_scale_window": whole(1),
    "hysteresis": whole(1),
    "consecutive_hysteresis": switch,
    "min_loss_scale": number,
    "auto_cast": None,
    **_refused("master weights in fp16", "fp16_master_weights_and_grads"),
}
_BF16: Rules = {
    "enabled": switch,
    "check_grad_overflow": switch,
    # People copy the keys of the loss scale to here, where DeepSpeed has no use for them.
    **_no_effect(
        "immediate_grad_update auto_cast loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"
    ),
    **_refused("master weights or optimizer states in bf16", "bf16_master_weights_and_grads bf16_optimizer_states"),
}
_TOP: Rules = {
    "train_batch_size": whole(1),
    "train_micro_batch_size_per_gpu": whole(1),
    "gradient_accumulation_steps": whole(1),
    "gradient_clipping": number,
    "zero_optimization": _ZERO,
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "torch_autocast": {
        "enabled": switch,
        "dtype": values.one_of("bfloat16", "bf16", "torch.bfloat16", "float16", "fp16", "half", "torch.float16"),
        "lower_precision_safe_modules": None,
    },
    "data_types": {
        **_no_effect("grad_accum_dtype"),
        **_refused("types of its own for weights or buffers", "param_dtype buffer_dtype keep_in_fp32_modules"),
    },
    "checkpoint": {
        **_no_effect("tag_validation use_node_local_storage parallel_write writer universal_skip_expert_fp32"),
        **_refused("DeepSpeed's own checkpoints", "load_universal", "Export their weights with zero_to_fp32.py."),
    },
    "tensor_parallel": {
        "autotp_size": Refusal("DeepSpeed's tensor parallelism", "Use FSDP with tp_size.", values.is_one),
        **_no_effect("tp_overlap_comm tp_grain_size"),
    },
    "sequence_parallel_size": Refusal("DeepSpeed's sequence parallelism", is_harmless=values.is_one),
    "gradient_allreduce_op": Refusal("a sum of the gradients", "Use mean.", lambda value: value == "mean"),
    **_no_effect(
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler "
        "comms_logger tensorboard wandb csv_monitor comet aio compile graph_harvesting disable_allgather "
        "disable_python_gc sparse_gradients prescale_gradients gradient_predivide_factor fp32_allreduce "
        "communication_data_type seq_parallel_communication_data_type activation_checkpointing dataloader_drop_last "
        "managed_gradient_accumulation zero_allow_untested_optimizer zero_force_ds_cpu_optimizer data_parallel_size "
        "use_data_before_expert_parallelism"
    ),
    **_refused("Apex's mixed precision", "amp", "Use bf16 or fp16."),
    **_refused("pipeline or expert parallelism", "pipeline moe expert_parallel"),
    **_refused("compression", "compression_training quantize_training weight_quantization eigenvalue"),
    **_refused("a change to the data", "data_efficiency curriculum_learning"),
    **_refused("a change to the model", "progressive_layer_drop sparse_attention hybrid_engine"),
    **_refused("a batch size of DeepSpeed's choice", "elasticity autotuning", "Use global_batch_size."),
    **_refused("DeepSpeed's own checkpoints", "nebula datastates"),
}

_ADAM: Rules = {
    **dict.fromkeys(("lr", "eps", "weight_decay"), number),
    "betas": values.pair,
    **dict.fromkeys(("adam_w_mode", "torch_adam", "amsgrad"), switch),
    **_no_effect("foreach fused set_grad_none"),
    "bias_correction": Refusal("Adam without bias correction", is_harmless=lambda value: not values.is_off(value)),
    "fp32_optimizer_states": Refusal("optimizer states in 16 bits", is_harmless=lambda value: not values.is_off(value)),
}
_TORCHS_OPTIMIZER: Rules = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "dampening", "alpha", "rho", "lr_decay"), number),
    **dict.fromkeys(("initial_accumulator_value", "momentum_decay", "lambd", "t0"), number),
    "betas": values.pair,
    **dict.fromkeys(("nesterov", "centered", "maximize", "decoupled_weight_decay"), switch),
    **_no_effect("foreach fused"),
}
OPTIMIZERS: dict[str, Rules] = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    **dict.fromkeys(("SGD", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop"), _TORCHS_OPTIMIZER),
}
"""The `params` of each `type`. All of these treat each element by itself, so no way of cutting weights changes them."""

_WARMUP: Rules = {"warmup_num_steps": whole(0), "warmup_type": values.one_of("log", "linear")}
_RATES: Rules = {"warmup_min_lr": numbers, "warmup_max_lr": numbers}
_DEEPSPEEDS_SCHEDULERS: dict[str, Rules] = {
    "WarmupLR": _WARMUP | _RATES,
    "WarmupDecayLR": _WARMUP | _RATES | {"total_num_steps": whole(0)},
    "WarmupCosineLR": _WARMUP | {"total_num_steps": whole(0), "warmup_min_ratio": number, "cos_min_ratio": number},
    "LRRangeTest": {
        "lr_range_test_min_lr": numbers,
        "lr_range_test_step_size": whole(1),
        "lr_range_test_step_rate": number,
        "lr_range_test_staircase": switch,
    },
    "OneCycle": {
        **dict.fromkeys(("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom"), numbers),
        **dict.fromkeys(("decay_lr_rate", "decay_mom_rate"), number),
        **dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size"), whole(0)),
        "cycle_first_step_size": whole(1),
        "cycle_second_step_size": whole(1),
        "cycle_momentum": switch,
    },
}
_FROM_THE_START = Refusal("a schedule that begins in its middle", is_harmless=lambda value: value == -1)
_TORCHS_SCHEDULERS = {
    "StepLR": "step_size gamma",
    "MultiStepLR": "milestones gamma",
    "ConstantLR": "factor total_iters",
    "LinearLR": "start_factor end_factor total_iters",
    "ExponentialLR": "gamma",
    "PolynomialLR": "total_iters power",
    "CosineAnnealingLR": "T_max eta_min",
    "CosineAnnealingWarmRestarts": "T_0 T_mult eta_min",
}
SCHEDULERS: dict[str, Rules] = {
    **{kind: rules | {"last_batch_iteration": _FROM_THE_START} for kind, rules in _DEEPSPEEDS_SCHEDULERS.items()},
    **{kind: dict.fromkeys(names.split(), values.as_it_is) for kind, names in _TORCHS_SCHEDULERS.items()},
}
"""The `params` of each `type`."""

_TYPED = {"optimizer": OPTIMIZERS, "scheduler": SCHEDULERS}
_OTHER_TYPES = ("lamb", "onebitadam", "onebitlamb", "zerooneadam", "lion", "muon", "muadam", "muadamw", "musgd")


def checked(config: Mapping[str, Any], name: str) -> Values:
    """What is to be translated of a config. `name` is what messages call it."""
    rules = _TOP | {section: _typed_rules(config.get(section), section, name) for section in _TYPED}
    found = dict(_entries(config, rules, "", name))
    for part in ("offload_optimizer", "offload_param"):
        if found.get(path := f"zero_optimization.{part}.device") == "nvme":
            raise UnsupportedError(f"{name}: {path} asks for NVMe, which Paceline does not implement. Use cpu.")
    if config.get("gradient_clipping", 0) is None:
        raise ConfigurationError(f"{name}: gradient_clipping is null. Use 0 for no clipping, or a norm such as 1.0.")
    if config.get("bf16") is None:  # The section may have its older name.
        found |= {f"bf16.{key}": value for key, value in section(found, "bfloat16").items()}
    return {path: value for path, value in found.items() if not path.startswith("bfloat16.")}


def section(found: Values, path: str) -> Values:
    """The values below a path, by their own keys."""
    return {key.removeprefix(f"{path}."): value for key, value in found.items() if key.startswith(f"{path}.")}


def _typed_rules(given: Any, path: str, name: str) -> Rules:
    """The rules of `optimizer` or `scheduler`, which follow from its `type`."""
    if not isinstance(given, Mapping) or not given:
        return {}
    kinds = {kind.lower(): kind for kind in _TYPED[path]}
    valid = f"Use one of: {', '.join(kinds.values())}."
    if "type" not in given:
        raise ConfigurationError(f'{name}: {path} has no "type". {valid}')
    typed = str(given["type"]).strip()
    if typed.lower() in _OTHER_TYPES:
        raise UnsupportedError(
            f"{name}: {path}.type asks for {typed}, which Paceline does not implement. {valid} Or leave the section "
            f"out, and make the {path} in the script."
        )
    if (kind := kinds.get(typed.lower())) is None:
        raise ConfigurationError(f"{name}: {path}.type is {typed}. {valid}{_nearest(typed, kinds.values())}")
    return {"type": lambda _: kind, "params": _TYPED[path][kind], "legacy_fusion": None}


def _entries(given: Any, rules: Rules, prefix: str, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(given, Mapping):
        raise ConfigurationError(f"{name}: {prefix[:-1]} is {_shown(given)}. It must be a section in braces.")
    for key, value in given.items():
        path = f"{prefix}{key}"
        if key not in rules and not files.is_comment(str(key)):
            raise ConfigurationError(f"{name}: {_explain_unknown(str(key), prefix, rules)}")
        rule = rules.get(key)
        if rule is None or value is None:
            continue
        if isinstance(rule, dict):
            yield from _entries(value, rule, f"{path}.", name)
        elif not isinstance(rule, Refusal):
            yield path, _read(rule, value, path, name)
        elif not rule.is_harmless(value):
            raise UnsupportedError(
                f"{name}: {path} asks for {rule.feature}, which Paceline does not implement. {rule.remedy}"
            )


def _read(reader: values.Reader, value: Any, path: str, name: str) -> Any:
    try:
        return AUTO if values.is_auto(value) else reader(value)
    except values.InvalidValue as error:
        raise ConfigurationError(f"{name}: {path} is {_shown(value)}, which is not valid. {error}") from None


def _explain_unknown(key: str, prefix: str, rules: Rules) -> str:
    hint = _nearest(key, rules, 0.8)
    homes = [home for home, keys in _sections(_TOP, "") if key in keys]
    if homes and not hint:
        return f"{prefix}{key} belongs {f'inside {homes[0]}' if homes[0] else 'at the top level'}."
    return f"{prefix}{key} is not a known key.{hint or _nearest(key, rules, 0.5) or ' Leave it out.'}"


def _sections(rules: Rules, path: str) -> Iterator[tuple[str, list[str]]]:
    yield path, [*rules, *(() if path else _TYPED)]
    for key, rule in rules.items():
        if isinstance(rule, dict):
            yield from _sections(rule, f"{path}.{key}".lstrip("."))


def _nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str:
    spellings = {spelling.lower(): spelling for spelling in valid}
    matches = difflib.get_close_matches(word.strip().lower(), spellings, 1, cutoff)
    return f" Did you mean {spellings[matches[0]]}?" if matches else ""


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr, ensure_ascii=False)
