"""On one process, a prepared loader gives what torch's own gives, on generated loaders."""

import gc
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    StackDataset,
    Subset,
    WeightedRandomSampler,
    get_worker_info,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from paceline import Accelerator


class Rows(Dataset):
    """Its batches show in which form the indices came."""

    def __init__(self, length):
        self.table = torch.arange(2 * length).view(length, 2)

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return type(index).__name__, self.table[index]


class RowsAtOnce(Rows):
    def __getitems__(self, indices):
        return [(type(indices).__name__, *self[index]) for index in indices]


class Files(IterableDataset):
    """The workers shuffle one list alike, by some means, and each takes its part."""

    def __init__(self, length, means):
        self.length = length
        self.means = means
        self.generator = random.Random(3)

    def __iter__(self):
        worker = get_worker_info()
        files = list(range(self.length))
        if self.means == "held":
            self.generator.shuffle(files)
        elif worker and self.means == "python":
            random.shuffle(files)
        elif worker and self.means == "numpy":
            np.random.shuffle(files)
        elif worker and self.means == "torch":
            files = torch.randperm(self.length).tolist()
        elif worker:
            random.Random(torch.initial_seed() - worker.id).shuffle(files)
        return iter(files[worker.id :: worker.num_workers] if worker else files)


def seed_alike(_):
    random.seed(5)
    np.random.seed(6)
    torch.manual_seed(7)


def double(value):
    return 2 * value


def generated(seed):
    draw = random.Random(seed)
    length = draw.randint(1, 23)
    options = {"num_workers": draw.choice([0, 0, 1, 2]), "collate_fn": repr}
    batching = {"batch_size": draw.randint(1, 5), "drop_last": draw.random() < 0.3}
    order = draw.sample(range(length), length)
    kind = seed % 4
    if kind == 0:
        pipe = IterableWrapper(order).sharding_filter().map(double)
        return DataLoader(draw.choice([pipe, pipe.batch(2), IterableWrapper(order)]), **batching, **options)
    if kind == 1:
        files = Files(length, draw.choice(["held", "python", "numpy", "torch"]))
        dataset = draw.choice([files, ChainDataset([files, Files(3, "held")])])
        return DataLoader(dataset, worker_init_fn=seed_alike, **batching, **options)
    rows = draw.choice([Rows, RowsAtOnce])(length)
    dataset = draw.choice([rows, rows, Subset(rows, order), StackDataset(rows, order), SequenceWrapper(order)])
    form = draw.choice([list, tuple, np.array, torch.tensor])
    if kind == 2:
        return DataLoader(dataset, sampler=form(order), **batching, **options)
    return DataLoader(dataset, batch_sampler=[form(order[at : at + 3]) for at in range(0, length, 3)], **options)


@pytest.mark.parametrize("seed", range(60))
def test_two_epochs_are_those_of_torch(seed):
    plain = generated(seed)
    loader = Accelerator().prepare(generated(seed))
    assert [list(loader), list(loader)] == [list(plain), list(plain)]


SHUFFLED_ALIKE = {
    "initial seed": lambda: {"dataset": Files(40, "seed")},
    "worker_init_fn": lambda: {"dataset": Files(40, "numpy"), "worker_init_fn": seed_alike},
    "held": lambda: {"dataset": Files(40, "held")},
    "pipe": lambda: {"dataset": IterableWrapper(range(40)).shuffle().sharding_filter()},
}


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("name", SHUFFLED_ALIKE)
def test_workers_that_shuffle_alike_give_each_sample_once_and_resume(name, persistent):
    def build():
        options = {"batch_size": 4, "num_workers": 2, "persistent_workers": persistent}
        return Accelerator().prepare(DataLoader(**SHUFFLED_ALIKE[name](), **options))

    loader = build()
    first = torch.cat(list(loader)).tolist()
    second, states = zip(*((batch.tolist(), loader.state_dict()) for batch in loader), strict=True)
    assert sorted(first) == sorted(sample for batch in second for sample in batch) == list(range(40))
    resumed = build()
    resumed.load_state_dict(states[2])
    assert [batch.tolist() for batch in resumed] == list(second[3:])
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(loader)))


def test_pipe_gives_each_sample_to_one_rank(reused_ranks):
    def work(presharded):
        pipe = IterableWrapper(range(36)).shuffle().sharding_filter()
        loader = Accelerator().prepare_data_loader(DataLoader(pipe, 2, num_workers=2), presharded=presharded)
        return torch.cat(list(loader)).tolist()

    for presharded in (False, True):
        assert sorted(sample for part in reused_ranks.run(3, work, presharded) for sample in part) == list(range(36))


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.left = [1, 2, 3, 4, 5]
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


def test_stream_that_is_its_own_iterator_is_opened_once():
    batches = islice(Accelerator().prepare(DataLoader(OwnIterator(), 2, collate_fn=list)), 9)
    assert list(batches) == [[5, 4], [3, 2], [1]]


class Resumable:
    def __init__(self):
        self.order = random.Random(0).sample(range(100), 100)
        self.place = self.asked = 0

    def __iter__(self):
        while self.place < 100:
            self.place += 1
            yield self.order[self.place - 1]
        self.place = 0

    def state_dict(self):
        self.asked += 1
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("workers", [0, 2])
def test_sampler_is_not_asked_for_its_state_at_each_batch_and_is_left_at_the_loops_place(workers):
    sampler = Resumable()
    batches = iter(Accelerator().prepare(DataLoader(range(100), 2, sampler=sampler, num_workers=workers)))
    next(batches)
    asked = sampler.asked
    for _ in range(20):
        next(batches)
    assert sampler.asked == asked
    del batches
    assert sampler.place == 42


def test_pass_that_is_left_ends_its_sampler_at_once():
    running = []

    class Counted(WeightedRandomSampler):
        def __iter__(self):
            running.append(self)
            try:
                yield from super().__iter__()
            finally:
                running.pop()

    loader = Accelerator().prepare(DataLoader(range(9), 2, sampler=Counted(torch.ones(9), 100)))
    gc.disable()
    try:
        for number, _ in enumerate(loader):
            if number == 4:
                break
        assert not running
    finally:
        gc.enable()


def test_nothing_is_pinned_on_mps(monkeypatch):
    loader = Accelerator().prepare(DataLoader(torch.arange(4.0), 2, pin_memory=True))
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("mps"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *_: pytest.fail("pinned"))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
