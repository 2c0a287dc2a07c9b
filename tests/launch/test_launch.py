"""Launches on one machine. The scripts that need no torch run in real interpreters."""

import json
import os
import re
import signal
import socket
import sys
import time

import psutil
import pytest
import ranks
from launches import Command, free_port, gone, run, script, wait_until
from loops import Job

from paceline import Accelerator, ConfigurationError, PacelineError, PartialState
from paceline.cli.launch import launch_command, launch_command_parser
from paceline.launchers import debug_launcher, notebook_launcher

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
    text += "print(sitecustomize.MINE, os.environ['PYTHONPATH'], sys.path[0], any('startup' in it for it in sys.path))"
    done = run("launch", script(tmp_path, text), env={"PYTHONPATH": own})
    assert done.stdout.split() == ["7", str(own), str(tmp_path), "False"], done.stderr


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
    assert sorted(it.read_text() for it in tmp_path.glob("logs/**/stdout.log")) == ["from 0\n", "from 1\n"]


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


# Failures

NOISY = """
import os, signal, sys, time
if os.environ["RANK"] == "1":
    while not os.path.exists("ready"):
        time.sleep(0.01)
    {}
signal.signal(signal.SIGTERM, lambda *_: (print("noise\\n" * 99, file=sys.stderr), 1 / 0))
open("ready", "w").close()
time.sleep(100)
"""


def test_failing_ranks_exception_comes_last_whatever_the_others_print(tmp_path):
    done = run("launch", "--num_processes=2", script(tmp_path, NOISY.format("raise KeyError('mine')")), cwd=tmp_path)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    last = done.stderr.rpartition("Traceback")[2].splitlines()
    assert 'job.py", line 6' in last[1]
    assert last[-2:] == ["KeyError: 'mine'", "paceline launch: process 1 exited with code 1."]


@pytest.mark.parametrize(
    ("fault", "code", "last"),
    [
        ("raise KeyError('mine')", 1, "KeyError: 'mine'\npaceline launch: process 1 exited with code 1."),
        ("os.kill(os.getpid(), 9)", 137, "paceline launch: process 1 was ended by SIGKILL."),
        ("sys.exit(3)", 3, "paceline launch: process 1 exited with code 3."),
        ("sys.exit(0)", 1, "It was waiting for process 1, which reached its end without making that call."),
    ],
    ids=["raises", "killed", "exits", "ends early"],
)
def test_peers_that_lose_a_rank_are_not_blamed_even_if_they_exit_first(tmp_path, fault, code, last):
    text = "import atexit, os, sys, time, paceline\n"
    text += "if os.environ['RANK'] == '1': atexit.register(time.sleep, 0.4)\n"
    text += f"state = paceline.PartialState()\nstate.wait_for_everyone()\nif state.process_index == 1: {fault}\n"
    done = run("launch", "--num_processes=3", script(tmp_path, text + "state.wait_for_everyone()"), forking=True)
    assert done.returncode == code and done.stderr.endswith(f"{last}\n"), done.stderr


def test_restarts_are_counted_and_each_has_a_fresh_store(tmp_path):
    text = "import os, sys, torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    text += "store, attempt = dist.distributed_c10d._get_default_store(), os.environ['TORCHELASTIC_RESTART_COUNT']\n"
    text += "count = store.add('visits', 1)\ndist.barrier()\nif dist.get_rank() == 1:\n"
    text += "    print(attempt, store.add('visits', 0))\n    assert attempt == '2', 'not yet'\ndist.barrier()"
    job, port = script(tmp_path, text), free_port()
    done = run("launch", "--num_processes=2", "--max_restarts=2", "--main_process_port", port, job, forking=True)
    assert (done.returncode, done.stdout) == (0, "0 2\n1 2\n2 2\n"), done.stderr
    assert re.findall(r"restart \d of \d", done.stderr) == ["restart 1 of 2", "restart 2 of 2"]
    done = run("launch", "--num_processes=2", "--max_restarts=1", job, forking=True)
    assert (done.returncode, done.stderr.splitlines()[-2]) == (1, "AssertionError: not yet")


def test_preempted_job_is_not_started_again(tmp_path):
    done = run("launch", "--max_restarts=3", script(tmp_path, "print('ran')\nraise SystemExit(75)"))
    assert (done.returncode, done.stdout, done.stderr) == (75, "ran\n", "")


# Signals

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
    assert {it.name for it in tmp_path.glob("?.*")} == {f"{r}.{it}" for r in "01" for it in ("ready", name, "saved")}


def test_ranks_are_killed_when_the_grace_period_is_over(tmp_path):
    with handling(tmp_path, "--grace_period=1", seconds=[0, 100]) as job:
        start = time.monotonic()
        job.send_signal(signal.SIGTERM)
        assert job.wait() == 137 and time.monotonic() - start >= 1
    assert "process 1 was killed, because it had not ended within the grace period" in job.stderr
    assert [it.name for it in tmp_path.glob("*.saved")] == ["0.saved"]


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


# Functions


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
    assert [(tmp_path / str(rank)).read_text() for rank in range(3)] == [repr((it, 3, "bf16")) for it in want]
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
    pids = [int(it.name) for it in tmp_path.iterdir()]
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
