"""Which failure the launcher reports, and when it starts the ranks again."""

import re

import pytest
from launches import free_port, run, script

NOISY = """
import os, signal, sys, time, paceline
if paceline.PartialState().process_index == 1:
    while not os.path.exists("ready"):
        time.sleep(0.01)
    raise KeyError('mine')
signal.signal(signal.SIGTERM, lambda *_: (print("noise\\n" * 99, file=sys.stderr), 1 / 0))
open("ready", "w").close()
time.sleep(100)
"""


def test_failing_ranks_exception_comes_last_whatever_the_others_print(tmp_path):
    done = run("launch", "--num_processes=2", script(tmp_path, NOISY), cwd=tmp_path, forking=True)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    last = done.stderr.rpartition("Traceback")[2].splitlines()
    assert 'job.py", line 6' in last[-4]
    assert last[-2:] == ["KeyError: 'mine'", "paceline launch: process 1 exited with code 1."]


def test_failing_rank_gives_its_traceback_and_exit_code(tmp_path):
    text = "import paceline, time\nif paceline.Accelerator().process_index == 1:\n    raise KeyError('mine')\n"
    done = run("launch", "--num_processes=2", script(tmp_path, text + "time.sleep(100)"))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-2:] == ["KeyError: 'mine'", "paceline launch: process 1 exited with code 1."]


@pytest.mark.parametrize(
    "fault", ["raise KeyError('mine')", "import missing_mine", "paceline.Accelerator(mixed_precision='mine')"]
)
def test_failure_before_the_job_is_joined_shows_on_stderr_and_in_the_exit_code(tmp_path, fault):
    text = f"import os, paceline\nif os.environ['RANK'] == '1':\n    {fault}\npaceline.Accelerator()"
    done = run("launch", "--num_processes=2", script(tmp_path, text), forking=True)
    assert done.returncode == 1 and re.search(r"(?s)line 3, in <module>.*Error: .*mine", done.stderr), done.stderr
    assert done.stderr.splitlines()[-1].startswith("paceline launch: process 1 exited with code 1.")


def test_failure_of_a_script_without_paceline_points_to_its_own_output(tmp_path):
    text = "import os, time\nif os.environ['RANK'] == '1':\n    raise KeyError('mine')\ntime.sleep(100)"
    done = run("launch", "--num_processes=2", script(tmp_path, text))
    error, sentence = done.stderr.splitlines()[-2:]
    assert (done.returncode, error) == (1, "KeyError: 'mine'")
    assert re.match(r"paceline launch: process 1 exited with code 1\. .* the processes' own output\.$", sentence)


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
    text = "import os, paceline, torch.distributed as dist\ndist.init_process_group('gloo')\npaceline.PartialState()\n"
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
