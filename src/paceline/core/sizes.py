"""Reading sizes such as `"500MB"` and `"2GiB"`."""

import re
from typing import Any

from paceline.core.errors import ConfigurationError

_PREFIXES = ("", "K", "M", "G", "T")
_SIZE = re.compile(
    r"\s*(?P<number>\d+\.?\d*|\.\d+)\s*(?:(?P<prefix>[KMGT])(?P<binary>i)?)?(?P<unit>B)?\s*", re.IGNORECASE
)


def size_in_bytes(name: str, size: Any, *, minimum: int = 0, small_b_is_bits: bool = False) -> int:
    """The bytes in a user's size.

    Args:
        name: The argument that holds it, for the error.
        size: A whole number of bytes, or a number and a unit in any letter case. KB to TB are powers of 1,000, and
            KiB to TiB of 1,024.
        minimum: The fewest bytes that are valid.
        small_b_is_bits: Read `"8Gb"` as 10**9 bytes. Accelerate does so for memory budgets and not for the size of a
            shard, and a script has to get the same device map and the same files from either library.

    Raises:
        ConfigurationError: `size` is no size, or is below `minimum`.
    """
    count = None
    if isinstance(size, str):
        count = _parse(size, small_b_is_bits)
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        count = int(size)
    if count is None or count < minimum:
        raise ConfigurationError(
            f"{name}={size!r} is not a size. Use a whole number of bytes from {minimum} up, or text such as '500MB' "
            "or '2GiB'."
        )
    return count


def _parse(text: str, small_b_is_bits: bool) -> int | None:
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    base = 1024 if match["binary"] else 1000
    power = _PREFIXES.index((match["prefix"] or "").upper())
    count = int(float(match["number"]) * base**power)
    is_bits = small_b_is_bits and match["unit"] == "b" and not match["binary"]
    return count // 8 if is_bits else count
