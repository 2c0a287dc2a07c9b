"""Resuming on a tracker that writes files: records that the job logs again are moved out of them.

1. At a resume, `_ahead` gets the records that are later than the checkpoint.
2. The first time that the job writes one of their keys, `_make_way` finds that key's first record at this step or
   a later one. That record and all that were logged after it will come again, so they are cut out of their files.
3. The key's other records stay for good, and leave `_ahead`.

Invariants: what is cut is first appended to a file in `superseded/`, and each record in `_ahead` has its present place.
"""

import os
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from paceline.config.options import StrPath
from paceline.core.errors import ConfigurationError
from paceline.tracking.builtin import BuiltInTracker, RunPosition
from paceline.tracking.values import to_json


@dataclass(slots=True, eq=False)
class LogRecord:
    """A line or an event in a tracker's file: where its bytes are, and what it is about."""

    path: Path
    start: int
    size: int
    time: float
    step: int
    keys: tuple[str, ...]


class FileTracker(BuiltInTracker):
    """The base of trackers whose run is a local folder."""

    requires_logging_directory = True
    _PICKLED: tuple[str, ...] = (*BuiltInTracker._PICKLED, "run_name", "logging_dir", "_created")
    _NOT_PICKLED = (*BuiltInTracker._NOT_PICKLED, "_keys_ahead")
    _ahead: list[LogRecord] | None
    _keys_ahead: frozenset[str] = frozenset()
    """The keys of `_ahead`'s records, so that other keys are written without a search."""

    def __init__(self, run_name: str, logging_dir: StrPath) -> None:
        if not isinstance(logging_dir, str | os.PathLike) or "://" in os.fspath(logging_dir):
            raise ConfigurationError(f"logging_dir={logging_dir!r} is not valid. Use the path of a local directory.")
        self.run_name = run_name
        self.logging_dir = os.path.abspath(Path(logging_dir).expanduser() / run_name)
        self._created = time.time()

    @property
    def _folder(self) -> Path:
        return self._scratch or Path(self.logging_dir)

    def _records(self) -> Iterable[LogRecord]:
        """Those later than `_since`, in the order in which they were logged."""
        raise NotImplementedError

    def _is_gone(self) -> bool:
        return not self._folder.exists()

    def _begin_anew(self) -> None:
        self._keys_ahead = frozenset()

    def _configure(self, values: dict[str, Any]) -> None:
        path = self._folder / "config.json"
        text = to_json(values, indent=1) + "\n"
        if path.exists() and (earlier := path.read_bytes()) != text.encode():
            self._keep_superseded(path, earlier)
        path.write_text(text)

    def _resume(self, position: RunPosition, repeats: bool) -> None:
        super()._resume(position, repeats)
        if repeats and self._has_logged and self._since < self._created:
            # What this job logged on its way to the resume is in the files twice.
            self._remove([record for record in self._ahead or () if record.time >= self._created])

    def _look_ahead(self, position: RunPosition) -> None:
        records = list(self._records())
        self._set_ahead(records)
        if not self._since:
            earlier = [record for record in records if record.time < self._created]
            own = [record for record in records if record.time >= self._created]
            if earlier:
                self._begin_again(earlier, own)
            self._set_ahead([])

    def _begin_again(self, earlier: list[LogRecord], own: list[LogRecord]) -> None:
        """There was no checkpoint: the records of `earlier` jobs go, and this job's `own` stay."""
        self._remove(earlier)

    def _set_ahead(self, records: list[LogRecord]) -> None:
        self._ahead = records
        self._keys_ahead = frozenset(key for record in records for key in record.keys)

    def _make_way(self, keys: Collection[str], step: int) -> None:
        """Remove what the records about to be written replace.

        Not all that came after the checkpoint: a loop that logs after it saves will not log that step again.
        """
        if not self._ahead or self._keys_ahead.isdisjoint(keys):
            return
        wanted = set(keys)
        matching = [record for record in self._ahead if not wanted.isdisjoint(record.keys)]
        if self._has_trained is not None and not self._has_trained():
            # This may be an evaluation of an old checkpoint, which repeats none of the training after it.
            self._remove(_first_of_each_series(matching, step))
            return
        first = next((record for record in matching if record.step >= step), None)
        if first is not None:
            self._remove(self._ahead[self._ahead.index(first) :])
        self._set_ahead([record for record in self._ahead if wanted.isdisjoint(record.keys)])

    def _remove(self, records: list[LogRecord]) -> None:
        """Move records of `_ahead` from their files to `superseded/`."""
        gone = set(records)
        for path in {record.path for record in records}:
            self._cut(path, gone)
        self._set_ahead([record for record in self._ahead or () if record not in gone])

    def _cut(self, path: Path, gone: set[LogRecord]) -> None:
        """Rewrite one file from its first record that goes. Bytes that belong to no record in `gone` stay."""
        records = sorted((record for record in self._ahead or () if record.path == path), key=attrgetter("start"))
        tail_start = min(record.start for record in records if record in gone)
        with path.open("r+b") as file:
            file.seek(tail_start)
            tail = file.read()
            removed = bytearray()
            kept = bytearray()
            done = 0
            for record in records:
                start = record.start - tail_start
                record.start -= len(removed)
                if record in gone:
                    kept += tail[done:start]
                    done = start + record.size
                    removed += tail[start:done]
            self._keep_superseded(path, bytes(removed))
            file.seek(tail_start)
            file.write(kept + tail[done:])
            file.truncate()

    def _keep_superseded(self, path: Path, data: bytes) -> None:
        # TensorBoard reads every file that has `tfevents` in its name.
        name = path.relative_to(self._folder).with_name(path.name.replace("tfevents", "old") + ".old")
        target = self._folder / "superseded" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.write(data)


def _first_of_each_series(records: list[LogRecord], step: int) -> list[LogRecord]:
    """For each folder and set of keys, the first record at `step`."""
    firsts: dict[tuple[Path, tuple[str, ...]], LogRecord] = {}
    for record in records:
        if record.step == step:
            firsts.setdefault((record.path.parent, record.keys), record)
    return list(firsts.values())
