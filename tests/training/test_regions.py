"""Regional compilation. The compiler here runs each graph as it is, so the oracle is the uncompiled model."""

import copy
import inspect
import pickle

import documented
import loops
import old_torch
import pytest
import ranks
import torch
from torch import nn

from paceline import Accelerator, FullyShardedDataParallelPlugin, TorchDynamoPlugin
from paceline.compat.modules import has_compiled_regions
from paceline.training import repeated


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.dropout = nn.Dropout(0.2)

    def forward(self, hidden):
        return hidden + self.dropout(self.layer(hidden)).tanh()


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.Sequential(*(Block() for _ in range(4))), nn.Linear(8, 1))


class Counting:
    def __init__(self):
        self.graphs = 0
        self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def regional(backend):
    return {"dynamo_plugin": TorchDynamoPlugin(backend, fullgraph=True, use_regional_compilation=True)}


@pytest.fixture(autouse=True)
def forgetful_compiler():
    yield
    torch.compiler.reset()


def test_blocks_share_one_graph_keep_their_names_and_are_compiled_again_in_a_copy():
    compiler = Counting()
    plain = network().eval()
    accelerator = Accelerator(**regional(compiler))
    model = accelerator.prepare(accelerator.prepare(copy.deepcopy(plain)))
    inputs = torch.randn(3, 6)
    assert torch.equal(model(inputs), plain(inputs)) and (compiler.graphs, compiler.runs) == (1, 4)
    assert list(model.state_dict()) == list(plain.state_dict()) and has_compiled_regions(model)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(copied[1][0].layer.weight)
        assert not torch.equal(copied(inputs), plain(inputs)) and copied[1][0].forward.options["backend"].runs == 8
    assert torch.equal(model(inputs), plain(inputs))


@old_torch.skips("torch's own modules share no graph")
def test_torchs_own_modules_are_compiled_as_blocks_and_a_model_without_any_as_a_whole(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION", "true")
    for model, runs in [
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 2),
        (nn.Sequential(nn.Linear(2, 2), nn.ReLU()), 1),
    ]:
        compiler = Counting()
        Accelerator(dynamo_plugin=TorchDynamoPlugin(compiler)).prepare(model)(torch.ones(2, requires_grad=True))
        assert (compiler.graphs, compiler.runs) == (1, runs)


class Numbered(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.name = str(number)

    def forward(self, hidden):
        return hidden + len(self.name)


@pytest.mark.skipif(
    "recompile_limit" not in inspect.signature(torch.compile).parameters, reason="torch has one limit for all."
)
def test_blocks_that_can_share_no_graph_are_all_compiled():
    compiler = Counting()
    model = Accelerator(**regional(compiler)).prepare(nn.Sequential(*(Numbered(10**power) for power in range(10))))
    assert model(torch.zeros(1)).item() == 55
    assert compiler.runs == 10


def test_blocks_are_the_items_of_the_outermost_lists_of_one_class():
    stages = nn.ModuleList(nn.ModuleList([Block(), Block()]) for _ in range(2))
    model = nn.ModuleDict(
        {"stages": stages, "mixed": nn.ModuleList([Block(), nn.Tanh()]), "one": nn.ModuleList([Block()])}
    )
    assert repeated.blocks(model) == [*stages[0], *stages[1]]


LAYOUTS = {
    "ddp": dict,
    "fsdp": lambda: {
        "fsdp_plugin": FullyShardedDataParallelPlugin(
            transformer_cls_names_to_wrap=["Block"], activation_checkpointing=True
        )
    },
}


def check_training(folder, layout, backend):
    """Returns whether the run had the bits of an uncompiled one."""
    torch.compiler.reset()
    plain = loops.Job(model=network, length=18, **LAYOUTS[layout]()).fit(1)
    whole = loops.Job(model=network, length=18, **LAYOUTS[layout](), **regional(backend))
    want = whole.fit(1, lambda: whole.accelerator.updates == 1 and whole.accelerator.save_state(folder))
    resumed = loops.Job(1, model=network, length=18, **LAYOUTS[layout](), **regional(backend))
    resumed.accelerator.resume(folder)
    assert resumed.fit(1) == want and has_compiled_regions(resumed.model)
    return want == plain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_has_the_uncompiled_bits_and_resumes_exactly(reused_ranks, tmp_path, layout):
    def work():
        compiler = Counting()
        return check_training(tmp_path, layout, compiler), compiler.runs > 0

    assert reused_ranks.run(3, work) == [(True, True)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_resumes_exactly_under_inductor_on_gpus(tmp_path, layout):
    ranks.on_gpus(check_training, tmp_path, layout, "inductor")


@old_torch.skips("torch's own modules share no graph")
def test_documented_example():
    code, printed = documented.example("training.md", "Regional compilation")
    assert documented.printed_by(code) == printed
