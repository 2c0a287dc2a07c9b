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

COMPARISONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    "<": operator.lt,
}


def has_package(name: str) -> Callable[..., bool]:
    """Make one of the `is_..._available` functions, for a package.

    Args:
        name: The name under which the package is imported.

    Returns:
        A function that ignores its arguments, and says whether the package can be found. It does not import it.
    """
    return lambda *args, **kwargs: importlib.util.find_spec(name) is not None


def has_device(kind: str) -> Callable[..., bool]:
    """Make one of the `is_..._available` functions, for a kind of device.

    Args:
        kind: The name of the device's module in torch, such as `"cuda"`.

    Returns:
        A function that ignores its arguments, and says whether torch has that module and finds such a device.
    """
    return lambda *args, **kwargs: hasattr(torch, kind) and bool(getattr(torch, kind).is_available())


def never(*args: Any, **kwargs: Any) -> bool:
    """Say that a back end or tracker which Paceline does not implement is not available, installed or not.

    Args:
        *args: Ignored.
        **kwargs: Ignored.

    Returns:
        `False`.
    """
    return False


def is_bf16_available(ignore_tpu: bool = False) -> bool:
    """Ask whether this machine can compute in bfloat16.

    Args:
        ignore_tpu: Ignored, since Paceline does not run on TPUs.

    Returns:
        Whether the CUDA device supports it. Without such a device, `True`.
    """
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported()


def is_peft_model(model: torch.nn.Module) -> bool:
    """Ask whether a model is one of peft's.

    Args:
        model: A model, which may be compiled or wrapped in DDP.

    Returns:
        Whether the model inside those wrappers is a `peft.PeftModel`.
    """
    peft_model = getattr(sys.modules.get("peft"), "PeftModel", ())  # Until peft is imported, none can exist.
    return isinstance(wrappers.bare(model), peft_model)


def compare_versions(library_or_version: Any, operation: str, requirement_version: str) -> bool:
    """Compare a version with a required one.

    Args:
        library_or_version: The name of an installed distribution, or a `packaging.version.Version`.
        operation: One of `>`, `>=`, `==`, `!=`, `<=` and `<`.
        requirement_version: The right side of the comparison, such as `"2.1"`.

    Returns:
        Whether the comparison holds.

    Raises:
        ConfigurationError: `operation` is none of these.
        importlib.metadata.PackageNotFoundError: No distribution has that name.
    """
    from packaging.version import Version

    version = library_or_version
    if isinstance(library_or_version, str):
        version = Version(importlib.metadata.version(library_or_version))
    compare = COMPARISONS[checks.choice("operation", operation, COMPARISONS)]
    return bool(compare(version, Version(requirement_version)))


def is_torch_version(operation: str, version: str) -> bool:
    """Compare the installed torch's version with a required one.

    Args:
        operation: One of `>`, `>=`, `==`, `!=`, `<=` and `<`.
        version: The right side of the comparison, such as `"2.1"`.

    Returns:
        Whether the comparison holds.

    Raises:
        ConfigurationError: `operation` is none of these.
    """
    return compare_versions("torch", operation, version)


def str_to_bool(value: str, to_bool: bool = False) -> int:
    """Read true or false from text.

    Args:
        value: `y`, `yes`, `t`, `true`, `on` or `1`, or else `n`, `no`, `f`, `false`, `off` or `0`, in any letter case.
        to_bool: Give a `bool`, and not 1 or 0.

    Returns:
        What the text says.

    Raises:
        ConfigurationError: It says neither.
    """
    result = checks.boolean("value", value)
    return result if to_bool else int(result)


def get_int_from_env(env_keys: list[str], default: int) -> int:
    """Read a number from the first of several environment variables that has one.

    Args:
        env_keys: The variables' names, in order of preference. One that is unset or negative is passed over.
        default: The result if all are passed over.

    Returns:
        The number.

    Raises:
        ValueError: A variable that is read does not hold an integer.
    """
    for key in env_keys:
        number = int(os.environ.get(key, -1))
        if number >= 0:
            return number
    return default


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    """Read true or false from an environment variable, in the spellings of `str_to_bool`.

    Args:
        key: The variable's name.
        default: The result if it is not set.

    Returns:
        What the variable says.

    Raises:
        ConfigurationError: It says neither.
    """
    return bool(str_to_bool(os.environ.get(key, str(default))))


def parse_choice_from_env(key: str, default: str = "no") -> str:
    """Read an environment variable.

    Args:
        key: The variable's name.
        default: The result if it is not set.

    Returns:
        The variable's text, unchecked.
    """
    return os.environ.get(key, str(default))


@contextmanager
def _restoring(chosen: Callable[[str], bool]) -> Iterator[None]:
    """After the block, the environment variables whose names are `chosen` are as they were before it."""
    before = {name: value for name, value in os.environ.items() if chosen(name)}
    try:
        yield
    finally:
        for name in list(filter(chosen, os.environ)):
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def patch_environment(**kwargs: Any) -> Iterator[None]:
    """Set environment variables for the length of a `with` block.

    Args:
        **kwargs: The variables. Names are put in upper case, and values are turned into text.

    Yields:
        Nothing. After the block, each of these variables is as it was before.
    """
    variables = {name.upper(): str(value) for name, value in kwargs.items()}
    with _restoring(variables.__contains__):
        os.environ.update(variables)
        yield


@contextmanager
def clear_environment() -> Iterator[None]:
    """Empty `os.environ` for the length of a `with` block.

    Yields:
        Nothing. After the block the old variables are back, and those that it set are gone.
    """
    with _restoring(lambda _: True):
        os.environ.clear()
        yield


def purge_accelerate_environment(func_or_cls: Any) -> Any:
    """Decorate a test so that its changes to the `ACCELERATE_` environment variables are undone after it.

    Args:
        func_or_cls: A function, or a class. Its `setUp`, `tearDown` and `test...` methods are each decorated, and so
            are those of its subclasses.

    Returns:
        The decorated function, or the class itself.
    """
    if not inspect.isclass(func_or_cls):
        return _restoring(lambda name: name.startswith("ACCELERATE_"))(func_or_cls)
    own_hook = vars(func_or_cls).get("__init_subclass__")

    def decorate_subclass(subclass: Any, /, **options: Any) -> None:
        hook = own_hook.__get__(None, subclass) if own_hook else super(func_or_cls, subclass).__init_subclass__
        hook(**options)
        _purge_in_tests(subclass)

    func_or_cls.__init_subclass__ = classmethod(decorate_subclass)  # type: ignore[method-assign, assignment]
    _purge_in_tests(func_or_cls)
    return func_or_cls


def _purge_in_tests(kind: type) -> None:
    for name in dir(kind):
        method = inspect.getattr_static(kind, name)
        if inspect.isfunction(method) and (name.startswith("test") or name in ("setUp", "tearDown")):
            setattr(kind, name, purge_accelerate_environment(method))


def are_libraries_initialized(*library_names: str) -> list[str]:
    """Find which packages have been imported.

    Args:
        *library_names: Their names.

    Returns:
        Those that have.
    """
    return [name for name in library_names if name in sys.modules]


def get_torch_accelerator_backend(check_available: bool = True) -> tuple[str | None, Any]:
    """Find which kind of GPU or the like torch has.

    Args:
        check_available: Ask for one that can be used, and not only for what torch was built with.

    Returns:
        Its type and its module, such as `"cuda"` and `torch.cuda`, or twice None.
    """
    device = torch.accelerator.current_accelerator(check_available)
    return (None, None) if device is None else (device.type, torch.get_device_module(device))


def get_distributed_backend(device_type: str | None) -> str | None:
    """Find torch's library of collectives for a device.

    Args:
        device_type: Such as `"cuda"`.

    Returns:
        Its name, or None if torch knows none.
    """
    return torch.distributed.Backend.default_device_backend_map.get(device_type or "")


def get_backend() -> tuple[str, int, Callable[[], int]]:
    """Find what this machine computes on.

    Returns:
        The type of device, how many there are, and a function that gives the bytes allocated on the current one.
    """
    kind, _ = get_torch_accelerator_backend()
    if kind is None:
        return "cpu", 1, lambda: 0
    return kind, torch.accelerator.device_count(), torch.accelerator.memory_allocated


def is_port_in_use(port: int | None = None) -> bool:
    """Ask whether something on this machine listens on a TCP port, by connecting to it.

    Args:
        port: The port on localhost. By default 29500, where torch's ranks meet.

    Returns:
        Whether the connection was accepted.
    """
    with socket.socket() as probe:
        return probe.connect_ex(("localhost", 29500 if port is None else port)) == 0


def get_free_port() -> int:
    """Ask the system for an unused TCP port.

    Returns:
        A port that was free a moment ago. It is not reserved.
    """
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
