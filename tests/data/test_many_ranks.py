"""A rank's work in a step does not grow with the job. It is counted in calls and bytes, on simulated ranks."""

import cProfile
import logging
import pstats
import tracemalloc
from itertools import islice

import many_ranks
import pytest
from hypothesis import given, strategies as st
from test_partition import steps

from paceline.data.dispatch_pace import DispatchPace
from paceline.data.map_style.order import SeekableOrder
from paceline.data.map_style.permutation import Permutation
from paceline.loop.batch_info import RowCounts


def work_of(ranks, micro_batches):
    """The calls and the peak memory of 64 steps, after the first."""
    planned = many_ranks.planned(ranks, micro_batches)
    next(planned)
    tracemalloc.start()
    with cProfile.Profile() as profile:
        for deal, info, _ in islice(planned, 64):
            assert deal[ranks - 1].real and info.places[ranks - 1] and not (info.uneven or info.padded)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return pstats.Stats(profile).total_calls, peak


@pytest.mark.parametrize("micro_batches", [None, 2])
def test_planning_takes_no_more_on_8192_ranks_than_on_64(micro_batches):
    for few, many in zip(work_of(64, micro_batches), work_of(8192, micro_batches), strict=True):
        assert many < 1.2 * few


def test_dispatched_message_and_the_other_exchanges_keep_their_size():
    assert many_ranks.dispatch(8192)[0] < many_ranks.dispatch(8)[0] + 16
    assert many_ranks.fsdp_bytes(8192) == many_ranks.fsdp_bytes(8)
    assert many_ranks.side_group(8192).startswith("1 / ")


@given(st.integers(1, 60_000), st.integers(1, 9), st.integers(1, 900), st.integers(0, 899), st.integers(0, 9_000))
def test_sparse_reading_gives_the_whole_permutations_numbers(length, size, ranks, rank, start):
    whole = Permutation(length, 7)[:]
    order = SeekableOrder(Permutation(length, 7), start, is_read_sparsely=True)
    own = slice(rank % ranks * size, (rank % ranks + 1) * size)
    for _ in range(70):
        expected = whole[order.samples : order.samples + ranks * size]
        taken = order.take(ranks * size)
        assert (len(taken), list(taken[own])) == (len(expected), list(expected[own]))
    assert list(order.head(size)) == list(whole[:size])


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 12), st.booleans(), st.none() | st.integers(1, 12))
def test_counts_and_places_of_a_step_are_those_of_its_batches(length, size, ranks, even, window):
    for deal, info, _ in steps(length, size, ranks, even_batches=even, window=window)[0]:
        is_real = [True] * ranks if window is None else [number is not None for number in info.window.micro_batches]
        pairs = zip(deal, is_real, strict=True)
        assert list(info.row_counts) == [
            slot and RowCounts(len(slot.indices), slot.real * real) for slot, real in pairs
        ]
        assert list(info.places) == [slot.positions[0] if slot else 0 for slot in deal]


@pytest.mark.parametrize(("reading", "training", "speaks"), [(0.3, 0.2, True), (0.3, 2, False), (0.001, 0, False)])
def test_dispatch_that_cannot_keep_up_says_so_once(caplog, reading, training, speaks):
    now = [0.0]
    pace = DispatchPace(1024, clock=lambda: now[0])
    with caplog.at_level(logging.WARNING, "paceline"):
        for step in range(100):
            pace.begin_step()
            now[0] += reading if step else 60  # A shuffle buffer fills.
            pace.end_step()
            now[0] += training
    assert len(caplog.records) == speaks
    assert not speaks or ("1,024 processes" in caplog.text and "presharded=True" in caplog.text)
