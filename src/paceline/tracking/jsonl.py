"""JSON Lines, which needs no library."""

import json
import mmap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.tracking.files import FileTracker, LogRecord
from paceline.tracking.values import flatten, to_json

_OWN_KEYS = ("_step", "_timestamp")


class JSONLinesTracker(FileTracker):
    """Writes a line of JSON for each `log`, on the main rank. `log_with="jsonl"` makes one.

    A line holds `_step`, `_timestamp` and the values. The file is `logging_dir/run_name/metrics.jsonl`, and `tracker`
    is its path. The hyperparameters go to `config.json` beside it.

    Args:
        run_name: The name of the run's folder.
        logging_dir: The local directory in which that folder is made.

    Raises:
        ConfigurationError: `logging_dir` is not a local path.
    """

    name = "jsonl"

    def _open(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / "metrics.jsonl"
        with path.open("a+b") as file:
            if size := file.tell():
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    last = data[data.rfind(b"\n") + 1 :]
                if _parse(last):  # An editor has dropped the last line's end.
                    file.write(b"\n")
                elif last:  # A kill cut the line short.
                    self._keep_superseded(path, last + b"\n")
                    file.truncate(size - len(last))
        return path

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        if refused := [*options, *(key for key in _OWN_KEYS if key in values)]:
            raise ConfigurationError(f"The jsonl tracker cannot take {refused[0]!r}. Rename it or leave it out.")
        line = to_json({"_step": step, "_timestamp": time.time(), **values})
        self._make_way(flatten(values), step or 0)
        with self.tracker.open("a") as file:
            file.write(line + "\n")

    def _records(self) -> Iterator[LogRecord]:
        path = self.tracker
        start = 0
        with path.open("rb") as file:
            for line in file:
                if entry := _parse(line):
                    step = entry.pop("_step")
                    timestamp = entry.pop("_timestamp")
                    if timestamp > self._since:
                        yield LogRecord(path, start, len(line), timestamp, step or 0, tuple(flatten(entry)))
                elif line.strip():
                    warn(
                        f"{path} has lines that the jsonl tracker did not write. They stay as they are.",
                        TrackingWarning,
                    )
                start += len(line)

    def _close(self, discard: bool) -> None:
        """No file stays open."""


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if isinstance(entry, dict) and all(key in entry for key in _OWN_KEYS) else None
