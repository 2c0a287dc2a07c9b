"""From a launch's settings to the job that this machine runs."""

from collections.abc import Sequence

from paceline.cli import parsers
from paceline.cli.settings import SETTINGS, Given
from paceline.config import environment
from paceline.core.errors import ConfigurationError
from paceline.launch import mpirun
from paceline.launch.job import Job

_FIELDS_OF_JOB = (
    "machine_rank",
    "rdzv_backend",
    "rdzv_endpoint",
    "rdzv_id",
    "max_restarts",
    "monitor_interval",
    "grace_period",
    "role",
    "tee",
    "log_dir",
)
"""The settings that a `Job` takes as they are."""


def job(given: Given, command: Sequence[str]) -> Job:
    """This machine's part of the job that runs `command`. Settings that do not fit each other are refused."""
    if given.get("mpirun_hostfile"):
        return _through_mpirun(given, command)
    fewest, most = parsers.machine_range(given.get("num_machines", 1))
    if given.get("machine_rank", 0) >= most:
        raise ConfigurationError(f"--machine_rank {given['machine_rank']} is not valid. Use 0 to {most - 1}.")
    address, port = environment.meeting_point() if most > 1 else (None, None)
    planned = Job(
        command,
        processes=_processes_here(given, most),
        variables=_variables(given),
        fewest_machines=fewest,
        most_machines=most,
        address=given.get("main_process_ip") or address,
        port=given.get("main_process_port") or port,
        local_address=given.get("local_addr"),
        rdzv_conf=parsers.pairs(given.get("rdzv_conf", "")),
        hang_limit=given.get("hang_limit", environment.number(environment.HANG_LIMIT, 0)),
        standby_imports=_standby_imports(given),
        **{name: given[name] for name in _FIELDS_OF_JOB if name in given},
    )
    if most > 1 and not (planned.address or planned.rdzv_endpoint):
        raise ConfigurationError("Several machines need --main_process_ip, the address of machine 0.")
    return planned


def _through_mpirun(given: Given, command: Sequence[str]) -> Job:
    """A job whose one process is mpirun, which starts the ranks on all machines."""
    hostfile = mpirun.Hostfile.read(given["mpirun_hostfile"])
    fewest, most = parsers.machine_range(given.get("num_machines", len(hostfile.hosts)))
    if fewest != most or most > len(hostfile.hosts):
        raise ConfigurationError(
            f"--num_machines is {given['num_machines']}, and {hostfile.path} names {len(hostfile.hosts)} host(s). "
            "Give one number, up to that."
        )
    per_machine = _processes_here(given, most)
    address = given.get("main_process_ip") or (hostfile.hosts[0] if most > 1 else "127.0.0.1")
    port = given.get("main_process_port") or (environment.DEFAULT_PORT if most > 1 else mpirun.free_port())
    variables = _variables(given) | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    if per_machine > 1 and not environment.text("OMP_NUM_THREADS"):
        variables.setdefault("OMP_NUM_THREADS", "1")
    kept = ("max_restarts", "monitor_interval", "grace_period", "role", "tee", "log_dir")
    return Job(
        mpirun.command(hostfile, most, per_machine, variables, command),
        processes=1,
        variables=variables,
        starts_ranks=True,
        **{name: given[name] for name in kept if name in given},
    )


def _standby_imports(given: Given) -> list[str] | None:
    if given.get("no_standby") or not given.get("max_restarts"):
        return None
    return [name for name in given.get("standby_imports", "").split(",") if name]


def _variables(given: Given) -> dict[str, str]:
    """The settings for the ranks. Only what was given is passed on, so a script's own defaults hold."""
    variables = {name: _as_text(value) for key, value in given.items() if (name := SETTINGS[key].variable)}

    def any_begins_with(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in variables)

    switches = {
        environment.USE_CPU: given.get("cpu"),
        environment.DEBUG_MODE: given.get("debug"),
        environment.USE_FSDP: given.get("use_fsdp") or any_begins_with("FSDP_"),
        environment.USE_PARALLELISM_CONFIG: given.get("use_parallelism_config")
        or any_begins_with("PARALLELISM_CONFIG_"),
    }
    variables |= {name: "true" for name, is_on in switches.items() if is_on}
    if given.get("gpu_ids", "all") != "all" and not given.get("cpu"):
        variables["ZE_AFFINITY_MASK" if _device_type() == "xpu" else "CUDA_VISIBLE_DEVICES"] = given["gpu_ids"]
    return variables


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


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
