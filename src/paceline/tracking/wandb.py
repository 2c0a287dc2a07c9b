"""Weights & Biases."""

import glob
import importlib
import json
import math
import shutil
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.config import environment
from paceline.tracking.already_logged import Held
from paceline.tracking.builtin import BuiltIn, Position
from paceline.tracking.general import on_main_process

# A run's file is a LevelDB log: a header, and blocks of chunks that each have a header too.
_BLOCK, _HEADER, _WHOLE, _LAST = 32768, 7, 1, 4
# wandb holds up to a block in memory, and has no call that writes it out. Fewer values than this fill one.
_RECENT = 2048


def _wandb() -> Any:
    return importlib.import_module("wandb")


class WandBTracker(BuiltIn):
    """Logs to a run of the project `run_name`. `kwargs` go to `wandb.init`."""

    name = "wandb"
    requires_logging_directory = False
    _package = "wandb"
    _ahead: Held | None

    def __init__(self, run_name: str, **kwargs: Any) -> None:
        self.run_name, self._options = run_name, kwargs
        self._run_id = kwargs.pop("id", None) or environment.text("WANDB_RUN_ID")
        branches = any(kwargs.get(it) for it in ("fork_from", "resume_from")) or kwargs.get("resume") == "never"
        self._resumes = not (branches or "resume" in kwargs or environment.text("WANDB_RESUME"))
        self._pinned, self._new, self._first_step = bool(self._run_id or branches), False, 0
        self._recent: deque[tuple[int, list[str], Any]] = deque(maxlen=_RECENT)
        """The last values with their steps and keys. Checkpoints hold them, since a kill may lose wandb's."""

    @property
    def run(self) -> Any:
        return self.tracker

    @on_main_process
    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log a list of images under each key."""
        self.start()
        self.log({key: [_wandb().Image(it) for it in images] for key, images in values.items()}, step, **kwargs)

    @on_main_process
    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Log a table of `columns` and `data`, or a data frame."""
        self.start()
        self.log({table_name: _wandb().Table(columns=columns, data=data, dataframe=dataframe)}, step, **kwargs)

    def _is_pinned(self) -> bool:
        return self._pinned

    def _is_new(self) -> bool:
        return self._new

    def _open(self) -> Any:
        options, earlier = {"project": self.run_name, **self._options}, _wandb().run
        if self._run_id:
            options.update({"id": self._run_id, "resume": "allow"} if self._resumes else {"id": self._run_id})
        if self._scratch is not None:
            self._scratch.mkdir(parents=True, exist_ok=True)
            options = {"mode": "offline", "dir": self._scratch, "config": options.get("config")}
            options |= {"reinit": "create_new"} if earlier else {}
        run = _wandb().init(**options)
        if run.id != self._run_id:
            self._recent.clear()
        self._new = self._run_id is None and run is not earlier
        self._pinned |= run is earlier  # The script has called `wandb.init` itself.
        self._run_id, self._first_step = run.id, _next_step(run)
        return run

    def _configure(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(values, allow_val_change=True)

    def _not_before(self, step: int) -> int:
        """wandb drops a step below its own, which the script's calls of `wandb.log` move on."""
        return step if step < self._first_step else max(step, _next_step(self.tracker))

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        if step is not None and self._ahead:
            values = self._not_held(values, step, "")
        if step is not None:
            self._recent.extend((step, keys, value) for keys, value in _leaves(values, []))
        if values or options:
            self.tracker.log(values, step, **options)

    def _not_held(self, values: dict[str, Any], step: int, prefix: str) -> dict[str, Any]:
        assert self._ahead is not None
        new = {}
        for key, value in values.items():
            if isinstance(value, dict):
                if inner := self._not_held(value, step, f"{prefix}{key}/"):
                    new[key] = inner
            elif not self._ahead.take(prefix + key, step, value):
                new[key] = value
        return new

    def _position(self) -> Position:
        recent = list(self._recent)
        if len(recent) == _RECENT:  # The first step is there only in part.
            recent = [it for it in recent if it[0] != recent[0][0]]
        return {**super()._position(), "recent": recent}

    def _look_ahead(self, position: Position) -> None:
        run, self._ahead = self.tracker, Held(self.name, merges=True)
        if run.disabled:
            return
        # Online, the server says where the run stands, and wandb drops the steps before that.
        floor, files = _next_step(run), self._earlier_files() if run.offline else []
        recent = position["recent"] if position.get("run") == run.id else []
        last = recent[-1][0] if recent else math.inf
        for row in (row for path in files for row in _history(path)):
            floor = max(floor, row["_step"] + 1)
            for key, value in row.items() if row["_step"] >= last or row.get("_timestamp", 0) > self._since else ():
                if not key.startswith("_"):
                    self._ahead.add(key, row["_step"], value)
        self._first_step = max(self._first_step, floor if files else 0)
        if recent and (files or not run.offline):
            self._recent.clear()
            for step, keys, value in recent:
                self._recent.append((step, keys, value))
                for key in reversed(keys):
                    value = {key: value}
                if step >= floor:
                    run.log(value, step)

    def _earlier_files(self) -> list[Path]:
        own = Path(self.tracker.settings.sync_file)
        return sorted(set(own.parent.parent.glob(f"*run-2*/{glob.escape(own.name)}")) - {own})

    def _close(self, discard: bool) -> None:
        run = self._handle
        discard = discard and run.offline and _wandb().run is run
        run.finish()
        if discard and (self._has_logged or not any(_history(Path(run.settings.sync_file)))):
            shutil.rmtree(run.settings.sync_dir)


def _next_step(run: Any) -> int:
    return 0 if run.disabled or run.settings.mode == "shared" else int(run.step)


def _leaves(values: dict[str, Any], keys: list[str]) -> Iterator[tuple[list[str], Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, [*keys, key])
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) < 1000):
            yield [*keys, key], value


def _history(path: Path) -> Iterator[dict[str, Any]]:
    """The rows in a run's file, up to where a kill cut it. wandb has no reader for it in Python."""
    parse = importlib.import_module("wandb.proto.wandb_internal_pb2").Record.FromString
    with path.open("rb") as file:
        at, message = _HEADER, b""
        while block := file.read(_BLOCK):
            while at + _HEADER <= len(block):
                size, kind = struct.unpack_from("<HB", block, at + 4)
                at += _HEADER + size
                if at > len(block):
                    return
                message += block[at - size : at]
                if kind in (_WHOLE, _LAST):
                    items, message = parse(message).history.item, b""
                    row = {"/".join(it.nested_key) or it.key: json.loads(it.value_json) for it in items}
                    if "_step" in row:
                        # Media are stored as dicts.
                        yield row | {key.removesuffix("/_type"): None for key in row if key.endswith("/_type")}
            at = 0
