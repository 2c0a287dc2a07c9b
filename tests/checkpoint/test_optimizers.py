"""Optimizers of any format, dtype and division of work resume to the weights of an uninterrupted plain run."""

import math
import warnings
from functools import partial

import pytest
import pytorch_optimizer
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

from paceline import Accelerator, CheckpointError, ResumeError, ResumeWarning
from paceline.core import purity

X = torch.randn(8, 6, 3, generator=torch.Generator().manual_seed(2))


def network(seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).to(dtype)


def train(model, optimizer, batches):
    for x in batches.to(next(model.parameters())):
        (model(x) - x).square().mean().backward()
        optimizer.step()
        model.zero_grad()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class Around(torch.optim.Optimizer):
    """As SAM does, it steps an optimizer that its state leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups, lr=0.1)
        self.param_groups = self.base.param_groups
        self.calls = 0

    def step(self):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.1 / self.calls
        self.base.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


class Keyed(torch.optim.Optimizer):
    """Its state goes by `key(parameter)`."""

    def __init__(self, parameters, key):
        super().__init__(parameters, {})
        self.key = key
        self.speeds = {}

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            speed = self.speeds.setdefault(self.key(parameter), torch.zeros_like(parameter))
            parameter -= 0.1 * speed.mul_(0.9).add_(parameter.grad)

    def state_dict(self):
        return {"speeds": self.speeds}

    def load_state_dict(self, state):
        self.speeds = state.pop("speeds")


def adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=0.02, relative_step=False, scale_parameter=False)


OPTIMIZERS = {
    "lookahead": lambda parameters: pytorch_optimizer.Lookahead(torch.optim.Adam(parameters, lr=0.1), k=2),
    "inner": Around,
    "by parameter": partial(Keyed, key=lambda parameter: parameter),
    "by id": partial(Keyed, key=id),
    "adafactor": adafactor,
    "nadam": partial(torch.optim.NAdam, lr=0.1),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resume_gives_the_bits_of_plain_torch(tmp_path, name, dtype, where):
    if where == "cuda" and name.startswith("by"):
        where = "cpu"  # Their own load leaves the state on the host.

    def build(seed):
        model = network(seed, dtype).to(where)
        return model, OPTIMIZERS[name](model.parameters())

    accelerator = Accelerator(device_placement=False)
    train(*accelerator.prepare(*build(0)), X[:3])
    accelerator.save_state(tmp_path)
    accelerator = Accelerator(device_placement=False)
    parts = accelerator.prepare(*build(1))
    accelerator.load_state(tmp_path)
    assert torch.equal(train(*parts, X[3:]), train(*build(0), X))


def test_state_follows_a_model_of_another_dtype_and_the_load_says_so(tmp_path):
    accelerator = Accelerator()
    model = network()
    train(*accelerator.prepare(model, torch.optim.Adam(model.parameters())), X[:3])
    accelerator.save_state(tmp_path)
    accelerator = Accelerator()
    model = network(1, torch.bfloat16)
    parts = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with pytest.warns(ResumeWarning, match="saved as torch.float32 .* but is torch.bfloat16") as caught:
        accelerator.load_state(tmp_path)
    assert [str(warning.message)[:7] for warning in caught] == ["Model 0", "Optimiz"]
    assert train(*parts, X[3:]).isfinite().all()


def test_parameters_in_another_order_get_their_own_state(tmp_path):
    accelerator = Accelerator()
    model = network()
    train(*accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.1)), X[:3])
    accelerator.save_state(tmp_path)
    accelerator = Accelerator()
    model = network(1)
    parts = accelerator.prepare(model, torch.optim.Adam([*model[2].parameters(), *model[0].parameters()], lr=0.1))
    accelerator.load_state(tmp_path)
    plain = network()
    assert torch.equal(train(*parts, X[3:]), train(plain, torch.optim.Adam(plain.parameters(), lr=0.1), X))


@pytest.mark.parametrize("repeats_the_call", [False, True])
def test_layer_that_was_unfrozen_and_added_is_so_after_a_resume(tmp_path, repeats_the_call):
    def build():
        model = network()
        model[0].requires_grad_(False)
        return model, torch.optim.Adam(model[2].parameters(), lr=0.05)

    def unfreeze(model, optimizer):
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})

    def begin(*parts):
        train(*parts, X[:2])
        unfreeze(*parts)
        train(*parts, X[2:4])
        return parts

    accelerator = Accelerator()
    begin(*accelerator.prepare(*build()))
    for _ in range(2):
        accelerator.save_state(tmp_path)
        accelerator = Accelerator()
        parts = accelerator.prepare(*build())
        accelerator.load_state(tmp_path)
    if repeats_the_call:
        unfreeze(*parts)
    assert torch.equal(train(*parts, X[4:]), train(*begin(*build()), X[4:]))


def started(folder, lr, schedule=None, after_load=None):
    accelerator = Accelerator(project_dir=folder)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5 if schedule else lr))
    if schedule:
        accelerator.prepare(schedule(optimizer, lr))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        accelerator.resume()
    if after_load:
        optimizer.param_groups[0]["lr"] = after_load
    train(model, optimizer, X[:1])
    accelerator.checkpoint()
    accelerator.end_training()
    return " ".join(str(warning.message) for warning in caught)


def test_changed_learning_rate_is_named_until_it_is_in_force(tmp_path):
    assert started(tmp_path, 0.1, after_load=0.07) == started(tmp_path, 0.1) == ""
    for _ in range(2):
        assert "lr=0.01 in group 0, where the saved run had 0.1" in started(tmp_path, 0.01)
    assert started(tmp_path, 0.01, after_load=0.01)
    assert started(tmp_path, 0.01) == ""


def test_changed_rate_of_a_schedule_that_is_built_after_prepare_is_named(tmp_path):
    def schedule(optimizer, lr):
        return OneCycleLR(optimizer, lr, total_steps=9)

    assert started(tmp_path, 0.1, schedule) == started(tmp_path, 0.1, schedule) == ""
    assert "lr=0.04 in group 0, where the saved run had 0.004" in started(tmp_path, 1.0, schedule)


class Divided(torch.optim.Optimizer):
    """SGD with momentum in which, as in Muon, each rank steps some of the parameters."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for place, parameter in enumerate(self.param_groups[0]["params"]):
            owner = place % dist.get_world_size()
            if owner == dist.get_rank():
                speed = self.state[parameter].setdefault("speed", torch.zeros_like(parameter))
                parameter -= 0.1 * speed.mul_(0.9).add_(parameter.grad)
            dist.broadcast(parameter, owner)


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1, momentum=0.9)


def share_of_a_run(make, folder, start, stop):
    accelerator = Accelerator(project_dir=folder)
    model = network(start)
    parts = accelerator.prepare(model, make(model.parameters()))
    accelerator.resume()
    weights = train(*parts, X[start:stop, accelerator.process_index :: accelerator.num_processes])
    accelerator.checkpoint()
    accelerator.end_training()
    return weights


@pytest.mark.parametrize("make", [Divided, zero])
@pytest.mark.parametrize("sizes", [(3, 3, 3, 3), (3, 2, 2, 2), (3, 2, 2, 3)])
def test_state_that_differs_by_rank_resumes_on_any_number(reused_ranks, tmp_path, make, sizes):
    for stage, size in enumerate(sizes):
        results = reused_ranks.run(size, share_of_a_run, make, tmp_path, 2 * stage, 2 * stage + 2)
    plain = network()
    want = train(plain, torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9), X)
    for weights in results:
        torch.testing.assert_close(weights, want)


def test_state_of_one_parameter_that_differs_by_rank_is_kept_or_refused(reused_ranks, tmp_path):
    def work(loads):
        accelerator = Accelerator()
        own = nn.Parameter(torch.zeros(2))
        optimizer = accelerator.prepare(torch.optim.SGD([own], lr=0.1, momentum=0.9))
        if loads:
            accelerator.load_state(tmp_path)
            return optimizer.state[own]["momentum_buffer"][0].item()
        own.grad = torch.full((2,), float(accelerator.process_index))
        optimizer.step()
        return accelerator.save_state(tmp_path)

    reused_ranks.run(3, work, False)
    assert reused_ranks.run(3, work, True) == [0, 1, 2]
    with pytest.raises(ResumeError, match="Resume on 3 processes"):
        work(True)


def test_main_rank_alone_saves_a_divided_optimizer_only_once_it_is_gathered(tmp_path):
    def work():
        accelerator = Accelerator()
        model = network()
        model, optimizer = accelerator.prepare(model, zero(model.parameters()))
        train(model, optimizer, X[:2])
        if accelerator.is_main_process:
            with pytest.raises(CheckpointError, match="consolidate_state_dict"):
                accelerator.save_state(tmp_path / "refused")
        optimizer.consolidate_state_dict()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*only the main process's state")
            if accelerator.is_main_process:
                accelerator.save_state(tmp_path / "saved")
            accelerator.wait_for_everyone()
            want = train(model, optimizer, X[2:4])
            accelerator.load_state(tmp_path / "saved")
        assert torch.equal(train(model, optimizer, X[2:4]), want)

    ranks.run(2, work, env={"PACELINE_SAVE_WAIT": "1"})


def test_save_does_not_call_a_schedule_that_remembers(tmp_path):
    calls = []

    def factor(step):
        calls.append(step)
        return 1.0

    accelerator = Accelerator()
    optimizer = torch.optim.SGD(network().parameters(), lr=0.1)
    accelerator.prepare(optimizer, LambdaLR(optimizer, factor))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert calls == [0]


def test_purity_is_told_from_the_code():
    from transformers import get_cosine_schedule_with_warmup

    table = {"end": 9}
    lowest = 1.0
    numbers = iter(range(9))
    accelerator = Accelerator()

    def remembering(step):
        nonlocal lowest
        lowest = min(lowest, step)
        return lowest

    (cosine,) = get_cosine_schedule_with_warmup(torch.optim.SGD(network().parameters()), 2, 9).lr_lambdas
    pure = [cosine, lambda step: math.cos(step / table.get("end")), lambda step: step / accelerator.num_processes]
    impure = [
        remembering,
        lambda step: remembering(step) / 2,
        lambda step: table.pop("end"),
        lambda step: next(numbers),
        lambda step: torch.rand(()),
        lambda step: print(step),
        partial(lambda step, seen: seen.append(step), seen=[]),
    ]
    assert list(map(purity.is_pure, pure + impure)) == [True] * len(pure) + [False] * len(impure)
