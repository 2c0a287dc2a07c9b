"""Reading Accelerate's config files, as its versions wrote them and as people type them."""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.cli import parsers
from paceline.cli.arguments import at_least, nearest
from paceline.cli.parsers import boolean, one_of
from paceline.cli.settings import SETTINGS
from paceline.config import environment
from paceline.core.errors import ConfigurationError

Keys = dict[str, Any]
"""For each key: what reads its value, the keys of its section, or None where the value is not looked at."""

DEVICE_TYPES = tuple(f"MULTI_{it}" for it in ("GPU", "XPU", "NPU", "MLU", "SDAA", "MUSA", "HPU", "NEURON"))
_TYPES = ("NO", "MULTI_CPU", *DEVICE_TYPES, "FSDP", "TP", "DEEPSPEED", "MEGATRON_LM", "XLA", "TPU")
_SECTIONS = {"fsdp_config": "fsdp_", "parallelism_config": "parallelism_config_", "dynamo_config": "dynamo_"}
_NOTHING = ("", "~", "null", "none")
_TPU_KEYS = "tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env command_file commands"


def _processes(text: str) -> int:
    return -1 if text.strip() == "-1" else at_least(1)(text)


def _parsers(belongs: Callable[[str], bool]) -> Keys:
    return {name: setting.parse or boolean for name, setting in SETTINGS.items() if belongs(name)}


_KEYS: Keys = {
    **_parsers(lambda name: not name.startswith(tuple(_SECTIONS.values())) or name == "dynamo_backend"),
    **{name: _parsers(lambda it: it.startswith(prefix)) for name, prefix in _SECTIONS.items()},  # noqa: B023
    "compute_environment": one_of("LOCAL_MACHINE", "AMAZON_SAGEMAKER"),
    "distributed_type": one_of(*_TYPES),
    "num_processes": _processes,
    "use_cpu": boolean,
    "fp16": boolean,
    "downcast_bf16": boolean,
    "main_training_function": str,
    "tp_config": {"tp_size": at_least(1)},
    "ipex_config": {"ipex": boolean, "ipex_enabled": boolean, "use_xpu": boolean},
    "mpirun_config": {"mpirun_hostfile": str, "mpirun_ccl": str},
    **dict.fromkeys(["deepspeed_config", "megatron_lm_config", "fp8_config", *_TPU_KEYS.split()]),
}
_KEYS["fsdp_config"]["fsdp_backward_prefetch_policy"] = SETTINGS["fsdp_backward_prefetch"].parse


@dataclass(frozen=True, slots=True)
class Config:
    path: Path
    contents: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The file's keys and values, each in its one valid spelling."""
        return dict(self.contents)


def load_config_from_file(config_file: str | Path | None = None) -> Config:
    """Read a YAML or JSON file; by default the one that `paceline config` and `accelerate config` write."""
    path = environment.default_config_file() if config_file is None else Path(config_file).expanduser()
    if not path.exists() or path.is_dir():
        raise ConfigurationError(f"The config file {path} does not exist. `paceline config` writes one.")
    data = path.read_bytes()
    try:
        return Config(path, _read(path, data))
    except ConfigurationError:
        # Text from a web page has these, and any other message would describe a line that looks right.
        if hidden := re.search(rb"(?m)^[^#\n]*\xc2\xa0", data):
            line = data.count(b"\n", 0, hidden.end()) + 1
            raise ConfigurationError(f"{path}, line {line}: this holds a non-breaking space. Use plain ones.") from None
        raise


def _read(path: Path, data: bytes) -> dict[str, Any]:
    import yaml

    try:
        # Nodes keep their lines and their text: loaded, `no` would be False and the range `1:2` would be 62.
        root = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise ConfigurationError(_syntax(path, error)) from None
    except yaml.YAMLError as error:
        raise ConfigurationError(
            f"{path} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    if root is None or not root.value:
        raise ConfigurationError(
            f"{path} is empty. Write settings such as `num_processes: 2`, or run `paceline config`."
        )
    return _section(path, root, _KEYS, None)


def _syntax(path: Path, error: Any) -> str:
    mark = error.problem_mark
    if "'\\t'" in error.problem:
        return f"{path}, line {mark.line + 1}: YAML does not allow tabs. Use spaces."
    begun = error.context_mark or mark
    lines = f"line {mark.line + 1}" + f" (or what begins in line {begun.line + 1})" * (begun.line != mark.line)
    return (
        f"{path}, {lines}: this is not valid YAML ({', '.join(filter(None, (error.context, error.problem)))}). Each "
        "line must be `key: value`, with a space after the colon, and indented like the others of its section."
    )


def _section(path: Path, node: Any, keys: Keys, name: str | None) -> dict[str, Any]:
    def fault(at: Any, message: str) -> ConfigurationError:
        return ConfigurationError(f"{path}, line {at.start_mark.line + 1}: {message}")

    if node.id != "mapping":
        raise fault(node, f"{name or 'the file'} must hold lines of `key: value`, with a space after the colon.")
    entries = [(str(key.value).strip().lower().replace("-", "_"), key, value) for key, value in node.value]
    # SageMaker's files have other keys and other types, and it is the environment that has to be named.
    if any(key == "compute_environment" and "sagemaker" in str(value.value).lower() for key, _, value in entries):
        return {"compute_environment": "AMAZON_SAGEMAKER"} | {key: _plain(value) for key, _, value in entries}
    found: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, place, value in entries:
        if key not in keys:
            raise fault(place, _unknown(str(place.value), key, name))
        if key in lines:
            raise fault(place, f"{key} is already set in line {lines[key]}. Keep one of the two.")
        lines[key] = place.start_mark.line + 1
        if not value.value or (value.id == "scalar" and value.value.strip().lower() in _NOTHING):
            continue
        if keys[key] is None:
            found[key] = _plain(value)
        elif isinstance(keys[key], dict):
            found[key] = _section(path, value, keys[key], key)
        else:
            try:
                found[key] = keys[key](_text(value, key))
            except argparse.ArgumentTypeError as error:
                raise fault(place, f"{key}: {error}") from None
    return found


def _unknown(typed: str, key: str, section: str | None) -> str:
    homes: dict[str, str | None] = {it: name for name, keys in _KEYS.items() if isinstance(keys, dict) for it in keys}
    homes |= dict.fromkeys(_KEYS)
    own = [it for it, home in homes.items() if home == section]
    # A section's keys repeat its name, which people leave out.
    spelled = key if not section or key.startswith(_SECTIONS.get(section, "")) else _SECTIONS[section] + key
    if key in homes and spelled not in own:
        where = f"indented under `{homes[key]}:`" if homes[key] else "at the top level, not indented"
        return f"{typed} belongs {where}."
    hint = nearest(spelled, own, 0.8) or nearest(key, homes, 0.8) or nearest(spelled, own, 0)
    return f"{typed} is not a known key{f' of {section}' if section else ''}.{hint}"


def _text(node: Any, key: str) -> str:
    if node.id == "scalar":
        return str(node.value)
    parse = SETTINGS[key].parse if key in SETTINGS else None
    if node.id == "sequence" and parse in (parsers.devices, parsers.names):
        return ",".join(_text(item, "") for item in node.value)
    if node.id == "mapping" and parse is parsers.rendezvous_settings:
        return ",".join(f"{_text(name, '')}={_text(value, '')}" for name, value in node.value)
    raise argparse.ArgumentTypeError("it takes one value, on the same line.")


def _plain(node: Any) -> Any:
    if node.id == "mapping":
        return {str(key.value): _plain(value) for key, value in node.value}
    if node.id == "sequence":
        return list(map(_plain, node.value))
    return {"true": True, "false": False}.get(node.value.lower(), node.value)
