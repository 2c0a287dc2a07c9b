"""The plan's arithmetic and the keyed shuffle."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
from accelerate.data_loader import prepare_data_loader
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader, DistributedSampler

from paceline import Accelerator, DataLoaderConfiguration
from paceline.core import rng
from paceline.data import partition, spec
from paceline.data.loader_options import LoaderOptions
from paceline.data.map_style import index_steps, order
from paceline.data.map_style.permutation import Permutation
from paceline.data.state import Order, Position

Job = collections.namedtuple("Job", "rank size")
lengths, sizes, counts = st.integers(0, 200), st.integers(1, 9), st.integers(1, 12)


def steps(length, batch_size, ranks, start=Position(), drop_last=False, window=None, **config):  # noqa: B008
    loader = DataLoader(range(length), batch_size, drop_last=drop_last)
    options = LoaderOptions(
        DataLoaderConfiguration(**config),
        global_batch_size=window and window * batch_size,
        is_training_loader=bool(window),
    )
    specs = [spec.describe(loader, options, Job(rank, ranks), {}) for rank in range(ranks)]
    indices = order.SeekableOrder(range(length), start.samples)
    planned = index_steps.after(specs[0].plan, Order.SEQUENTIAL, indices, start, 0)
    return list(planned), [one.source.count_steps() for one in specs]


def real(planned):
    batches = [pair for deal, info, _ in planned for pair in zip(deal, info.row_counts, strict=True)]
    return [index for slot, counts in batches if slot for index in slot.indices[: counts.real]]


@given(lengths, sizes, counts, st.booleans())
def test_every_sample_is_real_once_and_len_is_right(length, size, ranks, even):
    planned, announced = steps(length, size, ranks, even_batches=even)
    assert real(planned) == list(range(length))
    assert announced == [sum(deal[rank] is not None for deal, _, _ in planned) for rank in range(ranks)]
    assert [position.finished for *_, position in planned] == [at == len(planned) - 1 for at in range(len(planned))]


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans(), st.booleans())
def test_ranks_get_the_batches_that_accelerate_gives(length, size, ranks, even, split, drop_last):
    size *= ranks if split else 1
    planned, _ = steps(length, size, ranks, drop_last=drop_last, even_batches=even, split_batches=split)
    for rank in range(ranks):
        loader = DataLoader(range(length), size, drop_last=drop_last)
        peer = prepare_data_loader(
            loader, num_processes=ranks, process_index=rank, split_batches=split, even_batches=even
        )
        assert [list(deal[rank].indices) for deal, _, _ in planned if deal[rank]] == [
            list(it) for it in peer.batch_sampler
        ]


@given(st.integers(1, 200), st.lists(st.tuples(sizes, counts, st.integers(1, 4)), min_size=1, max_size=5))
def test_any_chain_of_resizes_gives_the_samples_in_order(length, legs):
    seen, position = [], Position()
    for size, ranks, stop in legs:
        planned = steps(length, size, ranks, position)[0][:stop]
        seen, position = seen + real(planned), planned[-1][2] if planned else position
    assert seen + real(steps(length, 4, 2, position)[0]) == list(range(length))


@given(st.integers(1, 60), st.integers(1, 6))
def test_strided_deal_is_distributed_samplers(length, ranks):
    deal = partition.deal_strided(list(range(length)), 0, ranks, list(range(length)))
    assert [list(slot.indices) for slot in deal] == [
        list(DistributedSampler(range(length), ranks, at, False)) for at in range(ranks)
    ]
    assert sum(slot.real for slot in deal) == length


@given(lengths, sizes, counts, st.integers(1, 12), st.integers(0, 30))
def test_an_update_covers_the_same_samples_on_any_number_of_ranks(length, size, ranks, window, stop):
    planned, announced = steps(length, size, ranks, window=window)
    updates, current = [], []
    for step in planned:
        current += real([step])
        if step[1].window.closes:
            updates, current = [*updates, sorted(current)], []
    total = window * size
    assert updates == [list(range(at, min(at + total, length))) for at in range(0, length, total)]
    assert announced == [len(planned)] * ranks
    if stop < len(planned):
        assert real(steps(length, size, ranks, planned[stop][2], window=window)[0]) == real(planned[stop + 1 :])


@given(st.integers(1, 300), st.integers(1, 130), st.booleans())
def test_window_gives_each_micro_batch_to_one_rank(size, ranks, late):
    windows = partition.lay_out_window(size, ranks, late)
    by_rank = [[it for it in own if it is not None] for own in zip(*(it.micro_batches for it in windows), strict=True)]
    assert len(windows) == -(-size // ranks)
    joined = list(itertools.chain(*by_rank))
    assert (sorted(joined) if late else joined) == list(range(size))
    assert not late or list(windows[0].micro_batches[:size]) == list(range(min(size, ranks)))


@given(st.integers(0, 40_000), st.integers(0, 2**63 - 1), st.integers(0, 40_000), st.integers(0, 5_000))
def test_shuffle_is_a_permutation_that_can_be_entered_anywhere(length, key, start, count):
    whole = Permutation(length, key)[:]
    assert sorted(whole) == list(range(length))
    assert Permutation(length, key)[start : start + count] == whole[start : start + count]


def test_shuffle_read_in_pieces_is_the_whole():
    order = Permutation(100_000, 7)
    assert [index for at in range(0, 100_300, 300) for index in order[at : at + 300]] == list(
        Permutation(100_000, 7)[:]
    )


def assert_uniform(observed):
    """Chi-square, within five standard deviations of its mean on either side."""
    observed = np.ravel(observed)
    statistic, freedom = ((observed - observed.mean()) ** 2 / observed.mean()).sum(), observed.size - 1
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


def test_all_orders_of_a_small_dataset_are_equally_likely():
    seen = collections.Counter(tuple(Permutation(5, rng.derive(key))[:]) for key in range(24_000))
    assert len(seen) == 120
    assert_uniform(list(seen.values()))


@pytest.mark.parametrize("length", [4097, 12_345, 10**9])
def test_shuffle_of_a_large_dataset_is_uniform_in_place_and_in_neighbours(length):
    heads = np.array([Permutation(length, rng.derive(key))[:200] for key in range(400)]) * 16 // length
    assert_uniform(np.bincount((heads + 16 * np.arange(200)).ravel()))
    assert_uniform(np.bincount((heads[:, ::2] * 16 + heads[:, 1::2]).ravel()))


def test_shuffle_and_keys_never_change():
    """Stored positions refer to them."""
    assert rng.derive(1, 2, "order") == 4536111585210990168
    assert list(Permutation(10, 7)[:]) == [7, 8, 3, 2, 5, 9, 1, 6, 4, 0]
    assert list(Permutation(10**9, 7)[5000:5003]) == [789072825, 234264676, 16088273]


def test_seeking_in_a_billion_samples_reads_none_and_needs_no_table():
    class Huge:
        reads = 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return index

    accelerator, first, second = Accelerator(), Huge(), Huge()
    loader = accelerator.prepare(DataLoader(first, 4, shuffle=True))
    tracemalloc.start()
    batches = iter(accelerator.skip_first_batches(loader, 225_000_000))
    next(batches)
    resumed = accelerator.prepare(DataLoader(second, 4, shuffle=True))
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed)).tolist() == next(batches).tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.reads, second.reads) == (8, 4)
    assert peak < 5 << 20
