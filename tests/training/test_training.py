"""Accumulation, precision and schedules, against plain PyTorch."""

import contextlib
import inspect
import warnings

import pytest
import ranks
import torch
from loops import Job, Points, flat, network
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    AutocastKwargs,
    ConfigurationError,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    PacelineWarning,
    TrainingWarning,
)

CLIPS = {
    "none": lambda owner, parameters: None,
    "norm": lambda owner, parameters: owner.clip_grad_norm_(parameters, 0.3),
    "value": lambda owner, parameters: owner.clip_grad_value_(parameters, 0.02),
}


def train(accelerator, batch_size, clip, seed=0):
    """With no accelerator, plain PyTorch."""
    torch.manual_seed(seed)
    model = network(noisy=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    loader = DataLoader(Points(72, jitter=0), batch_size)
    if accelerator:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x, y in loader:
        with accelerator.accumulate(model) if accelerator else contextlib.nullcontext():
            (accelerator.backward if accelerator else torch.Tensor.backward)((model(x) - y).square().mean())
            CLIPS[clip](accelerator or nn.utils, model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    return flat(model)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_ranks_times_accumulation_equal_plain_pytorch_on_the_whole_batch(size):
    cases = [(steps, clip, each) for steps in (1, 2, 4) for clip in CLIPS for each in (False, True)]

    def work():
        results = []
        for steps, clip, each in cases:
            accelerator = Accelerator(
                gradient_accumulation_plugin=GradientAccumulationPlugin(steps, sync_each_batch=each)
            )
            results.append(train(accelerator, 24 // size // steps, clip, seed=accelerator.process_index))
            assert accelerator.updates == 3
        return results

    for results in ranks.run(size, work):
        for (_, clip, _), weights in zip(cases, results, strict=True):
            torch.testing.assert_close(weights, train(None, 24, clip), atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(("mode", "tolerance"), [("bf16", 1e-2), ("fp16", 2e-3)])
@pytest.mark.parametrize("clip", ["norm", "value"])
def test_mixed_precision_stays_near_plain_pytorch(mode, tolerance, clip):
    def work():
        handlers = [GradScalerKwargs(init_scale=256.0)]
        return train(
            Accelerator(mixed_precision=mode, gradient_accumulation_steps=2, kwargs_handlers=handlers), 4, clip
        )

    weights, want = ranks.run(3, work)[0], train(None, 24, clip)
    assert 0 < (weights - want).abs().max() < tolerance


@pytest.mark.parametrize(("with_loader", "want"), [(True, "..s.s..s.s"), (False, "..s..s..s.")])
def test_windows_end_with_the_loader_unless_told_otherwise(with_loader, want):
    accelerator = Accelerator(
        gradient_accumulation_plugin=GradientAccumulationPlugin(3, sync_with_dataloader=with_loader)
    )
    loader, seen = accelerator.prepare(DataLoader(range(5))), ""
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                seen += ".s"[accelerator.sync_gradients]
    assert (seen, accelerator.updates) == (want, want.count("s"))


def test_gradients_stay_on_their_rank_until_the_window_ends():
    def work():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model, seen = accelerator.prepare(nn.Linear(1, 1, bias=False)), []
        x = torch.tensor([2.0 * accelerator.process_index])
        for context in (accelerator.accumulate, accelerator.accumulate, accelerator.no_sync):
            with context(model):
                accelerator.backward(model(x).sum())
            seen.append(model.module.weight.grad.item())
        return seen

    assert ranks.run(3, work) == [[0, 2, 2], [1, 2, 3], [2, 2, 4]]


def test_two_optimizers_make_one_update():
    accelerator = Accelerator()
    weights = [nn.Parameter(torch.ones(())) for _ in range(2)]
    optimizers = accelerator.prepare(*(torch.optim.SGD([weight], 0.1) for weight in weights))
    for _ in range(3):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            accelerator.backward(weight * 1)
            optimizer.step()
            optimizer.zero_grad()
    assert accelerator.updates == 3


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_overflow_on_one_rank_skips_the_step_and_the_schedule_on_all(fused):
    def work():
        accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=8.0)])
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=fused)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, lr_scheduler.StepLR(optimizer, 100))
        seen = []
        for x in (1.0, 6e4 if accelerator.is_last_process else 1.0, 1.0):
            before = flat(model)
            accelerator.backward(model(torch.tensor([x])).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            moved = not torch.equal(before, flat(model))
            seen.append(
                (accelerator.optimizer_step_was_skipped, moved, scheduler.last_epoch, accelerator.scaler.get_scale())
            )
        return seen, accelerator.updates

    assert ranks.run(2, work) == [([(False, True, 2, 8), (True, False, 2, 4), (False, True, 4, 4)], 3)] * 2


def test_fp16_scale_holds_still_between_two_optimizers():
    accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(4.0, growth_interval=1)])
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizers = accelerator.prepare(*(torch.optim.SGD([weight], 1.0) for weight in weights))
    for _ in range(3):
        accelerator.backward(weights[0] + weights[1])
        accelerator.clip_grad_norm_(weights, 100)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert ([weight.item() for weight in weights], accelerator.scaler.get_scale()) == ([-3, -3], 32)


def test_fp16_step_that_the_script_drops_leaves_no_trace():
    accelerator = Accelerator(mixed_precision="fp16")
    weight = nn.Parameter(torch.zeros(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], 1.0))
    for steps in (False, True):
        accelerator.backward(weight * 1)
        accelerator.clip_grad_norm_(weight, 100)
        if steps:
            optimizer.step()
        optimizer.zero_grad()
    assert weight.item() == -1


def test_fp16_without_accelerator_backward_is_refused():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = Accelerator(mixed_precision="fp16").prepare(torch.optim.SGD([weight], 1.0))
    (weight * 1).backward()
    with pytest.raises(ConfigurationError, match=r"accelerator\.backward"):
        optimizer.step()


def test_bf16_model_computes_in_bf16_returns_fp32_and_keeps_its_signature():
    accelerator, seen = Accelerator(mixed_precision="bf16"), []
    inner = nn.Linear(2, 2)
    inner.register_forward_hook(lambda module, inputs, output: seen.append(output.dtype))
    model = accelerator.prepare(nn.Sequential(inner))
    assert model(torch.ones(2)).dtype == torch.float32
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(torch.ones(2))
    with accelerator.autocast():
        inner(torch.ones(2))
        with accelerator.autocast(AutocastKwargs(enabled=False)):
            inner(torch.ones(2))
    assert seen == [torch.bfloat16, torch.float32, torch.bfloat16, torch.float32]


def test_zero_grad_at_the_start_of_the_block_warns():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    weight = nn.Parameter(torch.zeros(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], 1.0))
    with pytest.warns(PacelineWarning, match="dropped the gradients"):
        for _ in range(2):
            with accelerator.accumulate():
                optimizer.zero_grad()
                accelerator.backward(weight * 1)


def test_closure_runs_for_every_micro_batch():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    weight = nn.Parameter(torch.zeros(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], 1.0))
    for x in (1.0, 3.0):
        with accelerator.accumulate():
            optimizer.step(lambda x=x: accelerator.backward(weight * x))
    assert weight.item() == -2


@pytest.mark.parametrize("size", [1, 2])
def test_compiled_model_trains_like_the_plain_one(size):
    def work():
        from torch._dynamo.utils import counters

        accelerator = Accelerator(dynamo_backend="aot_eager", gradient_accumulation_steps=2)
        weights = train(accelerator, 12 // size, "norm")
        original = nn.Linear(1, 1)
        model = accelerator.prepare(original)
        assert accelerator.unwrap_model(model, keep_torch_compile=False) is original
        assert accelerator.unwrap_model(model)._orig_mod is original
        assert list(accelerator.get_state_dict(model)) == ["weight", "bias"]
        return weights, counters["stats"]["unique_graphs"]

    weights, graphs = ranks.run(size, work)[0]
    assert graphs > 0
    torch.testing.assert_close(weights, train(None, 24, "norm"), atol=1e-6, rtol=1e-5)


def test_preparing_twice_changes_nothing_and_unknown_objects_pass_through():
    def work():
        job = Job(mixed_precision="bf16")
        prepared = (
            job.model,
            job.optimizer,
            job.scheduler,
            job.train,
            "text",
            None,
            nn.CrossEntropyLoss(),
            lr_scheduler.StepLR,
        )
        return [a is b for a, b in zip(job.accelerator.prepare(*prepared), prepared, strict=True)]

    assert ranks.run(2, work) == [[True] * 8] * 2


def test_ddp_options_reach_torch_and_evaluation_mode_has_no_ddp():
    def work():
        accelerator = Accelerator(
            kwargs_handlers=[DistributedDataParallelKwargs(bucket_cap_mb=3, find_unused_parameters=True)]
        )
        model = accelerator.prepare(nn.Linear(1, 1))
        assert isinstance(model, nn.parallel.DistributedDataParallel)
        evaluating = accelerator.prepare_model(nn.Linear(1, 1), evaluation_mode=True)
        return model.bucket_bytes_cap, model.find_unused_parameters, type(evaluating)

    assert ranks.run(2, work)[0] == (3 << 20, True, nn.Linear)


def test_free_memory_lets_go_and_starts_the_counts_again():
    import weakref

    job = Job(mixed_precision="bf16", gradient_accumulation_steps=4)
    job.fit(1)
    accelerator, model = job.accelerator, weakref.ref(job.model)
    del job
    assert accelerator.free_memory(1, 2) == [None, None]
    assert (model(), accelerator.updates, list(accelerator.epochs(1))) == (None, 0, [0])


def test_uneven_ranks_train_on_every_sample_and_stay_equal():
    def work():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        torch.manual_seed(0)
        model = network(noisy=False)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(20, jitter=0), 2))
        for _ in range(2):
            with accelerator.join_uneven_inputs([model], even_batches=False):
                for x, y in loader:
                    with accelerator.accumulate(model):
                        accelerator.backward((model(x) - y).square().sum())
                        optimizer.step()
                        optimizer.zero_grad()
        return flat(model), optimizer.state_dict()["state"][0]["exp_avg"], accelerator.updates, len(loader)

    torch.manual_seed(0)
    model, data = network(noisy=False), Points(20, jitter=0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in [slice(0, 12), slice(12, 18), slice(18, 20)] * 2:
        ((model(data.x[rows]) - data.y[rows]).square().sum() / 6).backward()
        optimizer.step()
        optimizer.zero_grad()
    for weights, moment, updates, length in ranks.run(3, work):
        torch.testing.assert_close(weights, flat(model), atol=1e-5, rtol=1e-4)
        torch.testing.assert_close(moment, optimizer.state_dict()["state"][0]["exp_avg"], atol=1e-5, rtol=1e-4)
        assert (updates, length) == (6, 4)


def scheduled(make, steps, total_batch=6, folder=None, save_at=None, **settings):
    accelerator = Accelerator(**settings)
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))], 1.0)
    scheduler = make(optimizer, accelerator.num_processes)
    loader = DataLoader(range(600), total_batch // (1 if accelerator.split_batches else accelerator.num_processes))
    optimizer, scheduler, loader = accelerator.prepare(optimizer, scheduler, loader)
    if folder and save_at is None:
        accelerator.load_state(folder)
    rates = []
    for _ in accelerator.skip_first_batches(loader, accelerator.updates):
        with accelerator.accumulate():
            optimizer.step()
            scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
        if accelerator.updates == save_at:
            accelerator.save_state(folder)
        if accelerator.updates == steps:
            return rates


def counting(optimizer, size):
    return lr_scheduler.LambdaLR(optimizer, lambda step: step)


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [3, 6]),
        ({"gradient_accumulation_steps": 2}, [0, 3, 3, 6]),
        ({"dataloader_config": DataLoaderConfiguration(split_batches=True)}, [1, 2]),
        ({"step_scheduler_with_optimizer": False, "gradient_accumulation_steps": 2}, [1, 2, 3, 4]),
        ({"global_batch_size": 12}, [0, 1, 1, 2]),
    ],
)
def test_scheduler_steps_once_for_each_process(settings, want):
    assert ranks.run(3, lambda: scheduled(counting, 2, **settings))[0] == want


def test_scheduler_that_is_stepped_by_epochs_gets_a_warning_with_the_remedy():
    def work(by_epoch, **settings):
        accelerator = Accelerator(**settings)
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        loader = DataLoader(torch.ones(12, 1))
        scheduler = lr_scheduler.StepLR(optimizer, 1, 0.5)
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
            if not by_epoch:
                scheduler.step()
        scheduler.step()
        return scheduler.last_epoch

    def job():
        with pytest.warns(TrainingWarning, match="3 times.*step_scheduler_with_optimizer=False"):
            as_in_accelerate = work(by_epoch=True)
        return as_in_accelerate, work(by_epoch=True, step_scheduler_with_optimizer=False), work(by_epoch=False)

    assert ranks.run(3, job)[0] == (3, 1, 15)


SCHEDULES = {
    "fixed length": lambda optimizer, size: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 40),
    "sized by processes": lambda optimizer, size: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (20 * size)),
    "on a plateau": lambda optimizer, size: lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 3 - step / (4 * size))
    ),
    "cosine": lambda optimizer, size: lr_scheduler.CosineAnnealingLR(optimizer, 20 * size),
    "one cycle": lambda optimizer, size: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=12 * size),
}


@pytest.mark.parametrize("size", [1, 3])
def test_resize_at_the_same_global_batch_keeps_the_learning_rate_curve(tmp_path, size):
    whole = ranks.run(
        2, lambda: {name: scheduled(make, 11, 6, tmp_path / name, 4) for name, make in SCHEDULES.items()}
    )[0]
    rest = ranks.run(size, lambda: {name: scheduled(make, 11, 6, tmp_path / name) for name, make in SCHEDULES.items()})[
        0
    ]
    for name in SCHEDULES:
        assert rest[name] == pytest.approx(whole[name][4:]), name


def test_schedule_that_fits_neither_position_warns(tmp_path):
    def make(optimizer, size):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (20 + size))

    ranks.run(2, scheduled, make, 4, 6, tmp_path, 4)
    with pytest.warns(PacelineWarning, match="saved on 2 processes, and on 1 it gives another rate"):
        scheduled(make, 5, 6, tmp_path)


def test_plateau_scheduler_keeps_its_patience_on_several_ranks():
    def work():
        warnings.simplefilter("error")
        optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(()))], 1.0)
        optimizer, scheduler = Accelerator().prepare(optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=2))
        return [(scheduler.step(1.0), optimizer.param_groups[0]["lr"])[1] for _ in range(4)]

    assert ranks.run(3, work)[0] == [1, 1, 1, 0.1]


def test_parameter_outside_any_prepared_model_warns():
    def work():
        accelerator, model, temperature = Accelerator(), nn.Linear(1, 1), nn.Parameter(torch.ones(()))
        model, _ = accelerator.prepare(model, torch.optim.SGD([*model.parameters(), temperature]))
        with pytest.warns(PacelineWarning, match="1 trained parameters belong to no prepared model"):
            accelerator.backward(model(torch.ones(1)).sum() * temperature)

    ranks.run(2, work)


def test_unscale_gradients_gives_the_true_gradient_once():
    accelerator, weight = Accelerator(mixed_precision="fp16"), nn.Parameter(torch.zeros(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], 1.0))
    accelerator.backward(weight * 3)
    accelerator.unscale_gradients()
    accelerator.unscale_gradients(optimizer)
    assert weight.grad.item() == 3
    optimizer.step()
    assert weight.item() == -3
