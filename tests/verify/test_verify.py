"""`paceline verify` on a sound script and on planted faults."""

import os
import re
from pathlib import Path

import pytest
from launches import run
from ranks import paceline

SCRIPT = Path(__file__).with_name("planted.py")


def test_sound_script_is_exact_on_other_counts_and_its_files_are_left_alone(tmp_path):
    done = run("verify", "--num_processes", "2,3", SCRIPT, "none", tmp_path, forking=True)
    assert (done.returncode, done.stdout.splitlines()[-1][:6]) == (0, "exact:"), done.stdout + done.stderr
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("fault", "counts", "finding"),
    [
        ("average", "1", r"update 7 differs in other state.*register_for_checkpointing.*resume: trainer\.average"),
        ("generator", "1", r"update 1 differs in data.*generator of its own"),
        ("scheduler", "1", r"update [78] differs in .*scheduler.* not (prepared|passed)"),
        ("resume", "1", r"update 7 differs.*does not call accelerator\.resume"),
        ("range", "1", r"the run goes on after update 8.*accelerator\.epochs"),
        ("default mode", "1,2", r"update 1 differs in data.*reproducible=True"),
    ],
)
def test_planted_fault_is_found_and_named(tmp_path, fault, counts, finding):
    done = run("verify", "--num_processes", counts, SCRIPT, fault, tmp_path, forking=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(f"not exact: {finding}", done.stdout, re.DOTALL), done.stdout


def test_script_that_fails_shows_its_own_error():
    done = paceline("verify", SCRIPT)
    assert done.returncode == 2
    assert "missing 2 required positional arguments" in done.stderr
