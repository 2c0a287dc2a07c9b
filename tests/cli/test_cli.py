"""The real command, with real launches."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import ranks
from launches import Command, gone, run, script, wait_until
from loops import Job
from ranks import paceline
from test_checkpoint import flip

from paceline.cli import demo
from paceline.cli.main import main


def test_launch_gives_the_ranks_their_settings_and_untouched_arguments(tmp_path):
    job = script(
        tmp_path,
        "import json, sys, pathlib, torch\n"
        "from paceline import Accelerator\n"
        "a = Accelerator()\n"
        "seen = a.gather(torch.tensor(a.process_index)).tolist(), a.mixed_precision, a.gradient_accumulation_steps\n"
        "a.print(json.dumps([*seen, sys.argv[1:]]))\n",
    )
    arguments = ["--", "--cpu", "a b", "$HOME", "${local_rank}", "$$", "; echo no", "", "-m"]
    flags = ["--num-processes", 2, "--mixed_precision", "BF16", "--gradient_accumulation_steps=3"]
    done = paceline("launch", *flags, job, *arguments, env={**os.environ, "HF_HOME": str(tmp_path)})
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == [[0, 1], "bf16", 3, arguments]


def test_torchrun_without_a_gpu_forms_one_job(tmp_path):
    job = script(tmp_path, "import paceline\na = paceline.Accelerator()\na.print(a.gather_object([a.process_index]))")
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": ""}
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        job,
    ]
    assert subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout == "[0, 1]\n"


def test_failing_rank_gives_its_traceback_and_exit_code(tmp_path):
    job = script(
        tmp_path, "import os, time\nif os.environ['RANK'] == '1':\n    raise KeyError('mine')\ntime.sleep(100)"
    )
    done = run("launch", "--num_processes=2", job)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == ["KeyError: 'mine'", "paceline launch: process 1 exited with code 1."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "--num_processes", "0", "x"], "--num_processes.*at least 1"),
        (["launch", "--mixed_precision", "fp4", "x"], "no.*fp16.*bf16"),
        (["launch", "--use_deepspeed", "x"], "--use_deepspeed"),
        (["launch", "missing.py"], "missing.py does not exist"),
        (["launch"], "Name the script"),
        (["launch", "--num_proceses=2", "x"], r"Did you mean --num_processes\?"),
        (["launch", "-m", "--no_python", "x"], "not both"),
        (["launch", "--no_python", "missing"], "missing is not a program"),
        (["inspect", "missing"], "missing does not exist"),
        (["demo", "--text", "missing"], "missing is not a file"),
        (["verify", "--num_processes", "2,x", "x"], "'x' is not valid"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    done = paceline(*arguments)
    assert done.returncode == 2
    assert re.search(message, done.stderr) and "Traceback" not in done.stderr


def test_help_and_inspect_import_no_torch():
    code = "import sys, paceline.cli.main; print(bool({'torch', 'yaml', 'psutil'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


PREEMPTIBLE = """
import os, sys, time, pathlib
from loops import Job
folder = pathlib.Path(sys.argv[1])
job = Job(workers=1, gradient_accumulation_steps=2, project_dir=folder)
def pause():
    job.accelerator.checkpoint(every=1000)
    if job.accelerator.updates >= 2:
        (folder / f"{job.accelerator.process_index}.pid" / str(os.getpid())).mkdir(parents=True, exist_ok=True)
        time.sleep(0.05)
job.fit(10**6, pause)
"""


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


@pytest.mark.parametrize(("folder", "code"), [("saved", 0), ("job.py/saved", 1)])
def test_exit_waits_for_the_write_and_reports_its_failure(tmp_path, folder, code):
    text = "import sys, torch, paceline\na = paceline.Accelerator()\na.prepare(torch.nn.Linear(3000, 3000))\n"
    job = script(tmp_path, text + "a.save_state(sys.argv[1], blocking=False)")
    done = subprocess.run([sys.executable, job, tmp_path / folder], capture_output=True, text=True)
    assert (done.returncode, "last save failed" in done.stderr) == (code, bool(code))
    assert (main(["inspect", str(tmp_path)]) == 0) == (code == 0)


def test_exit_in_mid_pass_is_quiet(tmp_path):
    text = "import paceline, torch\n"
    text += "loader = torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)\n"
    job = script(tmp_path, text + "batches = iter(paceline.Accelerator().prepare(loader))\nnext(batches)")
    done = subprocess.run([sys.executable, job], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_inspect_shows_the_position_and_the_damage(tmp_path, capsys):
    def work():
        job = Job(project_dir=tmp_path)
        job.fit(2, lambda: job.accelerator.checkpoint(every=7))

    ranks.run(2, work)
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    saved = tmp_path / "checkpoints" / "checkpoint_0"
    assert [report[name] for name in ("path", "updates", "epoch", "processes", "whole")] == [str(saved), 7, 1, 2, True]
    assert report["files"] == {it.name: it.stat().st_size for it in saved.glob("*.safetensors")}
    flip(saved / "optimizer.safetensors")
    assert main(["inspect", str(saved)]) == 1
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("DAMAGED", "optimizer.safetensors is changed", "epoch 1, after 12 of 30 samples")
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"short", "at least 1,000"),
        ("é".encode("latin-1") * 2000, "not UTF-8"),
        ("a".encode("utf-16-le") * 2000, "NUL"),
    ],
    ids=["short", "latin-1", "utf-16"],
)
def test_demo_refuses_text_that_it_cannot_use(tmp_path, capsys, data, message):
    (tmp_path / "text").write_bytes(data)
    assert main(["demo", "--text", str(tmp_path / "text")]) == 2
    assert message in capsys.readouterr().err


def test_demo_reads_text_from_windows_as_clean_text(tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + "café\r\n".encode() * 300)
    assert demo._read(tmp_path / "text") == "café\n" * 300


def test_demo_learns_and_ends_on_equal_weights():
    done = run("demo", forking=True)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    losses = [float(line.split()[-1]) for line in lines if "validation loss" in line]
    digests = [line.split()[-1] for line in lines if line.startswith("  ")]
    assert losses[0] > losses[1] > losses[2]
    assert (len(digests), len(set(digests))) == (3, 1)
    assert sum(line.startswith("resumed from") for line in lines) == 2 and "batch/s" in done.stderr
