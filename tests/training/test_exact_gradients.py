"""`weight`, `global_batch_size` and `reproducible`."""

import functools
import itertools
import math
import random
import warnings

import pytest
import ranks
import torch
from hypothesis import given, strategies as st
from loops import Job, Points, flat, network
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from zoo import OwnGenerator

from paceline import (
    Accelerator,
    ConfigurationError,
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    PacelineWarning,
    ResumeError,
    set_seed,
)
from paceline.training.strategies import ordered_sum


def gradients(accelerator, batches, weigh=len, loss=torch.mean):
    model = nn.Linear(1, 1, bias=False)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0), batches)
    seen = []
    for x in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss(model(x.view(-1, 1))), weight=weigh(x))
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 1e9).item())
            optimizer.step()
            optimizer.zero_grad()
    return seen


def test_short_last_window_is_the_mean_of_its_own_samples():
    loader = DataLoader(torch.arange(1.0, 13.0), 2)
    assert gradients(Accelerator(gradient_accumulation_steps=4), loader) == [4.5, 10.5]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("mode", ["no", "fp16"])
@pytest.mark.parametrize("each", [False, True])
def test_micro_batches_of_any_weight_give_the_mean_over_all_tokens(size, mode, each):
    def work():
        plugin = GradientAccumulationPlugin(4 // size, sync_each_batch=each)
        accelerator = Accelerator(
            mixed_precision=mode, gradient_accumulation_plugin=plugin, kwargs_handlers=[GradScalerKwargs(64.0)]
        )
        parts = list(torch.arange(1.0, 21.0).split([1, 2, 5, 12]))[accelerator.process_index :: size]
        return gradients(accelerator, parts * 2, weigh=lambda x: torch.tensor(len(x)))

    assert ranks.run(size, work) == [pytest.approx([10.5, 10.5], rel=1e-6 if mode == "no" else 2e-3)] * size


@pytest.mark.parametrize("reproducible", [False, True])
def test_batch_without_tokens_adds_nothing_although_its_loss_is_nan(reproducible):
    def work():
        accelerator = Accelerator(global_batch_size=4, reproducible=reproducible)
        loader = DataLoader(torch.tensor([0.0, 2, 0, 4, 0, 0, 0, 0]))
        return gradients(accelerator, loader, weigh=lambda x: int(x > 0), loss=lambda y: y.sum() / (y != 0).sum())

    assert ranks.run(2, work) == [[3, 0]] * 2


class Flow(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_global_batch_size_equals_plain_pytorch_on_ragged_epochs(size):
    cases = [
        (kind, exact) for kind in ("map", "stream", "each reads", "distributed", "late") for exact in (False, True)
    ]

    def fit(accelerator, loader):
        torch.manual_seed(0)
        model = network(noisy=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        loader = accelerator.prepare(loader)
        steps = 0
        for _ in range(2):
            for x, y in loader:
                with accelerator.accumulate(model):
                    accelerator.backward((model(x) - y).square().mean())
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                steps += 1
        assert isinstance(loader.dataset, Flow) or steps == 2 * len(loader)
        return flat(model), steps, accelerator.gradient_accumulation_steps, accelerator.updates

    def work():
        results = []
        for kind, exact in cases:
            config = DataLoaderConfiguration(dispatch_batches=False if kind == "each reads" else None)
            accelerator = Accelerator(global_batch_size=12, reproducible=exact, dataloader_config=config)
            data = Points(31, jitter=0)
            sampler = DistributedSampler(data, shuffle=False) if kind == "distributed" and size > 1 else None
            other = accelerator.prepare(DataLoader(range(99), 2)) if kind.startswith("late") else None
            warnings.filterwarnings("ignore" if other else "error", "Paceline expected another loader")
            results.append(
                fit(
                    accelerator,
                    DataLoader(Flow(data) if kind in ("stream", "each reads") else data, 3, sampler=sampler),
                )
            )
            if other is not None:
                assert torch.cat([accelerator.gather_for_metrics(batch) for batch in other]).tolist() == list(range(99))
        return results

    torch.manual_seed(0)
    model = network(noisy=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    for x, y in list(DataLoader(Points(31, jitter=0), 12)) * 2:
        (model(x) - y).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    each = math.ceil(4 / size)
    for results in ranks.run(size, work):
        for case, (weights, *counts) in zip(cases, results, strict=True):
            torch.testing.assert_close(weights, flat(model), atol=1e-6, rtol=1e-5, msg=str(case))
            assert counts == [2 * (2 * each + math.ceil(3 / size)), each, 6], case


def test_each_rank_takes_a_contiguous_range_and_evaluation_is_dealt_in_turn():
    def work():
        accelerator = Accelerator(global_batch_size=5)
        train, validation = accelerator.prepare(DataLoader(range(7)), DataLoader(range(6)))
        return [int(batch) for batch in train], [int(batch) for batch in validation]

    assert ranks.run(2, work) == [([0, 1, 2, 5], [0, 2, 4]), ([3, 4, 0, 6], [1, 3, 5])]


class Branching(nn.Module):
    """Some parameters are used by some micro-batches only, and some never."""

    def __init__(self):
        super().__init__()
        self.trunk, self.rare, self.never = network(), nn.Linear(6, 1), nn.Linear(2, 2)
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))

    def forward(self, x):
        return self.trunk(self.normed(x)) + (self.rare(x) if random.random() < 0.1 else 0)


class Weighted(Job):
    def step(self, x, y):
        super().step(x + torch.randn(6) / 9, y, weight=float(x.abs().sum()))


class Streamed(Job):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.train = self.accelerator.prepare(DataLoader(Flow(Points(47)), 3))

    def step(self, x, y):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Paceline expected another loader")
            super().step(x, y)


REPRODUCIBLE = {"global_batch_size": 21, "reproducible": True, "length": 47}
JOBS = {
    "plain": functools.partial(Job, workers=1, **REPRODUCIBLE),
    "weights, bf16, unused": functools.partial(Weighted, mixed_precision="bf16", model=Branching, **REPRODUCIBLE),
    "fp16": functools.partial(Weighted, mixed_precision="fp16", **REPRODUCIBLE),
    "stream": functools.partial(Streamed, **REPRODUCIBLE),
}


def test_reproducible_run_has_the_same_bits_on_one_to_five_processes():
    results = [
        ranks.run(size, lambda: {name: make().fit(3)[::2] for name, make in JOBS.items()}) for size in range(1, 6)
    ]
    assert [result for job in results for result in job] == [results[0][0]] * 15


def test_default_mode_does_not_have_them():
    assert len({ranks.run(size, lambda: Job(global_batch_size=21, length=47).fit()[0])[0] for size in (1, 3)}) == 2


@pytest.mark.parametrize("name", JOBS)
def test_reproducible_run_keeps_its_bits_through_kills_and_resizes(tmp_path, name):
    def work(seed, stop):
        job = JOBS[name](seed=seed, project_dir=tmp_path)
        accelerator = job.accelerator
        accelerator.resume()

        def pause():
            accelerator.checkpoint(every=2)
            if accelerator.updates == stop:
                accelerator.wait_for_checkpoint()
                accelerator.wait_for_everyone()
                import os

                os.kill(os.getpid(), 9)

        return job.fit(4, pause)[::2]

    for seed, (size, stop) in enumerate([(2, 3), (5, 5), (1, 7), (4, 11)]):
        assert ranks.run(size, work, seed, stop, may_die=True) == [-9] * size
    assert ranks.run(3, work, 9, None) == ranks.run(1, lambda: JOBS[name]().fit(4)[::2]) * 3


@given(st.integers(1, 40), st.randoms())
def test_tree_sum_has_one_shape_whoever_holds_the_leaves(leaves, generator):
    def whole(first, width):
        if width == 1:
            return str(first)
        half = width // 2
        return whole(first, half) if first + half >= leaves else f"({whole(first, half)}+{whole(first + half, half)})"

    def add(left, right):
        return f"({left}+{right})"

    holders, merged = [{} for _ in range(4)], {}
    for leaf in generator.sample(range(leaves), leaves):
        ordered_sum.fold(generator.choice(holders), (0, leaf), str(leaf), leaves, add)
    for node, value in [item for holder in holders for item in holder.items()]:
        ordered_sum.fold(merged, node, value, leaves, add)
    assert list(merged.values()) == [whole(0, 1 << (leaves - 1).bit_length())]


def test_contiguous_range_holds_logarithmically_many_sums():
    partial, most = {}, 0
    for leaf in range(37, 1000):
        ordered_sum.fold(partial, (0, leaf), 1, 4096, int.__add__)
        most = max(most, len(partial))
    assert most <= 2 * math.log2(1000)


def test_changed_micro_batch_is_refused_and_changed_numerics_warn(tmp_path):
    job = Job(global_batch_size=12, reproducible=True)
    job.fit(1)
    job.accelerator.save_state(tmp_path)
    job = Job(global_batch_size=12, reproducible=True, batch_size=4, project_dir=tmp_path)
    with pytest.raises(ResumeError, match="batch_size=3, but this loader has 4"):
        job.accelerator.resume()

    def work():
        job = Job(global_batch_size=12, reproducible=True, project_dir=tmp_path)
        with pytest.warns(PacelineWarning, match="threads was 1 and is 2"):
            job.accelerator.resume()
        return torch.are_deterministic_algorithms_enabled()

    assert ranks.run(1, work, env={"OMP_NUM_THREADS": 2}) == [True]


def test_what_cannot_be_reproducible_is_refused():
    def work():
        set_seed(0)
        accelerator = Accelerator(global_batch_size=4, reproducible=True)
        with pytest.raises(ConfigurationError, match="SyncBatchNorm"):
            accelerator.prepare(nn.SyncBatchNorm(2))
        for cause, dataset, presharded in [("split by rank", range(8), True), ("state_dict", OwnGenerator(0), False)]:
            with pytest.raises(ConfigurationError, match=cause):
                for _ in accelerator.prepare_data_loader(DataLoader(dataset, 2), presharded=presharded):
                    accelerator.accumulate().__enter__()

    ranks.run(2, work)


@pytest.mark.parametrize("change", ["swap", "add"])
def test_trained_parameters_may_change_between_reproducible_updates_and_not_within_one(change):
    def fit(changed_before):
        job = Job(global_batch_size=9, reproducible=True, model=lambda: network(noisy=False))
        job.model[0].bias.requires_grad_(False)
        extra, start = nn.Parameter(torch.ones(1)), job.model[0].bias.clone()
        for number, (x, y) in enumerate(job.train):
            if number == changed_before and change == "swap":  # The rows keep their length.
                job.model[0].bias.requires_grad_(True), job.model[2].bias.requires_grad_(False)
            elif number == changed_before:
                job.model.extra = extra
            job.step(x, y * extra if number >= changed_before else y)
        return not torch.equal(job.model[0].bias, start) if change == "swap" else extra.grad is not None

    assert fit(3)
    with pytest.raises(ConfigurationError, match="same throughout an update"):
        fit(4)


def test_misuse_is_refused():
    job = Job(global_batch_size=6, reproducible=True)
    with pytest.raises(ConfigurationError, match="inside a loop over a prepared loader"):
        job.step(torch.ones(2, 6), 1)
    for x, _ in job.train:
        with pytest.raises(ConfigurationError, match=r"inside `with accelerator\.accumulate"):
            job.accelerator.backward(job.model(x).sum())
        with job.accelerator.accumulate(job.model):
            job.accelerator.backward(job.model(x).sum())
            with pytest.raises(ConfigurationError, match="one backward"):
                job.accelerator.backward(job.model(x).sum())
        break
    with pytest.raises(ConfigurationError, match="global_batch_size=7 is not a multiple of the loader's batch size, 3"):
        Job(global_batch_size=7)
    job = Job(gradient_accumulation_steps=2)
    for weight in (-1, math.nan, "3", torch.ones(2)):
        with pytest.raises(ConfigurationError, match="finite number of at least 0"):
            Job().step(torch.randn(2, 6), 1, weight)
    job.step(torch.randn(2, 6), 1, 2)
    with pytest.raises(ConfigurationError, match="some have none"):
        job.step(torch.randn(2, 6), 1)


@pytest.mark.parametrize("size", [1, 3])
def test_one_block_for_each_model_is_one_micro_batch(size):
    def work():
        accelerator, seen = Accelerator(global_batch_size=8), []
        models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
        pairs = [accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.0)) for model in models]
        for x in accelerator.prepare(DataLoader(torch.arange(1.0, 17.0)[:, None], 2)):
            for model, optimizer in pairs:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).mean())
                    seen += [next(model.parameters()).grad.item()] * accelerator.sync_gradients
                    optimizer.step()
                    optimizer.zero_grad()
        return seen, accelerator.updates

    assert ranks.run(size, work)[0] == (pytest.approx([4.5, 4.5, 12.5, 12.5]), 2)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda job: (first for first, _ in itertools.pairwise(job.train)), "Do not read ahead"),
        (lambda job: (batch for at, batch in enumerate(job.train) if at != 1), "weight=0"),
        (lambda job: (batch for _ in range(2) for batch in itertools.islice(job.train, 3)), "only between updates"),
        (lambda job: (first for first, _ in zip(job.train, job.validation, strict=False)), "zipped loaders"),
    ],
)
def test_loop_that_breaks_up_the_global_batch_is_refused(batches, message):
    job = Job(global_batch_size=6)
    with pytest.raises(ConfigurationError, match=message):
        for batch in batches(job):
            job.step(*batch)


def test_plain_backward_is_refused_under_a_global_batch():
    job = Job(global_batch_size=3)
    with pytest.raises(ConfigurationError, match=r"not loss\.backward"):
        for x, _ in job.train:
            with job.accelerator.accumulate(job.model):
                job.model(x).sum().backward()
                job.optimizer.step()


def test_longest_loader_is_expected_to_train_and_a_wrong_guess_is_said():
    accelerator = Accelerator(global_batch_size=8)
    short, _ = accelerator.prepare(DataLoader(range(16), 4, shuffle=True), DataLoader(range(32), 2))
    assert accelerator.gradient_accumulation_steps == 4
    with pytest.warns(PacelineWarning, match="expected another loader"):
        for _ in short:
            with accelerator.accumulate():
                assert accelerator.gradient_accumulation_steps == 2
