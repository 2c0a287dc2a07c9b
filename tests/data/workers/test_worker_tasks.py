"""What workers are asked, and when: small batches travel together."""

import contextlib
import gc
import itertools
import re

import pytest
import torch
from batches import described, table
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.data.workers import shared_memory


@pytest.mark.parametrize("persistent", [False, True])
def test_small_batches_that_travel_together_keep_their_order_position_and_errors(persistent):
    rows = [{"x": torch.full((3,), number)} for number in range(99)] + [{"x": torch.ones(2)}]
    loader = Accelerator().prepare(DataLoader(rows, 2, num_workers=2, persistent_workers=persistent))
    for stop in (17, 49, None):
        got = []
        with pytest.raises(RuntimeError, match="equal size") if stop is None else contextlib.nullcontext():
            for batch in itertools.islice(loader, stop):
                got.append(batch)
                assert loader.state_dict()["position"]["samples"] == 2 * len(got)
        assert described(got) == described(DataLoader(rows[: 2 * (stop or 49)], 2))


@pytest.mark.parametrize(
    ("rows", "options", "bundles"),
    [
        ([1] * 40, {}, True),
        ([1] * 40, {"timeout": 60}, False),
        ([1] * 40, {"worker_init_fn": abs}, False),
        ([(1, bytes(1 << 20))] * 40, {}, False),
        ([torch.ones(1)] + [torch.ones(1 << 18)] * 39, {}, "at first"),
    ],
    ids=["small", "timeout", "workers that may differ", "large bytes", "small at first"],
)
def test_only_small_batches_that_any_worker_may_read_travel_together(monkeypatch, rows, options, bundles):
    sent, orders = [], shared_memory.Receiver.orders
    monkeypatch.setattr(
        shared_memory.Receiver, "orders", lambda *given: (sent.append(it[1]) or it for it in orders(*given))
    )
    assert len(list(Accelerator().prepare(DataLoader(rows, num_workers=1, **options)))) == 40
    count = sum(type(it) is list for it in sent)
    assert count == 1 if bundles == "at first" else (count > 3 if bundles else count == 0)


def test_error_among_batches_that_travel_together_shows_the_datasets_line():
    with pytest.raises(ZeroDivisionError) as caught:
        list(Accelerator().prepare(DataLoader(table("1 // (9 - index)"), num_workers=1)))
    assert re.search(r'(?s)sample 9.*"<string>", line 1, in <lambda>', " ".join(caught.value.__notes__))


def test_workers_collect_their_own_garbage():
    loader = Accelerator().prepare(DataLoader([0], collate_fn=lambda _: gc.isenabled(), num_workers=1))
    assert list(loader) == [True] and gc.isenabled()


def test_sampler_that_follows_the_loop_is_read_about_as_far_ahead_as_torch_reads_it():
    class Following:
        taken = 0

        def __iter__(self):
            return (self.taken for _ in range(60))

    sampler, lags = Following(), []
    for index in Accelerator().prepare(DataLoader(torch.arange(60), sampler=sampler, num_workers=1)):
        lags.append(sampler.taken - index.item())
        sampler.taken += 1
    assert max(lags) <= 3  # torch's two batches, and the one that tells whether the epoch ends.
