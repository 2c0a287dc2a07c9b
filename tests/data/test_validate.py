"""Loader states that do not fit, and data that cannot be resumed exactly."""

import itertools
import random

import pytest
import zoo
from loaders import Doubling, prepare, state_after
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader
from zoo import N, ids

from paceline import (
    Accelerator,
    ConfigurationError,
    PacelineWarning,
    ResumeError,
)


def test_what_cannot_be_exact_is_said():
    with pytest.warns(PacelineWarning, match="in_order=False"):
        loader = prepare(DataLoader(range(9), num_workers=2, in_order=False))
    assert ids(loader) == list(range(9))
    with pytest.warns(PacelineWarning, match="an __iter__ of its own"):
        prepare(Doubling(range(3)))


class Forgetful:
    def __init__(self):
        self.order = list(range(N))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def test_sampler_with_hidden_state_is_refused_in_mid_epoch_and_warned_of_between_epochs():
    loader = prepare(DataLoader(range(N), 3, sampler=Forgetful()))
    list(loader)
    with pytest.warns(PacelineWarning, match="give it state_dict"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(loader.state_dict())
    with pytest.warns(PacelineWarning, match="give it state_dict"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(state_after(loader, 8))
    with pytest.raises(ResumeError, match=r"another order.*digest [0-9a-f]{16}, and now 6 have [0-9a-f]{16}"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(state_after(loader, 2))


@pytest.mark.parametrize(("values", "message"), [(range(50, 90), "now it has"), (range(4), "ends after 4")])
def test_live_stream_is_refused(values, message):
    loader = prepare(DataLoader(zoo.Stream(values), 3))
    loader.load_state_dict(state_after(prepare(DataLoader(zoo.Stream(), 3)), 2))
    with pytest.raises(ResumeError, match=message):
        list(loader)


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (DataLoader(Subset(range(9), range(6))), DataLoader(Subset(range(9), range(1, 7))), "split otherwise"),
        (DataLoader(range(20), 2), DataLoader(range(21), 2), "20 samples, but this one has 21"),
        (
            DataLoader(range(20), 2),
            DataLoader(range(20), 2, shuffle=True),
            "sequential order, but this one has shuffled",
        ),
        (
            DataLoader(zoo.Stream(), 2, num_workers=2),
            DataLoader(zoo.Stream(), 3, num_workers=2),
            "batch_size=2, so batch_size=3",
        ),
    ],
)
def test_state_that_does_not_fit_is_refused_until_the_epoch_restarts(tmp_path, saved, other, message):
    accelerator = Accelerator()
    loader = accelerator.prepare(saved)
    list(loader), list(itertools.islice(loader, 2))
    accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    loader = accelerator.prepare(other)
    for load in (accelerator.resume, lambda **options: accelerator.load_state(tmp_path, **options)):
        with pytest.raises(ResumeError, match=message + ".*restart_epoch=True"):
            load()
        load(restart_epoch=True)
        assert loader.state_dict()["position"]["epoch"] == 1
        assert sorted(ids(loader)) == sorted(ids(other))


def test_another_librarys_state_and_a_newer_one_are_refused():
    loader, foreign = prepare(DataLoader(range(4))), StatefulDataLoader(range(4))
    with pytest.raises(ResumeError, match=r"paceline\.loader.*_num_yielded"):
        loader.load_state_dict(foreign.state_dict())
    with pytest.raises(ResumeError, match="version 2, but this release reads up to 1"):
        loader.load_state_dict({**loader.state_dict(), "version": 2})
    foreign.load_state_dict(foreign.state_dict())
    with pytest.raises(ConfigurationError, match="torchdata state"):
        prepare(foreign)


@pytest.mark.parametrize("kind", ["shuffled", "weighted", "stateful stream", "stream"])
def test_another_batch_size_gets_the_remaining_samples_in_order(kind):
    loader = zoo.prepare(Accelerator(), kind)
    batches = iter(loader)
    next(batches), next(batches)
    original = zoo.KINDS[kind](0, 1)
    sampler = None if kind in zoo.STREAMS else original.sampler
    resumed = prepare(DataLoader(original.dataset, 5, sampler=sampler))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(batches)


def test_loader_that_is_freed_does_not_shift_the_others_states(tmp_path):
    def script(load):
        accelerator = Accelerator(project_dir=tmp_path)
        first, second = accelerator.prepare(DataLoader(range(5)), DataLoader(range(9)))
        if load:
            accelerator.resume()
            return ids(first), ids(second)
        del first
        list(itertools.islice(second, 4))
        return accelerator.save_state(tmp_path)

    script(False)
    assert script(True) == ([0, 1, 2, 3, 4], [4, 5, 6, 7, 8])
