"""The one place that reads environment variables."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from paceline.core import checks, pickling
from paceline.core.errors import ConfigurationError, UnsupportedError

USE_CPU = "ACCELERATE_USE_CPU"
MIXED_PRECISION = "ACCELERATE_MIXED_PRECISION"
ACCUMULATION_STEPS = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
DYNAMO_BACKEND = "ACCELERATE_DYNAMO_BACKEND"
DYNAMO_MODE = "ACCELERATE_DYNAMO_MODE"
DYNAMO_FULLGRAPH = "ACCELERATE_DYNAMO_USE_FULLGRAPH"
DYNAMO_DYNAMIC = "ACCELERATE_DYNAMO_USE_DYNAMIC"
DYNAMO_REGIONAL = "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"
DEBUG_MODE = "ACCELERATE_DEBUG_MODE"
LOG_LEVEL = "ACCELERATE_LOG_LEVEL"
DEVICE = "ACCELERATE_TORCH_DEVICE"
USE_FSDP = "ACCELERATE_USE_FSDP"
USE_PARALLELISM_CONFIG = "ACCELERATE_USE_PARALLELISM_CONFIG"
USE_DEEPSPEED = "ACCELERATE_USE_DEEPSPEED"
DEEPSPEED_CONFIG_FILE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"
DEEPSPEED_FIELDS = {
    "gradient_accumulation_steps": ACCUMULATION_STEPS,
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
}
DEEPSPEED_MOE_CLASSES = "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"
FP8_BACKEND = "ACCELERATE_FP8_BACKEND"
FP8_PAD_INNER_DIM = "ACCELERATE_FP8_PAD_INNER_DIM"
ERROR_FILE = "PACELINE_ERROR_FILE"
HANG_REPORT = "PACELINE_HANG_REPORT"
VERIFY = "PACELINE_VERIFY"
CHECKPOINT_URL = "PACELINE_CHECKPOINT_URL"
RETRY_SECONDS = "PACELINE_RETRY_SECONDS"
SAVE_WAIT = "PACELINE_SAVE_WAIT"
GLOBAL_BATCH_SIZE = "PACELINE_GLOBAL_BATCH_SIZE"
REPRODUCIBLE = "PACELINE_REPRODUCIBLE"
STOCK_TRAINER = "PACELINE_STOCK_TRAINER"
LAUNCHED_AT = "PACELINE_LAUNCHED_AT"
CHECK_REPLICAS = "PACELINE_CHECK_REPLICAS"
HANG_LIMIT = "PACELINE_HANG_LIMIT"
SAVE_ON_FAILURE = "PACELINE_SAVE_ON_FAILURE"
LAST_FAILURE = "PACELINE_LAST_FAILURE"
ALARM_PIPE = "PACELINE_ALARM_PIPE"
FAILURE_GRACE = "PACELINE_FAILURE_GRACE"

_OTHER_BACK_ENDS = (
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_SAGEMAKER",
)

DEFAULT_PORT = 29500


class _Starter(NamedTuple):
    """The variables in which srun or an mpirun tells a process its place."""

    size: str
    rank: str
    local_rank: str
    local_size: str | None = None


# mpirun comes first, because it can run inside a SLURM step.
_STARTERS = (
    _Starter(
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    _Starter("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Starter("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    _Starter("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    _Starter("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)


@pickling.pickled("rank", "size", "local_rank")
@dataclass(frozen=True, slots=True)
class Placement:
    """Where the launcher put this process."""

    rank: int
    size: int
    local_rank: int


@dataclass(frozen=True, slots=True)
class SchedulerTask:
    """Where srun, mpirun or SageMaker put this process."""

    place: Placement
    source: str
    """The variable that gave the size."""
    machines: int | None
    """How many machines the tasks run on, if the variables tell."""


def text(name: str) -> str | None:
    """A variable's value without the spaces around it, or `None` if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def number(name: str, default: int) -> int:
    """A variable that holds a whole number."""
    value = text(name)
    if value is not None and not value.isdecimal():
        raise ConfigurationError(f"The environment variable {name}={value!r} is not valid. Use a whole number.")
    return default if value is None else int(value)


def switch(name: str, default: bool = False) -> bool:
    """A variable that says true or false."""
    return checks.boolean(f"The environment variable {name}", text(name) or str(default))


def take(name: str) -> str | None:
    """Read a variable and unset it, so that no process that this one starts inherits it."""
    return os.environ.pop(name, None) or None


def placement() -> Placement:
    """This process's place: from torchrun's variables, else from a scheduler's, else as a job of its own."""
    size = number("WORLD_SIZE", 0)
    if text("RANK") is None or not size:
        if (found := task()) is not None and size in (0, found.place.size):
            return found.place
        if size > 1:
            raise ConfigurationError(
                f"WORLD_SIZE is {size}, but RANK is not set. Start the script with `paceline launch` or torchrun."
            )
    rank = number("RANK", 0)
    return Placement(rank, size or 1, local_rank(rank))


def local_rank(rank: int) -> int:
    """The number on its machine of the process that has `rank` in the job."""
    found = None if text("LOCAL_RANK") else task()
    return number("LOCAL_RANK", found.place.local_rank if found and found.place.rank == rank else rank)


def task() -> SchedulerTask | None:
    """This process as one of several that srun, mpirun or SageMaker started, if it is that."""
    starter = next((starter for starter in _STARTERS if text(starter.size) and text(starter.rank)), None)
    if starter is None:
        return _sagemaker_task()
    is_from_srun = starter.local_rank == "SLURM_LOCALID" or not text(starter.local_rank)
    if is_from_srun and _is_in_interactive_shell():
        return None
    # A batch script sees the size of its allocation, although it runs once. Only srun sets the size of a step.
    if starter.size == "SLURM_NTASKS" and (text("ENVIRONMENT") == "BATCH" or text("MASTER_ADDR") is None):
        return None
    size = number(starter.size, 1)
    rank = number(starter.rank, 0)
    if rank >= size:
        raise ConfigurationError(
            f"{starter.rank} is {rank}, but {starter.size} is {size}. The rank must be below that."
        )
    # srun sets MPI's size and rank too, but not its local rank.
    local_variable = starter.local_rank if text(starter.local_rank) else "SLURM_LOCALID"
    place = Placement(rank, size, number("LOCAL_RANK", number(local_variable, rank)))
    return SchedulerTask(place, starter.size, _machines(starter, size)) if size > 1 else None


def _is_in_interactive_shell() -> bool:
    """`srun --pty bash` gives its shell the size of the step, although the other tasks have ended at once.

    The tasks of a later `srun` inherit the terminal's variable, so this also looks at what the task is running.
    """
    if text("SLURM_PTY_PORT") is None or number("SLURM_PROCID", 0) > 0:
        return False
    import psutil

    try:
        arguments = psutil.Process(number("SLURM_TASK_PID", 0)).cmdline()[1:]
    except psutil.Error:
        return True
    return all(argument.startswith("-") for argument in arguments)


def _sagemaker_hosts() -> list[str]:
    """The hosts of a SageMaker training job, with the main one first. Outside one there are none."""
    listed = text("SM_HOSTS")
    if listed is None:
        return []
    try:
        hosts = json.loads(listed)
    except ValueError:
        hosts = None
    if not isinstance(hosts, list) or text("SM_CURRENT_HOST") not in hosts:
        raise ConfigurationError(
            f"SM_HOSTS is {listed}, and SM_CURRENT_HOST is {text('SM_CURRENT_HOST')}. The first must be a JSON list "
            "that holds the second. Outside SageMaker, unset both."
        )
    return sorted(map(str, hosts), key=lambda host: host != text("SM_MASTER_ADDR"))


def _sagemaker_task() -> SchedulerTask | None:
    """SageMaker runs its command once on each host."""
    hosts = _sagemaker_hosts()
    if len(hosts) < 2:
        return None
    place = Placement(hosts.index(str(text("SM_CURRENT_HOST"))), len(hosts), number("LOCAL_RANK", 0))
    return SchedulerTask(place, "The length of SM_HOSTS", len(hosts))


def _machines(starter: _Starter, size: int) -> int | None:
    if starter.local_size and (local_size := number(starter.local_size, 0)):
        return math.ceil(size / local_size)
    return number("SLURM_STEP_NUM_NODES", 0) or None


def meeting_point() -> tuple[str | None, int]:
    """The address and port of rank 0, as far as they are given or follow from the scheduler's variables."""
    found = task()
    address = text("MASTER_ADDR")
    if found is None:
        return address, number("MASTER_PORT", DEFAULT_PORT)
    return address or _address_of_first_task(found), number("MASTER_PORT", _port_of_job(found))


def _address_of_first_task(found: SchedulerTask) -> str | None:
    if found.machines == 1:
        return "127.0.0.1"
    if hosts := _sagemaker_hosts():
        return text("SM_MASTER_ADDR") or hosts[0]
    nodes = text("SLURM_STEP_NODELIST" if found.source.startswith(("SLURM", "PMI")) else "SLURM_JOB_NODELIST")
    return first_host(nodes) if nodes else None


def _port_of_job(found: SchedulerTask) -> int:
    job = number("SLURM_JOB_ID", 0)
    if not job:
        return number("SM_MASTER_PORT", DEFAULT_PORT)
    # Jobs and steps can share a machine. The range lies below the ports that the system hands out.
    step = number("SLURM_STEP_ID", 0) if found.source.startswith("SLURM") else 0
    return 15000 + (job * 37 + step) % 14000


def may_see_own_devices_only(count: int) -> bool:
    """Whether each process of this machine may have been given its own `count` devices, and see no others."""
    bindings = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND")
    if text(LAUNCHED_AT):  # The launcher shows all its processes the same ones.
        return False
    is_narrowed = task() is not None or text("CUDA_VISIBLE_DEVICES") or text("ROCR_VISIBLE_DEVICES")
    return any(map(text, bindings)) or (count == 1 and bool(is_narrowed))


def first_host(nodes: str) -> str:
    """The first of a SLURM list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def default_config_file() -> Path:
    """Where `accelerate config` keeps its file."""
    home = text("HF_HOME") or Path(text("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(home, "accelerate", "default_config.yaml").expanduser()


def starting_with(*prefixes: str) -> dict[str, str]:
    """The variables whose names begin with one of the prefixes, sorted by name."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}


def refuse_other_back_ends() -> None:
    """Raise if Accelerate's launcher has asked for a back end that Paceline does not implement."""
    for name in _OTHER_BACK_ENDS:
        if switch(name) and not (name == "ACCELERATE_USE_SAGEMAKER" and _is_plain_sagemaker_job()):
            raise UnsupportedError(f"{name} is set, but Paceline does not implement that back end. Unset it.")


def _is_plain_sagemaker_job() -> bool:
    """One that needs none of SageMaker's own libraries."""
    return bool(_sagemaker_hosts()) and text("ACCELERATE_SAGEMAKER_DISTRIBUTED_TYPE") != "MODEL_PARALLEL"


def for_children(**variables: str) -> dict[str, str]:
    """This process's environment with `variables` added."""
    return {**os.environ, **variables}


def set_default(name: str, value: str) -> None:
    """Set a variable of this process, unless it is set."""
    os.environ.setdefault(name, value)


def update(variables: dict[str, str]) -> None:
    """Set variables of this process."""
    os.environ.update(variables)


@contextlib.contextmanager
def changed(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the length of a block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
