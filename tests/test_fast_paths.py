"""The fast paths give what torch's own loader gives."""

import collections
import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from paceline import Accelerator
from paceline.data import transport

Pair = collections.namedtuple("Pair", "left right")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64])
SHAPES = st.lists(st.integers(0, 3), max_size=4)


def described(loader):
    def leaf(it):
        if not isinstance(it, torch.Tensor):
            return it
        return type(it), it.dtype, it.shape, it.is_contiguous(), it.requires_grad, it.to_dense().tolist()

    return [(structure, list(map(leaf, leaves))) for leaves, structure in map(tree_flatten, loader)]


def assert_same(loader):
    assert described(Accelerator().prepare(loader)) == described(loader)


def values(shape, dtype):
    return (torch.rand(shape) * 3).to(dtype)


@given(
    st.lists(st.tuples(SHAPES, DTYPES), min_size=1, max_size=3), st.lists(st.integers(-7, 6), min_size=1), st.booleans()
)
def test_tensor_dataset_gives_torchs_batches(columns, indices, inside_subset):
    dataset = TensorDataset(*(values([7, *shape], dtype) for shape, dtype in columns))
    assert_same(DataLoader(Subset(dataset, indices), 3) if inside_subset else DataLoader(dataset, 3, sampler=indices))
    assert_same(DataLoader(dataset, 3))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] * 2


def test_shortcut_steps_aside():
    rows = torch.rand(6, 2, 3, 4, 5)
    assert_same(DataLoader(Doubled(rows), 4))
    assert_same(DataLoader(TensorDataset(rows), 4, collate_fn=len))
    assert_same(DataLoader(TensorDataset(rows.contiguous(memory_format=torch.channels_last_3d)), 4))
    assert_same(DataLoader(TensorDataset(rows.clone().requires_grad_()), 4))
    assert_same(DataLoader(TensorDataset(rows), 2, sampler=[np.int64(1), torch.tensor(2), [0, 1], [2, 3]]))
    with pytest.raises(IndexError, match="reading sample 6"):
        list(Accelerator().prepare(DataLoader(TensorDataset(rows), 2, sampler=[1, 6])))


LEAVES = st.one_of(
    st.builds(lambda shape, dtype: lambda: values(shape, dtype), SHAPES, DTYPES),
    st.sampled_from(
        [
            lambda: 3,
            lambda: 0.5,
            lambda: "text",
            lambda: np.ones((2, 2)),
            lambda: torch.rand(3, 2).t(),
            lambda: torch.rand(9000),
        ]
    ),
)
SAMPLES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(lambda a, b: lambda: {"a": a(), "b": b()}, inner, inner),
        st.builds(lambda a, b: lambda: Pair(a(), b()), inner, inner),
        st.builds(lambda a: lambda: (a(), [a()]), inner),
    ),
    max_leaves=5,
)


@settings(max_examples=30)
@given(SAMPLES, st.sampled_from([None, list, lambda samples: [default_collate(samples), torch.eye(2).to_sparse()]]))
def test_workers_give_torchs_batches(sample, collate):
    dataset = [sample() for _ in range(5)]
    prepared = Accelerator().prepare(DataLoader(dataset, 2, collate_fn=collate, num_workers=1))
    assert described(prepared) == described(DataLoader(dataset, 2, collate_fn=collate))


class Filled:
    def __len__(self):
        return 120

    def __getitem__(self, index):
        return torch.full((20_000,), index), index


def shared_bytes():
    files = [entry.path for entry in os.scandir("/proc/self/fd") if "memfd:paceline" in os.path.realpath(entry.path)]
    return max((os.stat(path).st_blocks * 512 for path in files), default=0)


@pytest.mark.parametrize(
    "keep", [lambda batch: batch[0], lambda batch: batch[0][1:, :5], lambda batch: batch[0].numpy()]
)
def test_batch_stays_valid_and_writable_while_anything_refers_to_it(keep):
    loader = Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2, persistent_workers=True))
    kept = list(map(keep, loader))
    for part in kept:
        part += 1000
    for number, _ in enumerate(loader):
        if number == 9:
            break
    assert all(batch[0].eq(batch[1][:, None]).all() for batch in loader)
    del loader
    assert [set(part[-1].tolist()) for part in kept] == [{1001 + 2 * number} for number in range(60)]


def test_shared_memory_is_bounded_unnamed_and_given_back():
    before, seen = set(os.listdir("/dev/shm")), []
    for _ in Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2)):
        seen.append(shared_bytes())
    del _
    assert 0 < max(seen) < 8 * 330_000
    assert shared_bytes() == 0
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "paceline" in name]


def test_batch_larger_than_a_slot_arrives(monkeypatch):
    monkeypatch.setattr(transport, "SLOT_BYTES", 4096)
    assert_same(DataLoader(Subset(Filled(), range(5)), 2, num_workers=1))
