"""Loader workers: how they start, persist and fail."""

import os

import pytest
import ranks
import zoo
from loaders import Failing, lists, prepare
from torch.utils.data import DataLoader, get_worker_info
from zoo import N, ids

from paceline import (
    DataError,
)


class Inspecting(zoo.Augmented):
    mark = 0

    def __getitem__(self, index):
        return 100 * self.mark + super().__getitem__(index)


def mark_dataset(worker):
    get_worker_info().dataset.mark = 1


def test_spawned_and_forked_workers_see_the_users_dataset_and_give_the_same_batches():
    options = {"num_workers": 1, "worker_init_fn": mark_dataset}
    spawned, forked = (
        lists(prepare(DataLoader(Inspecting(), 3, True, multiprocessing_context=method, **options), data_seed=0))
        for method in ("spawn", "fork")
    )
    assert spawned == forked
    assert sorted(ids(forked)) == list(range(100, 100 + N))


def test_persistent_workers_persist():
    class Process(zoo.Augmented):
        def __getitem__(self, index):
            return os.getpid()

    loader = prepare(DataLoader(Process(), 3, num_workers=2, persistent_workers=True))
    assert len({pid for _ in range(3) for pid in ids(loader)}) == 2


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("error", "raised"), [(OSError("bad file"), OSError), (StopIteration(), DataError)])
def test_error_in_the_dataset_names_the_sample_and_ends_the_pass_loudly(workers, error, raised):
    batches = iter(prepare(DataLoader(Failing(error), 3, num_workers=workers)))
    with pytest.raises(raised, match="reading sample 7" + ", in loader worker 0" * bool(workers)):
        list(batches)
    with pytest.raises(DataError, match="failed earlier"):
        next(batches)


def test_worker_that_dies_is_named():
    def work():
        with pytest.raises(RuntimeError, match=r"worker \(pid"):
            list(prepare(DataLoader(Failing(None), 3, num_workers=2)))

    ranks.run(1, work)
