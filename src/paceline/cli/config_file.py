"""Reading Accelerate's config files, as its versions wrote them and as people type them."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.cli import config_keys, parsers
from paceline.cli.config_keys import Keys
from paceline.cli.settings import SETTINGS
from paceline.config import environment
from paceline.core import pickling
from paceline.core.errors import ConfigurationError

_NOTHING = ("", "~", "null", "none")
_MOST_BYTES = 1 << 18
_MOST_LEVELS = 20
_MOST_VALUES = 100_000


@pickling.pickled("path", "contents")
@dataclass(frozen=True, slots=True)
class Config:
    """A config file that has been read and checked. `load_config_from_file` makes one.

    Args:
        path: Where the file is.
        contents: Its keys and values. A section is a dict, and a key that has no value is left out.
    """

    path: Path
    contents: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """List the file's settings.

        Returns:
            A new dict of its keys and values, each in its one valid spelling. The sections are not copied.
        """
        return dict(self.contents)


def load_config_from_file(config_file: str | Path | None = None) -> Config:
    """Read a config file for `paceline launch`. This needs no job, and waits for no other rank.

    Args:
        config_file: A YAML or JSON file. By default, the one that `paceline config` and `accelerate config` write.

    Returns:
        The file's path and contents. `to_dict()` gives the settings.

    Raises:
        ConfigurationError: The file is missing, empty or not valid YAML, or has an unknown key, a repeated one, or a
            value that is not valid. The message gives the line.
    """
    path = environment.default_config_file() if config_file is None else Path(config_file).expanduser()
    if not path.exists() or path.is_dir():
        raise ConfigurationError(f"The config file {path} does not exist. `paceline config` writes one.")
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ConfigurationError(
            f"{path} has more than {_MOST_BYTES >> 10} kB, which no config file needs. Check the path."
        )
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
        _check_extent(path, yaml.parse(data, yaml.BaseLoader))
        # Nodes keep their lines and their text: loaded, `no` would be False and the range `1:2` would be 62.
        root = yaml.compose(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise ConfigurationError(_explain_syntax(path, error)) from None
    except yaml.YAMLError as error:
        raise ConfigurationError(
            f"{path} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8."
        ) from None
    if root is None or not root.value:
        raise ConfigurationError(
            f"{path} is empty. Write settings such as `num_processes: 2`, or run `paceline config`."
        )
    return _section(path, root, config_keys.KEYS, None)


def _check_extent(path: Path, events: Iterable[Any]) -> None:
    """Refuse what would take long to read or would exhaust the stack. An alias counts as all that it stands for."""
    import yaml

    anchored: dict[str, tuple[int, int]] = {}
    around = [_Collection(None)]
    for event in events:
        values = levels = 0
        if isinstance(event, yaml.CollectionStartEvent):
            around.append(_Collection(event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = around.pop()
            values = ended.values
            levels = ended.levels + 1
            anchored[ended.anchor or ""] = values, levels
        elif isinstance(event, yaml.AliasEvent):
            if any(collection.anchor == event.anchor for collection in around):
                raise _fault(path, event, f"the alias *{event.anchor} is a part of itself. Write the value out.")
            values, levels = anchored.get(str(event.anchor), (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            values = 1
        around[-1].values += values
        around[-1].levels = max(around[-1].levels, levels)
        if len(around) - 1 + levels > _MOST_LEVELS:
            raise _fault(path, event, f"this is nested more than {_MOST_LEVELS} levels deep, which no setting is.")
        if around[-1].values > _MOST_VALUES:
            raise _fault(path, event, f"the aliases make more than {_MOST_VALUES:,} values. Write the settings out.")


@dataclass
class _Collection:
    """A YAML list or mapping, as far as it has been read."""

    anchor: str | None
    values: int = 1
    levels: int = 0


def _explain_syntax(path: Path, error: Any) -> str:
    mark = error.problem_mark
    if "'\\t'" in error.problem:
        return f"{path}, line {mark.line + 1}: YAML does not allow tabs. Use spaces."
    begun = error.context_mark or mark
    lines = f"line {mark.line + 1}"
    if begun.line != mark.line:
        lines += f" (or what begins in line {begun.line + 1})"
    return (
        f"{path}, {lines}: this is not valid YAML ({', '.join(filter(None, (error.context, error.problem)))}). Each "
        "line must be `key: value`, with a space after the colon, and indented like the others of its section."
    )


def _section(path: Path, node: Any, keys: Keys, name: str | None) -> dict[str, Any]:
    """The contents of a section that may hold `keys`. The top level has no name."""
    if node.id != "mapping":
        raise _fault(path, node, f"{name or 'the file'} must hold lines of `key: value`, with a space after the colon.")
    entries = [(_normal_spelling(key_node), key_node, value_node) for key_node, value_node in node.value]
    # SageMaker's files have other keys and other types, and it is the environment that has to be named.
    if any(key == "compute_environment" and "sagemaker" in str(value.value).lower() for key, _, value in entries):
        return {"compute_environment": "AMAZON_SAGEMAKER"} | {key: _unchecked(value) for key, _, value in entries}
    contents: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, key_node, value_node in entries:
        if key not in keys:
            raise _fault(path, key_node, config_keys.explain_unknown(str(key_node.value), key, name))
        if key in lines:
            raise _fault(path, key_node, f"{key} is already set in line {lines[key]}. Keep one of the two.")
        lines[key] = key_node.start_mark.line + 1
        if _is_blank(value_node):
            continue
        try:
            contents[key] = _value(path, value_node, key, keys[key])
        except argparse.ArgumentTypeError as error:
            raise _fault(path, key_node, f"{key}: {error}") from None
    return contents


def _fault(path: Path, node: Any, message: str) -> ConfigurationError:
    return ConfigurationError(f"{path}, line {node.start_mark.line + 1}: {message}")


def _normal_spelling(key_node: Any) -> str:
    return str(key_node.value).strip().lower().replace("-", "_")


def _is_blank(node: Any) -> bool:
    return not node.value or (node.id == "scalar" and node.value.strip().lower() in _NOTHING)


def _value(path: Path, node: Any, key: str, reader: Any) -> Any:
    """`reader` is the key's entry in its `Keys`."""
    if reader is None:
        return _unchecked(node)
    if isinstance(reader, dict):
        return _section(path, node, reader, key)
    return reader(_text(node, key))


def _text(node: Any, key: str) -> str:
    """A value as it would be typed after its flag. Some settings also take a YAML list or mapping."""
    if node.id == "scalar":
        return str(node.value)
    parse = SETTINGS[key].parse if key in SETTINGS else None
    if node.id == "sequence" and parse in (parsers.devices, parsers.names):
        return ",".join(_text(item, "") for item in node.value)
    if node.id == "mapping" and parse is parsers.rendezvous_settings:
        return ",".join(f"{_text(name, '')}={_text(value, '')}" for name, value in node.value)
    raise argparse.ArgumentTypeError("it takes one value, on the same line.")


def _unchecked(node: Any) -> Any:
    """The value of a key that belongs to another back end."""
    if node.id == "mapping":
        return {str(key.value): _unchecked(value) for key, value in node.value}
    if node.id == "sequence":
        return list(map(_unchecked, node.value))
    # YAML's own two literals. Nothing says that this value is a switch, so a `1` or an `n` stays text.
    return {"true": True, "false": False}.get(node.value.lower(), node.value)
