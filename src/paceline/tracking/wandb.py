"""Weights & Biases.

wandb holds a run's last values in memory, where a kill loses them, and cannot remove what it has written. So:

1. Each checkpoint holds the most recent values (`_recent`).
2. A resumed job finds the first step that the run lacks: from the server, or offline from the earlier jobs' files.
3. It logs the checkpoint's values from that step on, and holds back those that the files have beyond the checkpoint.
"""

import glob
import importlib
import math
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.config import environment
from paceline.tracking.already_logged import AlreadyLogged
from paceline.tracking.builtin import BuiltInTracker, RunPosition
from paceline.tracking.general import on_main_process
from paceline.tracking.wandb_file import read_history

# wandb holds up to a block of its file in memory, and has no call that writes it out. Fewer values than this fill one.
_MOST_RECENT = 2048

RecentValue = tuple[int, list[str], Any]
"""A step, the keys that lead through nested dicts to a value, and that value."""


def _wandb() -> Any:
    return importlib.import_module("wandb")


class WandBTracker(BuiltInTracker):
    """Logs to a run of Weights & Biases, on the main rank. `log_with="wandb"` makes one.

    `tracker` and `run` are wandb's run. It needs the package `wandb`.

    Args:
        run_name: The name of wandb's project. The run's own name is the option `name`.
        **kwargs: Passed to `wandb.init`. With `id` or WANDB_RUN_ID, `fork_from`, `resume_from` or `resume="never"`,
            the run is your choice, whichever one a checkpoint names.
    """

    name = "wandb"
    requires_logging_directory = False
    _package = "wandb"
    _PICKLED = (
        *BuiltInTracker._PICKLED,
        *("run_name", "_options", "_resumes", "_pinned", "_new", "_first_step", "_recent"),
    )
    _ahead: AlreadyLogged | None

    def __init__(self, run_name: str, **kwargs: Any) -> None:
        self.run_name = run_name
        self._run_id = kwargs.pop("id", None) or environment.text("WANDB_RUN_ID")
        self._options = kwargs
        branches = kwargs.get("fork_from") or kwargs.get("resume_from") or kwargs.get("resume") == "never"
        self._resumes = not (branches or "resume" in kwargs or environment.text("WANDB_RESUME"))
        """Whether `wandb.init`'s `resume` is left to this tracker."""
        self._pinned = bool(self._run_id or branches)
        self._new = False
        self._first_step = 0
        """The first step that the run did not have when this job took it up."""
        self._recent: deque[RecentValue] = deque(maxlen=_MOST_RECENT)

    @property
    def run(self) -> Any:
        """wandb's run, or None on a rank that does not log."""
        return self.tracker

    @on_main_process
    def log_images(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log a list of images under each key. On other ranks than the main one it does nothing.

        Args:
            values: By key, a list of anything that `wandb.Image` takes.
            step: The step that they belong to. By default, wandb's own next one.
            **kwargs: Passed to the run's `log`.
        """
        self.start()
        self.log({key: [_wandb().Image(image) for image in images] for key, images in values.items()}, step, **kwargs)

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
        """Log a `wandb.Table`. On other ranks than the main one it does nothing.

        Args:
            table_name: The key that it is logged under.
            columns: The names of its columns.
            data: Its rows.
            dataframe: A pandas data frame, in place of `columns` and `data`.
            step: The step that it belongs to. By default, wandb's own next one.
            **kwargs: Passed to the run's `log`.
        """
        self.start()
        self.log({table_name: _wandb().Table(columns=columns, data=data, dataframe=dataframe)}, step, **kwargs)

    def _is_pinned(self) -> bool:
        return self._pinned

    def _is_new(self) -> bool:
        return self._new

    def _open(self) -> Any:
        options = {"project": self.run_name, **self._options}
        earlier = _wandb().run
        if self._run_id:
            options.update({"id": self._run_id, "resume": "allow"} if self._resumes else {"id": self._run_id})
        if self._scratch is not None:
            self._scratch.mkdir(parents=True, exist_ok=True)
            options = {"mode": "offline", "dir": self._scratch, "config": options.get("config")}
            options |= {"reinit": "create_new"} if earlier else {}
        try:
            run = _wandb().init(**options)
        except _wandb().errors.Error as error:
            if self._pinned or "id" not in options:
                raise
            self._give_up_run(
                f"wandb run {self._run_id} cannot be opened, perhaps because it was deleted or moved, so a new one "
                f"begins. wandb says: {error}"
            )
            _wandb().teardown()  # Its service would go on trying.
            return self._open()
        if run.id != self._run_id:
            self._recent.clear()
        self._new = self._run_id is None and run is not earlier
        self._pinned |= run is earlier  # The script has called `wandb.init` itself.
        self._run_id = run.id
        self._first_step = _next_step(run)
        return run

    def _configure(self, values: dict[str, Any]) -> None:
        self.tracker.config.update(values, allow_val_change=True)

    def _choose_step(self, proposed: int) -> int:
        # wandb drops a step below its own, which the script's calls of `wandb.log` move on.
        return proposed if proposed < self._first_step else max(proposed, _next_step(self.tracker))

    def _write(self, values: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        if step is not None and self._ahead:
            values = self._not_yet_logged(values, step, "")
        if step is not None:
            self._recent.extend((step, keys, value) for keys, value in _leaves(values, []))
        if values or options:
            self.tracker.log(values, step, **options)

    def _not_yet_logged(self, values: dict[str, Any], step: int, prefix: str) -> dict[str, Any]:
        assert self._ahead is not None
        new = {}
        for key, value in values.items():
            if isinstance(value, dict):
                if inner := self._not_yet_logged(value, step, f"{prefix}{key}/"):
                    new[key] = inner
            elif not self._ahead.take(prefix + key, step, value):
                new[key] = value
        return new

    def _position(self) -> RunPosition:
        recent = list(self._recent)
        if len(recent) == _MOST_RECENT:
            partial_step = recent[0][0]
            recent = [(step, keys, value) for step, keys, value in recent if step != partial_step]
        return {**super()._position(), "recent": recent}

    def _look_ahead(self, position: RunPosition) -> None:
        run = self.tracker
        self._ahead = AlreadyLogged(self.name, merges=True)
        if run.disabled:
            return
        recent = position["recent"] if position.get("run") == run.id else []
        # Online, the server says where the run stands, and wandb drops the steps before that.
        first_missing = _next_step(run)
        if run.offline:
            files = self._earlier_files()
            if not files:  # They are on another machine, and nothing tells what they lack.
                return
            first_missing = max(first_missing, self._read_ahead(files, recent[-1][0] if recent else math.inf))
            self._first_step = max(self._first_step, first_missing)
        if recent:
            self._log_again(recent, first_missing)

    def _read_ahead(self, files: list[Path], saved_step: float) -> int:
        """Add to `_ahead` the rows from the checkpoint's step or time on. Returns the step after the files' last."""
        assert self._ahead is not None
        next_step = 0
        for path in files:
            for row in read_history(path):
                step = row["_step"]
                next_step = max(next_step, step + 1)
                if step >= saved_step or row.get("_timestamp", 0) > self._since:
                    for key, value in row.items():
                        if not key.startswith("_"):
                            self._ahead.add(key, step, value)
        return next_step

    def _log_again(self, recent: list[RecentValue], first_missing: int) -> None:
        self._recent.clear()
        for step, keys, value in recent:
            self._recent.append((step, keys, value))
            if step >= first_missing:
                for key in reversed(keys):
                    value = {key: value}
                self.tracker.log(value, step)

    def _earlier_files(self) -> list[Path]:
        own = Path(self.tracker.settings.sync_file)
        return sorted(set(own.parent.parent.glob(f"*run-2*/{glob.escape(own.name)}")) - {own})

    def _close(self, discard: bool) -> None:
        run = self._handle
        discard = discard and run.offline and _wandb().run is run
        run.finish()
        # If only the script's own calls of wandb have logged, no other run has that.
        if discard and (self._has_logged or not any(read_history(Path(run.settings.sync_file)))):
            shutil.rmtree(run.settings.sync_dir)


def _next_step(run: Any) -> int:
    return 0 if run.disabled or run.settings.mode == "shared" else int(run.step)


def _leaves(values: dict[str, Any], keys: list[str]) -> Iterator[tuple[list[str], Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, [*keys, key])
        elif isinstance(value, int | float) or (isinstance(value, str) and len(value) < 1000):
            yield [*keys, key], value
