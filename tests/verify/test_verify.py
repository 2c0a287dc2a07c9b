"""`paceline verify` on a sound script and on planted faults."""

import os
import re
from pathlib import Path

import old_torch
import pytest
from launches import run
from ranks import paceline

SCRIPT = Path(__file__).with_name("planted.py")
SHAPES = Path(__file__).with_name("shapes.py")


@pytest.fixture
def verify(tmp_path):
    """Gives the verdict on a function of `shapes.py`, and all the output."""

    def verify(*arguments, flags=()):
        done = run("verify", *flags, SHAPES, *arguments, forking=True, cwd=tmp_path)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        verdict = done.stdout.splitlines()[-1]
        assert verdict.startswith("not exact: " if done.returncode else "exact: "), done.stdout + done.stderr
        return verdict, done.stdout

    return verify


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
        ("range", "1", r"the run goes on after update 8.*ResumeWarning.*accelerator\.epochs"),
        ("default mode", "1,2", r"update 1 differs in data.*reproducible=True"),
    ],
)
def test_planted_fault_is_found_and_named(tmp_path, fault, counts, finding):
    done = run("verify", "--num_processes", counts, SCRIPT, fault, tmp_path, forking=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert re.search(f"not exact: {finding}", done.stdout, re.DOTALL), done.stdout


@old_torch.skips("reproducible=True cannot shard")
def test_reproducible_sharded_script_is_compared_by_its_whole_weights(verify):
    verdict, output = verify("sharded", flags=("--num_processes", "2,1"))
    assert verdict.startswith("exact"), output


def test_script_that_fails_shows_its_own_error():
    done = paceline("verify", SCRIPT)
    assert done.returncode == 2
    assert "missing 2 required positional arguments" in done.stderr


def test_it_stops_at_each_kind_of_place_and_prefers_the_scripts_own_saves(verify):
    verdict, output = verify("sound")
    assert verdict.startswith("exact")
    assert re.findall(r"Resuming from a save (.*) \(update (\d+), (checkpoint|a save)", output) == [
        ("in mid-epoch", "5", "checkpoint"),
        ("at an epoch's last batch", "3", "checkpoint"),
        ("after the last update", "9", "checkpoint"),
        ("in mid-epoch", "4", "checkpoint"),
        ("between epochs", "6", "a save"),
        ("inside an accumulation window", "5", "a save"),
    ]
    assert output.count("Running") == 2 and "Not reached" not in output
    assert "Not compared: the logged clock," in output


@pytest.mark.parametrize("arguments", ["read_ahead", "inference 100", "watched_globals", "only_torch_is_seeded"])
def test_sound_shape_is_exact(verify, arguments):
    verdict, output = verify(*arguments.split())
    assert verdict.startswith("exact") and "Note" not in output, output


def test_values_that_a_resume_logs_again_or_that_follow_the_save_are_no_fault(verify):
    verdict, output = verify("zipped")
    assert verdict.startswith("exact") and "If it did" not in output, output
    assert "logs loss after its save" in output


@pytest.mark.parametrize(
    ("arguments", "finding"),
    [
        (["epoch_mean", "logged", "each batch"], r"as 'mean' after update 8.*mid-epoch.*variables\(\).*: losses\."),
        (["epoch_mean", "unused", "each batch"], r"py:\d+ with ZeroDivisionError.*last batch.*empty.*variables\(\)"),
        (["epoch_mean", "unused", "seldom"], r"ZeroDivisionError.*last batch \(update 4, a save of verify's own"),
        (["epoch_saves", "rare"], r"as 'mean'.*mid-epoch \(update 6, a save of verify's own"),
        (["saves_before_decay"], r"learning rate.*between epochs \(update 8, save_state.*after its save"),
        (["window_sum"], r"as 'total'.*inside an accumulation window \(update 3, save_state"),
        (["one_more_at_end"], r"goes on after update 7.*after the last update.*only after it has trained"),
        (["final_save"], r"UnboundLocalError.*after the last update \(update 8, save_state"),
        (["drained"], r"update 6 differs in data.*other state"),
        (["inference", "7"], r"batch 7 differs in data.*other state"),
        (["own_epochs"], r"Cause: ResumeWarning: The script's own counter `_epoch`"),
        (["cycle", "saves"], r"refuses.*Cause: ConfigurationError.*itertools\.cycle"),
        (["cycle", "never"], r"refuses.*Cause: ConfigurationError.*itertools\.cycle"),
        (["own_generator"], r"differs in weights.*generator of the script's own \(noise\)"),
        (["own_counter", "draw"], r"differs in random generators.*by a counter.*: seen\."),
        (["own_counter", "scale"], r"differs in weights.*a counter.*\bseen\b"),
        (["own_turns"], r"differs in data.*takes them at other updates.*enumerate"),
        (["unprepared_loader"], r"Cause: CheckpointWarning.*no prepared loader"),
        (["unseeded"], r"update 1 differs.*Call set_seed before building"),
        (["only_torch_is_seeded", "in each step"], r"update 1 differs in random generators.*Call set_seed"),
        (["drawing_hook"], r"differs in random generators.*saving changes the run"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_faulty_shape_is_not_exact_and_its_cause_is_named(verify, arguments, finding):
    verdict, output = verify(*arguments)
    assert re.match(f"not exact: .*{finding}", verdict), output


def test_crash_of_one_rank_is_shown_and_not_what_it_does_to_the_others(verify):
    verdict, _ = verify("rank_fails", flags=["--num_processes", "2"])
    assert "crashes" in verdict and "KeyError: 'scale'" in verdict


@pytest.mark.parametrize("arguments", [["epoch_mean", "logged", "each epoch"], ["epoch_saves", "none"]])
def test_script_that_saves_once_in_an_epoch_is_judged_there(verify, arguments):
    verdict, output = verify(*arguments)
    assert verdict.startswith("exact") and "between epochs" in verdict and "mid-epoch" not in verdict
    assert "between epochs (update 8, save_state()" in output
    assert re.search(r"Note: the script was not seen to save at an epoch's last batch.*ZeroDivisionError", output)


@pytest.mark.parametrize(
    ("samples", "epochs", "flags", "updates", "unreached"),
    [
        (40, 5, [], 100, None),
        (40, 100, [], 63, r"after the last update.*larger --updates"),
        (2000, 2, [], 12, r"at an epoch's last batch or between epochs.*about 1000 updates.*--updates 1100"),
        (40, 5, ["--updates", "8"], 8, r"at an epoch's last batch or between epochs.*larger --updates"),
    ],
)
def test_it_runs_past_an_epochs_end_or_says_how_to(verify, samples, epochs, flags, updates, unreached):
    verdict, output = verify("plain", samples, epochs, flags=flags)
    assert verdict.startswith("exact") and f"all {updates} updates" in verdict
    assert ("between epochs" in verdict) == (updates > samples // 2)
    assert unreached is None or re.search(f"Not reached: a stop {unreached}", output), output
