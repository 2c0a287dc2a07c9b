"""Leaves a rank's uncaught exception where its launcher finds it.

Python imports this as it starts, so the script itself runs as under plain `python`, whether or not it uses Paceline.
It may be another interpreter than the launcher's, and so can rely on the standard library only.
"""

from __future__ import annotations

import os
import sys

VARIABLE = "PACELINE_ERROR_FILE"
_LOST_PEER = r"(?is)gloo.*(closed by peer|reset by peer|broken pipe)|ncclRemoteError|remote process exited"


def record_exceptions(path: str) -> None:
    previous, process = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, frames: object) -> None:
        import json
        import re
        import time
        import traceback

        lost_peer = isinstance(error, RuntimeError) and re.search(_LOST_PEER, str(error)) is not None
        if os.getpid() == process and isinstance(error, Exception) and os.path.isdir(os.path.dirname(path)):
            now, text = time.time(), "".join(traceback.format_exception(kind, error, error.__traceback__))
            with open(f"{path}.part", "w") as file:
                json.dump({"time": now, "traceback": text, "lost_peer": lost_peer}, file)
            os.replace(f"{path}.part", path)
            if lost_peer:  # The launcher shows all of it if it finds no better cause.
                print("Stopping, because the connection to another process is lost.", file=sys.stderr)
                return
        previous(kind, error, error.__traceback__)

    if os.path.exists(path):  # An earlier command of the same shell script left it.
        os.remove(path)
    sys.excepthook = hook


def _step_aside() -> None:
    """Leave the path as the user had it, and run the `sitecustomize` that this one hides."""
    from importlib import machinery, util

    here = os.path.dirname(__file__)
    sys.path.remove(here)
    rest = [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if VARIABLE in os.environ:
        record_exceptions(os.environ.pop(VARIABLE))
    _step_aside()
