"""A job ends, or starts again, whatever its ranks are doing. Each stall that is planted here would last ten minutes."""

import os
import subprocess
import sys

import pytest
import ranks
import torch
from launches import free_port, run, script

from paceline import Accelerator, CheckpointError

DEAF = """
import ctypes, os, re, signal, time, paceline
state = paceline.PartialState()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
state.wait_for_everyone()
if state.process_index == 0:
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)
elif state.process_index == 1:
    time.sleep(600)
elif state.process_index == 2:
    ctypes.PyDLL(None).sleep(600)  # This holds the interpreter's lock.
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_ranks_that_sleep_hold_the_lock_or_are_stopped_end_after_a_peers_death(tmp_path):
    done = run("launch", "--num_processes=4", "--failure_grace=1", script(tmp_path, DEAF), forking=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (137, "paceline launch: process 0 was ended by SIGKILL.")
    assert done.stderr.count("Stopping, because the job has failed on another process.") == 1


EMERGENCY = """
import os, signal, sys, time, torch, paceline
from paceline.storage import tensor_files
accelerator = paceline.Accelerator()
model = accelerator.prepare(torch.nn.Linear(2, 2))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
write = tensor_files.write_tensors
tensor_files.write_tensors = lambda *args: (time.sleep(0.8), write(*args))[1]
accelerator.wait_for_everyone()
if accelerator.process_index == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    accelerator.wait_for_everyone()
except RuntimeError:
    accelerator.save_state(sys.argv[1])
"""


def test_scripts_own_save_after_a_failure_is_not_cut_short(tmp_path):
    job = script(tmp_path, EMERGENCY)
    done = run(
        "launch",
        "--num_processes=2",
        "--failure_grace=2",
        job,
        tmp_path / "saved",
        env={"PACELINE_SAVE_WAIT": 600},
        forking=True,
    )
    assert (tmp_path / "saved" / "paceline.json").exists(), done.stderr


def test_save_does_not_wait_for_a_dead_rank_without_a_launcher(tmp_path):
    def work():
        from paceline.storage.writer import CheckpointWriter

        accelerator = Accelerator(project_dir=tmp_path)
        model = torch.nn.Linear(2, 2)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        accelerator.backward(model(torch.ones(2)).sum())
        optimizer.step()
        if accelerator.process_index == 1:
            CheckpointWriter._write = lambda *_: os._exit(3)
        with pytest.raises((CheckpointError, RuntimeError), match=r"another process is lost|by peer"):
            accelerator.checkpoint()
            accelerator.wait_for_checkpoint()
        return True

    first, _, last = ranks.run(3, work, may_die=True)
    assert first is last is True


@pytest.mark.parametrize(
    ("size", "hang", "sentence"),
    [
        (1, "time.sleep(600)", "the job hangs: process 0 has stood still"),
        (2, "time.sleep(600)", "the job hangs: process"),
        (1, "os.kill(os.getpid(), signal.SIGSTOP)", "process 0 was suspended for longer than the hang limit of 2 s."),
    ],
    ids=["alone", "all busy", "all stopped"],
)
def test_hang_limit_ends_a_job_in_which_no_rank_waits_for_another(tmp_path, size, hang, sentence):
    job = script(tmp_path, f"import os, signal, time, paceline\npaceline.PartialState()\n{hang}")
    done = run("launch", f"--num_processes={size}", "--hang_limit=2", "--failure_grace=0", job, forking=True)
    assert done.returncode != 0 and sentence in done.stderr.splitlines()[-1]
    assert "SIGSTOP" in hang or 'job.py", line 3' in done.stderr


def test_batches_count_as_progress(tmp_path):
    text = "import time, torch, paceline\n"
    text += "loader = paceline.Accelerator().prepare(torch.utils.data.DataLoader(range(100)))\n"
    done = run(
        "launch",
        "--num_processes=2",
        "--hang_limit=3",
        script(tmp_path, text + "for _ in loader: time.sleep(0.1)"),
        forking=True,
    )
    assert (done.returncode, done.stderr) == (0, "")


OUTLIVES_MAIN = """
import os, pathlib, sys, time, torch, paceline
accelerator = paceline.Accelerator()
seen = []
for batch in accelerator.prepare(torch.utils.data.DataLoader(range(8), sampler=list(range(8))[::-1])):
    seen += batch.tolist()
    if accelerator.process_index and len(seen) == 1:
        sys.stdin.read()
print(seen)
"""


def test_rank_outlives_the_main_one_that_hosted_the_store(tmp_path):
    place = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, script(tmp_path, OUTLIVES_MAIN)]
    tasks = [
        subprocess.Popen(command, env={**os.environ, **place, "SLURM_PROCID": str(rank)}, **pipes) for rank in (0, 1)
    ]
    outputs = [task.communicate(timeout=120)[0].splitlines()[-1] for task in tasks]
    assert (outputs, [task.returncode for task in tasks]) == (["[7, 5, 3, 1]", "[6, 4, 2, 0]"], [0, 0])
