"""Models that DDP alone would not keep equal, and the check that finds the rest."""

import time
import warnings

import pytest
import ranks
import torch
from safetensors.torch import load_file
from torch import nn

from paceline import Accelerator, CheckpointError, DistributedDataParallelKwargs, ReplicaError
from paceline.training import replicas

X = torch.randn(6, 2, 6, 3, generator=torch.Generator().manual_seed(1))  # update, micro-batch, row, feature


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Linear(3, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return (self.head(self.body(x).tanh()) - x).square().mean()

    def objective(self, x):
        return 2 * self.forward(x)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


LOSSES = {
    "wrapper": lambda model, net, x, micro: model(x),
    "method": lambda model, net, x, micro: net.objective(x),
    "method first": lambda model, net, x, micro: model(x) if micro else net.objective(x),
    "method last": lambda model, net, x, micro: net.objective(x) if micro else model(x),
    "both": lambda model, net, x, micro: model(x) + net.objective(x),
}


def trained(loss, frozen, accelerator=None):
    net = Net()
    for name in frozen:
        getattr(net, name).requires_grad_(False)
    model = net
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
    if accelerator:
        model, optimizer = accelerator.prepare(model, optimizer)
    for update, window in enumerate(X):
        if update == (0 if len(frozen) == 2 else 2):
            net.requires_grad_(True)
        for micro, x in enumerate(window):
            if accelerator is None:
                (LOSSES[loss](model, net, x, micro) / 2).backward()
                continue
            with accelerator.accumulate(model):
                accelerator.backward(LOSSES[loss](model, net, x[accelerator.process_index :: 3], micro))
        optimizer.step()
        optimizer.zero_grad()
    return flat(net)


@pytest.mark.parametrize("frozen", [(), ("body",), ("body", "head")])
@pytest.mark.parametrize("loss", LOSSES)
def test_gradients_that_ddp_misses_are_averaged(reused_ranks, loss, frozen):
    results = reused_ranks.run(3, lambda: trained(loss, frozen, Accelerator(gradient_accumulation_steps=2)))
    for weights in results:
        torch.testing.assert_close(weights, trained(loss, frozen))


def test_static_graph_accumulates_and_resumes_bit_for_bit(reused_ranks, tmp_path):
    def work(start):
        handlers = [DistributedDataParallelKwargs(static_graph=True)]
        accelerator = Accelerator(gradient_accumulation_steps=2, kwargs_handlers=handlers)
        net = Net()
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.2))
        if start:
            accelerator.load_state(tmp_path)
        for number, x in list(enumerate(X.flatten(0, 1)))[start:]:
            if number == 6 and not start:
                accelerator.save_state(tmp_path)
            with accelerator.accumulate(model):
                accelerator.backward(model(x[accelerator.process_index :: 3]))
                optimizer.step()
                optimizer.zero_grad()
        return flat(net)

    whole = reused_ranks.run(3, work, 0)[0]
    torch.testing.assert_close(whole, trained("wrapper", ()))
    assert torch.equal(reused_ranks.run(3, work, 6)[0], whole)


def drifting(fault, steps=5, **settings):
    accelerator = Accelerator(**settings)
    net = Net()
    net.body.requires_grad_(fault != "unfrozen")
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.2))
    is_last = accelerator.process_index == 2
    for step in range(steps):
        if fault == "unfrozen" and step == 17:
            net.body.bias.data[0] += is_last
            net.body.requires_grad_(True)
        accelerator.backward(model(X[0, 0]))
        if not (fault == "skipped" and is_last and step == 1):
            optimizer.step()
        optimizer.zero_grad()
    return accelerator, net


@pytest.mark.parametrize(("fault", "steps", "name"), [("skipped", 3, "body.weight"), ("unfrozen", 18, "body.bias")])
def test_drift_is_an_error_on_every_rank(reused_ranks, fault, steps, name):
    def work():
        with pytest.raises(ReplicaError, match=f"{name} of model 0 differs between processes 0 and 2"):
            drifting(fault, steps)

    reused_ranks.run(3, work)


def test_drifted_replicas_are_not_saved(reused_ranks, tmp_path):
    def work():
        accelerator, net = drifting(None)
        net.head.weight.data[1, 2] += 1e-3 * (accelerator.process_index == 1)
        with pytest.raises((ReplicaError, CheckpointError), match=r"head\.weight of model 0 differs"):
            accelerator.save_state(tmp_path / "saved")

    reused_ranks.run(3, work)
    assert not list(tmp_path.glob("saved/*"))


def test_perturbation_that_each_rank_undoes_is_no_drift(reused_ranks):
    def work():
        import pytorch_optimizer

        accelerator = Accelerator()
        net = Net()
        model, optimizer = accelerator.prepare(net, pytorch_optimizer.SAM(net.parameters(), torch.optim.SGD, lr=0.1))
        for x in X[:, 0, accelerator.process_index :: 3]:
            with accelerator.no_sync(model):
                accelerator.backward(model(x))
            optimizer.first_step(zero_grad=True)
            accelerator.backward(model(x))
            optimizer.second_step(zero_grad=True)
        return flat(net)

    first, _, last = reused_ranks.run(3, work)
    assert torch.equal(first, last)


def test_replicas_may_be_meant_to_differ():
    weights = ranks.run(3, lambda: flat(drifting("skipped")[1]), env={"PACELINE_CHECK_REPLICAS": "0"})
    assert not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_summary_tells_a_drift_from_rounding(where):
    torch.manual_seed(0)
    weight = torch.randn(700, 300, device=where)
    noise = torch.randn_like(weight)
    main = replicas.summary({"0.w": weight})

    def drifts(other):
        return replicas.first_drifted(replicas.summary({"0.w": other}), main) is not None

    assert not drifts(weight * (1 + 1e-7 * noise))
    assert not drifts(weight.T.contiguous().T)
    assert drifts(weight + 1e-3 * (noise - noise.mean(0)))
    assert drifts(weight.flip(0))
    assert drifts(weight.where(noise < 4, torch.nan))


def test_hooks_get_the_models_as_the_script_gave_them(reused_ranks, tmp_path):
    def work():
        accelerator = Accelerator(dynamo_backend="eager")
        given = [Net(), torch.compile(Net(), backend="eager")]
        accelerator.prepare(*given)
        seen = []
        accelerator.register_save_state_pre_hook(lambda models, *_: seen.append(list(models)))
        accelerator.register_load_state_pre_hook(lambda models, _: seen.append(list(models)))
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        assert seen == [given, given]

    reused_ranks.run(3, work)


def test_compiled_blocks_leave_no_trace_in_files(tmp_path):
    def build(seed, compiles):
        torch.manual_seed(seed)
        blocks = [nn.Linear(3, 3), nn.BatchNorm1d(3)]
        return nn.Sequential(*(torch.compile(block, backend="eager") if compiles else block for block in blocks))

    accelerator = Accelerator()
    model = accelerator.prepare(build(0, True))
    accelerator.save_state(tmp_path / "state")
    accelerator.save_model(model, tmp_path / "export")
    want = build(0, False).state_dict()
    for folder in ("state", "export"):
        torch.testing.assert_close(load_file(tmp_path / folder / "model.safetensors"), dict(want))
    assert list(accelerator.get_state_dict(model)) == list(want)
    model.load_state_dict(accelerator.get_state_dict(model))
    for compiles in (False, True):
        accelerator = Accelerator()
        model = accelerator.prepare(build(1, compiles))
        accelerator.load_state(tmp_path / "state")
        assert torch.equal(flat(model), flat(build(0, False)))


class OnlyTheHead(Net):
    def __init__(self, seed):
        super().__init__(seed)
        self.head.register_buffer("count", torch.tensor(seed))

    def state_dict(self):
        return self.head.state_dict()

    def load_state_dict(self, state):
        self.head.load_state_dict(state)


class Filtered(Net):
    def state_dict(self, **options):
        return {key: value for key, value in super().state_dict(**options).items() if "head" in key}


def scripted(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return torch.jit.script(Net(seed))


@pytest.mark.parametrize("make", [OnlyTheHead, Filtered, scripted])
def test_model_of_another_make_trains_and_resumes(reused_ranks, tmp_path, make):
    def work():
        accelerator = Accelerator(mixed_precision="bf16")
        net = make(0)
        model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.2))
        accelerator.backward(model(X[0, 0]))
        optimizer.step()
        accelerator.save_state(tmp_path)
        accelerator = Accelerator(mixed_precision="bf16")
        other = make(1)
        accelerator.prepare(other)
        accelerator.load_state(tmp_path)
        assert torch.equal(other.head.weight, net.head.weight)
        assert not torch.equal(net.head.weight, make(0).head.weight)

    reused_ranks.run(3, work)


def test_main_rank_waits_only_at_its_first_save_alone(tmp_path):
    def work():
        accelerator = Accelerator()
        slept = []
        pause = time.sleep
        time.sleep = lambda seconds: (slept.append(seconds), pause(seconds))
        waits = []
        for number in range(3 if accelerator.is_main_process else 0):
            with pytest.warns(UserWarning, match="only the main process's state"):
                accelerator.save_state(tmp_path / str(number))
            waits.append(len(slept))
        accelerator.wait_for_everyone()
        accelerator.save_state(tmp_path / "together")
        return waits

    first, second, third = ranks.run(2, work, env={"PACELINE_SAVE_WAIT": "2"})[0]
    assert 0 < first == second == third
