"""The report on a long wait, and debug mode."""

import re
import threading
import time

import old_torch
import pytest
import ranks
import torch
import torch.distributed as dist
from launches import Command, run, script
from loops import Job

import paceline
from paceline import DataError, PacelineWarning, PartialState
from paceline.core import torch_private

DEBUG = {"ACCELERATE_DEBUG_MODE": "true"}
START = """import sys, time, torch, torch.distributed as dist, paceline
accelerator = paceline.Accelerator()
rank, one = accelerator.process_index, torch.ones(1)
(model := accelerator.prepare(torch.nn.Linear(1, 1)))(one).backward()
"""


def report_on(folder, odd, usual):
    """What the first report after `START` says of each group of ranks. Rank 1 runs `odd`, and two others `usual`."""

    def reports():  # On a busy machine a rank can be a second late within START, which is rightly reported too.
        return [it for it in job.stderr.split("The job goes on")[:-1] if 'job.py", line 4,' not in it]

    text = f"{START}if rank == 1:\n    {odd}\nelse:\n    {usual}\n"
    with Command("launch", "--num_processes=3", "--hang_report=1", script(folder, text), forking=True) as job:
        job.until(reports)
        assert len(job.members()) == 3 and job.returncode is None
    return {it.partition(":")[0]: it for it in re.split(r"\nProcess(?:es)? ", reports()[0])}


@pytest.mark.parametrize(
    ("odd", "usual", "odd_place", "usual_place"),
    [
        ("time.sleep(100)", "accelerator.gather(one)", "busy", r"waiting in gather\(\)"),
        ("dist.barrier()", "dist.all_reduce(one)", r"waiting in barrier\(\)", r"waiting in all_reduce\(\)"),
        pytest.param(
            *("dist.recv(one, 0)", "model(one).backward()", r"waiting in recv\(\)", r"waiting in backward\(\)"),
            marks=old_torch.skips("gloo counts no collectives"),
        ),
    ],
    ids=["skipped", "reordered", "DDP"],
)
def test_each_ranks_call_site_is_shown_and_the_job_lives_on(tmp_path, odd, usual, odd_place, usual_place):
    shown = report_on(tmp_path, odd, usual)
    assert re.search(rf'(?s)^1: {odd_place}.*job.py", line 6, in <module>\n +{re.escape(odd)}', shown["1"])
    assert re.search(rf'(?s)^0, 2: {usual_place}.*job.py", line 8, in <module>\n +{re.escape(usual)}', shown["0, 2"])


@pytest.mark.parametrize(("seconds", "answer"), [(3, "1: busy"), (100, "1: no answer")], ids=["late", "never"])
def test_report_waits_for_a_rank_that_is_slow_to_answer_but_not_for_ever(tmp_path, seconds, answer):
    holding_the_gil = f"__import__('ctypes').PyDLL(None).sleep({seconds}); time.sleep(100)"
    shown = report_on(tmp_path, holding_the_gil, "accelerator.gather(one)")
    assert shown["1"].startswith(answer) and shown["0, 2"].startswith("0, 2: waiting in gather()")


def test_long_waits_are_only_reported_and_work_without_waiting_is_not(tmp_path):
    text = "import os, pathlib, sys, time, paceline\n"
    text += "def until(name):\n    while not pathlib.Path(name).exists(): time.sleep(0.02)\n"
    text += "if os.environ['RANK'] == '0': until('join')\nstate = paceline.PartialState()\n"
    text += "with state.main_process_first():\n    if state.is_main_process: until('prepared')\n"
    text += "time.sleep(1.6)\nstate.wait_for_everyone()\nstate.print('done')"
    flags = "--num_processes=2", "--hang_report=1"
    with Command("launch", *flags, script(tmp_path, text), forking=True, cwd=tmp_path) as job:
        job.until(lambda: re.search("process 1 of 2 has waited 1 s for the others to join.*job.py:5", job.stderr))
        (tmp_path / "join").touch()
        job.until(lambda: "The job goes on" in job.stderr)
        (tmp_path / "prepared").touch()
        assert (job.wait(), job.stdout) == (0, "done\n")
    assert job.stderr.count("Process 0: busy") == job.stderr.count("The job goes on") == 1


def test_healthy_job_never_uses_the_store_for_the_report():
    def work():
        state = PartialState()
        watchdogs = [it for it in threading.enumerate() if it.name == "paceline-watchdog"]
        for _ in range(30):
            state.wait_for_everyone()
            time.sleep(0.03)
        return [it._store for it in watchdogs]

    assert ranks.run(2, work, env={"PACELINE_HANG_REPORT": 4}) == [[None]] * 2
    assert ranks.run(2, lambda: (PartialState(), threading.active_count())[1], env={"PACELINE_HANG_REPORT": 0}) == [
        1,
        1,
    ]


@old_torch.skips("gloo counts no collectives")
def test_torchs_counters_show_a_collective_in_flight():
    def work():
        rank, store = PartialState().process_index, torch_private.default_store()
        if rank == 1:
            store.wait(["seen"])
        before = torch_private.sequence_number(dist.group.WORLD)
        flight = dist.all_reduce(torch.ones(1), async_op=True)
        during = torch_private.collective_counts()
        store.set("seen", "")
        flight.wait()
        while torch_private.collective_counts() != (1, 0):
            time.sleep(0.01)
        return during, torch_private.sequence_number(dist.group.WORLD) - before

    assert ranks.run(2, work, seconds=60)[0] == ((1, 1), 1)


@pytest.mark.parametrize(
    ("odd", "usual", "message"),
    [
        ("dist.barrier()", "dist.all_reduce(one)", "mismatch between collectives"),
        ("dist.all_reduce(torch.ones(2))", "dist.all_reduce(one)", "mismatch between collectives"),
        ("accelerator.wait_for_everyone()", "model(one).backward()", "mismatch between collectives"),
        (
            "paceline.gather_object([1])",
            "paceline.gather(one)",
            r"process 0: gather\(\) at \S*job.py:8\n  process 1: gather_object\(\) at \S*job.py:6",
        ),
    ],
    ids=["operation", "shape", "DDP", "gathers"],
)
def test_debug_stops_at_the_mismatch(tmp_path, odd, usual, message):
    text = f"{START}if rank == 1:\n    {odd}\nelse:\n    {usual}\nprint('went on')"
    done = run("launch", "--debug", "--num_processes=3", script(tmp_path, text), forking=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(rf'(?s)job.py", line [68].*{message}', done.stderr.rpartition("Traceback")[2]), done.stderr


def test_debug_covers_a_script_that_makes_its_own_group(tmp_path):
    text = START.replace("accelerator =", "dist.init_process_group('gloo')\naccelerator =")
    text += "accelerator.print('trained')\ndist.barrier() if rank else dist.all_reduce(one)"
    done = run("launch", "--debug", "--num_processes=2", script(tmp_path, text), forking=True)
    assert (done.returncode, done.stdout) == (1, "trained\n") and "mismatch between collectives" in done.stderr


CRASHES_DDP = pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch's DDP crashes on a compared gloo group")


@pytest.mark.parametrize("has_own_ddp", [False, pytest.param(True, marks=CRASHES_DDP)])
def test_debug_covers_the_groups_of_a_mesh(has_own_ddp):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def work():
        rank, mesh = PartialState().process_index, init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
        fully_shard(torch.nn.Linear(3, 3), mesh=mesh)(torch.ones(3)).sum().backward()
        group = mesh.get_group("copy")
        if has_own_ddp:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
            model(torch.ones(1)).backward()
        with pytest.raises(RuntimeError, match="mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank), group=group)

    ranks.run(4, work, env=DEBUG)


def test_debug_tells_every_function_from_the_others():
    def work():
        rank, one = PartialState().process_index, torch.ones(1)
        for name in ("gather_object", "reduce", "broadcast", "broadcast_object_list", "pad_across_processes"):
            with pytest.raises(DataError, match=rf"process 0: gather\(\).*\n.*process 1: {name}\(\)"):
                getattr(paceline, name if rank else "gather")([one])
        with pytest.warns(PacelineWarning, match="from different lines"):
            if rank:
                paceline.gather(one)
            else:
                paceline.gather(one * 2)

    ranks.run(2, work, env=DEBUG)


@pytest.mark.parametrize(
    "settings", [{"gradient_accumulation_steps": 2}, {"global_batch_size": 18, "reproducible": True}]
)
def test_debug_mode_changes_nothing_in_a_sound_run(tmp_path, settings):
    def work(folder):
        model = {"model": lambda: torch.nn.Linear(6, 1)}
        job = Job(project_dir=folder, **model, **settings)
        return job.fit(2, lambda: job.accelerator.checkpoint(every=2))

    assert ranks.run(3, work, tmp_path / "debug", env=DEBUG) == ranks.run(3, work, tmp_path / "plain")


def test_debug_mode_allows_batches_that_one_rank_sends():
    def work():
        accelerator = paceline.Accelerator(dataloader_config=paceline.DataLoaderConfiguration(dispatch_batches=True))
        loader, rows = accelerator.prepare(torch.utils.data.DataLoader(range(11), 2)), []
        for batch in loader:
            rows += accelerator.gather_for_metrics(batch).tolist()
            accelerator.wait_for_everyone()
        return rows

    assert ranks.run(3, work, env=DEBUG) == [list(range(11))] * 3


def test_debug_tells_every_method_from_the_others():
    def work():
        accelerator = paceline.Accelerator()
        names = "gather_object gather_for_metrics reduce broadcast broadcast_object_list pad_across_processes"
        for name in names.split():
            with pytest.raises(DataError, match=rf"process 0: gather\(\).*\n.*process 1: {name}\(\)"):
                getattr(accelerator, name if accelerator.process_index else "gather")([torch.ones(1)])

    ranks.run(2, work, env=DEBUG)
