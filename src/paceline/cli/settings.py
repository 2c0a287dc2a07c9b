"""Every setting of a launch, once: its flag, its key in a config file, and its variable in the ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.cli import parsers
from paceline.cli.arguments import at_least
from paceline.cli.parsers import boolean, one_of
from paceline.config import choices, environment

Given = dict[str, Any]
"""The settings that the user gave, by the names of their flags."""


class Setting(NamedTuple):
    """One option of `paceline launch`."""

    name: str
    """The flag without its dashes, which is also the key."""
    parse: Callable[[str], Any] | None
    """None for a flag that takes no value."""
    help: str = ""
    variable: str | None = None
    """The environment variable in which the ranks get the value, if they do."""
    metavar: str | None = None


def _fsdp(name: str, parse: Callable[[str], Any], help: str, metavar: str = "BOOL", variable: str = "") -> Setting:
    return Setting(f"fsdp_{name}", parse, help, variable or f"FSDP_{name.upper()}", metavar)


def _mesh(name: str, parse: Callable[[str], Any], help: str = "", metavar: str = "N") -> Setting:
    return Setting(f"parallelism_config_{name}", parse, help, f"PARALLELISM_CONFIG_{name.upper()}", metavar)


def _zero(name: str, parse: Callable[[str], Any], help: str, metavar: str) -> Setting:
    return Setting(name, parse, help, environment.DEEPSPEED_FIELDS[name], metavar)


_DEEPSPEED = "DeepSpeed's configs, which are translated to FSDP2"
_OFFLOAD_DEVICES = one_of("none", "cpu", "nvme")  # nvme is read so that it can be refused by name.
_UNLESS = "unless the script sets it"
_POLICIES = one_of(*choices.WRAP_POLICIES)
_STATE_DICTS = one_of(*choices.STATE_DICT_TYPES)
_PRECISIONS = one_of(*choices.PRECISIONS)
_MODES = one_of(*choices.COMPILE_MODES)

GROUPS = {
    "processes": (
        Setting("num_processes", at_least(1), "on all machines together (default: one for each GPU, or 1)", None, "N"),
        Setting("cpu", None, "use no GPU"),
        Setting("multi_gpu", None, "fail if there is no GPU"),
        Setting("gpu_ids", parsers.devices, "which of this machine's GPUs to use", None, "0,1,..."),
        Setting("num_cpu_threads_per_process", at_least(1), "default: 1, with several", "OMP_NUM_THREADS", "N"),
        Setting("enable_cpu_affinity", None),
    ),
    "training": (
        Setting(
            "mixed_precision", _PRECISIONS, f"no, fp16, bf16 or fp8, {_UNLESS}", environment.MIXED_PRECISION, "TYPE"
        ),
        Setting("fp8_backend", one_of("AO", "TE", "MSAMP", "NO")),  # TE and MSAMP are read to be refused by name.
        Setting("fp8_pad_inner_dim", boolean, "", environment.FP8_PAD_INNER_DIM),
        Setting("fp8_enable_fsdp_float8_all_gather", boolean),
        Setting("gradient_accumulation_steps", at_least(1), _UNLESS, environment.ACCUMULATION_STEPS, "N"),
        Setting(
            "global_batch_size", at_least(1), f"samples in an update, {_UNLESS}", environment.GLOBAL_BATCH_SIZE, "G"
        ),
        Setting("reproducible", None, "the same bits on any number of processes", environment.REPRODUCIBLE),
        Setting("checkpoint_url", str, "a bucket for Trainer's checkpoints", environment.CHECKPOINT_URL, "URL"),
        Setting("stock_trainer", None, "leave transformers' Trainer as it is", environment.STOCK_TRAINER),
        Setting("dynamo_backend", parsers.backend, f"compile models, {_UNLESS}", environment.DYNAMO_BACKEND, "NAME"),
        Setting("dynamo_mode", _MODES, "torch.compile's mode", environment.DYNAMO_MODE, "MODE"),
        Setting("dynamo_use_fullgraph", None, "torch.compile's fullgraph", environment.DYNAMO_FULLGRAPH),
        Setting("dynamo_use_dynamic", None, "torch.compile's dynamic", environment.DYNAMO_DYNAMIC),
        Setting("dynamo_use_regional_compilation", None, "compile only repeated blocks", environment.DYNAMO_REGIONAL),
    ),
    "several machines": (
        Setting("num_machines", parsers.machines, "a number, or a range to go on with fewer", None, "N[:M]"),
        Setting("machine_rank", at_least(0), "this machine's number, from 0", None, "N"),
        Setting("main_process_ip", str.strip, "of machine 0", None, "ADDRESS"),
        Setting("main_process_port", at_least(0, 65535), "default: 29500, or a free one on one machine", None, "PORT"),
        Setting("rdzv_backend", one_of(*choices.RENDEZVOUS_BACKENDS), "static or c10d", None, "NAME"),
        Setting("rdzv_endpoint", str.strip, "where to meet: HOST:PORT, or a file that all see", None, "PLACE"),
        Setting("rdzv_id", str.strip, "tells jobs apart that meet in one place", None, "NAME"),
        Setting("rdzv_conf", parsers.rendezvous_settings, "torch's rendezvous settings", None, "KEY=VALUE,..."),
        Setting("local_addr", str.strip, "where the other machines reach this one", None, "ADDRESS"),
        Setting("mpirun_hostfile", str, "start the processes through mpirun, on this file's hosts", None, "FILE"),
        Setting("mpirun_ccl", str),
        Setting("same_network", None),
    ),
    "failures and signals": (
        Setting("max_restarts", at_least(0), "how often to start again after a failure (default: 0)", None, "N"),
        Setting("save_on_failure", None, "when a process fails, save the last update", environment.SAVE_ON_FAILURE),
        Setting("no_standby", None, "start each restart's processes cold, and keep no interpreter ready"),
        Setting("standby_imports", parsers.names, "modules for the standby to import besides torch", None, "A,B"),
        Setting(
            "failure_grace",
            at_least(0),
            "how long a process may take to end once another has failed (default: 5)",
            environment.FAILURE_GRACE,
            "SECONDS",
        ),
        Setting("grace_period", at_least(0), "from SIGTERM or Ctrl-C to SIGKILL (default: 300)", None, "SECONDS"),
        Setting(
            "hang_report",
            at_least(0),
            "show where each process is when one has waited this long (default: 120; 0 for never)",
            environment.HANG_REPORT,
            "SECONDS",
        ),
        Setting(
            "hang_limit",
            at_least(0),
            "count the job as failed when it has stood still this long (default: 0, for never)",
            environment.HANG_LIMIT,
            "SECONDS",
        ),
        Setting("debug", None, "stop at the first collective call that the processes do not share"),
        Setting("monitor_interval", parsers.seconds, "how often the agent looks at the job", None, "SECONDS"),
    ),
    "output": (
        Setting("tee", parsers.tee, "also write stdout (1), stderr (2) or both (3) to files", None, "N"),
        Setting("log_dir", str, "where --tee writes", None, "DIR"),
        Setting("role", str.strip, "the name before each line under --tee", None, "NAME"),
        Setting("quiet", None, "leave out the launcher's notes"),
    ),
    "sharding": (
        Setting("use_fsdp", None, "shard the model; any --fsdp_ option implies it"),
        _fsdp("version", at_least(1, 2), "the version that the other options are meant for", "1|2"),
        _fsdp("auto_wrap_policy", _POLICIES, "TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP or NO_WRAP", "POLICY"),
        _fsdp("transformer_layer_cls_to_wrap", parsers.names, "class names", "A,B", "FSDP_TRANSFORMER_CLS_TO_WRAP"),
        _fsdp("min_num_params", parsers.count, "the size from which SIZE_BASED_WRAP wraps", "N"),
        _fsdp("reshard_after_forward", parsers.resharding, "free the whole parameters until the backward pass"),
        _fsdp("offload_params", boolean, "keep the shards on the CPU"),
        _fsdp("activation_checkpointing", boolean, "compute activations again in the backward pass"),
        _fsdp("cpu_ram_efficient_loading", boolean, "only process 0 loads the weights"),
        _fsdp("state_dict_type", _STATE_DICTS, "FULL_STATE_DICT or SHARDED_STATE_DICT", "TYPE"),
        _fsdp("ignored_modules", str.strip, "modules that stay whole", "REGEX"),
        _fsdp("activation_checkpointing_offload", boolean, ""),
        _fsdp("sharding_strategy", parsers.sharding, ""),
        _fsdp("backward_prefetch", one_of(*choices.BACKWARD_PREFETCHES), ""),
        _fsdp("forward_prefetch", boolean, ""),
        _fsdp("use_orig_params", boolean, ""),
        _fsdp("sync_module_states", boolean, ""),
    ),
    _DEEPSPEED: (
        Setting("use_deepspeed", None, "a stage, an offload or a file implies it", environment.USE_DEEPSPEED),
        Setting("deepspeed_config_file", parsers.optional, "its JSON file", environment.DEEPSPEED_CONFIG_FILE, "FILE"),
        _zero("zero_stage", at_least(0, 3), "default: 2", "0..3"),
        _zero("offload_optimizer_device", _OFFLOAD_DEVICES, "none or cpu", "DEVICE"),
        _zero("offload_param_device", _OFFLOAD_DEVICES, "none or cpu, at stage 3", "DEVICE"),
        _zero("gradient_clipping", parsers.norm, "the largest norm, or 0 for no limit (default: 1.0)", "NORM"),
        Setting("offload_optimizer_nvme_path", parsers.optional),
        Setting("offload_param_nvme_path", parsers.optional),
        Setting("zero3_init_flag", boolean),
        Setting("zero3_save_16bit_model", boolean),
        Setting("deepspeed_moe_layer_cls_names", parsers.names, "", environment.DEEPSPEED_MOE_CLASSES),
        Setting("deepspeed_multinode_launcher", one_of(*choices.DEEPSPEED_LAUNCHERS)),
        Setting("deepspeed_hostfile", parsers.optional),
        Setting("deepspeed_exclusion_filter", parsers.optional),
        Setting("deepspeed_inclusion_filter", parsers.optional),
    ),
    "parallelism": (
        Setting("use_parallelism_config", None, "any --parallelism_config_ option implies it"),
        _mesh("dp_replicate_size", at_least(1), "how many copies of the model"),
        _mesh("dp_shard_size", at_least(1), "how many shards of each copy"),
        _mesh("tp_size", at_least(1), "how many processes share each tensor"),
        _mesh("cp_size", at_least(1)),
        _mesh("cp_backend", str.lower),
        _mesh("cp_comm_strategy", str.lower),
        _mesh("sp_size", at_least(1)),
        _mesh("sp_backend", str.lower),
        _mesh("sp_seq_length", at_least(0)),
        _mesh("sp_seq_length_is_variable", boolean),
        _mesh("sp_attn_implementation", str.strip),
    ),
}
"""Those without help are there for Accelerate's sake, and `--help` leaves them out."""

SETTINGS = {setting.name: setting for group in GROUPS.values() for setting in group}
DEEPSPEED_OPTIONS = tuple(setting.name for setting in GROUPS[_DEEPSPEED] if setting.name != "use_deepspeed")
"""In a config file these go under `deepspeed_config`."""

_REFUSED = {
    "Megatron-LM": ("megatron_lm",),
    "TPU training": ("tpu", "no_tpu", "xla", "vm$", "env$", "main_training_function", "downcast_bf16"),
    "SageMaker": ("amazon_sagemaker", "aws_"),
    "FP8 by Transformer Engine or MS-AMP": ("fp8",),
}
"""How the names begin. A `$` stands for the end of one."""

_INSTEAD = {
    "Megatron-LM": "To shard a model, use FSDP or tensor parallelism.",
    "FP8 by Transformer Engine or MS-AMP": "Use --fp8_backend ao, which is torchao.",
    "SageMaker": "Submit the job with SageMaker's own SDK. Inside its container, Paceline reads the SM_ variables.",
}


def refusal(name: str, given: str | None = None) -> str | None:
    """Why a flag, key or value of Accelerate's cannot be used, if it is one of those."""
    plain = name.lower().replace("-", "_").lstrip("_").removeprefix("use_")
    for feature, beginnings in _REFUSED.items():
        if f"{plain}$".startswith(beginnings):
            remedy = _INSTEAD.get(feature, "Leave it out.")
            return f"{given or name} asks for {feature}, which Paceline does not implement. {remedy}"
    return None
