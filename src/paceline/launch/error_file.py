"""A rank's uncaught exception, left in a file for its launcher.

1. The launcher gives each rank a path in `PACELINE_ERROR_FILE`.
2. The rank calls `install` when it makes its first `Accelerator` or `PartialState`. That writes an empty record.
3. An uncaught exception replaces the record with its time and traceback.
4. If the rank has failed, the launcher calls `read`. No file means that the rank never came to step 2.

A record is replaced in one step, so a rank that is killed leaves no part of one. Python prints the exception as usual,
unless all it says is that another rank is gone.
"""

import json
import os
import re
import sys
import time
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any

from paceline.config import environment
from paceline.core import files

LOST_PEER = "the connection to another process is lost"
_SIGNS_OF_LOST_PEER = (
    rf"(?is)gloo.*(closed by peer|reset by peer|broken pipe)|ncclRemoteError|remote process exited|{LOST_PEER}"
)

_paths: dict[int, Path] = {}
"""By process id, so that a forked child has none."""


def install() -> None:
    """Record this process's uncaught exception, if a launcher has asked for that. Later calls do nothing."""
    name = environment.take(environment.ERROR_FILE)
    if name is None:
        return
    path = _paths[os.getpid()] = Path(name)
    previous_hook = sys.excepthook
    pid = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        # A forked process, such as a loader worker, inherits the hook but is not the rank.
        if os.getpid() == pid and isinstance(error, Exception):
            lost_peer = tells_of_lost_peer(error)
            raised_at = time.time()
            text = "".join(traceback.format_exception(error))
            is_recorded = _write(path, {"time": raised_at, "traceback": text, "lost_peer": lost_peer})
            if is_recorded and lost_peer:  # The launcher shows all of it if it finds no better cause.
                print(f"Stopping, because {LOST_PEER}.", file=sys.stderr)
                return
        previous_hook(kind, error, frames)

    _write(path, {})  # This also replaces what an earlier command of the same shell script has left.
    sys.excepthook = hook


def tells_of_lost_peer(error: BaseException) -> bool:
    """Whether all that an exception says is that another rank is gone."""
    is_from_store = type(error).__name__ == "DistNetworkError"
    return is_from_store or (isinstance(error, RuntimeError) and re.search(_SIGNS_OF_LOST_PEER, str(error)) is not None)


def record_lost_peer() -> None:
    """This rank is about to be ended because of another, unless it has recorded a reason of its own."""
    if (path := _paths.get(os.getpid())) is not None and not read(path):
        _write(path, {"time": time.time(), "traceback": "", "lost_peer": True})


def record_hang(sentence: str) -> None:
    """This rank has found that the job hangs, and is about to end."""
    if (path := _paths.get(os.getpid())) is not None:
        _write(path, {"time": time.time(), "traceback": "", "lost_peer": False, "hang": sentence})


def read(path: Path) -> dict[str, Any] | None:
    """The `time`, `traceback` and `lost_peer` of a rank's exception; empty if it raised none; `None` if unknown."""
    return dict(json.loads(path.read_text())) if path.exists() else None


def _write(path: Path, record: dict[str, Any]) -> bool:
    try:
        with files.replacing(path) as draft:
            draft.write_text(json.dumps(record))
    except OSError:  # The launcher is gone, or the rank runs in a container that does not see its folder.
        return False
    return True
