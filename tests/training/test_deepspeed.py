"""DeepSpeed's configs in a plain loop. The oracles are what the real DeepSpeed has given, and plain PyTorch."""

import contextlib
import copy
import io
import json
import pickle

import deepspeed_jobs as jobs
import documented
import old_torch
import pytest
import ranks
import torch
from deepspeed_jobs import AUTO_ADAMW, AUTO_DECAY, config, section
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import paceline
from paceline import (
    Accelerator,
    ConfigurationError,
    ConfigurationWarning,
    DeepSpeedPlugin,
    DummyOptim,
    DummyScheduler,
    HfDeepSpeedConfig,
    PacelineError,
    TrainingWarning,
    UnsupportedError,
)
from paceline.training.deepspeed import building
from paceline.training.deepspeed.loss_scale import HysteresisScaler

REAL = json.loads(jobs.RECORDED.read_text())
WHOLE = {"optimizer": AUTO_ADAMW, "scheduler": AUTO_DECAY, "gradient_clipping": 0.5}


def under(given, **options):
    return Accelerator(deepspeed_plugin=DeepSpeedPlugin(given), **options)


def flat(model):
    whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]
    return torch.cat([one.detach().flatten().cpu() for one in whole])


class Job:
    """A script with stand-ins, which leaves clipping, the schedule's steps and `zero_grad` to the config."""

    def __init__(self, given, dtype=torch.float32, seed=0, total=12, **options):
        self.accelerator = under(given, **options)
        model = jobs.network().to(dtype)
        nn.init.constant_(model[2].bias, seed)
        optimizer = DummyOptim(model.parameters(), lr=0.03, weight_decay=0.1)
        total *= 1 if self.accelerator.global_batch_size else self.accelerator.num_processes
        scheduler = DummyScheduler(optimizer, total, 3)
        loader = DataLoader(jobs.samples(36), 2)
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            model, optimizer, loader, scheduler
        )

    def fit(self, updates):
        for inputs, targets in self.accelerator.steps(self.loader, updates):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(nn.functional.mse_loss(self.model(inputs), targets))
                self.optimizer.step()
            if self.accelerator.project_dir:
                self.accelerator.checkpoint(every=4)
        self.accelerator.end_training()
        return flat(self.model)


def plain_torch(updates):
    """What `Job` does with `WHOLE`, on 12 samples in each update."""
    model = jobs.network()
    nn.init.zeros_(model[2].bias)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    shares = [0, 0, 0.6309297535714574, 1, 1, *(left / 9 for left in range(8, 0, -1))]
    for share, (inputs, targets) in zip(shares[:updates], list(DataLoader(jobs.samples(36), 12)) * 5, strict=False):
        optimizer.param_groups[0]["lr"] = 0.03 * share
        nn.functional.mse_loss(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return flat(model)


@pytest.mark.parametrize("name", jobs.LOOPS)
def test_losses_and_norms_are_the_real_deepspeeds(reused_ranks, name):
    got = reused_ranks.run(2, lambda: jobs.loop(paceline, jobs.LOOPS[name]))[0]
    tolerance = 2e-2 if "bf16" in name else 1e-5
    torch.testing.assert_close(torch.tensor(got), torch.tensor(REAL["loops"][name]), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("given", "want"), list(zip(jobs.SCHEDULES, REAL["schedules"], strict=True)))
def test_schedule_has_the_real_deepspeeds_curve(given, want):
    got = jobs.curve(lambda optimizer: building.scheduler(HfDeepSpeedConfig({"scheduler": given}), optimizer, {}))
    assert got == [pytest.approx(point, rel=1e-12) for point in want]


def scales(keys, overflows, copied_at=None):
    scaler = HysteresisScaler("cpu", **keys)
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 1.0)
    seen = []
    for step, overflow in enumerate(overflows):
        if step == copied_at:
            state = scaler.state_dict()
            scaler = HysteresisScaler("cpu", **keys)
            scaler.load_state_dict(state)
        scaler.scale(weight.sum() * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append(scaler.get_scale())
    assert weight.item() == 1 - overflows.count(False)
    return seen


@pytest.mark.parametrize(("keys", "want"), list(zip(jobs.LOSS_SCALES, REAL["loss scales"], strict=True)))
def test_loss_scale_moves_as_the_real_deepspeeds_from_any_saved_step(keys, want):
    assert all(scales(keys, jobs.OVERFLOWS, copied_at) == want for copied_at in range(len(want)))


def test_fixed_loss_scale_stays_and_the_least_one_ends_the_run():
    assert set(scales({"loss_scale": 128.0, "loss_scale_window": 2}, jobs.OVERFLOWS)) == {128}
    with pytest.raises(PacelineError, match="min_loss_scale of 2"):
        scales({"initial_scale_power": 2, "min_loss_scale": 2, "hysteresis": 1}, [True, True])


@pytest.mark.parametrize("stage", range(4))
def test_stage_shards_trains_as_plain_torch_and_saves_whole_weights(reused_ranks, tmp_path, stage):
    def work():
        job = Job(config(stage, **WHOLE))
        weights = job.fit(8)
        job.accelerator.save_model(job.model, tmp_path)
        plugin = job.accelerator.state.fsdp_plugin
        is_sharded = hasattr(next(job.model.parameters()), "placements")
        return weights, is_sharded, is_sharded and plugin.reshard_after_forward, job.accelerator.distributed_type

    for weights, *layout in reused_ranks.run(3, work):
        torch.testing.assert_close(weights, plain_torch(8), atol=1e-5, rtol=0)
        assert layout == [stage > 0, stage == 3, "DEEPSPEED"]
    saved = jobs.network()
    saved.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(flat(saved), weights)


def test_stage_3_gathers_a_plain_models_repeated_blocks_one_at_a_time(reused_ranks):
    def work(stage):
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)]
        model = under(config(stage)).prepare(nn.Sequential(nn.Linear(2, 2), nn.Sequential(*blocks)))
        is_whole = []
        blocks[1].register_forward_hook(lambda *_: is_whole.append(not hasattr(blocks[0][0].weight, "placements")))
        model(torch.ones(2))
        return is_whole

    assert [reused_ranks.run(2, work, stage)[0] for stage in (2, 3)] == [[True], [False]]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))

    def forward(self, inputs):
        return self.experts[int(inputs[0])](inputs)


@pytest.mark.parametrize(
    ("leaf", "field"),
    [
        ({"classes": [f"{__name__}.Experts"]}, None),
        ({"names": "0"}, None),
        ({"name_suffixes": ["experts"]}, None),
        ({}, "Router, Experts"),
    ],
)
@old_torch.skips("all ranks must use the same sharded weights")
def test_ranks_may_choose_different_experts_in_a_leaf_module_at_stage_3(reused_ranks, leaf, field):
    def step(model, optimizer, backward, choices):
        for choice in choices:
            backward(model(torch.tensor([choice, 1.0])).square().mean() / len(choices))
        optimizer.step()
        return flat(model)

    def work():
        given = {"zero_optimization": {"stage": 3, "leaf_module": leaf}, "gradient_clipping": 0}
        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(given, transformer_moe_cls_names=field))
        torch.manual_seed(0)
        model = nn.Sequential(Experts(), nn.Linear(2, 1))
        plain = copy.deepcopy(model)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        got = step(model, optimizer, accelerator.backward, [accelerator.process_index])
        return got, step(plain, torch.optim.SGD(plain.parameters(), 0.1), torch.Tensor.backward, [0, 1])

    torch.testing.assert_close(*reused_ranks.run(2, work)[0])


def test_documented_example(reused_ranks):
    code, printed = documented.example("deepspeed.md", "Example")
    assert reused_ranks.run(2, documented.printed_by, code) == [printed, ""]


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 15, "loss_scale_window": 2}}
RESUMED = {
    "offloaded": (config(3, jobs.OFFLOAD, **WHOLE), torch.float32),
    "bf16": (config(2, bf16={"enabled": True}, **WHOLE), torch.bfloat16),
    "bf16 at stage 0": (config(0, bf16={"enabled": True}, **WHOLE), torch.bfloat16),
    "fp16": (config(3, **FP16, **WHOLE), torch.float16),
}


def check_resume(folder, given, dtype):
    whole = Job(given, dtype)
    start = flat(whole.model)
    want = whole.fit(12)
    Job(given, dtype, project_dir=folder).fit(5)
    resumed = Job(given, dtype, seed=1, project_dir=folder)
    assert resumed.accelerator.resume() and resumed.accelerator.updates == 4
    assert torch.equal(resumed.fit(12), want) and not torch.equal(want, start) and want.dtype is torch.float32
    return resumed.scheduler.last_epoch


@pytest.mark.parametrize("name", RESUMED)
def test_resume_is_exact(reused_ranks, tmp_path, name):
    steps = set(reused_ranks.run(3, check_resume, tmp_path, *RESUMED[name]))
    assert steps == {12} if name != "fp16" else steps < set(range(1, 12))  # An overflow holds the schedule back.


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESUMED)
def test_resume_is_exact_on_gpus(tmp_path, name):
    ranks.on_gpus(check_resume, tmp_path, *RESUMED[name])


def test_run_goes_on_at_another_stage_on_other_processes(reused_ranks, tmp_path):
    def work(stage, updates):
        given = config(stage, **WHOLE, gradient_accumulation_steps="auto", train_batch_size=12)
        job = Job(given, project_dir=tmp_path, global_batch_size=12)
        job.accelerator.resume()
        return job.fit(updates)

    reused_ranks.run(3, work, 3, 4)
    reused_ranks.run(2, work, 1, 8)
    torch.testing.assert_close(work(0, 12), plain_torch(12), atol=1e-5, rtol=0)


def test_pickled_job_and_its_optimizer_alone_go_on_under_the_config():
    job = Job(config(2, **WHOLE, gradient_accumulation_steps=6))
    job.fit(3)
    copied = pickle.loads(pickle.dumps(job))
    alone = pickle.loads(pickle.dumps(job.optimizer))
    assert torch.equal(copied.fit(8), job.fit(8))
    torch.testing.assert_close(flat(job.model), plain_torch(8), atol=1e-5, rtol=0)
    (weight, *_) = alone.param_groups[0]["params"]
    before = alone.state[weight]["exp_avg"].clone()
    weight.grad = torch.full_like(weight, 100.0)
    alone.step()
    assert (alone.state[weight]["exp_avg"] - 0.9 * before).norm().item() == pytest.approx(0.1 * 0.5)


def test_checkpoint_of_the_real_deepspeed_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "pytorch_model").mkdir()
    for name in ("latest", "random_states_0.pkl", "pytorch_model/mp_rank_00_model_states.pt"):
        (tmp_path / name).touch()
    with pytest.raises(paceline.ResumeError, match=r"written by DeepSpeed.*zero_to_fp32\.py"):
        Job(config(2, **WHOLE)).accelerator.load_state(tmp_path)


def one_weight(given, **options):
    accelerator = under(given, **options)
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))


def test_config_decides_the_clipping_once_and_a_call_that_differs_is_told():
    accelerator, model, optimizer = one_weight({"gradient_clipping": 2})
    accelerator.backward(5 * model.weight.sum())
    with pytest.warns(ConfigurationWarning, match="asks for a norm of 0.1.*gradient_clipping of 2 decides"):
        assert accelerator.clip_grad_norm_(model.parameters(), 0.1) == 5
    assert accelerator.clip_grad_norm_(model.weight, 2.0) == 5
    optimizer.step()
    assert model.weight.item() == pytest.approx(-2)
    optimizer.step(lambda: accelerator.backward(7 * model.weight.sum()))
    assert model.weight.item() == pytest.approx(-4)
    for slope in (3, 9):  # Gradients that the accelerator has not seen being made.
        (slope * model.weight.sum()).backward()
        optimizer.step()
    assert model.weight.item() == pytest.approx(-8)


def test_bf16_update_that_overflows_is_skipped_at_the_stages_where_deepspeed_does_that():
    for stage, checks, skips in [(2, True, True), (2, False, False), (3, True, False)]:
        given = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": True, "check_grad_overflow": checks}}
        accelerator, model, optimizer = one_weight(given)
        accelerator.backward(torch.inf * model.weight.sum())
        optimizer.step()
        assert accelerator.optimizer_step_was_skipped == (model.weight.item() == 0) == skips
        accelerator.backward(model.weight.sum())
        optimizer.step()
        assert not accelerator.optimizer_step_was_skipped and accelerator.updates == 2


def test_script_that_leaves_the_step_to_backward_is_told():
    accelerator, model, _ = one_weight({})
    accelerator.backward(model.weight.sum())
    with pytest.warns(TrainingWarning, match="none has stepped"):
        accelerator.backward(model.weight.sum())


def test_half_precision_model_without_mixed_precision_is_told():
    model = jobs.network().bfloat16()
    with pytest.warns(TrainingWarning, match="no fp32 master"):
        under(config(2)).prepare(model, torch.optim.SGD(model.parameters()))


def test_configs_scheduler_runs_without_a_stand_in_and_a_callable_replaces_it():
    given = {"scheduler": section("ExponentialLR", gamma=0.5), "gradient_clipping": 0}
    accelerator, model, optimizer = one_weight(given)
    for _ in range(3):
        accelerator.backward(model.weight.sum())
        optimizer.step()
    assert model.weight.item() == -1.75
    own = torch.optim.SGD(model.parameters(), 1.0)
    stand_in = DummyScheduler(own, lr_scheduler_callable=lambda it: torch.optim.lr_scheduler.StepLR(it, 1, 0.25))
    prepared = under(given).prepare({"optimizer": own, "schedulers": [stand_in]})
    prepared["optimizer"].step()
    prepared["schedulers"][0].step()
    assert prepared["schedulers"][0].get_last_lr() == [0.25]


@pytest.mark.parametrize(
    ("given", "asked", "want"),
    [
        ({}, "bf16", "bf16"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, "fp16", "fp16"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}, None, "no"),
        ({"fp16": {"enabled": "auto"}, "bfloat16": {"enabled": "true"}}, None, "bf16"),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, None, "bf16"),
    ],
)
def test_precision_is_the_configs_or_else_the_scripts(given, asked, want):
    accelerator = under(given, mixed_precision=asked)
    assert accelerator.mixed_precision == want
    assert accelerator.state.deepspeed_plugin.deepspeed_config["fp16"]["enabled"] is (want == "fp16")


def test_accumulation_is_the_configs_or_follows_from_its_batch_sizes_or_is_the_scripts():
    def steps(given, **options):
        return under(given, **options).gradient_accumulation_steps

    assert steps({"gradient_accumulation_steps": "auto"}, gradient_accumulation_steps=5) == 5
    assert steps({"train_batch_size": 12, "train_micro_batch_size_per_gpu": 4}) == 3
    with pytest.warns(ConfigurationWarning, match="gradient_accumulation_steps=5 has no effect.*decides on 2"):
        assert steps(config(2), gradient_accumulation_steps=5) == 2
    accelerator = under(config(2))
    accelerator.state.deepspeed_plugin.deepspeed_config["gradient_accumulation_steps"] = 7
    with pytest.warns(ConfigurationWarning, match="decides on 7"):
        accelerator.prepare(jobs.network())
    assert accelerator.gradient_accumulation_steps == 7


def test_one_line_says_what_runs(reused_ranks):
    def work():
        with contextlib.redirect_stderr(io.StringIO()) as said:
            Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, offload_param_device="cpu"))
        return said.getvalue()

    assert reused_ranks.run(2, work) == [
        "Paceline: the DeepSpeed config is translated, and DeepSpeed is not used. ZeRO stage 3 runs as FSDP2 with "
        "reshard_after_forward=True and CPU offload, with mixed_precision=no and gradients clipped to 1.\n",
        "",
    ]


def prepared(given, *makers, **options):
    model = jobs.network()
    optimizer = makers[0](model.parameters())
    others = [make(optimizer) for make in makers[1:]]
    return under(given, **options).prepare(model, optimizer, DataLoader(jobs.samples(8), 2), *others)


def edited_late():
    accelerator = under(config(2))
    accelerator.deepspeed_plugin.deepspeed_config["zero_optimization"]["stage"] = 3
    accelerator.prepare(jobs.network())


SGD = torch.optim.SGD
STEP = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1)  # noqa: E731


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prepared(WHOLE, SGD), "Both the script and the DeepSpeed config have an optimizer"),
        (lambda: prepared({"scheduler": AUTO_DECAY}, SGD, STEP), "Both .* have a scheduler"),
        (lambda: prepared({}, DummyOptim), "DummyOptim stands for .* has none"),
        (lambda: prepared({}, SGD, DummyScheduler), "DummyScheduler stands for .* has none"),
        (lambda: prepared(WHOLE, DummyOptim, DummyScheduler), 'total_num_steps is "auto".* to DummyScheduler'),
        (lambda: prepared({"optimizer": section("Adam", eps="auto")}, DummyOptim), "pass eps= to DummyOptim"),
        (lambda: prepared({"optimizer": section("SGD", betas=[0, 0])}, DummyOptim), "do not fit SGD.*betas"),
        (lambda: prepared({"scheduler": section("WarmupDecayLR")}, SGD), "missing .*total_num_steps"),
        (lambda: prepared({"scheduler": section("WarmupLR", warmup_max_lr=[1, 2])}, SGD), "2 values.* 1 groups"),
        (lambda: prepared(config(2, train_batch_size=6), SGD), "train_batch_size of 6, but an update has 4"),
        (lambda: under(WHOLE).prepare(DummyScheduler(None)), "same call of prepare"),
        (lambda: under(WHOLE).prepare_optimizer(SGD(jobs.network().parameters())), "only prepare"),
        (lambda: under(config(2), global_batch_size=8), "global_batch_size decides the accumulation"),
        (lambda: under({"fp16": {"enabled": True}}, mixed_precision="bf16"), "is bf16, but .* enables fp16"),
        (lambda: under({"fp16": {"enabled": True}, "bf16": {"enabled": True}}), "both fp16 and bf16"),
        (lambda: under({}, fsdp_plugin=paceline.FullyShardedDataParallelPlugin()), "both say how to shard"),
        (lambda: Accelerator(deepspeed_plugin={"train_batch_size": 1}), "must be of type DeepSpeedPlugin"),
        (lambda: Accelerator().prepare(DummyOptim([])), "this accelerator has none"),
        (edited_late, "changed after the Accelerator was made"),
    ],
)
def test_script_that_does_not_fit_its_config_is_refused(call, message):
    with pytest.raises(ConfigurationError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: under({"bf16": {"enabled": False}}, mixed_precision="bf16"), "'bf16' has no effect"),
        (lambda: under(FP16, kwargs_handlers=[paceline.GradScalerKwargs(init_scale=2.0)]), "Kwargs have no effect"),
        (lambda: DeepSpeedPlugin(config(3), zero_stage=2), "zero_stage=2 has no effect"),
        (lambda: prepared(config(2, train_micro_batch_size_per_gpu=8), SGD), "batch size of 2 is what counts"),
    ],
)
def test_setting_that_the_config_overrides_is_named(call, message):
    with pytest.warns(ConfigurationWarning, match=message):
        call()


def test_plugin_has_accelerates_fields_and_leaves_the_given_dict_alone(monkeypatch):
    from accelerate import DeepSpeedPlugin as Theirs

    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    given = config("auto", {"offload_optimizer": {"device": "auto"}}, gradient_clipping="auto")
    before = copy.deepcopy(given)
    names = ["zero_stage", "gradient_clipping", "gradient_accumulation_steps", "offload_optimizer_device"]
    for fields in ({}, {"zero_stage": 3, "gradient_clipping": 0.5}, {"hf_ds_config": given, "zero_stage": 1}):
        ours, theirs = pickle.loads(pickle.dumps(DeepSpeedPlugin(**fields))), Theirs(**fields)
        assert [getattr(ours, name) for name in names] == [getattr(theirs, name) for name in names]
        assert ours.get_value("zero_optimization.stage") == theirs.get_value("zero_optimization.stage")
    assert given == before
    assert Accelerator(deepspeed_plugins={"only": ours}).deepspeed_plugin is ours
    with pytest.raises(UnsupportedError, match="several deepspeed_plugins"):
        Accelerator(deepspeed_plugins={"student": ours, "teacher": ours})
