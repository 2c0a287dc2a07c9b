"""A launch's settings for DeepSpeed. What the ranks would refuse is refused here, before any has started."""

from pathlib import Path
from typing import Any

from paceline.cli import parsers
from paceline.cli.settings import DEEPSPEED_OPTIONS, Given
from paceline.core.errors import ConfigurationError, UnsupportedError

_STARTED_ON_EACH_MACHINE = ("standard", "nossh")


def from_file(contents: dict[str, Any], path: Path) -> Given:
    """What a config file's `distributed_type` and `deepspeed_config` say, under the flags' names."""
    kind = contents.get("distributed_type")
    section = {key: value for key, value in contents.get("deepspeed_config", {}).items() if value is not None}
    if section and kind not in (None, "DEEPSPEED", "MULTI_CPU"):
        raise ConfigurationError(
            f"{path} has a deepspeed_config, but its distributed_type is {kind}. Make that DEEPSPEED, or remove the "
            "section."
        )
    return section | {"use_deepspeed": True} if section or kind == "DEEPSPEED" else {}


def checked(given: Given, flags: Given) -> Given:
    """All of a launch's settings, with `use_deepspeed` if an option implies it. `flags` are those among them."""
    options = [name for name in DEEPSPEED_OPTIONS if name in given]
    if not (options or given.get("use_deepspeed")):
        return given
    if options == ["gradient_clipping"] and not given.get("use_deepspeed"):
        raise ConfigurationError(
            "--gradient_clipping is an option of DeepSpeed's. Add --use_deepspeed, or call "
            "accelerator.clip_grad_norm_ in the script."
        )
    if given.get("use_fsdp"):
        asked = "--use_fsdp" if flags.get("use_fsdp") else "the config file's FSDP"
        raise ConfigurationError(f"DeepSpeed's options and {asked} both say how to shard. Give one of them.")
    for name in ("offload_optimizer_device", "offload_param_device"):
        if given.get(name) == "nvme":
            raise UnsupportedError(f"{name} asks for NVMe, which Paceline does not implement. Use cpu.")
    _check_machines(given)
    if (path := given.get("deepspeed_config_file")) is not None:
        from paceline.config.deepspeed import files, keys

        keys.checked(*files.read(path))
    return given | {"use_deepspeed": True}


def _check_machines(given: Given) -> None:
    """On one machine Accelerate has no use for these settings either."""
    _, most = parsers.machine_range(given.get("num_machines", 1))
    launcher = given.get("deepspeed_multinode_launcher", "standard")
    asked = [name for name in ("deepspeed_exclusion_filter", "deepspeed_inclusion_filter") if given.get(name)]
    if launcher not in _STARTED_ON_EACH_MACHINE:
        asked.append(f"deepspeed_multinode_launcher {launcher}")
    if asked and most > 1:
        raise UnsupportedError(
            f"{asked[0]} asks for DeepSpeed's launcher, which Paceline does not implement. Leave it out, and run "
            "`paceline launch` on each machine, with its --machine_rank."
        )
