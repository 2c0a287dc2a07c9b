"""Merging a launch's settings: flags override the scheduler's variables, and those override the config file."""

from collections.abc import Callable
from typing import Any

from paceline.cli import deepspeed, parsers
from paceline.cli.config_file import Config
from paceline.cli.config_keys import DEVICE_TYPES
from paceline.cli.settings import SETTINGS, Given, refusal
from paceline.config import environment
from paceline.core.errors import ConfigurationError, UnsupportedError

Note = Callable[[str], None]
"""Tells the user something that is no error."""

_STRATEGY = {"fsdp_sharding_strategy", "fsdp_reshard_after_forward"}
"""Two names for one choice."""


def merge(flags: Given, config: Config | None, note: Note) -> Given:
    """The settings that count, of all that were given. What Paceline does not implement is refused."""
    from_file = {} if config is None else _from_file(config, flags, note)
    given = from_file | _from_scheduler(flags, from_file) | flags
    if given.get("mixed_precision") == "fp8" and given.get("fp8_backend") in ("TE", "MSAMP"):
        raise UnsupportedError(refusal("fp8", f"fp8_backend {given['fp8_backend']}"))
    if given.get("enable_cpu_affinity"):
        note("enable_cpu_affinity has no effect: Paceline does not bind processes to cores.")
    return deepspeed.checked(given, flags)


def _from_file(config: Config, flags: Given, note: Note) -> Given:
    """The file's settings under their flags' names, without those that `flags` rule out."""
    contents = config.to_dict()
    for key in _replaced_by(flags):
        contents.pop(key, None)
    _check_back_end(config, contents, note)
    given: Given = {key: value for key, value in contents.items() if key in SETTINGS}
    given |= contents.get("dynamo_config", {}) | contents.get("mpirun_config", {}) | _fp8(contents)
    given |= deepspeed.from_file(contents, config.path)
    if flags.get("use_fsdp") or not flags.get("multi_gpu"):
        given |= _sharding(contents, flags)
        if contents.get("fsdp_config") and contents.get("distributed_type") == "MULTI_CPU":
            note(f"{config.path} has an fsdp_config, so the CPU processes shard the model.")
    if contents.get("fp16"):
        given.setdefault("mixed_precision", "fp16")
    if given.get("num_processes") == -1:
        del given["num_processes"]
    if contents.get("distributed_type") == "NO" and given.get("num_machines", 1) == 1:
        given.setdefault("num_processes", 1)
    return given | _kind_of_job(contents, flags)


def _replaced_by(flags: Given) -> tuple[str, ...]:
    """As in Accelerate, a flag that names a kind of job replaces the file's kind."""
    if flags.get("multi_gpu") or flags.get("use_fsdp"):
        return "distributed_type", "deepspeed_config", "megatron_lm_config"
    return ("distributed_type", "fsdp_config", "megatron_lm_config") if flags.get("use_deepspeed") else ()


def _check_back_end(config: Config, contents: dict[str, Any], note: Note) -> None:
    """Refuse a file that asks for a back end that Paceline lacks, or whose type contradicts its sections."""
    requests = [
        (contents.get(key), f"{key}: {contents.get(key)}") for key in ("compute_environment", "distributed_type")
    ]
    if contents.get("megatron_lm_config"):
        requests.append(("megatron_lm_config", "megatron_lm_config"))
    for name, as_written in requests:
        if name and (reason := refusal(name, as_written)):
            raise UnsupportedError(f"{config.path}: {reason}")
    ipex = contents.get("ipex_config", {})
    if ipex.get("ipex") or ipex.get("ipex_enabled"):
        note(f"{config.path}: ipex_config has no effect: Paceline does not use Intel's extension.")
    kind = contents.get("distributed_type")
    if contents.get("fsdp_config") and kind in ("NO", *DEVICE_TYPES):
        raise ConfigurationError(
            f"{config.path} has an fsdp_config, but its distributed_type is {kind}. Make that FSDP, or remove the "
            "section."
        )


def _fp8(contents: dict[str, Any]) -> Given:
    """The section `fp8_config`, whose keys lack the flags' prefix. Those of the other back ends imply theirs."""
    section = {f"fp8_{key}": value for key, value in contents.get("fp8_config", {}).items()}
    implied = {"fp8_backend": "TE"} if section.keys() - SETTINGS.keys() else {}
    return implied | {key: value for key, value in section.items() if key in SETTINGS}


def _sharding(contents: dict[str, Any], flags: Given) -> Given:
    """The sections on FSDP and on the mesh, with the keys of older files under today's names."""
    given: Given = contents.get("fsdp_config", {}) | contents.get("parallelism_config", {})
    given |= {f"parallelism_config_{key}": size for key, size in contents.get("tp_config", {}).items()}
    if prefetch := given.pop("fsdp_backward_prefetch_policy", None):
        given.setdefault("fsdp_backward_prefetch", prefetch)
    if flags.keys() & _STRATEGY:
        return {key: value for key, value in given.items() if key not in _STRATEGY}
    return given


def _kind_of_job(contents: dict[str, Any], flags: Given) -> Given:
    """The switches that `distributed_type` and `use_cpu` stand for."""
    kind = contents.get("distributed_type")
    wants_cpu = kind == "MULTI_CPU" or contents.get("use_cpu") or contents.get("cpu")
    wants_gpus = kind in DEVICE_TYPES or contents.get("multi_gpu")
    cpu = wants_cpu and not flags.get("multi_gpu")
    return {
        "cpu": cpu,
        "multi_gpu": wants_gpus and not (cpu or flags.get("cpu")),
        "use_fsdp": kind == "FSDP" or contents.get("use_fsdp"),
    }


def _from_scheduler(flags: Given, from_file: Given) -> Given:
    """This machine's place, where a scheduler has started one launcher on each machine."""
    task = environment.task()
    if task is None or flags.get("num_machines") == 1:
        return {}
    size = task.place.size
    wanted = (from_file | flags).get("num_machines")
    if wanted is None and task.machines not in (None, size):
        raise ConfigurationError(
            f"{task.source} is {size}, on {task.machines} machine(s), and each task would launch a job's processes. "
            "Start one task for each machine (srun --ntasks-per-node=1), or have the tasks run `python SCRIPT`."
        )
    _, most_machines = parsers.machine_range(wanted or size)
    if most_machines == size:
        return {"num_machines": wanted or size, "machine_rank": task.place.rank}
    if "num_machines" not in flags:
        raise ConfigurationError(
            f"{task.source} is {size}, but the config file has num_machines: {wanted}. Pass --num_machines {size} for "
            "one job on all of them, or --num_machines 1 for separate jobs."
        )
    return {}
