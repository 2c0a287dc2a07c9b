"""The real command, with real launches."""

import json
import os
import re
import subprocess
import sys

import old_torch
import pytest
import ranks
from launches import script
from loops import Job
from ranks import paceline
from saving import flip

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
    assert json.loads(old_torch.own_output(done.stdout)) == [[0, 1], "bf16", 3, arguments]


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
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert old_torch.own_output(done.stdout) == "[0, 1]\n"


def test_exit_leaves_no_thread_of_the_process_group(tmp_path):
    # One that still runs when the interpreter shuts down aborts the process now and then.
    text = (
        "import atexit, glob, os\n"
        "names = lambda: [open(path).read() for path in glob.glob('/proc/self/task/*/comm')]\n"
        "atexit.register(lambda: os.write(1, b'%d' % sum('gloo' in name for name in names())))\n"
        "import paceline\n"
        "paceline.Accelerator(cpu=True).gather_object([1])"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", script(tmp_path, text)], capture_output=True, text=True)
    assert (done.returncode, old_torch.own_output(done.stdout)) == (0, "00")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["launch", "--num_processes", "0", "x"], "--num_processes.*at least 1"),
        (["launch", "--mixed_precision", "fp4", "x"], "no.*fp16.*bf16"),
        (["launch", "--use_megatron_lm", "x"], "--use_megatron_lm"),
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
