"""A run that is resumed ends on the uninterrupted run's bits."""

import itertools

import pytest
import ranks
import torch
from loops import Job, Points, digest, network
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    PacelineWarning,
    ResumeError,
    set_seed,
)

SMALL_BUCKETS = {"bucket_cap_mb": 0.002}
SETTINGS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 3},
    "bf16 with workers": {"mixed_precision": "bf16", "workers": 1, "length": 18},
    "fp16": {
        "mixed_precision": "fp16",
        "gradient_accumulation_steps": 2,
        "kwargs_handlers": [GradScalerKwargs(init_scale=2.0**18, growth_interval=2)],
    },
    "global batch": {"global_batch_size": 12},
    "reproducible": {"global_batch_size": 15, "reproducible": True},
}
DDP = {
    "small buckets": SMALL_BUCKETS,
    "unused parameters": {"find_unused_parameters": True, **SMALL_BUCKETS},
    "static graph": {"static_graph": True, **SMALL_BUCKETS},
    "bucket views": {"gradient_as_bucket_view": True, **SMALL_BUCKETS},
    "own buffers": {"broadcast_buffers": False},
    "fp16 hook": {"comm_hook": "fp16"},
    "power sgd": {"comm_hook": "power_sgd", "comm_state_option": {"start_powerSGD_iter": 2}},
}


def resume_everywhere(folder, settings):
    job, count = Job(**settings), itertools.count()
    saving = job.fit(pause=lambda: job.accelerator.save_state(folder / f"{next(count)}" / "saved"))
    resumed = []
    for stop in range(next(count)):
        job = Job(seed=stop + 1, project_dir=folder / f"{stop}", **settings)
        assert job.accelerator.resume() == str(folder / f"{stop}" / "saved")
        resumed.append(job.fit())
    return Job(**settings).fit(), saving, resumed


def assert_exact(results):
    for quiet, saving, resumed in results:
        assert saving == quiet, "saving changed the run"
        assert len(resumed) >= 7
        assert resumed[:-1] == [quiet] * (len(resumed) - 1)
        assert resumed[-1] == (quiet[0], [], quiet[2]), "a finished run has nothing left to do"


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", SETTINGS)
def test_resume_at_every_step_is_bit_identical(tmp_path, name, size):
    assert_exact(ranks.run(size, resume_everywhere, tmp_path, SETTINGS[name]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DDP)
def test_resume_is_bit_identical_under_each_ddp_option(tmp_path, name):
    steps = 1 if name == "static graph" else 2
    settings = {"kwargs_handlers": [DistributedDataParallelKwargs(**DDP[name])], "gradient_accumulation_steps": steps}
    assert_exact(ranks.run(3, resume_everywhere, tmp_path, settings))


def simple(folder, seed, **settings):
    accelerator = Accelerator(project_dir=folder, **settings)
    set_seed(seed)
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loaders = [DataLoader(Points(length), 2, shuffle=True) for length in (8, 6)]
    model, optimizer, *loaders = accelerator.prepare(model, optimizer, *loaders)

    def train(batch):
        accelerator.backward((model(batch[0]) - batch[1]).square().mean())
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return accelerator, model, optimizer, loaders, train


def two_phases(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(2):
        for loader in loaders:
            for batch in loader:
                train(batch)
                pause()


def zipped(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(3):
        for first, second in zip(*loaders, strict=False):
            train([torch.cat(pair) for pair in zip(first, second, strict=True)])
            pause()
        pause()


def peeking_and_evaluating(accelerator, model, optimizer, loaders, train, pause):
    next(iter(loaders[0]))
    for _ in accelerator.epochs(2):
        for batch in loaders[0]:
            train(batch)
            for number, (x, _) in enumerate(loaders[1]):
                model(x)  # This moves the batch-norm statistics, so the evaluation's order counts.
                if number == 1:
                    break
            pause()


def evaluating_first_and_on_the_training_loader(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(2):
        sum(x.sum() + torch.rand(()) for x, _ in loaders[1])
        for batch in loaders[0]:
            train(batch)
            if accelerator.updates % 3 == 0:
                [model(x) for x, _ in loaders[0]]
            pause()


def statistics_before_the_loop(accelerator, model, optimizer, loaders, train, pause):
    sum(x.sum() for x, _ in loaders[0])
    two_phases(accelerator, model, optimizer, loaders, train, pause)


def saving_at_the_top_of_the_body(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(3):
        torch.rand(3)
        for batch in loaders[0]:
            if accelerator.updates:
                pause()
            train(batch)


def endless(accelerator, model, optimizer, loaders, train, pause):
    batches = itertools.chain.from_iterable(itertools.repeat(loaders[0]))
    while accelerator.updates < 10:
        noise = torch.randn(())
        x, y = next(batches)
        train((x + noise, y))
        pause()


def new_loader_in_each_epoch(accelerator, model, optimizer, loaders, train, pause):
    for epoch in accelerator.epochs(3):
        loader = accelerator.prepare(DataLoader(Points(6 + 2 * epoch), 2, shuffle=True))
        for batch in loader:
            train(batch)
            pause()
        pause()


def own_accumulation(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(2):
        for x, y in loaders[0]:
            accelerator.backward((model(x) - y).square().mean())
            if loaders[0].state_dict()["position"]["steps"] % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            pause()


def fresh_iterator_in_each_step(accelerator, model, optimizer, loaders, train, pause):
    for _ in accelerator.epochs(8):
        train(next(iter(loaders[0])))
        pause()


@pytest.mark.parametrize(
    "loop",
    [
        two_phases,
        zipped,
        peeking_and_evaluating,
        evaluating_first_and_on_the_training_loader,
        statistics_before_the_loop,
        saving_at_the_top_of_the_body,
        endless,
        new_loader_in_each_epoch,
        own_accumulation,
        fresh_iterator_in_each_step,
    ],
)
def test_loops_of_other_shapes_resume_exactly(tmp_path, loop):
    parts, count = simple(tmp_path, 0), itertools.count()
    loop(*parts, lambda: parts[0].save_state(tmp_path / f"{next(count)}"))
    stops = next(count)
    assert stops >= 8
    for stop in range(stops):
        resumed = simple(tmp_path / f"{stop}", stop + 1)
        assert resumed[0].resume()
        loop(*resumed, lambda: None)
        assert (digest(resumed[1]), resumed[0].updates) == (digest(parts[1]), parts[0].updates), stop


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize("stop", [1, 3, 4, 6])
def test_script_that_skips_by_hand_resumes_exactly(tmp_path, stop, stateful):
    def script(seed, start):
        config = DataLoaderConfiguration(use_stateful_dataloader=stateful)
        accelerator, model, _, (loader, _), train = simple(None, seed, dataloader_config=config)
        if start:
            accelerator.load_state(tmp_path)
        step = start
        for epoch in range(start // len(loader), 3):
            active = accelerator.skip_first_batches(loader, step % len(loader)) if step == start else loader
            active.set_epoch(epoch)
            for batch in active:
                train(batch)
                step += 1
                if step == stop:
                    accelerator.save_state(tmp_path)
        return digest(model), step

    assert script(0, 0) == script(1, stop)


def test_training_on_an_epoch_that_was_not_skipped_into_warns(tmp_path):
    accelerator, _, _, (loader, _), train = simple(tmp_path, 0)
    for batch in itertools.islice(loader, 2):
        train(batch)
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    with pytest.warns(PacelineWarning, match="saved 2 batches into epoch 0"):
        [train(batch) for batch in loader]


def test_saving_before_the_step_warns(tmp_path):
    accelerator, _, _, (loader, _), train = simple(tmp_path, 0)
    with pytest.warns(PacelineWarning, match="counts the current batch as done"):
        for batch in loader:
            accelerator.checkpoint()
            train(batch)
    accelerator.end_training()


def test_training_after_a_save_that_ends_the_epoch_warns(tmp_path):
    accelerator, _, _, loaders, train = simple(tmp_path, 0)
    with pytest.warns(PacelineWarning, match="resumes with the next epoch"):
        for _ in accelerator.epochs(1):
            [train(batch) for batch in loaders[0]]
            accelerator.save_state(tmp_path)
            [train(batch) for batch in loaders[1]]


def test_save_after_break_resumes_where_the_loop_broke(tmp_path):
    whole = simple(None, 0)
    [whole[4](batch) for _ in whole[0].epochs(2) for batch in whole[3][0]]
    accelerator, _, _, (loader, _), train = simple(tmp_path, 0)
    for _ in accelerator.epochs(2):
        for batch in loader:
            train(batch)
            if accelerator.updates == 6:
                break
        if accelerator.updates == 6:
            break
    accelerator.save_state(tmp_path)
    accelerator, model, _, (loader, _), train = simple(tmp_path, 1)
    accelerator.resume()
    [train(batch) for _ in accelerator.epochs(2) for batch in loader]
    assert digest(model) == digest(whole[1])


def test_resize_inside_a_window_is_refused_until_the_epoch_restarts(tmp_path):
    def save():
        job = Job(gradient_accumulation_steps=4)
        for x, y in itertools.islice(job.train, 2):
            job.step(x, y)
        job.accelerator.save_state(tmp_path)

    ranks.run(2, save)
    job = Job(gradient_accumulation_steps=4, project_dir=tmp_path)
    before = digest(job.model)
    with pytest.raises(ResumeError, match=r"inside an accumulation window, on 2 processes.*restart_epoch=True"):
        job.accelerator.resume()
    assert digest(job.model) == before
    job.accelerator.resume(restart_epoch=True)
    assert (job.accelerator.step, len(list(job.train))) == (0, 10)
    assert all(parameter.grad is None for parameter in job.model.parameters())


def test_new_ranks_do_not_repeat_the_random_numbers_of_others(tmp_path):
    Accelerator().save_state(tmp_path)

    def draw():
        Accelerator().load_state(tmp_path)
        return torch.rand(()).item()

    draws = ranks.run(3, draw)
    assert draws[0] == torch.rand(()).item()
    assert len(set(draws)) == 3
    assert ranks.run(3, draw) == draws


def test_progress_bar_starts_at_the_restored_position_on_the_main_process(tmp_path):
    def work():
        job = Job(project_dir=tmp_path)
        for x, y in itertools.islice(job.train, 2):
            job.step(x, y)
        job.accelerator.save_state(tmp_path)
        job = Job(project_dir=tmp_path)
        job.accelerator.resume()
        bar = job.accelerator.progress(job.train)
        return bar.disable, bar.n, bar.total, len(list(bar))

    assert ranks.run(2, work) == [(False, 2, 5, 3), (True, 2, 5, 3)]


def test_save_in_an_exception_handler_warns_then_and_at_the_resume(tmp_path):
    accelerator, _, _, (loader, _), train = simple(tmp_path, 0)
    try:
        for batch in loader:
            train(batch)
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.warns(PacelineWarning, match="while a KeyboardInterrupt is being handled"):
            accelerator.save_state(tmp_path)
    with pytest.warns(PacelineWarning, match="half of the step"):
        accelerator.resume()


def test_resume_warns_of_epochs_from_range_and_of_an_unprepared_scheduler(tmp_path):
    accelerator, _, optimizer, (loader, _), train = simple(tmp_path, 0)
    [train(batch) for batch in loader]
    accelerator.save_state(tmp_path)
    accelerator.resume()
    with pytest.warns(PacelineWarning, match=r"use accelerator\.epochs"):
        [train(batch) for batch in loader]
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    accelerator.save_state(tmp_path)
    with pytest.warns(PacelineWarning, match="scheduler that no checkpoint holds"):
        accelerator.resume()
