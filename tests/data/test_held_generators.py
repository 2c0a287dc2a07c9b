"""Generators and states that lie inside a dataset, a transform or a collator."""

import os
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, StackDataset, Subset
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from paceline import Accelerator

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
IMAGE = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
SHARED = np.random.default_rng()


class Jitter:
    def __init__(self, seed=None):
        self.sources = {"new": np.random.default_rng(seed), "old": [np.random.RandomState(seed)]}
        self.python = random.Random(seed)
        self.torch = torch.Generator().manual_seed(self.python.getrandbits(32))

    def __call__(self, value):
        draws = self.sources["new"].random(), self.sources["old"][0].randn(), self.python.gauss()
        return value, draws, torch.rand((), generator=self.torch).item()


class MadeOnFirstUse:
    source = None

    def __call__(self, value):
        self.source = self.source or np.random.default_rng()
        return value, self.source.random()


def from_a_global(value):
    return value, SHARED.random()


def closure():
    source = random.Random()
    return lambda value: (value, source.random())


def albumentations(seed):
    import albumentations

    steps = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.GaussNoise(p=0.8)], seed=seed)
    return lambda value: (value, steps(image=IMAGE)["image"].tolist())


def monai():
    from monai import transforms

    steps = transforms.Compose([transforms.RandFlip(0.5), transforms.RandGaussianNoise(0.8)])
    alone = transforms.RandShiftIntensity(1.0, prob=1.0)
    return lambda value: (value, alone(steps(torch.eye(2)[None])).tolist())


TRANSFORMS = {
    "attributes": Jitter,
    "partial": lambda: partial(Jitter.__call__, Jitter()),
    "global": lambda: from_a_global,
    "closure": closure,
    "albumentations": partial(albumentations, None),
    "seeded albumentations": partial(albumentations, 1),
    "monai": monai,
}


class Transformed(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(index)


class Streamed(IterableDataset):
    def __init__(self, transform):
        self.transforms = [transform]

    def __iter__(self):
        return map(self.transforms[0], range(12))


def check_resume(build, before, after):
    loader = Accelerator().prepare(build(before))
    first = list(loader)
    second, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    third = list(loader)
    resumed = Accelerator().prepare(build(after))
    resumed.load_state_dict(states[1])
    assert [list(resumed), list(resumed)] == [list(second[2:]), third]
    return first, list(second)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("name", [*TRANSFORMS, "first use"])
def test_dataset_resumes_with_any_number_of_workers(name, before, after):
    make = TRANSFORMS.get(name, MadeOnFirstUse)
    first, second = check_resume(
        lambda workers: DataLoader(Transformed(make()), 2, collate_fn=list, num_workers=workers), before, after
    )
    assert first != second
    assert len({str(sample[1:]) for batch in first for sample in batch}) > 6


class Settings:
    """Like many a config, it answers an unknown name with a KeyError."""

    def __init__(self):
        self.values = {"generator": np.random.default_rng(0)}

    def __getattr__(self, name):
        return vars(self)["values"][name]


def test_generator_is_found_behind_an_object_that_raises_for_unknown_names():
    def transform():
        settings = Settings()
        return lambda _: settings.generator.random()

    first, second = check_resume(lambda _: DataLoader(Transformed(transform()), 2, collate_fn=list), 0, 0)
    assert first != second


def test_state_dict_that_fails_is_not_taken_for_none():
    class Broken(Transformed):
        @property
        def state_dict(self):
            raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        Accelerator().prepare(DataLoader(Broken(abs)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_stream_resumes(name, workers):
    check_resume(
        lambda workers: DataLoader(Streamed(TRANSFORMS[name]()), 2, collate_fn=list, num_workers=workers),
        workers,
        workers,
    )


def test_collator_resumes_with_any_number_of_workers():
    first, second = check_resume(
        lambda workers: DataLoader(range(12), 2, collate_fn=Jitter(), num_workers=workers), 0, 2
    )
    assert first != second


def test_draws_follow_the_generators_own_seed_on_any_number_of_ranks(reused_ranks):
    def samples(seed):
        loader = Accelerator().prepare(DataLoader(Transformed(Jitter(seed)), 2, collate_fn=list))
        return [sample for batch in loader for sample in batch]

    assert sorted(sample for part in reused_ranks.run(3, samples, 1) for sample in part) == samples(1) != samples(2)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_generators_that_were_seeded_alike_draw_alike(options):
    image, mask, other = Jitter(1), Jitter(1), Jitter(2)
    dataset = Transformed(lambda value: (image(value), other(value), mask(value)))
    loader = Accelerator().prepare(DataLoader(dataset, 2, collate_fn=list, **options))
    assert all(first == last != middle for batch in [*loader, *loader] for first, middle, last in batch)


def test_loop_that_shares_a_generator_draws_as_if_alone():
    jitter = Jitter(3)
    loader = Accelerator().prepare(DataLoader(Transformed(jitter), 2, collate_fn=list))
    alone = Jitter(3)
    assert [jitter(0) for _ in loader] == [alone(0) for _ in range(6)]


class Counting:
    calls = 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class CountingRows(Counting, Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls += 1
        return self.calls


class CountingStream(Counting, IterableDataset):
    def __iter__(self):
        for _ in range(8):
            self.calls += 1
            yield self.calls


@pytest.mark.parametrize(
    "make",
    [
        lambda: StackDataset(CountingRows(), range(8)),
        lambda: Subset(StackDataset(a=ConcatDataset([CountingRows()])), range(8)),
        lambda: SequenceWrapper(CountingRows()).map(str),
        lambda: ChainDataset([CountingStream(), CountingStream()]),
        lambda: IterableWrapper(CountingStream(), deepcopy=False).map(str),
    ],
)
def test_state_is_found_inside_torchs_wrappers(make):
    first, second = check_resume(lambda _: DataLoader(make(), 2, collate_fn=list), 0, 0)
    assert first != second
