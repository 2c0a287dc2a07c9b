"""`notebook_launcher` and `debug_launcher`."""

import os
import signal
import sys
import time

import psutil
import pytest
import ranks
from launches import gone, wait_until
from loops import Job

from paceline import Accelerator, ConfigurationError, PacelineError, PartialState
from paceline.launchers import debug_launcher, notebook_launcher


def test_notebook_launcher_trains_a_closure_as_launched_ranks_do(tmp_path):
    def work():
        def train(epochs):
            job = Job(workers=1)
            result = job.fit(epochs), job.accelerator.num_processes, job.accelerator.mixed_precision
            job.accelerator.save_state(tmp_path / "saved", blocking=False)
            (tmp_path / str(job.accelerator.process_index)).write_text(repr(result))

        before = dict(os.environ)
        notebook_launcher(train, (1,), num_processes=3, mixed_precision="BF16")
        return os.environ == before

    assert ranks.run(1, work) == [True]
    want = ranks.run(3, lambda: Job(mixed_precision="bf16").fit(1))
    assert [(tmp_path / str(rank)).read_text() for rank in range(3)] == [repr((fit, 3, "bf16")) for fit in want]
    assert (tmp_path / "saved" / "paceline.json").exists()


def test_notebook_launcher_runs_one_process_in_place():
    seen = []
    notebook_launcher(lambda: seen.append(Accelerator().mixed_precision), mixed_precision="bf16")
    assert (seen, Accelerator().mixed_precision) == (["bf16"], "no")


def test_function_launchers_raise_the_ranks_error_restart_and_can_be_called_again(tmp_path):
    def train(needed):
        state = PartialState()
        if state.is_last_process and int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < needed:
            raise KeyError("mine")
        state.wait_for_everyone()
        print(state.num_processes, state.device)

    def work():
        with pytest.raises(PacelineError, match=r"(?s)process 1 exited.*in train.*KeyError: 'mine'$"):
            debug_launcher(train, (1,))
        with (tmp_path / "screen").open("w") as sys.stdout:
            notebook_launcher(train, (1,), 2, max_restarts=1, log_line_prefix_template="<${rank}> ")
        sys.stdout = sys.__stdout__

    ranks.run(1, work)
    assert sorted((tmp_path / "screen").read_text().splitlines()) == ["<0> 2 cpu", "<1> 2 cpu"]


def test_forked_ranks_do_not_outlive_a_killed_notebook(tmp_path):
    def train():
        (tmp_path / str(os.getpid())).touch()
        if PartialState().is_main_process:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(100)

    assert ranks.run(1, debug_launcher, train, may_die=True) == [-signal.SIGKILL]
    pids = [int(file.name) for file in tmp_path.iterdir()]
    wait_until(lambda: all(not psutil.pid_exists(pid) or gone(psutil.Process(pid)) for pid in pids))
    assert len(pids) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": None}, "without calling it"),
        ({"args": "text"}, r"args=\(value,\)"),
        ({"num_processes": 0}, "num_processes=0"),
        ({"mixed_precision": "half"}, "no, fp16, bf16"),
        ({"use_port": "http"}, "use_port='http'"),
        ({"node_rank": 1}, "node_rank=1"),
    ],
)
def test_notebook_launcher_names_a_bad_argument(options, message):
    with pytest.raises(ConfigurationError, match=message):
        notebook_launcher(**{"function": print, **options})


def test_rank_cannot_launch_a_job():
    def work():
        PartialState()
        with pytest.raises(ConfigurationError, match="already belongs to a job"):
            debug_launcher(print)

    ranks.run(2, work)
