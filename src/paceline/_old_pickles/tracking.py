"""Trackers."""

from collections.abc import Callable
from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, now_in, renaming
from paceline.core import pickling

MOVED: Moved = {
    "paceline.tracking.choose": now_in("tracking.registry", "LoggerType", "filter_trackers", "get_available_trackers"),
}

# A tracker's state has these only if they were ever set.
_DEFAULTS = {"_run_id": None, "_since": 0.0, "_has_logged": False, "_scratch": None}
_SHARED = (*_DEFAULTS, "_handle", "_ahead", "_has_trained")
_OF_FILES = ("run_name", "logging_dir", "_created", "_undecided")


def _tracker(*own: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda state: pickling.with_added(_DEFAULTS | state, (*_SHARED, *own))


UPGRADES: Upgrades = {
    "paceline.tracking.session.Trackers": renaming(
        _step="_loop", _work="_work_at_start", _expected="_held_back", _finished="_is_finished"
    ),
    "paceline.tracking.steps.Steps": renaming(
        _last="_last_step", _values="_last_values", _is_given="_script_gives_steps", _went_on="_opening_is_over"
    ),
    "paceline.tracking.jsonl.JSONLinesTracker": _tracker(*_OF_FILES),
    "paceline.tracking.tensorboard.TensorBoardTracker": _tracker(*_OF_FILES, "_options"),
    "paceline.tracking.mlflow.MLflowTracker": _tracker("experiment_name", "logging_dir", "_options", "_pinned", "_new"),
    "paceline.tracking.wandb.WandBTracker": _tracker(
        "run_name", "_options", "_resumes", "_pinned", "_new", "_first_step", "_recent"
    ),
}
