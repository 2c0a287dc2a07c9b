"""Reading the file of an offline wandb run, for which wandb has no reader in Python.

The file is a LevelDB log. After a header come blocks of 32 KiB, which are filled with chunks that each have a header
too. A message is one chunk, or several if it crosses the end of a block.
"""

import importlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_BLOCK_BYTES = 32768
_HEADER_BYTES = 7
_CHECKSUM_BYTES = 4
_ONLY_CHUNK = 1
_LAST_CHUNK = 4


def read_history(path: Path) -> Iterator[dict[str, Any]]:
    """The rows of logged values, with slashes in the keys of nested ones, up to where a kill cut the file."""
    parse = importlib.import_module("wandb.proto.wandb_internal_pb2").Record.FromString
    for message in _read_messages(path):
        row = {
            "/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in parse(message).history.item
        }
        if "_step" in row:
            # Media are stored as dicts.
            yield row | {key.removesuffix("/_type"): None for key in row if key.endswith("/_type")}


def _read_messages(path: Path) -> Iterator[bytes]:
    message = b""
    offset = _HEADER_BYTES
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            while offset + _HEADER_BYTES <= len(block):
                size, kind = struct.unpack_from("<HB", block, offset + _CHECKSUM_BYTES)
                offset += _HEADER_BYTES + size
                if offset > len(block):
                    return
                message += block[offset - size : offset]
                if kind in (_ONLY_CHUNK, _LAST_CHUNK):
                    yield message
                    message = b""
            offset = 0
