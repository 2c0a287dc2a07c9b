"""Batches that come through reused shared memory are torch's, and stay valid."""

import collections
import gc
import multiprocessing
import os
import resource
import threading

import numpy as np
import pytest
import ranks
import torch
from batches import DTYPES, SHAPES, Filled, assert_same, described, values
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, default_collate

from paceline import Accelerator
from paceline.data.workers import shared_memory

Pair = collections.namedtuple("Pair", "left right")
LEAVES = st.one_of(
    st.builds(lambda shape, dtype: lambda: values(shape, dtype), SHAPES, DTYPES),
    st.sampled_from(
        [
            lambda: 3,
            lambda: 0.5,
            lambda: "text",
            lambda: np.ones((2, 2)),
            lambda: torch.rand(3, 2).t(),
            lambda: torch.rand(2, 4, 3).permute(2, 0, 1),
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


def test_shared_memory_is_bounded_unnamed_and_given_back(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    gc.collect()  # Loaders of earlier tests may be garbage that still has its memory.
    before, seen = set(os.listdir("/dev/shm")), []
    for _ in Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2)):
        seen.append(shared_bytes())
    del _
    assert 0 < max(seen) < 8 * 330_000
    assert shared_bytes() == 0
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "paceline" in name]


def test_batch_larger_than_a_slot_arrives(monkeypatch):
    monkeypatch.setattr(shared_memory, "SLOT_BYTES", 4096)
    assert_same(DataLoader(Subset(Filled(), range(5)), 2, num_workers=1))


def test_pinning_thread_takes_batches_from_the_shared_memory(monkeypatch):
    """torch's own thread runs, with a copy in the place of pinning, which needs a device."""
    gc.collect()
    threads = set()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cpu"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda it, *_: threads.add(threading.current_thread()) or it.clone()
    )
    batches, seen = [], []
    for batch in Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2, pin_memory=True)):
        batches.append(batch)
        seen.append(shared_bytes())
    assert described(batches) == described(DataLoader(Filled(), 2))
    assert 0 < max(seen) < 8 * 330_000
    assert len(threads) == 1 and threading.current_thread() not in threads
    small = [torch.full((2,), number) for number in range(30)]  # These travel together.
    assert described(Accelerator().prepare(DataLoader(small, num_workers=1, pin_memory=True))) == described(
        DataLoader(small)
    )


def test_torchs_own_transport_serves_under_a_limit_on_file_size():
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 28, resource.RLIM_INFINITY))
        assert_same(DataLoader(Subset(Filled(), range(9)), 2, num_workers=2))

    ranks.run(1, work)


def test_batch_stays_valid_in_a_forked_process():
    context = multiprocessing.get_context("fork")
    done, children = context.Event(), []
    for number, (rows, ids) in enumerate(Accelerator().prepare(DataLoader(Filled(), 2, num_workers=2))):
        if number < 6:
            children.append(
                context.Process(
                    target=lambda a, b: os._exit(done.wait() and a.ne(b[:, None]).any().item()), args=(rows, ids)
                )
            )
            children[-1].start()
    done.set()
    assert [child.join() or child.exitcode for child in children] == [0] * 6
