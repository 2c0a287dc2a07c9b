"""`keep_best`, `keep_every`, frozen weights, and the ways in which a resume may depart from its checkpoint."""

import os
import shutil
import threading
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from saving import flip
from torch import nn
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    CheckpointWarning,
    ConfigurationError,
    DamagedCheckpointError,
    FullyShardedDataParallelPlugin,
    ProjectConfiguration,
)
from paceline.checkpoint import frozen
from paceline.storage import catalog


class Run:
    def __init__(self, folder, lr=0.1, decay=0.0, schedule=None, data=range(10), frozen_once=False, **settings):
        torch.manual_seed(0)
        config = ProjectConfiguration(folder, save_frozen_once=frozen_once)
        self.accelerator = Accelerator(project_config=config, **settings)
        self.net = nn.Sequential(nn.Linear(1, 500).requires_grad_(False), nn.Linear(500, 500).requires_grad_(False))
        self.net.append(nn.Linear(500, 1))
        optimizer = torch.optim.SGD(self.net[2].parameters(), lr, 0.5, weight_decay=decay)
        prepared = self.net, optimizer, schedule and schedule(optimizer), DataLoader(data, collate_fn=torch.tensor)
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(*prepared)
        self.seen = []

    def fit(self, updates, after=lambda accelerator: accelerator.checkpoint()):
        for batch in self.accelerator.steps(self.loader, updates):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(batch.float()[:, None]).mean())
                self.optimizer.step()
                self.scheduler and self.scheduler.step()
                self.optimizer.zero_grad()
            self.seen += batch.tolist()
            after(self.accelerator)
        self.accelerator.end_training()
        return self


def updates_in(project):
    return sorted(catalog.info(location)["updates"] for location in catalog.newest_first(str(project)))


@pytest.fixture(params=["folder", "bucket"])
def place(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "bucket" else tmp_path


@pytest.mark.parametrize(("mode", "best", "kept"), [("min", 6, [3, 6, 10, 14]), ("max", 9, [9, 10, 12, 14])])
def test_best_and_multiples_stay_also_across_a_restart(place, mode, best, kept):
    metrics = {3: 2.0, 6: 1.0, 7: float("nan"), 9: 5.0, 12: torch.tensor(4.0)}

    def after(accelerator):
        accelerator.checkpoint(every=2, keep=1, keep_every=10)
        if accelerator.updates in metrics:
            assert accelerator.checkpoint(keep=1, metric=metrics[accelerator.updates], keep_best=2, mode=mode)

    assert Run(place).accelerator.best_checkpoint is None
    Run(place).fit(7, after)
    resumed = Run(place)
    resumed.accelerator.resume()
    resumed.fit(14, after)
    assert updates_in(place) == kept
    assert catalog.info(Run(place).accelerator.best_checkpoint)["updates"] == best


def test_metric_after_a_resume_goes_to_that_checkpoint_and_the_main_ranks_counts(tmp_path):
    def work():
        Run(tmp_path).fit(2)
        run = Run(tmp_path)
        loaded = run.accelerator.resume()
        assert run.accelerator.checkpoint(metric=1 + 9 * run.accelerator.process_index, keep_best=1) == loaded
        run.fit(5, lambda accelerator: accelerator.checkpoint(keep=1, metric=2))
        return run.accelerator.best_checkpoint == loaded

    assert ranks.run(3, work) == [True] * 3
    assert updates_in(tmp_path) == [2, 5] and len(os.listdir(tmp_path / "checkpoints")) == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda one: one.checkpoint(metric="good"),
        lambda one: one.checkpoint(metric=torch.ones(2)),
        lambda one: one.checkpoint(metric={"loss": 1}),
        lambda one: one.checkpoint(mode="least"),
        lambda one: one.checkpoint(keep_best=0),
        lambda one: one.resume(parts=["model"]),
        lambda one: one.resume(parts=[]),
        lambda one: one.resume(hyperparameters="new"),
        lambda one: one.resume(skip_batches=-1),
        lambda one: one.resume(parts=["models"], skip_batches=1),
    ],
)
def test_bad_argument_is_refused(tmp_path, call):
    with pytest.raises(ConfigurationError):
        call(Accelerator(project_dir=tmp_path))


def test_resume_takes_a_given_checkpoint_and_some_of_its_parts(tmp_path):
    saved = []
    first = Run(tmp_path).fit(3, lambda accelerator: saved.append(accelerator.checkpoint(keep=None)))
    earlier = Run(None)
    assert earlier.accelerator.resume(saved[0]) == saved[0]
    assert torch.equal(earlier.fit(3, lambda _: None).net[2].weight, first.net[2].weight)
    tuned = Run(tmp_path / "tuned")
    tuned.accelerator.resume(saved[2], parts=["models"])
    assert torch.equal(tuned.net[2].weight, first.net[2].weight) and not tuned.optimizer.state
    assert tuned.fit(2).seen == [0, 1] and updates_in(tmp_path / "tuned") == [1, 2]


def test_rules_hold_for_calls_and_runs_that_leave_them_out(tmp_path):
    Run(tmp_path).fit(2, lambda one: one.checkpoint(metric=9 - one.updates, keep_best=1, mode="max", keep_every=3))
    run = Run(tmp_path)
    run.accelerator.resume(skip_batches=1)
    run.fit(11, lambda one: (one.checkpoint(every=2, keep=3), one.updates == 11 and one.checkpoint(metric=0)))
    assert updates_in(tmp_path) == [1, 3, 6, 9, 10, 11]
    run.accelerator.resume(run.accelerator.best_checkpoint, parts=["models"])
    assert run.accelerator.checkpoint(metric=10) == run.accelerator.best_checkpoint
    assert updates_in(tmp_path).count(11) == 2
    run.accelerator.end_training()


@pytest.mark.parametrize(("part", "rate"), [("optimizers", 0.1), ("schedulers", 0.1 / 4)])
def test_rate_is_the_schedulers_whichever_of_the_two_is_loaded(tmp_path, part, rate):
    Run(tmp_path, schedule=SCHEDULES["lambda"]).fit(3)
    run = Run(tmp_path, schedule=SCHEDULES["lambda"])
    run.accelerator.resume(parts=[part])
    assert run.optimizer.param_groups[0]["lr"] == rate


SCHEDULES = {
    "none": None,
    "lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "step": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2),
    "cyclic": lambda optimizer: torch.optim.lr_scheduler.CyclicLR(
        optimizer, (rate := optimizer.defaults["lr"]), 3 * rate, 4, cycle_momentum=False
    ),
    "warm-up": lambda optimizer: torch.optim.lr_scheduler.SequentialLR(
        optimizer, [torch.optim.lr_scheduler.LinearLR(optimizer), SCHEDULES["cosine"](optimizer)], [4]
    ),
    "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9, 0.01),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_scripts_hyperparameters_put_the_run_on_the_new_curve_for_good(tmp_path, schedule):
    def options(run):
        return pytest.approx([run.optimizer.param_groups[0][name] for name in ("lr", "weight_decay")])

    new = {"lr": 0.03, "decay": 0.2, "schedule": SCHEDULES[schedule]}
    Run(tmp_path, schedule=SCHEDULES[schedule]).fit(3)
    for hyperparameters, start, end in (("script", 3, 5), ("saved", 5, 7)):
        run = Run(tmp_path, **new)
        run.accelerator.resume(hyperparameters=hyperparameters)
        assert options(run).expected == options(Run(None, **new).fit(start, lambda _: None))
        assert options(run.fit(end)).expected == options(Run(None, **new).fit(end, lambda _: None))


class Poisoned:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        assert index not in (4, 5)
        return index


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(10))


@pytest.mark.parametrize(
    ("data", "saved_at", "skipped", "seen"),
    [
        (Poisoned(), 4, 2, [6, 7]),
        (range(10), 8, 5, [3, 4]),
        (range(10), 10, 1, [1, 2]),
        (range(10), 9, 1, [0, 1]),
        (Counting(), 4, 3, [7, 8]),
    ],
)
def test_skip_batches_goes_on_past_them_and_the_next_resume_stays_there(tmp_path, data, saved_at, skipped, seen):
    Run(tmp_path, data=data).fit(saved_at)
    for number in (0, 1):
        run = Run(tmp_path, data=data)
        run.accelerator.resume(skip_batches=0 if number else skipped)
        assert run.fit(saved_at + number + 1).seen == [seen[number]]


def assert_resumes_as(run, place):
    resumed = Run(place, frozen_once=True)
    nn.init.zeros_(resumed.net[1].weight)
    resumed.accelerator.resume()
    torch.testing.assert_close(resumed.net.state_dict(), run.net.state_dict(), atol=0, rtol=0)
    return resumed


def test_frozen_weights_are_stored_once_for_all_runs_of_a_project(place):
    run = assert_resumes_as(Run(place, frozen_once=True).fit(3), place).fit(5)
    assert_resumes_as(run, place)
    storage = catalog.storage_for(str(place))
    assert len(storage.folders(f"{place}/frozen_weights")) == 1
    for location in catalog.newest_first(str(place)):
        assert sum(entry.size for entry in storage.open(location).manifest.files.values()) < 500 * 500 * 4 / 20


@pytest.mark.parametrize(
    "change", ["in place", "data", "one value", "unfrozen", "store deleted", "file deleted", "after the call"]
)
def test_frozen_weight_that_changes_is_saved_as_it_was_at_the_call(tmp_path, monkeypatch, change):
    run = Run(tmp_path, frozen_once=True).fit(2)
    weight = run.net[1].weight
    if change == "after the call":
        go, digest = threading.Event(), frozen._digest
        monkeypatch.setattr(frozen, "_digest", lambda tensor: go.wait() and digest(tensor))
        before = weight.clone()
        run.fit(3, lambda accelerator: (accelerator.checkpoint(), weight.data.add_(1), go.set()))
        weight.data = before
    elif change == "one value":
        weight.data[3, 3] = 5
        with pytest.warns(CheckpointWarning, match="1.weight has been changed"):
            run.fit(3)
    else:
        {
            "in place": lambda: weight[3].zero_(),
            "data": lambda: weight.data.mul_(1.1),
            "unfrozen": lambda: weight.requires_grad_().data.add_(1),
            "file deleted": lambda: next(tmp_path.rglob("frozen.safetensors")).unlink(),
            "store deleted": lambda: shutil.rmtree(tmp_path / "frozen_weights"),
        }[change]()
        run.fit(3)
    assert_resumes_as(run, tmp_path)
    assert_resumes_as(run.fit(4), tmp_path)


def test_project_with_frozen_weights_moves_as_a_whole_and_their_damage_is_named(tmp_path):
    ranks.run(2, lambda: Run(tmp_path / "a", frozen_once=True).fit(2) and None)
    run = Run(shutil.move(tmp_path / "a", tmp_path / "b"), frozen_once=True)
    run.accelerator.resume()
    outside = run.accelerator.save_state(tmp_path / "outside")
    flip(next(tmp_path.rglob("frozen.safetensors")))
    with pytest.raises(DamagedCheckpointError, match=r"frozen_weights.*is changed"):
        run.accelerator.resume()
    run.accelerator.load_state(outside)


def test_job_keeps_no_keys_and_no_mappings_and_reads_only_its_own_shards(tmp_path):
    def work():
        from paceline.storage.local import LocalStored

        run = Run(tmp_path, fsdp_plugin=FullyShardedDataParallelPlugin()).fit(2)
        keys = []
        for updates in (4, 24):
            run.fit(updates).accelerator.wait_for_everyone()
            keys.append(dist.distributed_c10d._get_default_store().num_keys())
            run.accelerator.wait_for_everyone()
        touched, check, read = set(), LocalStored._check, LocalStored.read
        LocalStored._check = lambda self, path, name, keeps: touched.add(name) or check(self, path, name, keeps)
        LocalStored.read = lambda self, name, in_part=False: touched.add(name) or read(self, name, in_part)
        run.accelerator.load_state(run.accelerator.resume())
        is_mapped = str(tmp_path) in Path("/proc/self/maps").read_text()
        return keys[1] - keys[0] < 10, is_mapped, [name for name in touched if name.startswith("shards")]

    assert ranks.run(3, work) == [(True, False, [f"shards_{rank}.safetensors"]) for rank in range(3)]


@pytest.mark.gpu
def test_frozen_weights_and_ready_buffers_on_a_gpu(tmp_path):
    run = Run(tmp_path, frozen_once=True).fit(3)
    run.net[1].weight.data.mul_(2)
    assert_resumes_as(run.fit(4), tmp_path)
