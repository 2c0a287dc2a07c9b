"""`checkpoint(on_failure=True)` in launched jobs. The oracle is the same job without a fault."""

import json
import os
import subprocess
import sys

import failing
import launches
import old_torch
import pytest
import torch
from failing import Fault

from paceline import Accelerator, ConfigurationError
from paceline.storage import catalog

EVERYWHERE = [
    Fault(3, 1, "backward"),
    Fault(5, 0, "gather"),
    Fault(7, 2, "loader"),
    Fault(8, 0, "after"),  # A save is in flight.
    Fault(10, 1, "after"),  # The end of an epoch.
    Fault(12, 1, "gather", "raise"),
    Fault(14, 0, "backward", "raise"),
    Fault(16, 2, "after"),
    Fault(19, -1, "gather", "raise"),
    Fault(21, 0, "after", "exit"),
]


def last_finished(faults):
    return [0, *(fault.update if fault.place == "after" else fault.update - 1 for fault in faults)]


def logged(folder):
    (file,) = folder.rglob("*.jsonl")
    records = map(json.loads, file.read_text().splitlines())
    return [(record["_step"], record["loss"]) for record in records if "loss" in record]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    return failing.run(folder, 3, on_failure=False, logs=True).results, logged(folder)


def test_job_goes_on_from_the_last_finished_update_wherever_a_rank_fails(tmp_path, undisturbed):
    done = failing.run(tmp_path, 3, EVERYWHERE, logs=True, workers=1)
    assert done.resumed == last_finished(EVERYWHERE)
    assert (done.results, logged(tmp_path)) == undisturbed
    assert not [line for line in done.stderr.splitlines() if "Warning" in line or "Lost with" in line]
    assert len(list(catalog.newest_first(str(tmp_path)))) == 2


def test_large_state_is_copied_only_for_the_step(tmp_path, undisturbed):
    faults = [Fault(4, 1, "backward"), Fault(9, 0, "gather"), Fault(13, 2, "after")]
    done = failing.run(tmp_path, 3, faults, large=True)
    assert (done.resumed, done.results) == (last_finished(faults), undisturbed[0])


def test_survivors_save_to_a_bucket(tmp_path, bucket, undisturbed):
    faults = [Fault(5, 0, "gather"), Fault(8, 1, "after"), Fault(13, 0, "backward", "raise")]
    done = failing.run(tmp_path, 3, faults, project=bucket)
    assert (done.resumed, done.results) == (last_finished(faults), undisturbed[0])


def test_survivors_save_while_their_training_is_stuck(tmp_path, undisturbed):
    """As it would be in one of NCCL's collectives."""
    faults = [Fault(5, 0, "backward"), Fault(11, 2, "gather")]
    done = failing.run(tmp_path, 3, faults, sleeps=True)
    assert (done.resumed, done.results) == (last_finished(faults), undisturbed[0])


def test_script_that_catches_the_error_and_cleans_up_still_saves(tmp_path, undisturbed):
    faults = [Fault(5, 0, "gather"), Fault(11, 1, "backward", "raise")]
    done = failing.run(tmp_path, 3, faults, catches=True)
    assert (done.resumed, done.results) == (last_finished(faults), undisturbed[0])


def test_launchers_flag_turns_it_on_and_one_process_saves_at_its_exception(tmp_path, undisturbed):
    done = failing.run(tmp_path, 1, [Fault(6, 0, "gather", "raise")], ["--save_on_failure"], on_failure=False)
    assert done.resumed == [0, 5] and done.results[0]["digest"] == undisturbed[0][0]["digest"]


def test_hung_job_is_reported_saved_and_started_again(tmp_path, undisturbed):
    done = failing.run(tmp_path, 3, [Fault(12, 0, "backward", "stop")], ["--hang_limit=8"])
    assert done.resumed[-1] == 11 and done.results == undisturbed[0]
    report, _, rest = done.stderr.partition("the job hangs")
    assert "Process 0: no answer" in report and "Starting again" in rest


def test_without_reproducible_the_position_is_exact_and_the_loss_is_named(tmp_path):
    faults = [Fault(5, 1, "backward"), Fault(11, 0, "gather")]
    done = failing.run(tmp_path / "a", 3, faults, reproducible=False)
    assert done.resumed == last_finished(faults)
    assert done.results[0]["seen"] == failing.run(tmp_path / "b", 3, reproducible=False).results[0]["seen"]
    sentence = "Lost with process 1: its random generators and model's buffers."
    lines = [line for line in done.stderr.splitlines() if sentence in line]
    assert "Paceline: saved at update" in lines[0] and "ResumeWarning" in lines[1]
    assert "Lost with process 0" not in done.stderr  # It has left its own beside the script's variables.


@pytest.mark.parametrize("settings", [{"data": "stream", "workers": 1}, {"data": "own"}], ids=["dispatched", "own"])
def test_position_that_only_the_dead_rank_knew_is_exact(tmp_path, settings):
    settings |= {"reproducible": False, "noisy": False}
    faults = [Fault(5, 0, "backward"), Fault(13, 0, "gather"), Fault(22, 1, "after")]
    done = failing.run(tmp_path / "a", 3, faults, **settings)
    assert (done.resumed, done.results) == (last_finished(faults), failing.run(tmp_path / "b", 3, **settings).results)


def test_variables_that_differ_among_the_ranks_survive(tmp_path):
    done = failing.run(tmp_path / "a", 2, [Fault(6, 1, "backward"), Fault(13, 0, "gather")], own_variable=True)
    assert done.resumed == [0, 5, 12] and done.results == failing.run(tmp_path / "b", 2, own_variable=True).results
    assert done.results[0]["own"] != done.results[1]["own"]


def test_no_code_of_the_script_is_lost_around_an_evaluation_or_with_the_main_rank(tmp_path):
    settings = {"evaluates": True, "main_variable": True, "every": 1000}
    faults = [Fault(10, 1, "evaluation"), Fault(13, 0, "backward"), Fault(15, 2, "after"), Fault(26, 1, "end")]
    done = failing.run(tmp_path / "a", 3, faults, **settings)
    assert (done.resumed, done.results) == ([0, 9, 12, 15, 26], failing.run(tmp_path / "b", 3, **settings).results)
    assert (done.results[0]["best"], done.results[0]["own"]) == (10, 18)
    assert "Lost with process 0" not in done.stderr


@pytest.mark.parametrize("large", [False, True])
@old_torch.skips("reproducible=True cannot shard")
def test_replicas_of_the_shards_save(tmp_path, large):
    settings = {"layout": [2, 2, 1], "noisy": False, "large": large}
    faults = [Fault(5, 0, "backward"), Fault(11, 3, "gather")]
    done = failing.run(tmp_path / "a", 4, faults, **settings)
    assert done.resumed == last_finished(faults)
    assert done.results[0]["digest"] == failing.run(tmp_path / "b", 1, noisy=False).results[0]["digest"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layout": [1, 3, 1]}, "no replica of the shards of process 1 has survived"),
        ({"optimizer": "zero"}, "no replica of the weights or the optimizer state of process 1 has survived"),
    ],
    ids=["shards", "ZeRO"],
)
def test_without_a_replica_it_says_so_and_uses_the_last_checkpoint(tmp_path, settings, cause):
    settings |= {"reproducible": False, "noisy": False, "every": 2}
    done = failing.run(tmp_path, 3, [Fault(6, 1, "after", "raise"), Fault(12, 1, "gather")], **settings)
    assert done.stderr.count(f"nothing is saved at this failure, because {cause}") == 1
    assert done.resumed[1] == 6 and done.resumed[2] in (8, 10)  # A rank that only raises takes part.


def test_rank_one_saves_when_the_store_dies_with_the_main_rank(tmp_path):
    """As under srun, with no launcher."""
    place = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(launches.free_port())}
    command = [sys.executable, failing.__file__, tmp_path, json.dumps({"faults": [Fault(6, 0, "gather")]})]
    tasks = [
        subprocess.Popen(command, env={**os.environ, **place, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)})
        for rank in range(3)
    ]
    try:
        assert [task.wait(120) for task in tasks] == [-9, 1, 1]
    finally:
        for task in tasks:
            task.kill()
    assert [catalog.info(one)["updates"] for one in catalog.newest_first(str(tmp_path))] == [5]


def test_save_hooks_are_refused(tmp_path):
    accelerator = Accelerator(project_dir=tmp_path)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    accelerator.register_save_state_pre_hook(lambda *_: None)
    accelerator.backward(model(torch.ones(1)).sum())
    optimizer.step()
    with pytest.raises(ConfigurationError, match=r"cannot run save hooks.*register_for_checkpointing"):
        accelerator.checkpoint(on_failure=True)
    accelerator.end_training()


def test_random_kills_lose_at_most_one_update_and_change_no_bit():
    import chaos

    outcome = chaos.run(chaos.paceline_launcher(3), 3, kills=5, seed=0)
    assert all(kill.stepped_lost <= 1 for kill in outcome.kills)
    assert outcome.digests == chaos.uninterrupted(outcome.updates)


@pytest.mark.gpu
def test_survivors_save_over_nccl(tmp_path):
    import ranks

    if torch.cuda.device_count() < 3:
        pytest.skip("needs three GPUs")
    faults = [Fault(5, 1, "backward"), Fault(11, 0, "gather")]
    done = failing.run(tmp_path / "a", 3, faults, env=ranks.NCCL)
    assert (done.resumed, done.results) == (
        last_finished(faults),
        failing.run(tmp_path / "b", 3, env=ranks.NCCL).results,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("large", [False, True])
def test_marks_on_a_gpu_and_forks_of_the_standby_that_use_it(tmp_path, large):
    done = failing.run(tmp_path / "a", 1, [Fault(6, 0, "backward", "raise")], large=large)
    assert (done.resumed, done.results) == ([0, 5], failing.run(tmp_path / "b", 1).results)
    assert "without the standby" not in done.stderr
