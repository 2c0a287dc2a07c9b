"""Subsets are told apart by all of their indices."""

import numpy as np
import pytest
import ranks
import torch
import zoo
from loaders import lists, prepare, state_after
from torch.utils.data import ConcatDataset, DataLoader, Subset

from paceline import Accelerator, ConfigurationError, ResumeError

ROWS = 5000


def fold(number):
    return [index for index in range(ROWS) if index // 1000 != number]


KINDS = {
    "list": lambda indices: Subset(range(ROWS), indices),
    "array": lambda indices: Subset(range(ROWS), np.array(indices)),
    "tensor": lambda indices: Subset(torch.arange(ROWS), torch.tensor(indices)),
    "inner subset": lambda indices: Subset(Subset(range(ROWS), indices), range(3900)),
    "joined": lambda indices: ConcatDataset([range(7), Subset(range(ROWS), indices)]),
    "table": lambda indices: zoo.hf_rows(ROWS).select(indices),
}


def loader_of(kind, number):
    return prepare(DataLoader(KINDS[kind](fold(number)), 500))


@pytest.mark.parametrize("kind", KINDS)
def test_state_of_one_fold_is_refused_by_another_and_taken_by_its_own(kind):
    state = state_after(loader_of(kind, 3), 2)
    with pytest.raises(ResumeError, match="split otherwise"):
        loader_of(kind, 4).load_state_dict(state)
    loader = loader_of(kind, 3)
    loader.load_state_dict(state)
    assert lists(loader) == lists(loader_of(kind, 3))[2:]


def test_state_without_the_second_fingerprint_loads():
    state = state_after(loader_of("list", 3), 2)
    del state["shape"]["long_selection"]
    loader = loader_of("list", 3)
    loader.load_state_dict(state)
    assert lists(loader)[0] == list(range(1000, 1500))


def test_indices_that_change_between_epochs_are_read_again():
    loader = loader_of("list", 3)
    for _ in loader:
        loader.state_dict()
    loader.dataset.indices[:] = fold(4)
    state = state_after(loader, 2)
    loader_of("list", 4).load_state_dict(state)
    with pytest.raises(ResumeError, match="split otherwise"):
        loader_of("list", 3).load_state_dict(state)


def test_ranks_with_different_folds_are_refused():
    def work():
        with pytest.raises(ConfigurationError, match="different data"):
            loader_of("list", 2 + Accelerator().process_index)

    ranks.run(3, work)
