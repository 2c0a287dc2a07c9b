"""Accelerate's questions about the machine, its packages and its environment."""

import importlib.metadata
import importlib.util
import inspect
import operator
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from paceline.core import checks
from paceline.training import wrappers

_COMPARISONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    "<": operator.lt,
}


def has_package(name: str) -> Callable[..., bool]:
    return lambda *args, **kwargs: importlib.util.find_spec(name) is not None


def has_device(kind: str) -> Callable[..., bool]:
    return lambda *args, **kwargs: hasattr(torch, kind) and bool(getattr(torch, kind).is_available())


def never(*args: Any, **kwargs: Any) -> bool:
    """For back ends that Paceline does not implement, whether they are installed or not."""
    return False


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported()


def is_peft_model(model: torch.nn.Module) -> bool:
    return isinstance(wrappers.bare(model), getattr(sys.modules.get("peft"), "PeftModel", ()))


def compare_versions(library_or_version: Any, operation: str, requirement_version: str) -> bool:
    from packaging.version import Version

    given = library_or_version
    version = Version(importlib.metadata.version(given)) if isinstance(given, str) else given
    return bool(
        _COMPARISONS[checks.choice("operation", operation, _COMPARISONS)](version, Version(requirement_version))
    )


def is_torch_version(operation: str, version: str) -> bool:
    return compare_versions("torch", operation, version)


def str_to_bool(value: str, to_bool: bool = False) -> int:
    result = checks.boolean("value", value)
    return result if to_bool else int(result)


def get_int_from_env(env_keys: list[str], default: int) -> int:
    return next((number for key in env_keys if (number := int(os.environ.get(key, -1))) >= 0), default)


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    return bool(str_to_bool(os.environ.get(key, str(default))))


def parse_choice_from_env(key: str, default: str = "no") -> str:
    return os.environ.get(key, str(default))


@contextmanager
def _restoring(chosen: Callable[[str], bool]) -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if chosen(name)}
    try:
        yield
    finally:
        for name in list(filter(chosen, os.environ)):
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def patch_environment(**kwargs: Any) -> Iterator[None]:
    """Set variables, under their names in upper case, for the length of a block."""
    variables = {name.upper(): str(value) for name, value in kwargs.items()}
    with _restoring(variables.__contains__):
        os.environ.update(variables)
        yield


@contextmanager
def clear_environment() -> Iterator[None]:
    with _restoring(lambda _: True):
        os.environ.clear()
        yield


def purge_accelerate_environment(func_or_cls: Any) -> Any:
    """Decorate a function, or a class's tests, to undo their changes to the `ACCELERATE_` variables."""
    if not inspect.isclass(func_or_cls):
        return _restoring(lambda name: name.startswith("ACCELERATE_"))(func_or_cls)
    for name, method in inspect.getmembers(func_or_cls, inspect.isfunction):
        if name.startswith("test") or name in ("setUp", "tearDown"):
            setattr(func_or_cls, name, purge_accelerate_environment(method))
    return func_or_cls


def is_port_in_use(port: int | None = None) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("localhost", 29500 if port is None else port)) == 0


def get_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
