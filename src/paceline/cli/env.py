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
    add(parser, "config_file", metavar="FILE", help="the config file to show (default: Accelerate's file)")


def run(options: argparse.Namespace) -> int:
    from paceline.cli.config_file import load_config_from_file

    report = _machine()
    report["Variables"] = environment.starting_with(*_PREFIXES, "CUDA_VISIBLE_DEVICES") or "none"
    path, code = options.config_file or environment.default_config_file(), 0
    try:
        found = options.config_file or environment.default_config_file().exists()
        report[f"Config file {path}"] = load_config_from_file(path).to_dict() if found else "none"
    except ConfigurationError as error:  # The rest of the report is still wanted.
        report["Config file"], code = str(error), 2
    print("\n".join(_lines(report)))
    return code


def _machine() -> dict[str, Any]:
    import platform
    from importlib import metadata

    import psutil
    import torch
    import torch.distributed as dist

    versions = {name: it.version for name in _PACKAGES for it in metadata.distributions(name=name)}
    device = torch.accelerator.current_accelerator(check_available=True)
    name = getattr(device and torch.get_device_module(device), "get_device_name", lambda _: str(device))
    devices = [name(index) for index in range(torch.accelerator.device_count() if device else 0)]
    place = environment.placement()
    return {
        "Paceline": __version__,
        "Python": f"{platform.python_version()} ({sys.executable})",
        "Platform": platform.platform(),
        "torch": torch.__version__,
        **versions,
        "CPU cores": psutil.cpu_count(),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
        "GPUs": ", ".join(devices) or "none",
        "Back ends": ", ".join(filter(dist.is_backend_available, ("gloo", "nccl", "xccl", "mpi"))),
        "Process": f"{place.rank} of {place.size}",
    }


def _lines(entries: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in entries.items():
        nested = isinstance(value, dict)
        lines += [f"{indent}- {key}:", *_lines(value, indent + "  ")] if nested else [f"{indent}- {key}: {value}"]
    return lines
