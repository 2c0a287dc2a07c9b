"""Write a config file for `paceline launch`, from your answers or from defaults."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.cli import parsers
from paceline.cli.arguments import add, at_least
from paceline.cli.settings import SETTINGS
from paceline.config import choices, environment
from paceline.core.errors import ConfigurationError

_PRECISION = parsers.one_of(*choices.PRECISIONS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of `paceline config`."""
    parser.add_argument(
        "action",
        nargs="?",
        choices=("default", "update"),
        help="default: ask nothing, and use all of this machine's GPUs; update: write a file again in clean spelling",
    )
    add(parser, "config_file", type=Path, metavar="FILE", help="default: Accelerate's file, which launch reads")
    add(parser, "mixed_precision", type=_PRECISION, default="no", metavar="TYPE", help="no, fp16, bf16 or fp8")


def run(options: argparse.Namespace) -> int:
    """Write the file, and return the exit code."""
    from paceline.cli.config_file import load_config_from_file

    path = (options.config_file or environment.default_config_file()).expanduser()
    if path.is_dir():
        raise ConfigurationError(f"--config_file {path} is a folder. Name a file.")
    if options.action == "update":
        contents = load_config_from_file(path).to_dict()
    elif options.action == "default":
        write_basic_config(options.mixed_precision, path)
        return 0
    else:
        contents = _interview(options.mixed_precision)
    _write(path, contents)
    return 0


def write_basic_config(mixed_precision: str = "no", save_location: str | Path | None = None) -> Path | bool:
    """Write a config file for one process on each of this machine's GPUs, or else for one CPU process.

    It prints what it has done. Call it from one process: it waits for no other rank.

    Args:
        mixed_precision: `"no"`, `"fp16"`, `"bf16"` or `"fp8"`.
        save_location: The file to write: JSON if its name ends in `.json`, and else YAML. By default, the one that
            `paceline launch` reads.

    Returns:
        The file's path, or `False` if there is one already, which is left as it is.

    Raises:
        argparse.ArgumentTypeError: `mixed_precision` is none of these.
    """
    path = Path(save_location or environment.default_config_file()).expanduser()
    if path.exists():
        print(f"{path} exists already, and is left as it is.")
        return False
    gpus = _gpus()
    _write(path, _basic(cpu=not gpus, processes=gpus or 1, precision=_PRECISION(mixed_precision)))
    return path


def _gpus() -> int:
    import torch

    return torch.accelerator.device_count() if torch.accelerator.is_available() else 0


def _basic(cpu: bool, processes: int, precision: str) -> dict[str, Any]:
    """With every key that Accelerate demands, since it reads the same default file."""
    kind_for_several = "MULTI_CPU" if cpu else "MULTI_GPU"
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "NO" if processes == 1 else kind_for_several,
        "use_cpu": cpu,
        "num_processes": processes,
        "num_machines": 1,
        "machine_rank": 0,
        "mixed_precision": precision,
        "debug": False,
    }


def _interview(precision: str) -> dict[str, Any]:
    gpus = _gpus()
    cpu = not _ask("Use GPUs?", parsers.boolean, "yes" if gpus else "no")
    machines = _ask("How many machines?", at_least(1), "1")
    network = {}
    if machines > 1:
        network = {
            "num_machines": machines,
            "machine_rank": _ask("Which of them is this one, counted from 0?", at_least(0, machines - 1), "0"),
            "main_process_ip": _ask("The address of machine 0?", str.strip, ""),
            "main_process_port": _ask("A free port on machine 0?", at_least(1, 65535), str(environment.DEFAULT_PORT)),
        }
    processes = machines * _ask("How many processes on each machine?", at_least(1), "1" if cpu else str(gpus or 1))
    precision = _ask("Mixed precision: no, fp16, bf16 or fp8?", _PRECISION, precision)
    contents = _basic(cpu, processes, precision) | network
    if processes > 1 and _ask("Shard the model with FSDP?", parsers.boolean, "no"):
        contents |= {"distributed_type": "FSDP", "fsdp_config": _sharding()}
    if (backend := _ask("Compile the model? Name a back end, such as inductor.", parsers.backend, "no")) != "no":
        contents["dynamo_config"] = {"dynamo_backend": backend}
    return contents


def _sharding() -> dict[str, Any]:
    section: dict[str, Any] = {"fsdp_version": 2}

    def ask(name: str, question: str, default: str) -> Any:
        section[name] = _ask(question, SETTINGS[name].parse or str, default)
        return section[name]

    question = "Wrap by TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP or NO_WRAP?"
    if ask("fsdp_auto_wrap_policy", question, "TRANSFORMER_BASED_WRAP") == "SIZE_BASED_WRAP":
        ask("fsdp_min_num_params", "From how many parameters?", "100000000")
    ask("fsdp_reshard_after_forward", "Free the whole parameters between the forward and backward passes?", "yes")
    ask("fsdp_offload_params", "Keep the shards on the CPU?", "no")
    ask("fsdp_activation_checkpointing", "Compute activations again in the backward pass?", "no")
    return section


def _ask(question: str, parse: Callable[[str], Any], default: str) -> Any:
    """Ask until the answer is valid. An empty one means `default`, if there is one."""
    prompt = f"{question} [{default}] " if default else f"{question} "
    while True:
        try:
            if answer := input(prompt).strip() or default:
                return parse(answer)
        except argparse.ArgumentTypeError as error:
            print(error)
        except EOFError:
            raise ConfigurationError(
                "The input ended before the questions, so nothing is written. `paceline config default` asks none."
            ) from None


def _write(path: Path, contents: dict[str, Any]) -> None:
    import json

    import yaml

    is_json = path.suffix == ".json"
    text = json.dumps(contents, indent=2) + "\n" if is_json else yaml.safe_dump(contents, sort_keys=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.read_bytes() != text.encode():
        backup = path.with_name(f"{path.name}.bak")
        backup.write_bytes(path.read_bytes())
        print(f"The earlier file is kept as {backup}")
    path.write_text(text, encoding="utf-8")
    print(f"Wrote {path}")
