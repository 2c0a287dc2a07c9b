"""Checkpoints on a real MinIO. What it holds is looked at with boto3."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ranks
import safetensors.torch
import torch
from loops import Job, digest
from object_store import Proxy
from saving import numbered
from test_crashes import Counter
from torch import nn

import paceline
from paceline import (
    Accelerator,
    CheckpointError,
    ConfigurationError,
    DamagedCheckpointError,
    FullyShardedDataParallelPlugin,
    ResumeWarning,
)
from paceline.cli.main import main
from paceline.storage.buckets import claim


@pytest.fixture
def proxy(minio, bucket, monkeypatch):
    with Proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def run(size, function, *args, **options):
    return ranks.run(size, function, *args, env={"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}, **options)


def checkpoints_in(names):
    return sorted({name.split("/")[1] for name in names if name.startswith("checkpoints/")})


def test_run_with_workers_resumes_exactly_rotates_and_touches_nothing_else(minio, bucket, tmp_path):
    def work(place, epochs):
        os.chdir(tmp_path)
        job = Job(workers=1, project_dir=place)
        job.accelerator.resume()
        job.fit(epochs, lambda: job.accelerator.checkpoint(every=1))
        job.accelerator.end_training()
        return digest(job.model)

    minio.write(f"{bucket}/checkpoints/checkpoint_0/notes.txt", b"mine")
    run(3, work, bucket, 1)
    assert run(3, work, Path(bucket), 2) == run(3, work, tmp_path / "local", 2)
    names = minio.names(bucket)
    assert checkpoints_in(names) == ["checkpoint_0", *sorted(os.listdir(tmp_path / "local/checkpoints"))]
    assert [name for name in names if "/checkpoint_0/" in name or "/." in f"/{name}"] == [
        "checkpoints/checkpoint_0/notes.txt"
    ]
    assert os.listdir(tmp_path) == ["local"]


@pytest.mark.parametrize("mode", ["fixed", "numbered"])
def test_kill_at_any_request_leaves_the_old_or_the_new_checkpoint(minio, bucket, proxy, tmp_path, mode):
    def save_and_die(place):
        counter = Counter(place, mode)
        (tmp_path / "pid").write_text(str(os.getpid()))
        counter.save(2)

    def kill_at(at, requests):
        def fault(method, path):
            if method in ("PUT", "POST", "DELETE") and next(requests) == at:
                os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
                return "drop"

        return fault

    first = Counter(f"{bucket}/first", mode)
    first.save(1)
    first.accelerator.end_training()
    minio.write(f"{bucket}/first/notes.txt", b"mine")
    clean = len(minio.names(f"{bucket}/first"))
    found = []
    for at in itertools.count():
        place = f"{bucket}/{at}"
        minio.copy(f"{bucket}/first", place)
        proxy.fault = kill_at(at, itertools.count())
        (outcome,) = run(1, save_and_die, place, may_die="all")
        proxy.fault = lambda method, path: None
        counter = Counter(place, mode)
        found.append(counter.load())
        counter.save(3)
        counter.accelerator.end_training()
        assert Counter(place, mode).load() == 3
        assert len(minio.names(place)) == clean and minio.read(f"{place}/notes.txt") == b"mine"
        if outcome is None:
            break
    assert len(found) > 10 and found == sorted(found) and set(found) == {1, 2}


def large_model(accelerator, value):
    return accelerator.prepare(nn.ParameterList([torch.full((5_000_000,), value), torch.arange(3.0) + value]))


def test_requests_that_fail_for_a_moment_are_retried(minio, bucket, proxy):
    chance = random.Random(0)

    def fault(method, path):
        time.sleep(chance.choice([0] * 9 + [0.05]))
        return chance.choice([None] * 12 + [500, 503, "drop", "lose"])

    proxy.fault = fault
    accelerator = Accelerator(**numbered(bucket, 1))
    model = large_model(accelerator, 1.0)
    for _ in range(3):
        model[0].data += 1
        accelerator.save_state()
    accelerator.end_training()
    other = Accelerator(project_dir=bucket)
    loaded = large_model(other, 0.0)
    assert other.resume() == f"{bucket}/checkpoints/checkpoint_2" and loaded[0].eq(4).all()
    assert checkpoints_in(minio.names(bucket)) == ["checkpoint_2"]


def test_lost_answer_to_the_commit_is_no_failure(bucket, proxy):
    answers = iter(["lose"])
    proxy.fault = lambda method, path: next(answers, None) if method == "PUT" and path.endswith(".json") else None
    Counter(bucket, "fixed").save(1)
    assert Counter(bucket, "fixed").load() == 1 and not list(answers)


def test_lasting_failure_loses_nothing_and_is_not_taken_for_an_empty_bucket(bucket, proxy, monkeypatch):
    monkeypatch.setenv("PACELINE_RETRY_SECONDS", "0")
    counter = Counter(bucket, "fixed")
    counter.save(1)
    proxy.fault = lambda method, path: 500 if "optimizer" in path else None
    with pytest.raises(CheckpointError, match=r"500.*Earlier ones are intact"):
        counter.save(2)
    proxy.fault = lambda method, path: 503 if "list-type" in path else None
    with pytest.raises(CheckpointError, match="could not be read"):
        counter.load()
    proxy.fault = lambda method, path: None
    assert counter.load() == 1


@pytest.mark.parametrize("lost", ["state.safetensors", "paceline.json"])
def test_damage_is_named_and_resume_falls_back(minio, bucket, lost):
    accelerator = Accelerator(**numbered(bucket))
    saved = [accelerator.save_state() for _ in range(3)]
    accelerator.end_training()
    changed = next(f"{saved[2]}/{name}" for name in minio.names(saved[2]) if name.endswith("process_0.safetensors"))
    minio.write(changed, minio.read(changed)[:-1] + b"?")
    minio.delete(next(f"{saved[1]}/{name}" for name in minio.names(saved[1]) if name.endswith(lost)))
    with pytest.warns(ResumeWarning, match=f"process_0.safetensors is changed.*{lost} is missing"):
        assert accelerator.resume() == saved[0]
    with pytest.raises(DamagedCheckpointError):
        accelerator.load_state(saved[2])
    assert (main(["inspect", saved[0]]), main(["inspect", bucket])) == (0, 1)


def test_each_rank_downloads_only_its_shards_and_any_layout_loads(minio, bucket, proxy, tmp_path):
    def work(loads, shards=True):
        torch.manual_seed(loads)
        plugin = FullyShardedDataParallelPlugin() if shards else None
        accelerator = Accelerator(project_dir=bucket, fsdp_plugin=plugin)
        model = accelerator.prepare(nn.Sequential(nn.Linear(1000, 1001), nn.Linear(1001, 2)))
        accelerator.resume() if loads else accelerator.checkpoint()
        accelerator.end_training()
        return accelerator.get_state_dict(model)

    saved = run(3, work, False)[0]
    size = sum(len(minio.read(f"{bucket}/{name}")) for name in minio.names(bucket))
    for processes, most in ((3, 1.1), (2, 2.1)):
        proxy.downloaded.clear()
        torch.testing.assert_close(run(processes, work, True)[0], saved, atol=0, rtol=0)
        assert sum(proxy.downloaded) < most * size
    assert main(["merge-weights", bucket, f"{bucket}/merged"]) == 0
    torch.testing.assert_close(safetensors.torch.load(minio.read(f"{bucket}/merged/model.safetensors")), saved)
    minio.download(bucket, tmp_path)
    assert main(["inspect", str(tmp_path)]) == 0


def test_hooks_of_all_ranks_and_an_uploaded_folder_load(minio, bucket, tmp_path):
    def work(place, saves):
        accelerator, seen = Accelerator(), []
        rank = accelerator.process_index

        def write(models, weights, folder):
            for name in ("common", f"of_{rank}"):
                Path(folder, name).write_text(str(rank) * 1000)

        accelerator.register_save_state_pre_hook(write)
        accelerator.register_load_state_pre_hook(lambda models, folder: seen.append(Path(folder, "of_2").read_text()))
        if saves:
            accelerator.save_state(place)
        accelerator.load_state(place)
        return seen

    assert run(3, work, bucket, True) == run(3, work, tmp_path, True) == [["2" * 1000]] * 3
    for path in tmp_path.iterdir():
        minio.write(f"{bucket}/uploaded/{path.name}", path.read_bytes())
    assert run(1, work, f"{bucket}/uploaded", False) == [["2" * 1000]]


@pytest.mark.parametrize(
    ("url", "variables", "cause"),
    [
        ("s3://no-such-bucket/run", {}, "does not exist"),
        ("s3://paceline/run", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "login was refused"),
        ("s3://paceline/run", {"AWS_ACCESS_KEY_ID": "hunter2"}, "login was refused"),
        ("s3://paceline/run", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
        ("s3://me:hunter2@paceline/run", {}, "belong in the environment"),
        ("s3://", {}, "not of the form"),
    ],
)
def test_unusable_bucket_is_refused_at_once_and_no_secret_is_shown(bucket, monkeypatch, url, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=cause) as refusal:
        Accelerator(project_dir=url)
    assert "hunter2" not in str(refusal.value) and refusal.value.__cause__ is None


def test_trackers_need_a_local_folder(bucket, tmp_path):
    with pytest.raises(ConfigurationError, match="logging_dir"):
        Accelerator(project_dir=bucket, log_with="jsonl")
    accelerator = Accelerator(project_config=paceline.ProjectConfiguration(bucket, tmp_path), log_with="jsonl")
    accelerator.init_trackers("demo")
    accelerator.end_training()
    assert os.listdir(tmp_path) == ["demo"]


def test_second_job_is_refused_and_one_that_died_elsewhere_blocks_nothing(minio, bucket, monkeypatch):
    def second():
        with pytest.raises(CheckpointError, match=f"Another job .process {parent}"):
            Accelerator(project_dir=bucket).checkpoint()

    parent = os.getpid()
    first = Accelerator(project_dir=bucket)
    first.checkpoint()
    run(2, second)
    left = json.loads(minio.read(f"{bucket}/.paceline.claim")) | {"machine": "another", "id": "other"}
    minio.write(f"{bucket}/.paceline.claim", json.dumps(left).encode())
    first.wait_for_checkpoint()
    with pytest.raises(CheckpointError, match="Another job"):
        first.project_configuration.automatic_checkpoint_naming = True
        first.save_state()
    first.end_training()
    monkeypatch.setattr(claim, "_LEASE_SECONDS", 0.5)
    successor = Accelerator(project_dir=bucket)
    assert successor.checkpoint().endswith("checkpoint_1")
    successor.end_training()


def test_forked_processes_can_use_obstore_and_a_signal_to_all_processes_saves(bucket):
    script = f"""
import os, signal, psutil, paceline, torch

def job():
    from obstore.store import from_url
    assert from_url("s3://paceline", client_options={{"allow_http": True}}).list_with_delimiter()
    paceline.Accelerator().load_state({bucket!r} + "/first")

accelerator = paceline.Accelerator(project_dir={bucket!r})
accelerator.save_state({bucket!r} + "/first")
paceline.debug_launcher(job)
accelerator.checkpoint(every=5)
for process in [psutil.Process(), *psutil.Process().children()]:
    process.terminate()
accelerator.checkpoint(every=5)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 75, done.stderr
    assert Accelerator(project_dir=bucket).resume().endswith("checkpoint_0")
