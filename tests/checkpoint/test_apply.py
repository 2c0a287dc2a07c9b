"""A refused resume changes nothing, on any rank."""

import copy
import warnings

import pytest
import ranks
import torch
from loops import Points, decay, network
from saving import Holder
from torch.utils.data import DataLoader

from paceline import Accelerator, ResumeError, ResumeWarning, set_seed
from paceline.core.fingerprint import fingerprint

ORDER = list(range(24))


class Run:
    def __init__(self, folder, seed, order=ORDER, length=24, registers=False, schedules=True):
        self.accelerator = accelerator = Accelerator(project_dir=folder)
        set_seed(seed)
        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
        self.model, self.optimizer, self.first, self.loader = accelerator.prepare(
            model, optimizer, DataLoader(Points(9), 2, shuffle=True), DataLoader(Points(length), 2, sampler=order)
        )
        if schedules:
            self.scheduler = accelerator.prepare(self.scheduler)
        self.holder = Holder(seed)
        if registers:
            accelerator.register_for_checkpointing(self.holder)

    def train(self, steps):
        list(self.first)
        self.batches = iter(self.loader)
        for _ in range(steps):
            x, y = next(self.batches)
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward((self.model(x) - y).square().mean())
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return self

    def state(self):
        holders = (self.model, self.optimizer, self.scheduler, self.first, self.loader, self.holder)
        states = [copy.deepcopy(holder.state_dict()) for holder in holders]
        return [*map(fingerprint, states), fingerprint(torch.get_rng_state()), self.accelerator.updates]


def save(folder, **settings):
    run = Run(folder, 1, **settings).train(3)
    run.accelerator.save_state(folder / "saved")


@pytest.mark.parametrize("registers", [False, True])
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("change", "message"), [({"order": ORDER[::-1]}, "another order"), ({"length": 30}, "dataset of 24 samples")]
)
def test_refused_resume_leaves_every_object_as_it_was(tmp_path, change, message, steps, registers):
    save(tmp_path, registers=registers)
    run = Run(tmp_path, 2, registers=registers, **change).train(steps)
    before = run.state()
    with pytest.raises(ResumeError, match=message):
        run.accelerator.resume()
    assert run.state() == before
    untried = Run(tmp_path, 2, registers=registers, **change).train(steps).train(2).state()
    run = Run(tmp_path, 2, registers=registers, **change).train(steps)
    with pytest.raises(ResumeError, match=message):
        run.accelerator.resume()
    assert run.train(2).state() == untried


@pytest.mark.parametrize("registers", [False, True])
def test_refusal_on_one_rank_is_raised_on_all_and_changes_none(tmp_path, registers):
    def work():
        save(tmp_path, registers=registers)
        rank = Accelerator().process_index
        run = Run(tmp_path, 2, order=ORDER[::-1] if rank == 2 else ORDER, registers=registers)
        before = run.state()
        with pytest.raises(ResumeError, match="another order") as refusal:
            run.accelerator.resume()
        return run.state() == before, "On process 2" in str(refusal.value)

    assert ranks.run(3, work) == [(True, True), (True, True), (True, False)]


def test_error_in_the_users_sampler_changes_nothing_either(tmp_path):
    class Order:
        fails = False

        def __len__(self):
            return len(ORDER)

        def __iter__(self):
            if self.fails:
                raise OSError("The index is gone.")
            return iter(ORDER)

    save(tmp_path, order=Order(), registers=True)
    order = Order()
    run = Run(tmp_path, 2, order=order, registers=True)
    order.fails = True
    before = run.state()
    with pytest.raises(OSError, match="index is gone"):
        run.accelerator.resume()
    assert run.state() == before


def test_warning_that_the_script_has_made_an_error_changes_nothing(tmp_path):
    save(tmp_path, schedules=False)
    run = Run(tmp_path, 2, schedules=False)
    before = run.state()
    with warnings.catch_warnings(), pytest.raises(ResumeWarning, match="schedule starts again"):
        warnings.simplefilter("error", ResumeWarning)
        run.accelerator.resume()
    assert run.state() == before


def test_loader_that_refuses_a_state_stays_where_it_was(tmp_path):
    state = Run(tmp_path, 1).train(3).loader.state_dict()
    run = Run(tmp_path, 2, order=ORDER[::-1])
    before = run.state()
    with pytest.raises(ResumeError, match="another order"):
        run.loader.load_state_dict(state)
    assert run.state() == before


def small_run(folder, seed, positions=8, parts=3, order=1):
    accelerator = Accelerator(project_dir=folder)
    set_seed(seed)
    model = torch.nn.Linear(3, 2)
    model.register_buffer("positions", torch.rand(positions))
    # Those of no model have no names, by which a load could put them in order.
    apart = [torch.nn.Parameter(torch.zeros(size)) for size in (1, 2)]
    for parameter in apart:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.Adam([*model.parameters(), *apart[::order]])
    phases = [torch.optim.lr_scheduler.ConstantLR(optimizer) for _ in range(parts)]
    scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, phases, list(range(2, parts + 1)))
    return accelerator, accelerator.prepare(model, optimizer, scheduler, DataLoader(torch.ones(6, 3), shuffle=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"positions": 16}, "buffers positions"), ({"parts": 2}, "3 parts, but has 2"), ({"order": -1}, "same order")],
)
def test_misfit_inside_an_object_is_refused_and_changes_nothing(tmp_path, change, message):
    accelerator, (model, optimizer, _, loader) = small_run(tmp_path, 0)
    for batch in loader:
        accelerator.backward(model(batch).sum())
        optimizer.step()
    accelerator.save_state(tmp_path / "saved")
    accelerator, holders = small_run(tmp_path, 1, **change)
    before = [fingerprint(holder.state_dict()) for holder in holders]
    with pytest.raises(ResumeError, match=message):
        accelerator.resume()
    assert [fingerprint(holder.state_dict()) for holder in holders] == before
