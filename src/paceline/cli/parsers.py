"""Reading a setting's value from text, the same for a flag and for a config file."""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable

from paceline.cli.arguments import at_least, nearest

_TRUE, _FALSE = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0")
_SHARDING = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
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
    if text.strip().lower() not in _TRUE + _FALSE:
        raise ArgumentTypeError(f"{text!r} is not valid. Use true or false.")
    return text.strip().lower() in _TRUE


def one_of(*valid: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        spellings = {_plain(it): it for it in valid}
        # A YAML library reads an unquoted `no` as a boolean, and writes it back as `false`.
        wanted = "no" if _plain(text) in _FALSE and "no" in spellings else _plain(text)
        if wanted not in spellings:
            hint = nearest(text.upper() if valid[0].isupper() else text.lower(), valid)
            raise ArgumentTypeError(f"{text!r} is not valid. Use one of: {', '.join(valid)}.{hint}")
        return spellings[wanted]

    return parse


def backend(text: str) -> str:
    """torch knows the valid names, and only the ranks import its compiler."""
    return "no" if _plain(text) in _FALSE else text.strip()


def seconds(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text.strip()) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not valid. Use a positive number of seconds.")
    return float(text)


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


def names(text: str) -> str:
    return ",".join(filter(None, (part.strip(" '\"") for part in text.strip("[] ").split(","))))


def devices(text: str) -> str:
    listed = names(text)
    if listed.lower() == "all":
        return "all"
    if not all(re.fullmatch(r"\d+|(GPU|MIG)-\S+", it) for it in listed.split(",")):
        raise ArgumentTypeError(f"{text!r} is not valid. Use all, or device numbers such as 0,2.")
    return listed


def sharding(text: str) -> str:
    """FSDP1's strategy, which older files give by its number."""
    return _SHARDING[at_least(1, len(_SHARDING))(text) - 1] if text.strip().isdecimal() else one_of(*_SHARDING)(text)


def resharding(text: str) -> bool | int | str:
    if _plain(text) in _TRUE + _FALSE:
        return boolean(text)
    return int(text) if text.strip().isdecimal() else one_of(*_SHARDING, "true", "false")(text)


def tee(text: str) -> str:
    if not re.fullmatch(r"[0-3]|\d:[0-3](,\d:[0-3])*", text.strip()):
        raise ArgumentTypeError(
            f"{text!r} is not valid. Use 1 for stdout, 2 for stderr, 3 for both, or one for each local rank: 0:3,1:2."
        )
    return text.strip()


def rendezvous_settings(text: str) -> str:
    for key, value in pairs(text).items():
        if key not in _RDZV_NUMBERS + _RDZV_OTHERS or not value:
            hint = "" if key in _RDZV_NUMBERS else nearest(key, _RDZV_NUMBERS + _RDZV_OTHERS)
            raise ArgumentTypeError(f"{key!r} is not valid. Use torch's rendezvous settings, as KEY=VALUE,...{hint}")
        if key in _RDZV_NUMBERS and not (value.isdecimal() and int(value)):
            raise ArgumentTypeError(f"{key}={value} is not valid. Use an integer of at least 1.")
    return text


def pairs(text: str) -> dict[str, str]:
    parts = [part.partition("=") for part in text.split(",") if part.strip()]
    return {key.strip(): value.strip() for key, _, value in parts}


def _plain(text: str) -> str:
    return text.strip().lower().replace("-", "_")
