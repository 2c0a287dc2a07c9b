"""Reading a setting's value from text, the same for a flag and for a config file.

Each parser raises `ArgumentTypeError`, with the valid values, for a text that it cannot read.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from paceline.cli.arguments import at_least, nearest
from paceline.config.choices import SHARDING_STRATEGIES
from paceline.core.checks import parse_boolean

_RDZV_NUMBERS = (
    "timeout",
    "join_timeout",
    "last_call_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "read_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
)
_RDZV_OTHERS = ("is_host", "store_type", "use_libuv", "rank", "etcd_prefix", "protocol", "cacert", "cert", "key")


def boolean(text: str) -> bool:
    """True or false, in any of the usual spellings."""
    value = parse_boolean(text)
    if value is None:
        raise ArgumentTypeError(f"{text!r} is not valid. Use true or false.")
    return value


def one_of(*valid: str) -> Callable[[str], str]:
    """A parser of these names, in any letter case and with hyphens or underscores. It gives the spelling in `valid`."""
    spellings = {_plain(name): name for name in valid}

    def parse(text: str) -> str:
        # A YAML library reads an unquoted `no` as a boolean, and writes it back as `false`.
        wanted = "no" if parse_boolean(text) is False and "no" in spellings else _plain(text)
        if wanted not in spellings:
            hint = nearest(text.upper() if valid[0].isupper() else text.lower(), valid)
            raise ArgumentTypeError(f"{text!r} is not valid. Use one of: {', '.join(valid)}.{hint}")
        return spellings[wanted]

    return parse


def backend(text: str) -> str:
    """A compiler's name, unchecked: torch knows the valid ones, and only the ranks import its compiler."""
    return "no" if parse_boolean(text) is False else text.strip()


def seconds(text: str) -> float:
    """A positive number, which may have a fraction."""
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not valid. Use a positive number of seconds.")
    return float(text)


def norm(text: str) -> float | None:
    """A number that is not negative. `auto` and `none` give none."""
    if _plain(text) in ("auto", "none"):
        return None
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text.strip()):
        raise ArgumentTypeError(f"{text!r} is not valid. Use a number of at least 0, such as 1.0.")
    return float(text)


def steps_or_auto(text: str) -> int | None:
    """A positive integer. `auto` gives none."""
    return None if _plain(text) == "auto" else at_least(1)(text)


def optional(text: str) -> str | None:
    """Any text but `none`, which gives none."""
    return None if _plain(text) == "none" else text.strip()


def count(text: str) -> int:
    """A whole number that may be large, and so is typed as 1e8 or 100_000_000."""
    if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", text.strip()):
        return round(float(text))
    return at_least(0)(text.replace("_", ""))


def machines(text: str) -> int | str:
    """A number, or a range as `FEWEST:MOST`."""
    parts = [part.strip().removesuffix(".0") for part in text.split(":")]
    if len(parts) > 2 or not all(map(str.isdecimal, parts)) or not 1 <= int(parts[0]) <= int(parts[-1]):
        raise ArgumentTypeError(f"{text!r} is not valid. Use an integer of at least 1, or a range such as 2:4.")
    return int(parts[0]) if len(parts) == 1 else ":".join(parts)


def machine_range(num_machines: int | str) -> tuple[int, int]:
    """The fewest and the most machines that a result of `machines` allows."""
    bounds = str(num_machines).split(":")
    return int(bounds[0]), int(bounds[-1])


def names(text: str) -> str:
    """A list such as `A, B` or `['A', 'B']`, as `A,B`."""
    parts = [part.strip(" '\"") for part in text.strip("[] ").split(",")]
    return ",".join(part for part in parts if part)


def devices(text: str) -> str:
    """`all`, or a list of GPUs by their numbers or UUIDs."""
    listed = names(text)
    if listed.lower() == "all":
        return "all"
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-\S+", device) for device in listed.split(",")):
        raise ArgumentTypeError(f"{text!r} is not valid. Use all, or device numbers such as 0,2.")
    return listed


def sharding(text: str) -> str:
    """FSDP1's strategy, which older files give by its number."""
    if text.strip().isdecimal():
        number = at_least(1, len(SHARDING_STRATEGIES))(text)
        return SHARDING_STRATEGIES[number - 1]
    return one_of(*SHARDING_STRATEGIES)(text)


def resharding(text: str) -> bool | int | str:
    """FSDP2's true or false, or in its place a strategy's name or number, which the plugin resolves."""
    if (reshards := parse_boolean(text)) is not None:
        return reshards
    return int(text) if text.strip().isdecimal() else one_of(*SHARDING_STRATEGIES, "true", "false")(text)


def tee(text: str) -> str:
    """Which streams also go to files, in torchrun's notation."""
    if not re.fullmatch(r"[0-3]|\d:[0-3](,\d:[0-3])*", text.strip()):
        raise ArgumentTypeError(
            f"{text!r} is not valid. Use 1 for stdout, 2 for stderr, 3 for both, or one for each local rank: 0:3,1:2."
        )
    return text.strip()


def rendezvous_settings(text: str) -> str:
    """`KEY=VALUE,...` with keys that torch knows. It would ignore a misspelled one."""
    for key, value in pairs(text).items():
        if key not in _RDZV_NUMBERS + _RDZV_OTHERS or not value:
            hint = "" if key in _RDZV_NUMBERS else nearest(key, _RDZV_NUMBERS + _RDZV_OTHERS)
            raise ArgumentTypeError(f"{key!r} is not valid. Use torch's rendezvous settings, as KEY=VALUE,...{hint}")
        if key in _RDZV_NUMBERS and not (value.isdecimal() and int(value)):
            raise ArgumentTypeError(f"{key}={value} is not valid. Use an integer of at least 1.")
    return text


def pairs(text: str) -> dict[str, str]:
    """`KEY=VALUE,...` as a dict."""
    parts = [part.partition("=") for part in text.split(",") if part.strip()]
    return {key.strip(): value.strip() for key, _, value in parts}


def _plain(text: str) -> str:
    return text.strip().lower().replace("-", "_")
