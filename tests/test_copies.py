"""Pickle, deepcopy and sklearn.clone."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import ranks
import torch
import zoo
from loops import Job, Points, digest, flat, network
from torch.utils.data import DataLoader

from paceline import Accelerator, DataLoaderConfiguration, PacelineWarning, skip_first_batches


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def cloned(value):
    from sklearn.base import clone

    return clone(value, safe=False)


COPIES = {"pickle": pickled, "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("mode", ["bf16", "fp16"])
def test_copy_in_mid_epoch_trains_on_like_the_original(how, size, mode):
    def finish(job, batches):
        torch.manual_seed(1)
        for x, y in itertools.chain(batches, job.train):
            job.step(x, y)
        job.evaluate()
        return digest(job.model), job.scores, job.scheduler.get_last_lr()

    def work():
        config = DataLoaderConfiguration(use_stateful_dataloader=True)
        job = Job(mixed_precision=mode, gradient_accumulation_steps=2, dataloader_config=config, length=36, workers=1)
        batches = iter(job.train)
        for _ in range(2):
            job.step(*next(batches))
        scale = job.accelerator.scaler and job.accelerator.scaler.state_dict()
        twin, before = COPIES[how](job), digest(job.model)
        got = finish(twin, twin.train)
        assert digest(job.model) == before
        if scale:  # A deep copy shares the accelerator, and so the scaler.
            job.accelerator.scaler.load_state_dict(scale)
        return got, finish(job, batches)

    for got, want in ranks.run(size, work):
        assert got == want


@pytest.mark.parametrize("how", COPIES)
def test_every_kind_of_loader_is_copied_part_way_through_an_epoch(how):
    kinds = [kind for kind in zoo.KINDS if kind != "datasets 7 shards"]  # That one holds a lambda.

    def work():
        for kind in kinds:
            for skip, options in [(0, {}), (1, {"num_workers": 1, "persistent_workers": True})]:
                loader = skip_first_batches(zoo.prepare(Accelerator(), kind, **options), skip)
                batches = iter(loader)
                next(batches), next(batches)
                twin = COPIES[how](loader)
                want = [list(map(zoo.as_list, it)) for it in (batches, loader)]
                assert [list(map(zoo.as_list, twin)) for _ in range(2)] == want, (kind, options)

    ranks.run(2, work)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_eleven_samples_gather_as_eleven_after_any_copy(size):
    def work():
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(range(11), 4))
        fresh = cloned(accelerator)
        pairs = [
            pickled((accelerator, loader)),
            (accelerator, pickled(loader)),
            (pickled(accelerator), pickled(loader)),
            (copy.deepcopy(accelerator), loader),
            copy.deepcopy((accelerator, loader)),
            (fresh, fresh.prepare(DataLoader(range(11), 4))),
            (accelerator, cloned(loader)),
            cloned([accelerator, loader]),
            (pickled(accelerator), loader),
            (accelerator, loader),
        ]
        return [zoo.ids(map(gatherer.gather_for_metrics, batches)) for gatherer, batches in pairs]

    assert ranks.run(size, work) == [[list(range(11))] * 10] * size


def test_deepcopy_is_the_same_accelerator_and_clone_a_fresh_one():
    job = Job(mixed_precision="bf16", gradient_accumulation_steps=3, project_dir="run", split_batches=True)
    job.fit(1)
    accelerator, fresh = job.accelerator, cloned(job.accelerator)
    assert copy.deepcopy(accelerator) is accelerator
    assert (fresh.mixed_precision, fresh.gradient_accumulation_steps, fresh.project_dir, fresh.split_batches) == (
        "bf16",
        3,
        "run",
        True,
    )
    assert (fresh.updates, accelerator.updates, pickled(accelerator).updates) == (0, 4, 4)
    assert pickled(accelerator).state == accelerator.state


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (1, 3)])
def test_pickle_attaches_to_a_job_of_another_size(before, after):
    def fit(accelerator, model, optimizer, loader):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - y).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return flat(model)

    def prepared():
        torch.manual_seed(0)
        accelerator, model = Accelerator(split_batches=True), network(noisy=False)
        loader = DataLoader(Points(18, jitter=0), 6)
        return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)

    stored = ranks.run(before, lambda: pickle.dumps(prepared()))[0]
    for weights in ranks.run(after, lambda: fit(*pickle.loads(stored))):
        torch.testing.assert_close(weights, fit(*prepared()))


def test_pickle_inside_a_window_keeps_its_gradients():
    def work():
        job = Job(gradient_accumulation_steps=3, model=lambda: network(noisy=False))
        batches = iter(job.train)
        job.step(*next(batches))
        twin = pickled(job)
        [job.step(*batch) for batch in batches]
        [twin.step(*batch) for batch in twin.train]
        return digest(job.model) == digest(twin.model)

    assert ranks.run(3, work) == [True] * 3


def test_one_rank_may_copy_its_model_alone():
    def work():
        job = Job(dynamo_backend="eager", mixed_precision="bf16")
        if job.accelerator.is_main_process:
            assert digest(copy.deepcopy(job.model)) == digest(pickled(job.model)) == digest(job.model)
        return job.fit(1)

    first, second = ranks.run(2, work)
    assert first[1:] == second[1:]


def test_optimizer_that_was_pickled_apart_joins_inside_accumulate(tmp_path):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    weight = torch.nn.Parameter(torch.zeros(()))
    weight, optimizer = pickled((weight, accelerator.prepare(torch.optim.SGD([weight], 1.0))))
    accelerator, seen = pickled(accelerator), []
    for x in (1.0, 3.0):
        with accelerator.accumulate():
            accelerator.backward(weight * x)
            optimizer.step()
            optimizer.zero_grad()
        seen.append(weight.item())
    assert seen == [0, -2]
    with pytest.warns(PacelineWarning, match="copy of a prepared optimizer"):
        accelerator.save_state(tmp_path)


def test_scheduler_built_on_the_prepared_optimizer_pickles():
    optimizer = Accelerator().prepare(torch.optim.SGD([torch.nn.Parameter(torch.zeros(()))], 1.0))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step()
    scheduler.step()
    optimizer, scheduler = pickled((optimizer, scheduler))
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_loaders_are_held_weakly_unless_they_came_in_a_pickle(tmp_path):
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(range(9)))
    list(itertools.islice(loader, 3))
    twin, reference = pickled(accelerator), weakref.ref(loader)
    del loader
    assert reference() is None
    gc.collect()
    twin.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    loader = accelerator.prepare(DataLoader(range(9)))
    accelerator.resume()
    assert zoo.ids(loader) == list(range(3, 9))


def test_two_accelerators_work_side_by_side():
    settings = [{"mixed_precision": "bf16", "gradient_accumulation_steps": 3}, {"mixed_precision": "no", "length": 20}]

    def work():
        def build():
            return [Job(model=lambda: network(noisy=False), **it) for it in settings]

        apart, together = build(), build()
        for job in apart:
            [job.step(*batch) for batch in job.train]
        for batches in itertools.zip_longest(*(job.train for job in together)):
            [job.step(*batch) for job, batch in zip(together, batches, strict=True) if batch]
        return [[(digest(job.model), job.accelerator.updates) for job in jobs] for jobs in (apart, together)]

    apart, together = ranks.run(2, work)[0]
    assert apart == together
    assert [updates for _, updates in apart] == [2, 4]
