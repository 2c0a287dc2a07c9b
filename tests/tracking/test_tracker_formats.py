"""The trackers' part of a checkpoint and their pickles, as release 0.1.0 wrote them and as they are written now."""

import json
import pickle
import time
from collections import deque

import pytest

from paceline import Accelerator
from paceline.config.options import GradientAccumulationPlugin
from paceline.loop.state import Loop
from paceline.tracking import JSONLinesTracker, LoggerType, MLflowTracker, TensorBoardTracker, WandBTracker
from paceline.tracking.session import Trackers

STEPS = {"known": {"0 size": "2"}, "last": 3, "values": {"loss": "0.5"}, "is_given": True}


def test_checkpoint_holds_the_released_keys(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path, log_with="jsonl")
    accelerator.init_trackers("demo")
    accelerator.log({"size": 2}, 0)
    accelerator.save_state(tmp_path / "saved")
    state = json.loads(json.loads((tmp_path / "saved/paceline.json").read_text())["info"]["trackers"])
    assert state == {
        "project": "demo",
        "positions": {"jsonl": {"run": None, "since": pytest.approx(time.time(), abs=600)}},
        "steps": {"known": {"0 size": "2"}, "last": 0, "values": {"size": "2"}, "is_given": True},
    }


def test_released_state_resumes(tmp_path):
    path = tmp_path / "demo/metrics.jsonl"
    path.parent.mkdir()
    path.write_text(
        '{"_step": 0, "_timestamp": 1, "size": 2}\n'
        '{"_step": 3, "_timestamp": 2, "loss": 0.5}\n'
        '{"_step": 4, "_timestamp": 4, "loss": 0.4}\n'
    )
    trackers = Trackers(Loop(GradientAccumulationPlugin()))
    trackers.chosen = [LoggerType.JSONL]
    trackers.restore(
        json.dumps({"project": "demo", "positions": {"jsonl": {"run": None, "since": 3}}, "steps": STEPS}), 3
    )
    trackers.start("demo", None, None, tmp_path, lambda: None)
    trackers.log({"size": 2}, 0, None)
    trackers.log({"loss": 0.25}, None, None)
    rows = map(json.loads, path.read_text().splitlines())
    assert [(row["_step"], row.get("loss")) for row in rows] == [(0, None), (3, 0.5), (4, 0.25)]


FILES = {"run_name": "demo", "logging_dir": "run/demo", "_created": 1.0}
RELEASED = {
    JSONLinesTracker: FILES,
    TensorBoardTracker: FILES | {"_options": {"max_queue": 1}, "_since": 2.0, "_has_logged": True},
    MLflowTracker: {
        "experiment_name": "demo",
        "logging_dir": None,
        "_run_id": "abc",
        "_pinned": False,
        "_new": True,
        "_options": {"tags": None, "nested": False, "run_name": None, "description": None},
    },
    WandBTracker: {
        "run_name": "demo",
        "_options": {},
        "_run_id": "abc",
        "_resumes": True,
        "_pinned": False,
        "_new": True,
        "_first_step": 4,
        "_recent": deque([(3, ["loss"], 0.5)], maxlen=2048),
        "_scratch": None,
    },
}


@pytest.mark.parametrize("kind", RELEASED)
def test_released_tracker_loads_and_pickles_again_with_what_its_user_added(kind):
    attributes = RELEASED[kind] | {"main_process_only": False, "note": "mine"}
    tracker = kind.__new__(kind)
    tracker.__setstate__(attributes | {"_handle": None, "_ahead": None, "_has_trained": None})
    for loaded in (tracker, pickle.loads(pickle.dumps(tracker))):
        assert {name: getattr(loaded, name) for name in attributes} == attributes
        assert loaded._handle is loaded._ahead is None


@pytest.mark.parametrize("kind", RELEASED)
def test_tracker_lists_all_its_own_attributes(kind):
    assert set(vars(kind("demo", logging_dir="run"))) <= set(kind._PICKLED)
