"""A half-precision model is trained as its fp32 copy would be, and is exported in its own type."""

import contextlib
import copy
import functools
import json

import documented
import old_torch
import pytest
import ranks
import sharded
import torch
import trainers
from safetensors.torch import load_file
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from paceline import Accelerator, ConfigurationError, GradScalerKwargs, ResumeWarning, TrainingWarning, set_seed
from paceline.cli.main import main
from paceline.compat.fsdp import load_fsdp_model, save_fsdp_model
from paceline.config.fsdp import FullyShardedDataParallelPlugin as Plugin

BF16 = torch.bfloat16
ADAGRAD = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.25)


class Network(nn.Module):
    """With tied and frozen weights, a scalar, and a batch norm."""

    _no_split_modules = ("Block",)
    tp_plan = {"block.up": "colwise", "block.down": "rowwise"}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.tokens, self.block, self.norm = nn.Embedding(11, 7), sharded.Block(0.0), nn.BatchNorm1d(7)
        self.head, self.gain = nn.Linear(7, 11), nn.Parameter(torch.tensor(1.0))
        self.head.weight = self.tokens.weight
        self.frozen = nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 7)).requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.norm(self.block(self.frozen(hidden := self.tokens(tokens)) + hidden))) * self.gain


class Job:
    def __init__(self, layout, dtype=BF16, widened=False, kind=torch.optim.AdamW, order=1, seed=0, **options):
        mode = options.pop("mode", "bf16" if dtype is BF16 else "fp16")
        self.accelerator = accelerator = Accelerator(
            mixed_precision=mode, kwargs_handlers=[GradScalerKwargs(64.0)], **sharded.settings(layout), **options
        )
        set_seed(seed)
        self.model = model = Network().to(dtype)
        if dtype is torch.float16:  # Loss scaling needs all gradients in shards.
            model.gain = nn.Parameter(torch.ones(1, dtype=dtype))
        if widened == "all":
            model.float()
        elif widened:
            model.float().frozen[1].weight.data = model.frozen[1].weight.detach()
        members = [model, kind(model.parameters(), 1e-5)][::order]
        self.model, self.optimizer = [accelerator.prepare(member) for member in members][::order]

    def train(self, steps=3):
        accelerator = self.accelerator
        for _ in range(steps):
            tokens = (torch.arange(6) * (1 + accelerator.updates + accelerator.data_parallel_rank) + 1) % 11
            tokens = tokens.to(accelerator.device)
            accelerator.backward(nn.functional.cross_entropy(self.model(tokens), tokens.roll(1)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def masters(self):
        state = self.accelerator.unwrap_model(self.model).state_dict()
        return {name: one.full_tensor() if hasattr(one, "full_tensor") else one.clone() for name, one in state.items()}


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def check_against_the_fp32_copy(layout, **options):
    job = Job(layout, **options)
    start = job.masters()
    masters = job.train().masters()
    assert_equal(masters, Job(layout, widened=True, **options).train().masters())
    assert (masters["block.up.weight"] != start["block.up.weight"]).float().mean() > 0.9
    assert masters["frozen.1.weight"].dtype == options.get("dtype", BF16)


@pytest.mark.parametrize("size", [1, 3])
def test_half_precision_model_gets_the_bits_of_its_fp32_copy(reused_ranks, size):
    def work():
        for options in [{}, {"dtype": torch.float16}, {"kind": ADAGRAD}, {"kind": ADAGRAD, "order": -1}]:
            check_against_the_fp32_copy({}, **options)
        check_against_the_fp32_copy({"sharding_strategy": "NO_SHARD"})
        if size > 1:
            check_against_the_fp32_copy((1, 1, 3))
        for job in (Job(()), Job({}, mode="no")):
            assert job.masters()["tokens.weight"].dtype == BF16

    reused_ranks.run(size, work)


@pytest.mark.parametrize("layout", [{}, {"state_dict_type": "FULL_STATE_DICT"}], ids=["shards", "whole"])
def test_checkpoints_hold_all_bits_and_exports_have_the_models_type(reused_ranks, tmp_path, layout):
    def resumed():
        job = Job(layout, seed=1)
        job.accelerator.load_state(tmp_path / "saved")
        return job

    def work():
        job = Job(layout).train()
        job.accelerator.save_state(tmp_path / "saved")
        job.accelerator.save_model(job.model, tmp_path / "exported")
        results = job.masters(), copy.deepcopy(job.accelerator.get_state_dict(job.model))
        assert_equal(resumed().train().masters(), job.train().masters())
        return results

    masters, state = reused_ranks.run(3, work)[0]
    want = {name: one.to(BF16) if one.is_floating_point() else one for name, one in masters.items()}
    assert_equal(dict(state), want)
    assert state["head.weight"] is state["tokens.weight"]
    assert main(["merge-weights", str(tmp_path / "saved"), str(tmp_path / "merged")]) == 0
    untied = {name: one for name, one in want.items() if name != "head.weight"}
    for folder in ("exported", "merged"):
        assert_equal(load_file(tmp_path / folder / "model.safetensors"), untied)
    alone = resumed()
    assert_equal(alone.masters(), masters)
    assert_equal(dict(alone.accelerator.get_state_dict(alone.model)), want)


@old_torch.skips("reproducible=True cannot shard")
def test_reproducible_run_refuses_to_unfreeze_what_has_no_master(reused_ranks):
    def work():
        job = Job({}, reproducible=True, global_batch_size=3)
        job.model.frozen.requires_grad_()
        with pytest.raises(
            ConfigurationError, match=r"frozen\.1\.weight of model 0 was frozen .* Freeze it only after"
        ):
            job.train(1)

    reused_ranks.run(3, work)


def test_checkpoint_without_master_weights_resumes_and_what_cannot_have_them_is_named(reused_ranks, tmp_path):
    def work():
        old = Job({}, mode="no", seed=1)
        old.model.norm.eval()
        old.train().accelerator.save_state(tmp_path)
        job = Job({})
        with pytest.warns(ResumeWarning) as caught:
            job.accelerator.load_state(tmp_path)
        assert any("saved as torch.bfloat16" in str(warning.message) for warning in caught)
        assert_equal(job.masters()["tokens.weight"], old.masters()["tokens.weight"].float())
        assert {state["exp_avg"].dtype for state in job.train(1).optimizer.state.values()} == {torch.float32}
        job = Job({})
        job.model.frozen.requires_grad_()
        with torch.inference_mode():
            job.model(torch.arange(6))
        assert job.train(1).masters()["frozen.1.weight"].dtype == torch.float32
        accelerator = Accelerator(mixed_precision="bf16", **sharded.settings({}))
        with pytest.warns(TrainingWarning, match="came sharded, with weight in torch.bfloat16"):
            accelerator.prepare(fsdp.fully_shard(nn.Linear(3, 3).to(BF16), mesh=accelerator.torch_device_mesh))
        accelerator = Accelerator(mixed_precision="bf16", **sharded.settings((1, 1, 3)))
        split = parallelize_module(nn.Linear(3, 3).to(BF16), accelerator.torch_device_mesh["tp"], ColwiseParallel())
        split, optimizer = accelerator.prepare(split, torch.optim.SGD(split.parameters()))
        assert split.weight.dtype == torch.float32 and optimizer.param_groups[0]["params"][0] is split.weight

    reused_ranks.run(3, work)


@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (1, {}),
        (3, {}),
        (3, {"transformer_cls_names_to_wrap": ["Block", "Sequential"]}),
        (3, {"sharding_strategy": "NO_SHARD"}),
    ],
    ids=str,
)
def test_weights_that_are_unfrozen_later_get_masters_and_resume_exactly(reused_ranks, tmp_path, size, layout):
    def unfrozen(job):
        job.train(1).accelerator.unwrap_model(job.model).frozen.requires_grad_()
        return job.train(2)

    def work():
        job = unfrozen(Job(layout, kind=ADAGRAD))
        oracle = Job(layout, kind=ADAGRAD, widened="all")
        slack = 1e-7 if "sharding_strategy" in layout else 0  # DDP's first average is in bf16.
        torch.testing.assert_close(job.masters(), unfrozen(oracle).masters(), atol=slack, rtol=0)
        trained = job.masters()["frozen.1.weight"]
        assert (trained != trained.to(BF16)).float().mean() > 0.5
        job.accelerator.save_state(tmp_path)
        resumed = Job(layout, kind=ADAGRAD, seed=1)
        resumed.accelerator.load_state(tmp_path)
        assert_equal(resumed.train().masters(), job.train().masters())
        for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT") if size > 1 and not layout else ():
            files = Plugin(state_dict_type=kind)
            save_fsdp_model(files, job.accelerator, job.model, tmp_path / kind)
            resumed = Job(layout, seed=1)
            load_fsdp_model(files, resumed.accelerator, resumed.model, tmp_path / kind)
            assert_equal(resumed.masters()["frozen.1.weight"], job.masters()["frozen.1.weight"])
        exported = job.accelerator.get_state_dict(job.model)
        assert not exported or exported["frozen.1.weight"].dtype == BF16

    reused_ranks.run(size, work)


def test_trainer_resumes_from_the_masters_and_exports_the_models_type(tmp_path):
    def work():
        for name, sharding in [("whole", trainers.FSDP), ("shards", trainers.SHARDS)]:
            settings = sharding | {"dtype": BF16, "bf16": True, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-5}
            whole = trainers.run(tmp_path / name, **settings)
            resumed = trainers.run(tmp_path / "resumed" / name, str(tmp_path / name / "checkpoint-2"), **settings)
            assert torch.equal(resumed.weights, whole.weights) and not resumed.warnings
            assert (whole.weights != whole.weights.to(BF16)).float().mean() > 0.5

    ranks.run(2, work)
    shards = tmp_path / "shards/checkpoint-4/pytorch_model_fsdp_0"
    assert main(["merge-weights", str(shards), str(tmp_path / "merged")]) == 0
    exported = load_file(tmp_path / "whole/checkpoint-4/model.safetensors")
    assert_equal(load_file(tmp_path / "merged/model.safetensors"), exported)
    assert {one.dtype for one in exported.values()} == {BF16}
    assert json.loads((tmp_path / "whole/checkpoint-4/config.json").read_text())["dtype"] == "bfloat16"


def test_documented_example_runs(reused_ranks, tmp_path):
    code, output = documented.example("sharding.md", "Half-precision models")

    def work():
        with contextlib.chdir(tmp_path):
            return documented.printed_by(code)

    assert reused_ranks.run(3, work) == [output, "", ""]


@pytest.mark.gpu
def test_half_precision_model_gets_the_bits_of_its_fp32_copy_over_nccl():
    ranks.on_gpus(lambda: [check_against_the_fp32_copy({}, dtype=dtype) for dtype in (BF16, torch.float16)])
