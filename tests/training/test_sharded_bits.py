"""Under `reproducible=True` a sharded run has the bits of an unsharded one, on any number of ranks."""

import contextlib
import functools
import hashlib
import os
import signal

import documented
import pytest
import ranks
import sharded
import torch
import trainers
from hypothesis import given, strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from paceline import Accelerator, ConfigurationError, GradScalerKwargs, ResumeWarning, TrainingWarning, set_seed
from paceline.data import partition
from paceline.training.strategies import exact_steps, ordered_sum, whole_norm

pytestmark = pytest.mark.skipif(
    not hasattr(fsdp.FSDPModule, "set_reduce_scatter_unused_params"), reason="torch is too old"
)
WIDTH = 37


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 50), nn.Linear(50, WIDTH)
        self.gate, self.rare, self.drop = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2)

    def forward(self, hidden, is_rare, memory=None):
        change = self.drop(self.down(self.up(self.norm(hidden)).tanh())) * self.gate(hidden).sigmoid()
        if is_rare:
            change = self.rare(self.rare(change))
        return hidden + change if memory is None else hidden + change * memory + memory.sin()


class Model(nn.Module):
    """With tied, frozen, unused and sometimes used weights, one with a single row, a scalar, and buffers."""

    _no_split_modules = ("Block",)

    def __init__(self, laps=1, reentrant=None, shares_memory=False, scalar=True):
        super().__init__()
        self.tokens, self.head, self.norm = nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11), nn.BatchNorm1d(5)
        self.blocks, self.idle = nn.ModuleList([Block(), Block()]), Block()
        self.gain = nn.Parameter(torch.ones(() if scalar else 1))
        self.head.weight = self.tokens.weight
        self.blocks[0].norm.requires_grad_(False)
        self.laps, self.reentrant, self.shares_memory = laps, reentrant, shares_memory

    def forward(self, tokens, labels):
        hidden = self.norm(self.tokens(tokens))
        memory = hidden.cos() if self.shares_memory else None
        for number, block in enumerate([*self.blocks] * self.laps):
            arguments = hidden, bool(tokens[0, number] % 4 == 0), memory
            is_plain = self.reentrant is None
            hidden = block(*arguments) if is_plain else checkpoint(block, *arguments, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy((self.head(hidden) * self.gain).flatten(0, 1), labels.flatten())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sharded.data(31, True))


class Signs(torch.optim.Optimizer):
    """An optimizer that Paceline does not know."""

    def __init__(self, parameters, lr, scale=torch.sign):
        super().__init__(parameters, {"lr": lr})
        self.scale = scale

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            closure()
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                average = self.state[parameter].setdefault("average", torch.zeros_like(parameter))
                average.lerp_(parameter.grad, 0.3)
                parameter.add_(self.scale(average) + average**2, alpha=-self.param_groups[0]["lr"])


SCENARIOS = {
    "adamw": {},
    "bf16": {"mixed_precision": "bf16", "model": {"laps": 2}},
    "recomputed": {"plugin": {"activation_checkpointing": True}, "mixed_precision": "bf16", "kind": Signs},
    "fused": {"kind": functools.partial(torch.optim.AdamW, fused=True), "order": 3, "stream": True},
    "fp16": {
        "mixed_precision": "fp16",
        "kind": functools.partial(torch.optim.SGD, momentum=0.5, fused=True),
        "model": {"scalar": False},
    },
    "lists": {
        "kind": functools.partial(torch.optim.RMSprop, foreach=True),
        "plugin": {"reshard_after_forward": False, "ignored_modules": r"blocks\.1\.up", "cpu_offload": True},
        "order": float("inf"),
    },
    "reentrant": {"model": {"reentrant": True}},
    "masters": {"mixed_precision": "bf16", "dtype": torch.bfloat16, "model": {"laps": 2, "reentrant": False}},
    "shared input": {"model": {"shares_memory": True}},
}
NEED_THE_PLUGIN = ("masters", "shared input")


def train(name, layout, folder=None, pause=lambda accelerator: None, seed=0, reproducible=True):
    """Updates of 7, 7 and 2 micro-batches, of which the last is short and one has no tokens. Returns a digest."""
    scenario = SCENARIOS[name]
    accelerator = Accelerator(
        **sharded.settings(layout | scenario.get("plugin", {}) if isinstance(layout, dict) else layout),
        global_batch_size=14,
        reproducible=reproducible,
        mixed_precision=scenario.get("mixed_precision"),
        kwargs_handlers=[GradScalerKwargs(2.0**17)],
        project_dir=folder,
    )
    set_seed(seed)
    model = Model(**scenario.get("model", {})).to(scenario.get("dtype", torch.float32))
    optimizer = scenario.get("kind", torch.optim.AdamW)(model.parameters(), 0.01)
    loader = DataLoader(Stream(), 2) if scenario.get("stream") else DataLoader(sharded.data(31, True), 2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    run = accelerator.variables(norms=[])
    if folder:
        accelerator.resume()
    for _ in accelerator.epochs(2 if folder else 1):
        for tokens, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels), weight=(labels >= 0).sum())
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.3, scenario.get("order", 2))
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.norms.append(norm.item())
                model.blocks[0].norm.requires_grad_(accelerator.updates > 1 and "dtype" not in scenario)
            pause(accelerator)
    accelerator.end_training()
    assert any(0.3 < norm < float("inf") for norm in run.norms)
    return digest(model), str(run.norms)


def digest(model):
    values = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.state_dict().values()]
    assert all(one.isfinite().all() for one in values)
    return hashlib.sha256(torch.cat([one.cpu().reshape(-1).view(torch.uint8) for one in values]).numpy()).hexdigest()


@pytest.fixture(scope="module")
def unsharded(reused_ranks):
    def work():
        return {name: train(name, {} if name in NEED_THE_PLUGIN else ()) for name in SCENARIOS}

    return reused_ranks.run(1, work)[0]


@pytest.mark.parametrize("name", SCENARIOS)
def test_sharded_run_has_the_bits_of_an_unsharded_one(reused_ranks, unsharded, name):
    for size in (1, 3):
        assert reused_ranks.run(size, train, name, {}) == [unsharded[name]] * size


@pytest.mark.parametrize(("size", "layouts"), [(2, [{}]), (4, [{}, (2, 2, 1)]), (5, [{}])])
def test_other_numbers_of_ranks_and_replicas_have_them_too(reused_ranks, unsharded, size, layouts):
    for layout in layouts:
        for name in ["bf16", "fused"] if layout else ["bf16"]:
            assert reused_ranks.run(size, train, name, layout) == [unsharded[name]] * size


def test_default_mode_does_not_have_them(reused_ranks, unsharded):
    assert reused_ranks.run(3, lambda: train("adamw", {}, reproducible=False))[0][0] != unsharded["adamw"][0]


def test_run_keeps_its_bits_through_kills_and_resizes(reused_ranks, tmp_path):
    class Stop(Exception):
        pass

    def stage(layout, updates, micro_step, is_killed, seed):
        def pause(accelerator):
            if (accelerator.updates, accelerator.step) == (updates, micro_step):
                accelerator.checkpoint()
                accelerator.wait_for_checkpoint()
                accelerator.wait_for_everyone()
                if is_killed:
                    os.kill(os.getpid(), signal.SIGKILL)
                accelerator.end_training()
                raise Stop

        with pytest.raises(Stop):
            train("bf16", layout, tmp_path / "run", pause, seed)

    assert -9 in ranks.run(2, stage, {}, 1, 0, True, 0, may_die="all")
    # A stop inside a window is followed by the same layout.
    stages = [(3, {}, 1, 2), (3, {}, 2, 0), (1, (), 3, 0), (4, (2, 2, 1), 3, 1), (4, (2, 2, 1), 4, 0), (3, (), 5, 0)]
    for size, *stop in stages:
        reused_ranks.run(size, stage, *stop, False, 1)
    want = reused_ranks.run(1, train, "bf16", (), tmp_path / "whole")
    assert reused_ranks.run(5, lambda: train("bf16", {}, tmp_path / "run", seed=2)) == want * 5


def test_models_with_a_block_each_have_the_same_bits(reused_ranks):
    def work(layout):
        accelerator = Accelerator(**sharded.settings(layout), global_batch_size=8, reproducible=True)
        set_seed(0)
        models = [nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, size)) for size in (1, 4)]
        optimizers = [torch.optim.Adam(model.parameters(), 0.1) for model in models]
        loader = DataLoader(TensorDataset(torch.randn(18, 4)), 2)
        critic, maker, *optimizers, loader = accelerator.prepare(*models, *optimizers, loader)
        for (real,) in loader:
            with accelerator.accumulate(critic):
                fake = maker(torch.randn_like(real))
                accelerator.backward((critic(fake.detach()) - critic(real)).mean())
                optimizers[0].step()
                optimizers[0].zero_grad()
            with accelerator.accumulate(maker):
                maker(real)  # It has no part in the loss.
                accelerator.backward(-critic(fake).mean())
                optimizers[1].step()
                optimizers[1].zero_grad()
        return digest(critic), digest(maker)

    want = reused_ranks.run(1, work, ())
    for layout in ({"min_num_params": 20}, {"reshard_after_forward": False}):
        assert reused_ranks.run(3, work, layout) == want * 3


def test_gradients_and_half_precision_copies_stay_in_shards(reused_ranks):
    def work():
        accelerator = Accelerator(
            **sharded.settings({}), global_batch_size=48, reproducible=True, mixed_precision="bf16"
        )
        model = Model()
        model, _, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters()), DataLoader(sharded.data(48, False), 2)
        )
        held, saved = [], []
        for batch in loader:
            with accelerator.accumulate(model):
                saved.clear()
                with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
                    loss = model(*batch)
                copies = [one for one in saved if one.shape == (WIDTH, 50) and one.dtype == torch.bfloat16]
                assert [one.untyped_storage().size() for one in copies] == [0, 0]
                accelerator.backward(loss)
            trees = accelerator._engine.strategy.window_state()["reproducible"].get("shard_trees", {})
            held.append(sum(row.untyped_storage().size() for tree in trees.values() for row in tree.values()))
        return held

    # As many shards of the gradient as there are ones in 3, 6, 9, ... micro-batches.
    for held in reused_ranks.run(3, work):
        assert held == [held[0] // 2 * count for count in (2, 2, 2, 2, 4, 2, 3, 0)]
        assert held[0] // 2 < 0.4 * sum(parameter.nbytes for parameter in Model().parameters())


@given(st.integers(1, 200), st.integers(1, 4), st.integers(1, 9), st.booleans())
def test_ranks_that_share_a_model_hold_logarithmically_many_sums(size, replicas, sharing, late):
    windows = partition.lay_out_window(size, replicas * sharing, late, sharing)
    dealt = [number for window in windows for number in window.micro_batches if number is not None]
    assert sorted(dealt) == list(range(size)) and len(windows) == -(-size // (replicas * sharing))
    assert windows[0].micro_batches[0] == 0
    for first in range(0, replicas * sharing, sharing):
        tree = {}
        for number in (one for window in windows for one in window.micro_batches[first : first + sharing]):
            if number is not None:
                ordered_sum.fold(tree, (0, number), 1, size, int.__add__)
            assert len(tree) <= size.bit_length() * (1 if replicas == 1 else 3)


def test_norm_has_torchs_bits_for_tensors_of_any_size(reused_ranks):
    def work():
        from torch.distributed.tensor import Shard, distribute_tensor

        accelerator = Accelerator(**sharded.settings({}))
        torch.manual_seed(0)
        shapes = [(1, 5), (1100, 1001), (7,), (2, 3, 4), (1 << 20,), (1025, 1024), (900, 1200), (4,)]
        tensors = [torch.randn(shape) for shape in shapes] + [torch.randn(5, dtype=torch.float64)]
        cut = [distribute_tensor(one, accelerator.torch_device_mesh, [Shard(0)]) for one in tensors[:-2]]
        cut += [tensors[-2], distribute_tensor(tensors[-1], accelerator.torch_device_mesh, [Shard(0)])]
        for order in (2, 1, 2.5, float("inf")):
            got = whole_norm.total_norm(accelerator._runtime, [(one, 3) for one in cut], order)
            assert torch.equal(got, torch.nn.utils.get_total_norm(tensors, order))

    reused_ranks.run(3, work)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accepted_kernels_do_not_depend_on_the_cut(dtype):
    """Pieces of 7 elements go through a kernel's code for a tensor's end, and the whole tensor through the other."""
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(3, 7 * 256, generator=generator, dtype=dtype) + 0.5
    calls = {"addcmul": (3, {"value": 0.3}), "addcdiv": (3, {"value": 0.3}), "lerp": (2, {"weight": 0.3})}
    calls |= dict.fromkeys(["add", "sub", "rsub"], (2, {"alpha": 0.3})) | dict.fromkeys(["mul", "div"], (2, {}))
    for name in exact_steps.ARITHMETIC:
        count, options = calls.get(name, (1, {}))
        kernel = functools.partial(getattr(torch, name), **options)
        assert torch.equal(kernel(*values[:count]), torch.cat([kernel(*cut) for cut in values[:count].split(7, 1)]))
    for kind in exact_steps.KNOWN:
        results = []
        for pieces in ([values[0]], values[0].split(7)):
            parameters = [nn.Parameter(piece.clone()) for piece in pieces]
            optimizer = kind(parameters, 0.1, weight_decay=0.1)
            for _ in range(7):
                for parameter in parameters:
                    parameter.grad = parameter.detach() * parameter.detach() - 1
                optimizer.step()
            results.append(torch.cat(parameters))
        assert torch.equal(*results), kind


def test_checkpoint_of_a_fused_optimizer_says_that_the_bits_change():
    model = nn.Linear(2, 2)
    saved = torch.optim.AdamW(model.parameters(), fused=True).state_dict()
    optimizer = Accelerator(global_batch_size=2, reproducible=True).prepare(torch.optim.AdamW(model.parameters()))
    with pytest.warns(ResumeWarning, match="had fused=True.*other last bits"):
        optimizer.load_state_dict(saved)
    assert not optimizer.param_groups[0]["fused"]


def test_resume_says_so_if_the_plugin_changes_the_order_of_the_sums(reused_ranks, tmp_path):
    class Stop(Exception):
        pass

    def stage(layout, folder, warns):
        def pause(accelerator):
            if accelerator.sync_gradients:
                accelerator.checkpoint()
                accelerator.end_training()
                raise Stop

        said = pytest.warns(ResumeWarning, match="depends on the fsdp_plugin") if warns else contextlib.nullcontext()
        with said, pytest.raises(Stop):
            train("shared input", layout, folder, pause)

    for size, layout, warns in [(1, (), False), (3, {}, True), (1, {}, False), (1, (), True)]:
        reused_ranks.run(size, stage, layout, tmp_path, warns)


def test_torchs_clipping_of_shards_is_warned_of(reused_ranks):
    def work():
        accelerator = Accelerator(**sharded.settings({}), global_batch_size=3, reproducible=True)
        model = nn.Linear(4, 6, bias=False)
        loader = DataLoader(torch.ones(6, 4), 1)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
        for batch, foreach in zip(loader, (None, False), strict=True):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).sum())
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
                with pytest.warns(TrainingWarning, match="Use accelerator.clip_grad_norm_"):
                    optimizer.step()

    reused_ranks.run(3, work)


class Twice(nn.Module):
    """torch's FSDP leaves one of the two gradients behind."""

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, hidden):
        hidden = checkpoint(self.layer, hidden * self.gain, use_reentrant=True)
        return checkpoint(self.layer, hidden, use_reentrant=True) * self.gain


def test_what_would_have_other_bits_is_refused(reused_ranks):
    def step(model=None, kind=torch.optim.SGD, backward=None, plugin=None, closure=None, freezes=False, **settings):
        penalty = settings.pop("penalty", lambda _: 0)
        accelerator = Accelerator(**sharded.settings(plugin or {}), global_batch_size=6, reproducible=True, **settings)
        model = model or nn.Linear(4, 6, bias=False)
        model, optimizer = accelerator.prepare(model, kind(model.parameters(), 0.1))
        for batch in accelerator.prepare(DataLoader(torch.ones(6, 4), 1)):
            with accelerator.accumulate(model):
                (backward or accelerator.backward)(model(batch).sum() + penalty(next(model.parameters())))
                optimizer.step(closure)
                next(model.parameters()).requires_grad_(not freezes)

    def work():
        step(kind=Signs, closure=lambda: torch.ones(3).norm())
        refused = {
            "Signs cannot step a sharded model: its step calls linalg_vector_norm": {
                "kind": functools.partial(Signs, scale=lambda one: one / one.norm())
            },
            "its step calls sigmoid": {"kind": functools.partial(Signs, scale=torch.sigmoid)},
            "its step calls rand_like": {"kind": functools.partial(Signs, scale=torch.rand_like)},
            "its step calls add": {"kind": functools.partial(Signs, scale=lambda one: one.bfloat16().add(1))},
            "Muon cannot": {"kind": torch.optim.Muon},
            "weights in torch.bfloat16.*Set mixed_precision": {"model": nn.Linear(4, 6).bfloat16()},
            "mixed_precision_policy is": {"plugin": {"mixed_precision_policy": "bf16"}},
            "compiled model": {"dynamo_backend": "eager"},
            "stay the same throughout an update": {"model": nn.Linear(4, 6), "freezes": True},
            "use_reentrant=False": {"model": Twice(), "plugin": {"transformer_cls_names_to_wrap": "Linear"}},
            "SyncBatchNorm": {"model": nn.SyncBatchNorm(4)},
            "sharded already": {"model": fsdp.fully_shard(nn.Linear(4, 6))},
            "outside the model's forward pass": {"penalty": lambda weight: weight.full_tensor().square().sum()},
            "must come from accelerator.backward": {"backward": torch.Tensor.backward},
        }
        for message, options in refused.items():
            with pytest.raises(ConfigurationError, match=message):
                step(**options)

    reused_ranks.run(3, work)


@pytest.mark.parametrize("name", ["rows", "sft"])
def test_trainer_has_the_same_bits_sharded_and_not(reused_ranks, tmp_path, name):
    def on(size, *args, **settings):
        env = {"PACELINE_GLOBAL_BATCH_SIZE": "15", "PACELINE_REPRODUCIBLE": "1"}
        settings |= {"kind": name, "max_steps": 5, "save_steps": 2, "bf16": name == "sft"}
        return reused_ranks.run(size, functools.partial(trainers.run, *args, env=env, **settings))[0]

    whole = on(1, tmp_path / "whole")
    sharding = trainers.SHARDS if name == "rows" else trainers.FSDP
    three = on(3, tmp_path / "three", **sharding)
    two = on(2, tmp_path / "two", str(tmp_path / "three/checkpoint-2"), **sharding)
    for run in (three, two):
        assert torch.equal(run.weights, whole.weights) and not run.warnings
        assert [entry["grad_norm"] for entry in run.logs] == [entry["grad_norm"] for entry in whole.logs]


def test_documented_example_prints_the_same_on_any_number(reused_ranks):
    code, _ = documented.example("sharding.md", "The same bits on any number of processes")
    printed = [reused_ranks.run(size, documented.printed_by, code)[0] for size in (1, 2, 3)]
    assert printed[0].startswith("9 updates") and printed == [printed[0]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "bf16", "fused"])
def test_sharded_run_has_the_bits_of_an_unsharded_one_over_nccl(name):
    assert ranks.on_gpus(train, name, {}) == ranks.on_gpus(train, name, (), size=1) * 3


@pytest.mark.gpu
def test_long_accumulation_keeps_two_sums_on_the_device_and_the_bits():
    def work(layout):
        accelerator = Accelerator(**sharded.settings(layout), global_batch_size=48, reproducible=True)
        set_seed(0)
        model, loader = Model(), DataLoader(sharded.data(48, False), 2)
        model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                optimizer.step()
            trees = accelerator._engine.strategy.window_state()["reproducible"].get("shard_trees", {})
            assert all(sum(row.is_cuda for row in tree.values()) <= 2 for tree in trees.values())
        return digest(model)

    assert ranks.on_gpus(work, {}) == ranks.on_gpus(work, (), size=1) * 3
