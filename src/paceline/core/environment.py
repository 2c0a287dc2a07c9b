"""The one place that reads environment variables."""

import os
from dataclasses import dataclass

from paceline.core.errors import ConfigurationError, UnsupportedError

USE_CPU = "ACCELERATE_USE_CPU"
MIXED_PRECISION = "ACCELERATE_MIXED_PRECISION"
ACCUMULATION_STEPS = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
DYNAMO_BACKEND = "ACCELERATE_DYNAMO_BACKEND"
DYNAMO_MODE = "ACCELERATE_DYNAMO_MODE"
LOG_LEVEL = "ACCELERATE_LOG_LEVEL"
DEVICE = "ACCELERATE_TORCH_DEVICE"
LAUNCHER_PID = "PACELINE_LAUNCHER_PID"
VERIFY = "PACELINE_VERIFY"
SAVE_WAIT = "PACELINE_SAVE_WAIT"

_OTHER_BACK_ENDS = (
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_SAGEMAKER",
)


@dataclass(frozen=True, slots=True)
class Placement:
    """Where the launcher put this process."""

    rank: int
    size: int
    local_rank: int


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
    size = number("WORLD_SIZE", 1)
    if size > 1 and text("RANK") is None:
        raise ConfigurationError(
            f"WORLD_SIZE is {size}, but RANK is not set. Start the script with `paceline launch` or torchrun."
        )
    rank = number("RANK", 0)
    return Placement(rank, size, number("LOCAL_RANK", rank))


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
