"""Launches on one machine. The scripts that need no torch run in real interpreters."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import ranks
from launches import free_port, run, script

from paceline.cli.launch import launch_command, launch_command_parser

AWKWARD = ["--", "--cpu", "a b", "$HOME", "${local_rank}", "$$", "; echo no", "", "-m", "*", "é'\""]
SHOW = (
    "import json, os, sys\nos.write(1, f\"{json.dumps([os.environ['RANK'], __name__, sys.argv[1:]])}\\n\".encode())\n"
)


def lines(command):
    return sorted(map(json.loads, command.stdout.splitlines()))


@pytest.mark.parametrize(
    "way", [["job.py"], ["-m", "job"], ["--no_python", "./job.py"], ["--no-python", "--", "job.py"]]
)
def test_script_module_and_program_get_untouched_arguments(tmp_path, way):
    script(tmp_path, f"#!{sys.executable}\n{SHOW}").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = run("launch", "--num_processes=2", *way, *AWKWARD, cwd=tmp_path, env=path)
    assert (done.returncode, done.stderr) == (0, "")
    assert lines(done) == [[rank, "__main__", AWKWARD] for rank in "01"]


def test_script_sees_the_users_own_path_and_sitecustomize(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("MINE = 7")
    text = "import os, sys, sitecustomize\n"
    text += "print(sitecustomize.MINE, os.environ['PYTHONPATH'], sys.path, sys.excepthook is sys.__excepthook__)"
    job = script(tmp_path, text)
    plain = subprocess.check_output([sys.executable, job], env={**os.environ, "PYTHONPATH": str(own)}, text=True)
    done = run("launch", job, env={"PYTHONPATH": own})
    assert done.stdout == plain and plain.startswith(f"7 {own} ['{tmp_path}'"), done.stderr


def test_interpreter_starts_with_the_users_own_path(tmp_path):
    done = run("launch", "--no_python", "sh", "-c", 'echo "$PYTHONPATH"', env={"PYTHONPATH": tmp_path})
    assert done.stdout == f"{tmp_path}\n"


def test_flags_and_the_default_file_reach_the_ranks(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate" / "default_config.yaml").write_text(
        "distributed_type: FSDP\nuse_cpu: true\nnum_processes: 3\nfsdp_config:\n  fsdp_version: 2\n"
    )
    wanted = "WORLD_SIZE OMP_NUM_THREADS ACCELERATE_USE_FSDP FSDP_VERSION FSDP_OFFLOAD_PARAMS MASTER_PORT"
    job = script(tmp_path, f"import os\nif os.environ['RANK'] == '0': print(*map(os.environ.get, {wanted.split()}))")
    port, home = free_port(), {"HF_HOME": tmp_path, "OMP_NUM_THREADS": ""}
    done = run("launch", "--fsdp_offload_params=True", "--main_process_port", port, job, env=home)
    assert done.stdout == f"3 1 true 2 true {port}\n" and "default_config.yaml" in done.stderr
    done = run("launch", "--no_config", "--num_cpu_threads_per_process=2", job, env=home)
    assert done.stdout.startswith("1 2 None None None ") and done.stderr == ""


def test_tee_writes_each_ranks_log_and_shows_it(tmp_path):
    job = script(tmp_path, "import os\nprint('from', os.environ['RANK'])")
    done = run("launch", "--num_processes=2", "--tee=3", "--role=r", "--log_dir", tmp_path / "logs", job)
    assert sorted(done.stdout.splitlines()) == ["[r0]:from 0", "[r1]:from 1"]
    assert sorted(log.read_text() for log in tmp_path.glob("logs/**/stdout.log")) == ["from 0\n", "from 1\n"]


def test_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("launch", "--main_process_port", taken.getsockname()[1], script(tmp_path, ""))
    assert done.returncode == 2 and "--main_process_port" in done.stderr.splitlines()[-1]


def test_programs_can_launch_through_the_parser(tmp_path):
    job = script(tmp_path, "import sys\nsys.exit(len(sys.argv[1:]))")

    def work():
        parser = launch_command_parser()
        assert launch_command(parser.parse_args(["--no_config", str(job)])) is None
        options = parser.parse_args(["--no_config", "--num_processes", "2", str(job), "--x"])
        assert (options.training_script, options.training_script_args) == (str(job), ["--x"])
        options.training_script_args += ["1", "2"]
        with pytest.raises(SystemExit) as ended:
            launch_command(options)
        return ended.value.code, signal.getsignal(signal.SIGTERM)

    assert ranks.run(1, work) == [(3, signal.SIG_DFL)]
