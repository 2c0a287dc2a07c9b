"""Resuming on a tracker that writes files: records that the job logs again are moved out of them."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.config.options import StrPath
from paceline.core.errors import ConfigurationError
from paceline.tracking.builtin import BuiltIn, Position
from paceline.tracking.values import to_json


@dataclass(slots=True, eq=False)
class Record:
    path: Path
    start: int
    size: int
    time: float
    step: int
    keys: tuple[str, ...]


class FileTracker(BuiltIn):
    requires_logging_directory = True
    _ahead: list[Record] | None
    _undecided: set[str]

    def __init__(self, run_name: str, logging_dir: StrPath) -> None:
        if not isinstance(logging_dir, str | os.PathLike) or "://" in os.fspath(logging_dir):
            raise ConfigurationError(f"logging_dir={logging_dir!r} is not valid. Use the path of a local directory.")
        self.run_name = run_name
        self.logging_dir = os.path.abspath(Path(logging_dir).expanduser() / run_name)
        self._created = time.time()

    @property
    def _folder(self) -> Path:
        return self._scratch or Path(self.logging_dir)

    def _records(self) -> Iterator[Record]:
        """Those later than `_since`, in the order in which they were logged."""
        raise NotImplementedError

    def _configure(self, values: dict[str, Any]) -> None:
        path, text = self._folder / "config.json", to_json(values, indent=1) + "\n"
        if path.exists() and (earlier := path.read_bytes()) != text.encode():
            self._keep(path, earlier)
        path.write_text(text)

    def _join(self, position: Position, repeats: bool) -> None:
        super()._join(position, repeats)
        if repeats and self._has_logged and self._since < self._created:
            self._remove([it for it in self._ahead or () if it.time >= self._created])

    def _look_ahead(self, position: Position) -> None:
        self._close(discard=False)
        self._ahead = list(self._records())
        if not self._since:  # The job begins again.
            self._remove([it for it in self._ahead if it.time < self._created])
            self._ahead = None
        self._undecided = {key for it in self._ahead or () for key in it.keys}

    def _make_way(self, keys: Collection[str], step: int) -> None:
        """Remove what the records about to be written replace.

        Not all that came after the checkpoint: a loop that logs after it saves will not log that step again.
        """
        if not self._ahead or not (wanted := self._undecided.intersection(keys)):
            return
        same = [it for it in self._ahead if not wanted.isdisjoint(it.keys)]
        if self._has_trained is not None and not self._has_trained():
            # This may be an evaluation of an old checkpoint, which repeats none of the training after it.
            firsts = {(it.path.parent, it.keys): it for it in reversed(same) if it.step == step}
            self._remove(list(firsts.values()))
            return
        if (first := next((it for it in same if it.step >= step), None)) is not None:
            self._remove(self._ahead[self._ahead.index(first) :])
        self._ahead = [it for it in self._ahead if wanted.isdisjoint(it.keys)]
        self._undecided = {key for it in self._ahead for key in it.keys}

    def _remove(self, records: list[Record]) -> None:
        if not records:
            return
        self._close(discard=False)
        gone = set(records)
        for path in {it.path for it in records}:
            ours = sorted((it for it in self._ahead or () if it.path == path), key=lambda it: it.start)
            origin = min(it.start for it in ours if it in gone)
            with path.open("r+b") as file:
                file.seek(origin)
                tail, removed, kept, at = file.read(), bytearray(), bytearray(), 0
                for record in ours:
                    start = record.start - origin
                    record.start -= len(removed)
                    if record in gone:
                        kept += tail[at:start]
                        at = start + record.size
                        removed += tail[start:at]
                self._keep(path, bytes(removed))
                file.seek(origin)
                file.write(kept + tail[at:])
                file.truncate()
        self._ahead = [it for it in self._ahead or () if it not in gone]

    def _keep(self, path: Path, data: bytes) -> None:
        """Nothing is deleted. TensorBoard reads every file that has `tfevents` in its name."""
        name = path.relative_to(self._folder).with_name(path.name.replace("tfevents", "old") + ".old")
        target = self._folder / "superseded" / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.write(data)
