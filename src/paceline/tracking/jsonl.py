"""JSON Lines, which needs no library."""

import json
import mmap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.core.errors import ConfigurationError, TrackingWarning, warn
from paceline.tracking.files import FileTracker, Record
from paceline.tracking.values import flat, to_json

_OWN = ("_step", "_timestamp")


class JSONLinesTracker(FileTracker):
    """Writes a line for each `log` to `logging_dir/run_name/metrics.jsonl`. `tracker` is that file's path."""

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
                    self._keep(path, last + b"\n")
                    file.truncate(size - len(last))
        return path

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        if refused := [*options, *(key for key in _OWN if key in values)]:
            raise ConfigurationError(f"The jsonl tracker cannot take {refused[0]!r}. Rename it or leave it out.")
        line = to_json({"_step": step, "_timestamp": time.time(), **values})
        self._make_way(flat(values), step or 0)
        with self.tracker.open("a") as file:
            file.write(line + "\n")

    def _records(self) -> Iterator[Record]:
        path, start = self.tracker, 0
        with path.open("rb") as file:
            for line in file:
                if entry := _parse(line):
                    step, when = entry.pop("_step"), entry.pop("_timestamp")
                    if when > self._since:
                        yield Record(path, start, len(line), when, step or 0, tuple(flat(entry)))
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
    return entry if isinstance(entry, dict) and all(key in entry for key in _OWN) else None
