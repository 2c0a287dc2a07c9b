"""The one place that reads environment variables."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from paceline.core.errors import ConfigurationError, UnsupportedError

USE_CPU = "ACCELERATE_USE_CPU"
MIXED_PRECISION = "ACCELERATE_MIXED_PRECISION"
ACCUMULATION_STEPS = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
DYNAMO_BACKEND = "ACCELERATE_DYNAMO_BACKEND"
DYNAMO_MODE = "ACCELERATE_DYNAMO_MODE"
DYNAMO_FULLGRAPH = "ACCELERATE_DYNAMO_USE_FULLGRAPH"
DYNAMO_DYNAMIC = "ACCELERATE_DYNAMO_USE_DYNAMIC"
DEBUG_MODE = "ACCELERATE_DEBUG_MODE"
LOG_LEVEL = "ACCELERATE_LOG_LEVEL"
DEVICE = "ACCELERATE_TORCH_DEVICE"
HANG_REPORT = "PACELINE_HANG_REPORT"
VERIFY = "PACELINE_VERIFY"
SAVE_WAIT = "PACELINE_SAVE_WAIT"

_OTHER_BACK_ENDS = (
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_SAGEMAKER",
)

DEFAULT_PORT = 29500

# The size, the rank, the local rank and the local size. mpirun comes first, because it can run inside a SLURM step.
_STARTERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", ""),
    ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID", ""),
)


@dataclass(frozen=True, slots=True)
class Placement:
    """Where the launcher put this process."""

    rank: int
    size: int
    local_rank: int


@dataclass(frozen=True, slots=True)
class Task:
    """Where srun or mpirun put this process."""

    place: Placement
    source: str
    """The variable that gave the size."""
    machines: int | None


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def number(name: str, default: int) -> int:
    value = text(name)
    if value is not None and not value.isdecimal():
        raise ConfigurationError(f"The environment variable {name}={value!r} is not valid. Use a whole number.")
    return default if value is None else int(value)


def switch(name: str) -> bool:
    value = (text(name) or "false").lower()
    if value not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ConfigurationError(f"The environment variable {name}={value!r} is not valid. Use true or false.")
    return value in ("1", "true", "yes", "on")


def placement() -> Placement:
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


def task() -> Task | None:
    """This process as one of several that srun or mpirun started, if it is that."""
    for size_name, rank_name, local_name, local_size_name in _STARTERS:
        if text(size_name) is None or text(rank_name) is None:
            continue
        # A batch script sees the size of its allocation, although it runs once. Only srun sets the size of a step.
        if size_name == "SLURM_NTASKS" and (text("ENVIRONMENT") == "BATCH" or text("MASTER_ADDR") is None):
            return None
        size, rank = number(size_name, 1), number(rank_name, 0)
        if rank >= size:
            raise ConfigurationError(f"{rank_name} is {rank}, but {size_name} is {size}. The rank must be below that.")
        if text(local_name) is None:  # srun sets MPI's size and rank too.
            local_name = "SLURM_LOCALID"
        local_size = number(local_size_name, 0)
        machines = -(-size // local_size) if local_size else number("SLURM_STEP_NUM_NODES", 0) or None
        place = Placement(rank, size, number("LOCAL_RANK", number(local_name, rank)))
        return Task(place, size_name, machines) if size > 1 else None
    return None


def meeting_point() -> tuple[str | None, int]:
    """The address and port of rank 0, as far as they are given or follow from the scheduler's variables."""
    found, address = task(), text("MASTER_ADDR")
    if address is None and found is not None:
        nodes = text("SLURM_STEP_NODELIST" if found.source.startswith(("SLURM", "PMI")) else "SLURM_JOB_NODELIST")
        address = "127.0.0.1" if found.machines == 1 else nodes and first_host(nodes)
    port = DEFAULT_PORT
    if found is not None and (job := number("SLURM_JOB_ID", 0)):
        # Jobs and steps can share a machine. The range lies below the ports that the system hands out.
        step = number("SLURM_STEP_ID", 0) if found.source.startswith("SLURM") else 0
        port = 15000 + (job * 37 + step) % 14000
    return address, number("MASTER_PORT", port)


def first_host(nodes: str) -> str:
    """The first of a SLURM list such as `gpu[07-09,12],big1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).split(",")[0]


def default_config_file() -> Path:
    """Where `accelerate config` keeps its file."""
    home = text("HF_HOME") or Path(text("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(home, "accelerate", "default_config.yaml").expanduser()


def starting_with(*prefixes: str) -> dict[str, str]:
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith(prefixes)}


def refuse_other_back_ends() -> None:
    for name in _OTHER_BACK_ENDS:
        if switch(name):
            raise UnsupportedError(f"{name} is set, but Paceline does not implement that back end. Unset it.")


def for_children(**variables: str) -> dict[str, str]:
    """This process's environment with `variables` added."""
    return {**os.environ, **variables}


def set_default(name: str, value: str) -> None:
    os.environ.setdefault(name, value)


def update(variables: dict[str, str]) -> None:
    os.environ.update(variables)


@contextlib.contextmanager
def changed(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
