"""Signals reach the ranks, and no process outlives its launcher."""

import os
import signal
import time

import psutil
import pytest
import ranks
from launches import PREEMPTIBLE, Command, gone, run, script, wait_until
from loops import Job

HANDLING = """
import os, signal, sys, time
rank = os.environ["RANK"]
def handle(number, frame):
    open(f"{rank}.{signal.Signals(number).name}", "w").close()
    time.sleep(float(sys.argv[1 + int(rank)]))
    open(f"{rank}.saved", "w").close()
    sys.exit(75)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, handle)
open(f"{rank}.ready", "w").close()
time.sleep(100)
"""


def handling(folder, *flags, seconds):
    job = Command("launch", "--num_processes=2", *flags, script(folder, HANDLING), *seconds, cwd=folder)
    job.until(lambda: len(list(folder.glob("*.ready"))) == 2)
    return job


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_signal_reaches_the_ranks_and_the_slower_one_may_finish_its_save(tmp_path, name):
    with handling(tmp_path, "--max_restarts=1", seconds=[0.4, 0]) as job:
        job.send_signal(signal.Signals[name])
        assert (job.wait(), job.stderr) == (75, "")
    assert {file.name for file in tmp_path.glob("?.*")} == {
        f"{rank}.{event}" for rank in "01" for event in ("ready", name, "saved")
    }


def test_ranks_are_killed_when_the_grace_period_is_over(tmp_path):
    with handling(tmp_path, "--grace_period=1", seconds=[0, 100]) as job:
        start = time.monotonic()
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 137 and time.monotonic() - start >= 1
    assert "process 1 was killed, because it had not ended within the grace period" in job.stderr
    assert [file.name for file in tmp_path.glob("*.saved")] == ["0.saved"]


def test_second_ctrl_c_kills_at_once(tmp_path):
    with handling(tmp_path, seconds=[100, 100]) as job:
        job.send_signal(signal.SIGINT)
        job.until(lambda: len(list(tmp_path.glob("*.SIGINT"))) == 2)
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 137


def test_programs_and_their_children_do_not_outlive_a_killed_launcher(tmp_path):
    shell = 'trap "" TERM; sleep 100 & touch "$RANK"; wait'
    with Command("launch", "--num_processes=2", "--no_python", "sh", "-c", shell, cwd=tmp_path) as job:
        job.until(lambda: len(os.listdir(tmp_path)) == 2)
        members = job.members()
        job.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(gone, members)))
    assert len(members) >= 4


def test_failed_ranks_children_are_ended_with_it(tmp_path):
    done = run("launch", "--no_python", "sh", "-c", "sleep 100 & echo $!; exit 4")
    assert done.returncode == 4
    wait_until(lambda: not psutil.pid_exists(int(done.stdout)) or gone(psutil.Process(int(done.stdout))))


@pytest.mark.parametrize(
    ("target", "number"), [("launcher", "SIGTERM"), ("rank and worker", "SIGUSR1"), ("rank and worker", "SIGTERM")]
)
def test_signal_makes_all_ranks_save_at_one_update_and_exit_with_75(tmp_path, target, number):
    with Command("launch", "--num_processes=2", script(tmp_path, PREEMPTIBLE), tmp_path, forking=True) as job:
        job.until(lambda: len(list(tmp_path.glob("?.pid/*"))) == 2)
        last = psutil.Process(int(next((tmp_path / "1.pid").iterdir()).name))
        job.send_signal(signal.Signals[number]) if target == "launcher" else os.killpg(last.pid, signal.Signals[number])
        assert job.wait(120) == 75

    def finish():
        resumed = Job(1, gradient_accumulation_steps=2, project_dir=tmp_path)
        resumed.accelerator.resume()
        epochs = resumed.accelerator.updates // 3 + 2
        got = resumed.fit(epochs)
        return got == Job(0, gradient_accumulation_steps=2).fit(epochs)

    assert ranks.run(2, finish) == [True, True]


def test_no_rank_or_worker_outlives_a_killed_launcher(tmp_path):
    with Command("launch", "--num_processes=2", script(tmp_path, PREEMPTIBLE), tmp_path, forking=True) as job:
        job.until((tmp_path / "1.pid").exists)
        members = job.members()
        job.send_signal(signal.SIGKILL)
        wait_until(lambda: all(map(gone, members)))
    assert len(members) >= 2
