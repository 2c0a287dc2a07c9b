"""Every kind of loader, stopped anywhere, against the uninterrupted run."""

import itertools
import warnings

import pytest
import ranks
import torch
import zoo
from zoo import N, as_list, ids

from paceline import Accelerator, DataLoaderConfiguration, ResumeError, set_seed
from paceline.data import device_transfer

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
_seeds = itertools.count(100)


def build(kind, dispatch, options):
    set_seed(next(_seeds), device_specific=True)
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    return accelerator, zoo.prepare(accelerator, kind, **options)


def record(accelerator, loader, passes):
    """The batches and gathered rows of each pass, and the state at every point with what was still to come."""
    batches, gathered, states = [], [], []
    for _ in range(passes):
        states.append((len(batches), sum(map(len, batches)), loader.state_dict()))
        batches.append([])
        gathered.append([])
        for batch in loader:
            batches[-1].append(as_list(batch))
            gathered[-1] += accelerator.gather_for_metrics(torch.tensor(as_list(batch), dtype=torch.float64)).tolist()
            states.append((len(batches) - 1, sum(map(len, batches)), loader.state_dict()))
    return batches, gathered, states


def batches_of(loader, passes):
    return [as_list(batch) for _ in range(passes) for batch in loader]


def check_resumes(kind, dispatch, options):
    accelerator, loader = build(kind, dispatch, options)
    batches, gathered, states = record(accelerator, loader, 3)
    if kind in zoo.WHOLE:
        assert [sorted(ids([rows])) for rows in gathered] == [list(range(N))] * 3, gathered
    flat = [batch for epoch in batches for batch in epoch]
    stops = [state for state in states if state[0] < 2]
    if options:  # Starting workers is slow, so the rank counts divide these stops among them.
        steps = len(batches[0])
        chosen = {1: (steps + 1, steps + 3), 2: (1, steps), 3: (steps + 2,)}[accelerator.num_processes]
        stops = [stops[at] for at in chosen]
    elif dispatch:
        stops = stops[1::2]
    for number, (epoch, done, state) in enumerate(stops):
        _, resumed = build(kind, dispatch, options)
        resumed.load_state_dict(state)
        assert batches_of(resumed, 3 - epoch) == flat[done:], (epoch, done)
        if number == 1 and (not options or accelerator.num_processes == 1):  # A second resume in a row.
            resumed = build(kind, dispatch, options)
            resumed[1].load_state_dict(state)
            passes, more, state = record(*resumed, 2)[2][1]
            _, again = build(kind, dispatch, options)
            again.load_state_dict(state)
            assert batches_of(again, 3 - epoch - passes) == flat[done + more :], (epoch, done, "twice")
    return len(flat)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("kind", zoo.KINDS)
def test_resumed_loader_gives_the_remaining_batches(kind, size):
    def work():
        settings = [(False, {}), (True, {}), (None, PERSISTENT if size == 2 else {"num_workers": 2})]
        if size == 1:
            settings[1:] = [(None, PERSISTENT)]
        if size == 2 and kind in zoo.STREAMS:
            settings.append((False, {"num_workers": 2}))
        return [check_resumes(kind, *setting) for setting in settings]

    steps = ranks.run(size, work)
    assert min(steps[0]) >= 6
    assert all(counts == steps[0] for counts in steps), "the ranks must end together"


@pytest.mark.parametrize("kind", ["shuffled", "stateful stream", "presharded stream", "datasets by node"])
def test_copying_ahead_changes_no_batch_metric_or_resume(kind):
    """On torch's stand-ins for streams. Ranks that talk in a pass may differ in their workers."""

    def work():
        def passes(dispatch, workers, even):
            config = DataLoaderConfiguration(dispatch_batches=dispatch, even_batches=even, data_seed=1)
            accelerator = Accelerator(dataloader_config=config)
            loaders = [zoo.prepare(accelerator, kind, num_workers=workers) for _ in range(2)]
            left = [list(map(as_list, it)) for it in itertools.islice(zip(*loaders, strict=True), 2)]
            return left, record(accelerator, loaders[0], 1)[:2]

        warnings.filterwarnings("ignore", "With even_batches=False|'pin_memory' argument")
        cases = [(None, 1, True), (kind == "shuffled", 1, False), (None, int(not torch.distributed.get_rank()), True)]
        want = [passes(*case) for case in cases]
        device_transfer.overlaps, device_transfer._pinned_copy, device_transfer.WORTH_OVERLAPPING = (
            lambda _: True,
            torch.clone,
            1,
        )
        assert [passes(*case) for case in cases] == want
        check_resumes(kind, None, {"num_workers": 1})

    ranks.run(3, lambda: Accelerator() and work())


def save_after(kind, steps, options, dispatch=None):
    accelerator, loader = build(kind, dispatch, options)
    batches, gathered, states = record(accelerator, loader, 2)
    after = sum(len(batch) for batch in batches[0][:steps])
    return (
        states[steps][2],
        gathered,
        sum(accelerator.gather_object([after]) if accelerator.use_distributed else [after]),
    )


def go_on(kind, state, options, dispatch=None):
    accelerator, loader = build(kind, dispatch, options)
    loader.load_state_dict(state)
    return record(accelerator, loader, 2)[1]


SPLIT = ["presharded map", "presharded stream", "datasets by node"]
RESIZABLE = [kind for kind in zoo.WHOLE if kind not in [*SPLIT, "stateful dataset"]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=["no workers", "workers"])
def test_another_number_of_processes_gets_the_remaining_samples_in_order(options):
    saved = ranks.run(2, lambda: {kind: save_after(kind, 2, options) for kind in RESIZABLE})[0]
    for size in (1, 3):
        resumed = ranks.run(size, lambda: {kind: go_on(kind, saved[kind][0], options) for kind in RESIZABLE})[0]
        for kind in RESIZABLE:
            _, (first, second), done = saved[kind]
            assert resumed[kind] == [first[done:], second], (kind, size)


@pytest.mark.parametrize("kind", [*SPLIT, "stateful dataset"])
def test_data_that_is_tied_to_its_ranks_refuses_another_number(kind):
    state = ranks.run(2, save_after, kind, 1, {})[0][0]

    def work():
        with pytest.raises(ResumeError, match=r"process 0 of 2.* of 3.*restart_epoch=True"):
            go_on(kind, state, {})

    ranks.run(3, work)


@pytest.mark.parametrize("kind", [kind for kind in zoo.MAP_STYLE if kind != "stateful dataset"])
def test_map_style_batches_do_not_depend_on_the_workers(kind):
    state, (first, second), done = save_after(kind, 2, {})
    assert go_on(kind, state, {"num_workers": 3}) == [first[done:], second]


@pytest.mark.parametrize("kind", ["stream", "stateful stream", "datasets 7 shards", "stateful dataset"])
@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (3, 2)])
def test_workers_with_state_finish_the_epoch_on_the_saved_count(kind, before, after):
    state, (first, _), done = save_after(kind, 2, {"num_workers": before})
    with pytest.warns(UserWarning, match=f"saved with num_workers={before}"):
        rest, following = go_on(kind, state, {"num_workers": after})
    assert rest == first[done:]
    assert sorted(ids([following])) == list(range(N))


def test_uneven_batches_lose_and_repeat_nothing():
    def work():
        warnings.filterwarnings("ignore", "With even_batches=False")
        result = {}
        for kind, dispatch in itertools.product(zoo.WHOLE, (False, True)):
            config = DataLoaderConfiguration(even_batches=False, dispatch_batches=dispatch)
            accelerator = Accelerator(dataloader_config=config)
            batches, gathered, _ = record(accelerator, zoo.prepare(accelerator, kind), 2)
            result[kind, dispatch] = ids(batches[1]), ids([gathered[1]])
        return result

    results = ranks.run(3, work)
    for key in results[0]:
        assert sorted(results[0][key][1]) == list(range(N)), key
        if key[0] != "distributed":  # That sampler fills up by itself.
            assert sorted(value for result in results for value in result[key][0]) == list(range(N)), key


def test_split_batches_gather_to_the_order_of_one_process():
    kinds = [kind for kind in RESIZABLE if kind not in ("unbatched", "distributed", "numpy sampler", "torchdata")]

    def work():
        result = {}
        for kind, dispatch in itertools.product(kinds, (False, True)):
            config = DataLoaderConfiguration(split_batches=True, dispatch_batches=dispatch, data_seed=1)
            accelerator = Accelerator(dataloader_config=config)
            batches, gathered, _ = record(accelerator, zoo.prepare(accelerator, kind), 1)
            result[kind, dispatch] = len(batches[0]), ids(gathered)
        return result

    assert ranks.run(3, work) == ranks.run(1, work) * 3
