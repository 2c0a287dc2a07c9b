"""Show the versions, devices and settings that a bug report needs."""

import argparse
import sys
from typing import Any

from paceline._version import __version__
from paceline.cli.arguments import add
from paceline.config import environment
from paceline.core.errors import ConfigurationError

_PACKAGES = ("numpy", "safetensors", "transformers", "datasets", "torchdata")
_PREFIXES = ("ACCELERATE_", "PACELINE_", "FSDP_", "PARALLELISM_CONFIG_", "NCCL_", "GLOO_", "TORCH_", "MASTER_", "OMP_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline env`."""
    add(parser, "config_file", metavar="FILE", help="the config file to show (default: Accelerate's file)")


def run(options: argparse.Namespace) -> int:
    """Print the report. The exit code is 2 if the config file is not valid."""
    from paceline.cli.config_file import load_config_from_file

    report = _machine()
    report["Variables"] = environment.starting_with(*_PREFIXES, "CUDA_VISIBLE_DEVICES") or "none"
    path = options.config_file or environment.default_config_file()
    code = 0
    try:
        has_file = options.config_file or environment.default_config_file().exists()
        report[f"Config file {path}"] = load_config_from_file(path).to_dict() if has_file else "none"
    except ConfigurationError as error:  # The rest of the report is still wanted.
        report["Config file"] = str(error)
        code = 2
    print("\n".join(_lines(report)))
    return code


def _machine() -> dict[str, Any]:
    import platform
    from importlib import metadata

    import psutil
    import torch
    import torch.distributed as dist

    versions = {name: package.version for name in _PACKAGES for package in metadata.distributions(name=name)}
    place = environment.placement()
    return {
        "Paceline": __version__,
        "Python": f"{platform.python_version()} ({sys.executable})",
        "Platform": platform.platform(),
        "torch": torch.__version__,
        **versions,
        "CPU cores": psutil.cpu_count(),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
        "GPUs": ", ".join(_device_names()) or "none",
        "Back ends": ", ".join(filter(dist.is_backend_available, ("gloo", "nccl", "xccl", "mpi"))),
        "Process": f"{place.rank} of {place.size}",
    }


def _device_names() -> list[str]:
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return []
    name_of = getattr(torch.get_device_module(device), "get_device_name", lambda index: str(device))
    return [name_of(index) for index in range(torch.accelerator.device_count())]


def _lines(entries: dict[str, Any], indent: str = "") -> list[str]:
    """A nested list in Markdown."""
    lines = []
    for key, value in entries.items():
        if isinstance(value, dict):
            lines += [f"{indent}- {key}:", *_lines(value, indent + "  ")]
        else:
            lines.append(f"{indent}- {key}: {value}")
    return lines
