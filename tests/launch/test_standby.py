"""A restarted rank that the standby has forked is like one that starts cold, which is the oracle."""

import json
import os
import signal

import pytest
from launches import Command, gone, run, script, wait_until

REPORT = """
import json, os, signal, sys
was_warm = "torch" in sys.modules
{before_imports}
import numpy, random, torch
facts = dict(
    argv=sys.argv, path=sys.path[0], name=__name__, file=__file__, cwd=os.getcwd(), threads=torch.get_num_threads(),
    is_main=sys.modules["__main__"].__dict__ is globals(), leads_group=os.getpgid(0) == os.getpid(),
    parent=os.getppid(), spec=__spec__ and __spec__.name, sigint=str(signal.getsignal(signal.SIGINT)),
    variables=sorted(os.environ), files=len(os.listdir("/proc/self/fd")), used_gpu=torch.cuda.is_initialized(),
)
draws = [torch.rand(1).item(), numpy.random.rand(), random.random()]
attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]
json.dump([was_warm, facts, draws], open(f"{{attempt}}-{{rank}}.draft", "w"))
os.rename(f"{{attempt}}-{{rank}}.draft", f"{{attempt}}-{{rank}}.json")
print("line of", attempt, rank)
while not all(os.path.exists(f"{{attempt}}-{{other}}.json") for other in range(int(os.environ["WORLD_SIZE"]))):
    os.sched_yield()
sys.exit(0 if attempt == "1" else 4)
"""


def reports(folder, *flags, size=1, before_imports="", target=None):
    job = script(folder, REPORT.format(before_imports=before_imports))
    done = run(
        "launch", f"--num_processes={size}", "--max_restarts=1", *flags, *(target or [job.name]), "a b", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    return done, [[json.loads((folder / f"{at}-{rank}.json").read_text()) for rank in range(size)] for at in range(2)]


@pytest.mark.parametrize("target", [None, ["-m", "job"]], ids=["script", "module"])
def test_forked_rank_cannot_be_told_from_a_cold_one(tmp_path, target):
    size = 1 if target else 2
    done, (cold, warm) = reports(tmp_path, "--tee=1", f"--log_dir={tmp_path / 'logs'}", size=size, target=target)
    assert [(first[0], second[0]) for first, second in zip(cold, warm, strict=True)] == [(False, True)] * size
    for (_, cold_facts, _), (_, warm_facts, _) in zip(cold, warm, strict=True):
        assert set(warm_facts.pop("variables")) ^ set(cold_facts.pop("variables")) <= {"TORCHINDUCTOR_CACHE_DIR"}
        assert warm_facts == cold_facts
    draws = [draw for attempt in (cold, warm) for *_, own in attempt for draw in own]
    assert len(set(draws)) == len(draws)
    assert "[default0]:line of 1 0" in done.stdout


def test_script_that_sets_what_torch_reads_on_import_starts_cold(tmp_path):
    done, (cold, restarted) = reports(tmp_path, before_imports="os.environ['OMP_NUM_THREADS'] = '2'")
    assert restarted[0][0] is False and restarted[0][1]["threads"] == cold[0][1]["threads"] == 2
    assert "sets OMP_NUM_THREADS before it imports torch" in done.stderr


def test_standby_can_be_turned_off(tmp_path):
    job = script(tmp_path, "import os, psutil\nprint(len(psutil.Process(os.getppid()).children()))\nexit(4)")
    assert run("launch", "--max_restarts=1", "--no_standby", job).stdout.split() == ["1", "1"]


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("import torch\ntorch.cuda.is_initialized = lambda: True", "importing mine starts the GPU's driver"),
        ("1 / 0", "ZeroDivision"),
        ("import accelerate", "loads Accelerate itself"),
    ],
    ids=["GPU", "error", "Accelerate"],
)
def test_standby_that_cannot_be_forked_safely_is_not_used(tmp_path, module, cause):
    (tmp_path / "mine.py").write_text(module)
    job = script(tmp_path, "import os, torch\nprint(torch.cuda.is_initialized())\nexit(4)")
    done = run("launch", "--max_restarts=1", "--standby_imports=mine", job, forking=True)
    assert done.stdout.split() == ["False", "False"] and cause in done.stderr


WAITING = """
import os, pathlib, time
pathlib.Path(os.environ["TORCHELASTIC_RESTART_COUNT"], str(os.getpid())).mkdir(parents=True)
time.sleep(600)
"""


def rank_of(command, folder, attempt):
    command.until(lambda: list(folder.glob(f"{attempt}/*")))
    return int(next(folder.glob(f"{attempt}/*")).name)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_standby_and_its_forks_end_with_the_launcher(tmp_path, number):
    with Command("launch", "--max_restarts=2", script(tmp_path, WAITING), cwd=tmp_path, forking=True) as command:
        os.kill(rank_of(command, tmp_path, 0), signal.SIGKILL)
        rank_of(command, tmp_path, 1)
        command.until(lambda: len(command.members()) == 2)
        members = command.members()
        command.send_signal(number)
        wait_until(lambda: all(map(gone, members)))


def test_job_outlives_its_standby(tmp_path):
    with Command("launch", "--max_restarts=3", script(tmp_path, WAITING), cwd=tmp_path, forking=True) as command:
        os.kill(rank_of(command, tmp_path, 0), signal.SIGKILL)
        forked = rank_of(command, tmp_path, 1)
        (standby,) = (member for member in command.members() if member.pid != forked)
        standby.kill()
        wait_until(lambda: gone(standby))
        assert not (tmp_path / "2").exists()
        os.kill(forked, signal.SIGKILL)
        rank_of(command, tmp_path, 2)
        command.until(lambda: len(command.members()) == 2)
        assert "without the standby" not in command.stderr
