"""The keys that a config file may hold, and what to tell the author of one that it may not."""

from typing import Any

from paceline.cli.arguments import at_least, nearest
from paceline.cli.parsers import boolean, one_of, steps_or_auto
from paceline.cli.settings import DEEPSPEED_OPTIONS, SETTINGS

Keys = dict[str, Any]
"""For each key: what reads its value, the keys of its section, or None where the value is not looked at."""

DEVICE_TYPES = tuple(f"MULTI_{device}" for device in ("GPU", "XPU", "NPU", "MLU", "SDAA", "MUSA", "HPU", "NEURON"))
"""The values of `distributed_type` that ask for several devices."""

_DISTRIBUTED_TYPES = ("NO", "MULTI_CPU", *DEVICE_TYPES, "FSDP", "TP", "DEEPSPEED", "MEGATRON_LM", "XLA", "TPU")
_PREFIXES = {
    "fsdp_config": "fsdp_",
    "parallelism_config": "parallelism_config_",
    "dynamo_config": "dynamo_",
    "mpirun_config": "mpirun_",
}
"""The sections that hold launch settings, and how the names in each begin."""
_OF_OTHER_BACK_ENDS = (
    "megatron_lm_config",
    "tpu_name",
    "tpu_zone",
    "tpu_use_cluster",
    "tpu_use_sudo",
    "tpu_vm",
    "tpu_env",
    "command_file",
    "commands",
)
_OF_OTHER_FP8_BACK_ENDS = (
    *("amax_compute_algorithm", "amax_compute_algo", "amax_history_length", "amax_history_len", "fp8_format"),
    *("interval", "margin", "override_linear_precision", "use_autocast_during_eval", "opt_level", "optimization_level"),
)


def _processes(text: str) -> int:
    """Accelerate writes -1 for a number that was not chosen."""
    return -1 if text.strip() == "-1" else at_least(1)(text)


def _launch_settings() -> Keys:
    """Each of the launcher's settings, in its section or at the top level."""
    keys: Keys = {section: {} for section in _PREFIXES}
    for name, setting in SETTINGS.items():
        home = next((keys[section] for section, prefix in _PREFIXES.items() if name.startswith(prefix)), keys)
        home[name] = setting.parse or boolean
    keys["deepspeed_config"] = {name: keys.pop(name) for name in DEEPSPEED_OPTIONS}
    keys["deepspeed_config"]["gradient_accumulation_steps"] = steps_or_auto
    keys["fp8_config"] = {name.removeprefix("fp8_"): keys.pop(name) for name in SETTINGS if name.startswith("fp8_")}
    keys["fp8_config"] |= dict.fromkeys(_OF_OTHER_FP8_BACK_ENDS)
    # Older files have these two.
    keys["dynamo_backend"] = SETTINGS["dynamo_backend"].parse
    keys["fsdp_config"]["fsdp_backward_prefetch_policy"] = SETTINGS["fsdp_backward_prefetch"].parse
    return keys


KEYS: Keys = {
    **_launch_settings(),
    "compute_environment": one_of("LOCAL_MACHINE", "AMAZON_SAGEMAKER"),
    "distributed_type": one_of(*_DISTRIBUTED_TYPES),
    "num_processes": _processes,
    "use_cpu": boolean,
    "fp16": boolean,
    "downcast_bf16": boolean,
    "main_training_function": str,
    "tp_config": {"tp_size": at_least(1)},
    "ipex_config": {"ipex": boolean, "ipex_enabled": boolean, "use_xpu": boolean},
    **dict.fromkeys(_OF_OTHER_BACK_ENDS),
}


def explain_unknown(typed: str, key: str, section: str | None) -> str:
    """Where a key belongs that `section` does not have, or else the nearest one that exists.

    `key` is the normal spelling of `typed`. The top level is the section `None`.
    """
    homes = _section_of_each_key()
    valid_here = list(KEYS[section] if section else KEYS)
    # A section's keys repeat its name, which people leave out.
    prefix = _PREFIXES.get(section or "", "")
    prefixed = prefix + key.removeprefix(prefix)
    if key in homes and prefixed not in valid_here:
        where = f"indented under `{homes[key]}:`" if homes[key] else "at the top level, not indented"
        return f"{typed} belongs {where}."
    hint = nearest(prefixed, valid_here, 0.8) or nearest(key, homes, 0.8) or nearest(prefixed, valid_here, 0)
    of_section = f" of {section}" if section else ""
    return f"{typed} is not a known key{of_section}.{hint}"


def _section_of_each_key() -> dict[str, str | None]:
    sections = {section: keys for section, keys in KEYS.items() if isinstance(keys, dict)}
    return {key: section for section, keys in sections.items() for key in keys} | dict.fromkeys(KEYS)
