"""`prepare` on containers, and on objects that are optimizers, schedulers or loaders only by what they can do."""

import pickle
from collections import namedtuple
from itertools import pairwise

import libraries
import pytest
import pytorch_optimizer
import ranks
import schedulefree
import torch
from saving import Holder
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, CheckpointError, ConfigurationWarning, DataWarning, ResumeWarning

X = torch.randn(8, 4, 3, generator=torch.Generator().manual_seed(5))


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(3, 3)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def test_members_of_containers_are_prepared_in_their_places(reused_ranks):
    def work():
        accelerator = Accelerator()
        model = linear(accelerator.process_index)
        pair = namedtuple("Pair", "optimizer note")(sgd(model), "text")
        sizes = [1, 2]
        loaders = {"train": DataLoader(range(12), batch_size=2), "more": [None, DataLoader(range(6))]}
        [model], pair, loaders, same = accelerator.prepare([model], pair, loaders, sizes)
        assert same is sizes
        assert (type(pair.optimizer).__name__, pair.note, loaders["more"][0]) == ("PreparedOptimizer", "text", None)
        return model.module.bias.tolist(), torch.cat(list(loaders["train"])).tolist(), len(loaders["more"][1])

    biases, samples, lengths = zip(*reused_ranks.run(3, work), strict=True)
    assert biases == (linear(0).bias.tolist(),) * 3
    assert sorted(sample for of_rank in samples for sample in of_rank) == list(range(12))
    assert lengths == (2, 2, 2)


class Scaled(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.5})

    @torch.no_grad()
    def step(self, rows=1, times=1):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.5 * times * parameter.grad / rows


@pytest.mark.parametrize(("args", "kwargs"), [((4,), {}), ((), {"rows": 4}), ((8, 2), {}), ((8,), {"times": 2})])
def test_step_passes_its_arguments_on(args, kwargs):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    model, optimizer = accelerator.prepare(model, Scaled(model.parameters()))
    for _ in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.ones(1)).sum())
            optimizer.step(*args, **kwargs)
    assert model.weight.item() == 1 - 0.5 / 4


@pytest.mark.parametrize("saves_in_eval_mode", [False, True])
def test_schedule_free_wrapper_accumulates_and_resumes(tmp_path, saves_in_eval_mode):
    def build(seed):
        model = linear(seed)
        return model, schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), lr=0.5))

    plain, optimizer = build(0)
    for update, x in enumerate(X.view(4, 8, 3)):
        if update == 2 and saves_in_eval_mode:
            optimizer.eval()
        optimizer.train()
        (plain(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for seed, batches in enumerate([X[:4], X[4:]]):
        accelerator = Accelerator(gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(*build(seed))
        if seed:
            accelerator.load_state(tmp_path / "0")
        optimizer.train()
        for x in batches:
            with accelerator.accumulate(model):
                accelerator.backward((model(x) - x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        if saves_in_eval_mode and not seed:
            optimizer.eval()
        accelerator.save_state(tmp_path / str(seed))
    torch.testing.assert_close(model.weight, plain.weight)


LOSSES = [1.0, 0.5, 0.9, 0.8, 0.7, 0.6, 0.55, 0.9, 0.9]


def test_timm_plateau_schedule_keeps_its_patience_across_ranks_and_a_resume(reused_ranks, tmp_path):
    def build():
        optimizer = sgd(linear(), 1.0)
        return optimizer, libraries.timm("scheduler").PlateauLRScheduler(
            optimizer, decay_rate=0.5, patience_t=2, mode="min"
        )

    def rates(optimizer, scheduler, epochs):
        seen = []
        for epoch in epochs:
            optimizer.step()
            scheduler.step(epoch + 1, LOSSES[epoch])
            seen.append(optimizer.param_groups[0]["lr"])
        return seen

    def work():
        accelerator = Accelerator()
        first = rates(*accelerator.prepare(*build()), range(4))
        accelerator.save_state(tmp_path)
        accelerator = Accelerator()
        parts = accelerator.prepare(*build())
        accelerator.load_state(tmp_path)
        return first + rates(*parts, range(4, 9)), rates(*build(), range(9))

    got, want = reused_ranks.run(3, work)[1]
    assert got == want
    assert len(set(want)) == 3


class Countdown:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.steps = 0

    def step(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_scheduler_of_another_library_steps_once_in_each_update(reused_ranks):
    def work():
        accelerator = Accelerator(gradient_accumulation_steps=2)
        optimizer = sgd(linear())
        optimizer, scheduler = accelerator.prepare(optimizer, Countdown(optimizer))
        for _ in range(6):
            with accelerator.accumulate():
                optimizer.step()
                scheduler.step()
        return scheduler.steps

    assert reused_ranks.run(3, work) == [3, 3, 3]


def test_scheduler_without_a_state_dict_resumes(tmp_path):
    def build():
        optimizer = sgd(linear())
        return optimizer, pytorch_optimizer.CosineScheduler(optimizer, t_max=9, max_lr=0.1, warmup_steps=2)

    def rates(optimizer, scheduler, steps):
        return [(optimizer.step(), scheduler.step(), optimizer.param_groups[0]["lr"])[2] for _ in range(steps)]

    accelerator = Accelerator()
    first = rates(*accelerator.prepare(*build()), 4)
    accelerator.save_state(tmp_path)
    accelerator = Accelerator()
    parts = accelerator.prepare(*build())
    accelerator.load_state(tmp_path)
    assert first + rates(*parts, 4) == rates(*build(), 8)


class DrawingPrefetcher:
    def __init__(self, loaders):
        self.loaders = loaders

    def __iter__(self):
        return (batch for batch, _ in pairwise(batch + torch.rand(()) for batch in self.loaders["train"]))


def test_wrapper_that_draws_as_it_reads_ahead_is_named():
    _, batches = Accelerator().prepare(sgd(linear()), DrawingPrefetcher({"train": DataLoader(X)}))
    with pytest.warns(DataWarning, match="reads ahead and draws"):
        next(iter(batches))


class Doubling:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (2 * batch for batch in self.loader)


def test_wrapper_around_a_loader_gives_each_sample_to_one_rank(reused_ranks):
    def work():
        return torch.cat(list(Accelerator().prepare(Doubling(DataLoader(range(12), batch_size=2))))).tolist()

    assert sorted(sample for of_rank in reused_ranks.run(3, work) for sample in of_rank) == list(range(0, 24, 2))


class TensorLoader:
    batch_size = 2

    def __iter__(self):
        return iter(X)


class Noam:
    def step(self):
        pass

    zero_grad = step


@pytest.mark.parametrize(("kind", "text"), [(TensorLoader, "looks like a loader"), (Noam, "looks like an optimizer")])
def test_what_cannot_be_prepared_is_named(kind, text):
    given = kind()
    with pytest.warns(ConfigurationWarning, match=f"{kind.__name__} {text}"):
        assert Accelerator().prepare(given) is given


def test_any_other_object_with_a_state_is_saved_for_each_rank(tmp_path):
    def work():
        accelerator = Accelerator()
        accelerator.prepare(Holder(accelerator.process_index), {"second": Holder("b")})
        pickle.loads(pickle.dumps(accelerator)).save_state(tmp_path)
        accelerator = Accelerator()
        holders = accelerator.prepare(Holder(), Holder())
        accelerator.load_state(tmp_path)
        return [holder.state for holder in holders]

    assert ranks.run(3, work) == [[0, "b"], [1, "b"], [2, "b"]]


def test_checkpoint_without_such_an_object_loads(tmp_path):
    Accelerator().save_state(tmp_path)
    accelerator = Accelerator()
    holder = accelerator.prepare(Holder("fresh"))
    with pytest.warns(ResumeWarning, match="no state for Holder"):
        accelerator.load_state(tmp_path)
    assert holder.state == "fresh"


class Forgetful(Holder):
    def load_state_dict(self, state):
        self.state = {**state, "best": 0.0}


def test_load_names_the_entry_that_did_not_come_back(tmp_path):
    accelerator = Accelerator()
    accelerator.prepare(Forgetful({"count": torch.tensor([1.0, torch.nan]), "best": 0.25}))
    accelerator.save_state(tmp_path)
    with pytest.warns(ResumeWarning, match=r"Forgetful .*after the load: best was saved as 0.25, but is 0.0\. "):
        accelerator.load_state(tmp_path)


class NeedsMore(Holder):
    def load_state_dict(self, state, device):
        pass


def test_what_could_not_be_loaded_is_refused_at_the_save(tmp_path):
    accelerator = Accelerator()
    accelerator.prepare(NeedsMore(1))
    with pytest.raises(CheckpointError, match="NeedsMore could not be loaded from this checkpoint"):
        accelerator.save_state(tmp_path)
