"""Jobs on several machines, also under SLURM and with machines that come and go."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
import ranks
from launches import Command, free_port, script
from loops import Job, network

QUICK = "--rdzv_conf=keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1"
PLACES = """
import os, paceline
state = paceline.PartialState()
state.print(paceline.gather_object([(state.process_index, state.local_process_index, os.environ["HOST"])]))
"""


@contextlib.contextmanager
def machines(*arguments, count=2, **options):
    where = ["--num_machines", count, "--main_process_ip=127.0.0.1", "--main_process_port", free_port()]
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Command("launch", *where, "--machine_rank", host, *arguments, env={"HOST": host}, **options)
            )
            for host in reversed(range(count))
        ][::-1]


def test_machines_form_one_job_in_the_order_of_their_ranks(tmp_path):
    with machines("--num_processes=4", script(tmp_path, PLACES), forking=True) as jobs:
        assert [(job.wait(), job.stderr) for job in jobs] == [(0, "")] * 2
    assert [job.stdout for job in jobs] == [f"{[(0, 0, '0'), (1, 1, '0'), (2, 0, '1'), (3, 1, '1')]}\n"] * 2


def test_all_machines_start_again_together_and_keep_their_ranks(tmp_path):
    text = "import os, time\nattempt = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
    text += "if attempt == '0': time.sleep(100) if os.environ['RANK'] == '0' else 1 / 0\n"
    with machines("--max_restarts=1", script(tmp_path, text + "print(attempt, os.environ['RANK'])")) as jobs:
        assert [(job.wait(), job.stdout) for job in jobs] == [(0, "1 0\n"), (0, "1 1\n")]


def test_every_machine_ends_on_the_failing_ranks_exception(tmp_path):
    text = "import paceline, time\nrank = paceline.PartialState().process_index\npaceline.wait_for_everyone()\n"
    text += "if rank == 1: time.sleep(0.3); raise KeyError('mine')\nif rank == 2: time.sleep(100)"
    with machines(script(tmp_path, text), count=3, forking=True) as jobs:
        assert [job.wait() for job in jobs] == [1] * 3
    for job in jobs:
        assert job.stderr.splitlines()[-2:] == ["KeyError: 'mine'", "paceline launch: process 1 exited with code 1."]


@pytest.mark.parametrize("lost", [0, 1])
def test_machine_that_stands_still_is_named_by_the_other(tmp_path, lost):
    job = script(tmp_path, "import os, time\nopen(os.environ['HOST'], 'w')\ntime.sleep(100)")
    with machines("--rdzv_conf=keep_alive_interval=1,keep_alive_max_attempt=1", job, cwd=tmp_path) as jobs:
        jobs[0].until(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
        jobs[lost].send_signal(signal.SIGSTOP)
        assert jobs[1 - lost].wait() == 1
    assert re.search(rf"the launcher on machine {lost} \(.*\) has stopped answering.\n$", jobs[1 - lost].stderr)


def test_machine_that_waits_in_vain_says_so_or_ends_on_a_signal(tmp_path):
    alone = ["launch", "--num_machines=2", "--main_process_ip=127.0.0.1", "--main_process_port"]
    with (
        Command(*alone, free_port(), "--rdzv_conf=timeout=1", script(tmp_path, "")) as job,
        Command(*alone, free_port(), tmp_path / "job.py") as patient,
    ):
        assert job.wait() == 2 and "needs 2 machines, and they did not all come" in job.stderr
        patient.send_signal(signal.SIGTERM)
        assert patient.wait(30) == 143


def test_launchers_take_their_machine_from_srun(tmp_path):
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NUM_NODES": 2, "SLURM_LOCALID": 0, "MASTER_PORT": free_port()}
    step["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    arguments = "launch", script(tmp_path, PLACES)
    with (
        Command(*arguments, env={**step, "SLURM_PROCID": 1, "HOST": "b"}, forking=True) as second,
        Command(*arguments, env={**step, "SLURM_PROCID": 0, "HOST": "a"}, forking=True) as first,
    ):
        assert (first.wait(), second.wait(), first.stdout) == (0, 0, "[(0, 0, 'a'), (1, 0, 'b')]\n"), first.stderr


@pytest.mark.parametrize(
    ("code", "state", "requeued"),
    [(75, "RUNNING", True), (75, "COMPLETING", False), (0, "RUNNING", False), (1, "RUNNING", False)],
)
def test_slurm_script_requeues_a_job_that_saved_and_was_not_cancelled(tmp_path, code, state, requeued):
    stand_ins = {
        "srun": f'printf "%s\\n" "$@" > launched; kill -TERM $PPID; exit {code}',
        "squeue": f"echo {state}",
        "scontrol": 'echo "$@" > controlled',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "12"}
    command = ["bash", Path(__file__).parents[2] / "examples" / "slurm.sh", "train.py", "a b"]
    assert subprocess.run(command, cwd=tmp_path, env=variables).returncode == code
    assert (tmp_path / "launched").read_text().splitlines()[-2:] == ["train.py", "a b"]
    assert [file.read_text() for file in tmp_path.glob("controlled")] == (["requeue 12\n"] if requeued else [])


# Healing

HEALING = """
import os, pathlib, sys, time
from loops import Job, network
folder = pathlib.Path(sys.argv[1])
job = Job(model=lambda: network(noisy=False), project_dir=folder, global_batch_size=12, reproducible=True)
accelerator = job.accelerator
accelerator.resume()
start, size = accelerator.updates, accelerator.num_processes
def pause():
    accelerator.checkpoint(every=2)
    if accelerator.updates >= start + 3 and (folder / f"hold {size}").exists():
        accelerator.wait_for_checkpoint()
        (folder / f"reached {size}").touch()
        while (folder / f"hold {size}").exists():
            accelerator.checkpoint(every=2)
            time.sleep(0.02)
accelerator.print(size, start, job.fit(4, pause)[0])
"""


@pytest.fixture(scope="module")
def uninterrupted():
    def work():
        return Job(model=lambda: network(noisy=False), global_batch_size=12, reproducible=True).fit(4)[0]

    return ranks.run(1, work, env={"ACCELERATE_USE_CPU": 1})[0]


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and to nothing else."""
    names = [f"paceline-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add name cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} address add 192.0.2.{number}/24 dev cable"]
        commands += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
    if shutil.which("ip") is None:
        pytest.skip("needs the ip command")
    try:
        for command in commands:
            if (done := subprocess.run(["ip", *command.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"cannot make network namespaces: {done.stderr}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.parametrize(("killed", "through_file"), [(1, False), (0, True)])
def test_job_outlives_a_killed_host_and_ends_on_the_same_bits(tmp_path, hosts, uninterrupted, killed, through_file):
    def launch(host):
        meeting = ["--rdzv_endpoint", tmp_path / "meeting", f"--local_addr=192.0.2.{host + 1}"]
        flags = meeting if through_file else ["--main_process_ip=192.0.2.1"]
        flags += ["--num_machines=1:2", "--num_processes=4", "--max_restarts=1", QUICK]
        variables = {"GLOO_SOCKET_IFNAME": ""}
        return Command("launch", *flags, job, tmp_path, env=variables, namespace=hosts[host], forking=True)

    job = script(tmp_path, HEALING)
    for size in (2, 4):  # If one host is late, the other must not finish alone.
        (tmp_path / f"hold {size}").touch()
    with launch(0) as first, launch(1) as second:
        victim, survivor = (first, second) if killed == 0 else (second, first)
        survivor.until((tmp_path / "reached 4").exists)
        (tmp_path / "hold 2").unlink()
        # A machine that loses power closes no connection, so the cable goes first.
        subprocess.run(["ip", "-n", hosts[killed], "address", "flush", "dev", "cable"], check=True)
        victim.kill()
        assert survivor.wait() == 0, survivor.stderr
    size, start, weights = survivor.stdout.split()
    assert (size, weights) == ("2", uninterrupted) and int(start) >= 2
    assert re.search(rf"machine {killed} \(.*\) has stopped answering. Starting again", survivor.stderr)


def test_machines_join_and_leave_without_using_a_restart(tmp_path, uninterrupted):
    flags = ["--num_machines=1:2", "--main_process_ip=127.0.0.1", "--main_process_port", free_port(), QUICK]
    arguments = "launch", *flags, script(tmp_path, HEALING), tmp_path
    for size in (1, 2):
        (tmp_path / f"hold {size}").touch()
    with Command(*arguments, forking=True) as first:
        first.until((tmp_path / "reached 1").exists)
        with Command(*arguments, forking=True) as second:
            first.until((tmp_path / "reached 2").exists)
            (tmp_path / "hold 1").unlink()
            second.send_signal(signal.SIGTERM)
            assert (second.wait(), first.wait()) == (75, 0), first.stderr + second.stderr
    assert first.stdout.split() == ["1", "6", uninterrupted]
