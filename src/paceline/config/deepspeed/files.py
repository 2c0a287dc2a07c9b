"""Reading a DeepSpeed config in each form that Accelerate takes."""

import base64
import binascii
import copy
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from paceline.core.errors import ConfigurationError

UNNAMED = "The DeepSpeed config"
"""What messages call a config that came from no file."""

_SYNTAX_HINTS = {
    r"//|/\*|#": "JSON has no comments: remove this one.",
    r"[]}]|,\s*[]}]": "JSON allows no comma after the last entry.",
    r"['\u2018\u2019\u201c\u201d]": 'Use straight double quotes, as in "auto".',
    r"True|False|None|TRUE|FALSE": "Write true, false and null in lower case.",
    r"```": "Remove the lines with the backticks.",
    r"auto": 'Put auto in double quotes: "auto".',
    r"\xa0": "This is a non-breaking space. Use plain ones.",
}
"""By what stands where the parser has stopped."""


def read(given: Any) -> tuple[dict[str, Any], str]:
    """A new dict, and what messages call it, from a dict, a path, or JSON as text or in base64."""
    if isinstance(given, Mapping):
        return copy.deepcopy(dict(given)), UNNAMED
    if not isinstance(given, str | os.PathLike):
        raise ConfigurationError(f"{UNNAMED} must be a dict or a file's path, but is of type {type(given).__name__}.")
    text = os.fspath(given)
    if os.path.isfile(path := os.path.expanduser(text)):
        return _parsed(Path(path).read_bytes(), text), text
    if text.lstrip().startswith("{"):
        return _parsed(text.encode(), UNNAMED), UNNAMED
    if decoded := _from_base64(text):
        return _parsed(decoded, UNNAMED), UNNAMED
    raise ConfigurationError(f"The DeepSpeed config file {text} does not exist. A path counts from {Path.cwd()}.")


def _from_base64(text: str) -> bytes | None:
    try:
        decoded = base64.b64decode(text.encode(), altchars=b"-_", validate=True)
    except binascii.Error:
        return None
    return decoded if decoded.lstrip().startswith(b"{") else None


def _parsed(data: bytes, name: str) -> dict[str, Any]:
    try:
        # Given bytes, this also takes a BOM, and the UTF-16 that PowerShell writes.
        config = json.loads(data, object_pairs_hook=partial(_without_repeats, name))
    except UnicodeDecodeError:
        raise ConfigurationError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ConfigurationError(_explain_syntax(name, error)) from None
    if not isinstance(config, dict):
        raise ConfigurationError(f'{name} must hold one object, such as {{"zero_optimization": {{"stage": 2}}}}.')
    return config


def _without_repeats(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section and section[key] != value and not is_comment(key):
            raise ConfigurationError(f'{name} has "{key}" twice, with different values. Keep one of the two.')
        section[key] = value
    return section


def is_comment(key: str) -> bool:
    """Whether a key is of the kind with which people put a comment into JSON."""
    return key.startswith(("_", "//", "#", "$")) or key.lower() in ("comment", "comments", "description")


def _explain_syntax(name: str, error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return f'{name} is empty. Write a config such as {{"zero_optimization": {{"stage": 2}}}}.'
    rest = error.doc[error.pos :]
    hints = (hint for pattern, hint in _SYNTAX_HINTS.items() if re.match(pattern, rest))
    hint = next(hints, "Check the commas, the quotes and the braces up to there.")
    return f"{name}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). {hint}"
