"""Streams that do more than yield."""

import itertools
import random
import types

import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
import zoo
from loaders import lists, prepare, state_after
from torch.utils.data import ChainDataset, DataLoader, IterableDataset
from zoo import N, ids

from paceline import Accelerator, DataError, DataLoaderConfiguration, PacelineWarning


class Split(IterableDataset):
    def __iter__(self):
        random.seed(42)
        return (row for row in range(60) if random.random() < 0.3)


@pytest.mark.parametrize("workers", [0, 1])
def test_stream_that_seeds_itself_keeps_its_rows(workers):
    loader = prepare(DataLoader(Split(), 4, num_workers=workers, collate_fn=zoo.noisy_collate))
    assert ids(loader) == ids(loader) == list(Split())


def draws():
    return random.random(), np.random.standard_normal(), torch.rand(()).item()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


class Drawing(IterableDataset):
    def __iter__(self):
        seed(5)
        return (torch.tensor(draws(), dtype=torch.float64) for _ in range(18))


@pytest.mark.parametrize("dispatch", [False, True])
def test_stream_and_loop_each_draw_as_if_alone_on_every_rank(dispatch):
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        loader = accelerator.prepare(DataLoader(Drawing(), 2))
        seed(7)
        return [(batch.tolist(), draws()) for batch in loader]

    batches = [it.tolist() for it in DataLoader(Drawing(), 2)]
    seed(7)
    own = [draws() for _ in range(3)]
    assert ranks.run(3, work) == [list(zip(batches[rank::3], own, strict=True)) for rank in range(3)]


@pytest.mark.parametrize("bad", range(7))
def test_error_in_a_stream_names_the_sample_and_leaves_the_loops_generators(bad):
    class Breaking(IterableDataset):
        def __iter__(self):
            return (draws() and 1 / (number - bad) for number in range(7))

    loader = prepare(DataLoader(Breaking(), 3))
    before = random.getstate()
    with pytest.raises(ZeroDivisionError, match=f"stream's sample number {bad}\\."):
        list(loader)
    assert random.getstate() == before


def test_tensor_that_a_batch_holds_twice_is_one_tensor_on_every_rank():
    def twice(samples):
        return dict.fromkeys(("input_ids", "labels"), torch.stack(samples))

    def work():
        return [it["input_ids"] is it["labels"] for it in prepare(DataLoader(Drawing(), 3, collate_fn=twice))]

    assert ranks.run(3, work) == [[True, True]] * 3


def test_stream_with_a_generator_of_its_own_resumes_in_and_between_epochs():
    loader = prepare(DataLoader(zoo.OwnShuffle(), 3))
    list(loader)
    states, batches = [loader.state_dict()], iter(loader)
    want = lists(itertools.islice(batches, 2))
    states.append(loader.state_dict())
    want += lists(batches) + lists(loader)
    for state, done in zip(states, (0, 2), strict=True):
        resumed = prepare(DataLoader(zoo.OwnShuffle(), 3))
        resumed.load_state_dict(state)
        assert lists(resumed) + lists(resumed) == want[done:]


def test_stream_that_refills_one_array_gives_each_filling():
    class Refilling(IterableDataset):
        def __iter__(self):
            array = np.zeros(1)
            for array[0] in range(4):
                yield array

    assert ids(prepare(DataLoader(Refilling(), None))) == [0, 1, 2, 3]


def test_state_that_lags_behind_is_noticed_in_plain_objects():
    class Lagging(zoo.Seekable):
        def __iter__(self):
            while self.position < N:
                yield types.SimpleNamespace(value=self.position)
                self.position += 1

    loader, resumed = (prepare(DataLoader(Lagging(), 3, collate_fn=list)) for _ in range(2))
    resumed.load_state_dict(state_after(loader, 2))
    assert [sample.value for batch in resumed for sample in batch] == list(range(6, N))


class Wrapper(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return (row["i"] for row in self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def test_wrapper_of_a_shuffled_stream_resumes_after_a_peek():
    loader, resumed = (prepare(DataLoader(Wrapper(zoo.hf_stream(3).shuffle(1, buffer_size=5)), 3)) for _ in range(2))
    next(iter(loader))
    batches = iter(loader)
    seen = ids(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(seen + ids(resumed)) == list(range(N))


@pytest.mark.parametrize("make", [zoo.RestartingStream, lambda: Wrapper(zoo.hf_stream(3))])
def test_evaluation_that_stops_early_sees_the_same_samples_each_time(make):
    accelerator = Accelerator()
    _, loader = accelerator.prepare(torch.optim.SGD([torch.nn.Parameter(torch.ones(()))]), DataLoader(make(), 2))
    assert [ids(itertools.islice(loader, 2)) for _ in range(3)] == [[0, 1, 2, 3]] * 3


def test_split_streams_are_recognised_inside_others_or_warned_of():
    class ByRank(IterableDataset):
        def __iter__(self):
            return iter(range(dist.get_rank(), N, 2))

    def work():
        accelerator = Accelerator()
        with pytest.warns(PacelineWarning, match="knows its rank.*presharded=True"):
            accelerator.prepare(DataLoader(ByRank()))
        chain = ChainDataset([Wrapper(zoo.hf_by_node(accelerator.process_index, 2))])
        return sorted(ids(map(accelerator.gather_for_metrics, accelerator.prepare(DataLoader(chain, 2)))))

    assert ranks.run(2, work) == [list(range(N))] * 2


@pytest.mark.parametrize("use", ["gather", "train"])
def test_rank_that_went_through_a_loader_alone_is_caught(use):
    def work():
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
        if accelerator.is_main_process:
            list(loader)
        try:
            for batch in loader:
                accelerator.gather_for_metrics(batch) if use == "gather" else accelerator.backward(
                    torch.ones((), requires_grad=True)
                )
        except DataError as error:
            return str(error)

    assert any("epoch 0, batch 0 and epoch 1, batch 0" in (said or "") for said in ranks.run(2, work))


def test_taking_the_first_batch_again_and_again_warns():
    loader = prepare(DataLoader(range(12), 2, shuffle=True))
    with pytest.warns(PacelineWarning, match="same batch each time"):
        [next(iter(loader)) for _ in range(4)]


def test_leaving_a_stream_that_goes_on_across_passes_warns():
    class Continuing(IterableDataset):
        def __init__(self):
            self.source = itertools.count()

        def __iter__(self):
            return self.source

    loader = prepare(DataLoader(Continuing(), 2))
    assert ids(itertools.islice(loader, 2)) == [0, 1, 2, 3]
    with pytest.warns(PacelineWarning, match="samples are skipped"):
        next(iter(loader))
