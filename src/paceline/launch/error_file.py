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

_LOST_PEER = r"(?is)gloo.*(closed by peer|reset by peer|broken pipe)|ncclRemoteError|remote process exited"


def install() -> None:
    """Record this process's uncaught exception, if a launcher has asked for that. Later calls do nothing."""
    name = environment.take(environment.ERROR_FILE)
    if name is None:
        return
    path = Path(name)
    previous_hook = sys.excepthook
    pid = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        # A forked process, such as a loader worker, inherits the hook but is not the rank.
        if os.getpid() == pid and isinstance(error, Exception):
            lost_peer = isinstance(error, RuntimeError) and re.search(_LOST_PEER, str(error)) is not None
            raised_at = time.time()
            text = "".join(traceback.format_exception(error))
            is_recorded = _write(path, {"time": raised_at, "traceback": text, "lost_peer": lost_peer})
            if is_recorded and lost_peer:  # The launcher shows all of it if it finds no better cause.
                print("Stopping, because the connection to another process is lost.", file=sys.stderr)
                return
        previous_hook(kind, error, frames)

    _write(path, {})  # This also replaces what an earlier command of the same shell script has left.
    sys.excepthook = hook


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
