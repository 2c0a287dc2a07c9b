"""From flags, a config file and the scheduler's variables to the job that this machine runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from paceline.cli import parsers
from paceline.cli.config_file import DEVICE_TYPES, Config
from paceline.cli.settings import SETTINGS, refusal
from paceline.config import environment
from paceline.core.errors import ConfigurationError, UnsupportedError
from paceline.launch.job import Job

Given = dict[str, Any]
"""The settings that the user gave, by the names of their flags."""

_STRATEGY = {"fsdp_sharding_strategy", "fsdp_reshard_after_forward"}
"""Two names for one choice."""
_SAME_NAME = {field.name for field in dataclasses.fields(Job)} & set(SETTINGS) - {"rdzv_conf"}


def merge(flags: Given, config: Config | None, note: Callable[[str], None]) -> Given:
    """Flags override the scheduler's variables, and those override the file."""
    filed = {} if config is None else _from_file(config, flags, note)
    given = filed | _from_scheduler(flags, filed) | flags
    if given.get("mixed_precision") == "fp8":
        raise UnsupportedError(refusal("fp8", "mixed_precision fp8"))
    if given.get("dynamo_use_regional_compilation"):
        raise UnsupportedError(refusal("dynamo_use_regional_compilation"))
    if given.get("enable_cpu_affinity"):
        note("enable_cpu_affinity has no effect: Paceline does not bind processes to cores.")
    return given


def job(given: Given, command: Sequence[str]) -> Job:
    bounds = [int(part) for part in str(given.get("num_machines", 1)).split(":")]
    fewest, most = bounds[0], bounds[-1]
    if given.get("machine_rank", 0) >= most:
        raise ConfigurationError(f"--machine_rank {given['machine_rank']} is not valid. Use 0 to {most - 1}.")
    address, port = environment.meeting_point() if most > 1 else (None, None)
    planned = Job(
        command,
        _processes_here(given, most),
        variables(given),
        fewest,
        most,
        address=given.get("main_process_ip") or address,
        port=given.get("main_process_port") or port,
        local_address=given.get("local_addr"),
        rdzv_conf=parsers.pairs(given.get("rdzv_conf", "")),
        **{name: value for name, value in given.items() if name in _SAME_NAME},
    )
    if most > 1 and not (planned.address or planned.rdzv_endpoint):
        raise ConfigurationError("Several machines need --main_process_ip, the address of machine 0.")
    return planned


def variables(given: Given) -> dict[str, str]:
    found = {name: value for key, value in given.items() if (name := SETTINGS[key].variable)}
    switches = {
        environment.USE_CPU: given.get("cpu"),
        environment.DEBUG_MODE: given.get("debug"),
        "ACCELERATE_USE_FSDP": given.get("use_fsdp") or any(it.startswith("FSDP_") for it in found),
        "ACCELERATE_USE_PARALLELISM_CONFIG": given.get("use_parallelism_config")
        or any(it.startswith("PARALLELISM_CONFIG_") for it in found),
    }
    found |= {name: True for name, wanted in switches.items() if wanted}
    if given.get("gpu_ids", "all") != "all" and not given.get("cpu"):
        found["ZE_AFFINITY_MASK" if _device_type() == "xpu" else "CUDA_VISIBLE_DEVICES"] = given["gpu_ids"]
    return {name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in found.items()}


def _from_file(config: Config, flags: Given, note: Callable[[str], None]) -> Given:
    contents = config.to_dict()
    # As in Accelerate, a flag that names a kind of job replaces the file's kind.
    replaced = flags.get("multi_gpu") or flags.get("use_fsdp")
    kind = None if replaced else contents.get("distributed_type")
    asked = {f"compute_environment: {contents.get('compute_environment')}": contents.get("compute_environment")}
    asked |= {f"distributed_type: {kind}": kind}
    asked |= {it: it for it in ("deepspeed_config", "megatron_lm_config") if contents.get(it) and not replaced}
    asked |= {it: it for it in ["mpirun_hostfile"] if contents.get("mpirun_config", {}).get(it)}
    for shown, name in asked.items():
        if name and (reason := refusal(name, shown)):
            raise UnsupportedError(f"{config.path}: {reason}")
    if any(contents.get("ipex_config", {}).get(it) for it in ("ipex", "ipex_enabled")):
        note(f"{config.path}: ipex_config has no effect: Paceline does not use Intel's extension.")
    if contents.get("fsdp_config") and kind in ("NO", *DEVICE_TYPES):
        raise ConfigurationError(
            f"{config.path} has an fsdp_config, but its distributed_type is {kind}. Make that FSDP, or remove the "
            "section."
        )
    given: Given = {key: value for key, value in contents.items() if key in SETTINGS}
    given |= contents.get("dynamo_config", {})
    if not flags.get("multi_gpu") or flags.get("use_fsdp"):
        given |= contents.get("fsdp_config", {}) | contents.get("parallelism_config", {})
        given |= {f"parallelism_config_{key}": size for key, size in contents.get("tp_config", {}).items()}
        if contents.get("fsdp_config") and kind == "MULTI_CPU":
            note(f"{config.path} has an fsdp_config, so the CPU processes shard the model.")
    if flags.keys() & _STRATEGY:
        given = {key: value for key, value in given.items() if key not in _STRATEGY}
    if old := given.pop("fsdp_backward_prefetch_policy", None):
        given.setdefault("fsdp_backward_prefetch", old)
    if contents.get("fp16"):
        given.setdefault("mixed_precision", "fp16")
    if given.get("num_processes") == -1:
        del given["num_processes"]
    if kind == "NO" and given.get("num_machines", 1) == 1:
        given.setdefault("num_processes", 1)
    cpu = (contents.get("use_cpu") or given.get("cpu") or kind == "MULTI_CPU") and not flags.get("multi_gpu")
    gpus = (kind in DEVICE_TYPES or given.get("multi_gpu")) and not (cpu or flags.get("cpu"))
    return given | {"cpu": cpu, "multi_gpu": gpus, "use_fsdp": kind == "FSDP" or given.get("use_fsdp")}


def _from_scheduler(flags: Given, filed: Given) -> Given:
    """srun or mpirun has started one launcher on each machine."""
    task = environment.task()
    if task is None or flags.get("num_machines") == 1:
        return {}
    size, wanted = task.place.size, (filed | flags).get("num_machines")
    if wanted is None and task.machines not in (None, size):
        raise ConfigurationError(
            f"{task.source} is {size}, on {task.machines} machine(s), and each task would launch a job's processes. "
            "Start one task for each machine (srun --ntasks-per-node=1), or have the tasks run `python SCRIPT`."
        )
    if wanted is None or int(str(wanted).split(":")[-1]) == size:
        return {"num_machines": wanted or size, "machine_rank": task.place.rank}
    if "num_machines" not in flags:
        raise ConfigurationError(
            f"{task.source} is {size}, but the config file has num_machines: {wanted}. Pass --num_machines {size} for "
            "one job on all of them, or --num_machines 1 for separate jobs."
        )
    return {}


def _device_type() -> str | None:
    import torch

    return getattr(torch.accelerator.current_accelerator(), "type", None)


def _processes_here(given: Given, machines: int) -> int:
    import torch

    devices = 0 if given.get("cpu") or not torch.accelerator.is_available() else torch.accelerator.device_count()
    if devices and given.get("gpu_ids", "all") != "all":
        devices = len(given["gpu_ids"].split(","))
    if given.get("multi_gpu") and not devices:
        raise ConfigurationError(
            "--multi_gpu, or the config file's distributed_type, needs GPUs, and this launch has none. Leave it out, "
            "or pass --cpu alone."
        )
    total = given.get("num_processes", max(devices, 1) * machines)
    if total % machines:
        raise ConfigurationError(
            f"--num_processes {total} counts the processes of all machines, so it must be a multiple of "
            f"--num_machines {machines}."
        )
    return int(total // machines)
