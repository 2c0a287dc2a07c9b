"""Prepared loaders: what they show, the orders they keep, and what they refuse."""

import dataclasses
import itertools
import os
import pickle
import random
import signal
import time
import warnings
from collections import namedtuple
from datetime import timedelta

import pytest
import ranks
import torch
import zoo
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, get_worker_info, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from zoo import N, ids

from paceline import (
    Accelerator,
    ConfigurationError,
    DataError,
    DataLoaderConfiguration,
    InitProcessGroupKwargs,
    PacelineWarning,
    ResumeError,
    send_to_device,
    set_seed,
    skip_first_batches,
)


def prepare(loader, **config):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**config)).prepare(loader)


def lists(loader):
    return [zoo.as_list(batch) for batch in loader]


def state_after(loader, batches):
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return loader.state_dict()


def test_prepared_loader_is_a_loader_that_shows_the_users_parts():
    original = zoo.Tagged("mine", collate_fn=zoo.noisy_collate)
    loader = prepare(original)
    assert isinstance(loader, DataLoader)
    for name in ("dataset", "sampler", "batch_sampler", "collate_fn", "batch_size", "tag"):
        assert getattr(loader, name) is getattr(original, name)
    assert (len(loader), loader.total_batch_size, loader.total_dataset_length) == (8, 3, N)


def test_stateful_loader_is_torchdatas_class_and_pickles():
    loader = prepare(DataLoader(range(6), 2), use_stateful_dataloader=True)
    clone = pickle.loads(pickle.dumps(loader))
    assert isinstance(clone, StatefulDataLoader)
    assert not isinstance(prepare(DataLoader(range(6))), StatefulDataLoader)
    assert lists(clone) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("kind", ["generator", "replacement"])
def test_order_with_a_users_generator_is_plain_torchs(kind, options):
    plain, loader = zoo.KINDS[kind](0, 1, **options), prepare(zoo.KINDS[kind](0, 1, **options))
    assert [ids(loader) for _ in range(3)] == [ids(plain) for _ in range(3)]


@pytest.mark.parametrize("data_seed", [None, 0, 7])
def test_seedable_order_is_accelerates_rule(data_seed):
    set_seed(3)
    loader = prepare(DataLoader(range(9), 2, shuffle=True), use_seedable_sampler=True, data_seed=data_seed)
    seed = 3 if data_seed is None else data_seed
    want = [torch.randperm(9, generator=torch.Generator().manual_seed(seed + epoch)).tolist() for epoch in range(3)]
    assert [ids(loader) for _ in range(3)] == want


def test_seeds_epochs_and_loaders_each_give_another_order():
    orders = []
    for data_seed in (0, 1):
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=data_seed))
        loaders = accelerator.prepare(*(DataLoader(range(30), 5, shuffle=True) for _ in range(2)))
        orders += [tuple(ids(loader)) for loader in loaders for _ in range(2)]
    assert len(set(orders)) == 8
    assert tuple(ids(prepare(DataLoader(range(30), 5, shuffle=True), data_seed=0))) == orders[0]


def test_zipped_loaders_that_share_a_generator_are_shuffled_differently():
    generator = zoo.seeded()
    pair = Accelerator().prepare(*(DataLoader(range(30), 5, shuffle=True, generator=generator) for _ in range(2)))
    orders = [tuple(ids(part)) for _ in range(3) for part in zip(*zip(*pair, strict=False), strict=True)]
    assert len(set(orders)) == 6


@pytest.mark.parametrize("kind", ["shuffled", "unsized sampler", "stream"])
def test_iterating_leaves_the_global_generators_alone(kind):
    loader = zoo.prepare(Accelerator(), kind)
    set_seed(0)
    want = zoo.noise()
    set_seed(0)
    list(loader)
    assert zoo.noise() == want


def test_samples_draw_anew_in_each_place_and_epoch():
    loader = prepare(DataLoader(zoo.Augmented(), 3, num_workers=2))
    assert len({value % 1 for _ in range(2) for batch in lists(loader) for value in batch}) == 2 * N


def test_without_seed_samples_the_dataset_draws_as_in_plain_torch():
    loader = prepare(DataLoader(zoo.Augmented(), 3), seed_samples=False)
    set_seed(0)
    want = [index + zoo.noise() for index in range(N)]
    set_seed(0)
    assert list(itertools.chain(*lists(loader))) == want


@pytest.mark.parametrize("kind", ["shuffled", "generator", "stateful sampler", "stateful dataset", "stateful stream"])
def test_peek_does_not_count_and_break_does(kind):
    def build():
        set_seed(0)
        return zoo.prepare(Accelerator(), kind)

    plain, peeked, broken = build(), build(), build()
    want = [lists(plain) for _ in range(2)]
    assert zoo.as_list(next(iter(peeked))) == want[0][0]
    assert [lists(peeked) for _ in range(2)] == want
    list(itertools.islice(broken, 2))
    assert broken.state_dict()["position"]["samples"] == 6
    following = lists(broken)
    if kind in ("stateful sampler", "stateful stream"):  # These go on from their own position, as in plain torch.
        assert ids(following) == ids(want[0][2:])
    else:
        assert len(following) == 8
        assert following != want[0]


def test_set_epoch_on_the_loader_or_its_sampler_chooses_the_epoch():
    sampler = zoo.ByEpoch()
    loader = prepare(DataLoader(range(N), 3, sampler=sampler))
    loader.set_epoch(4)
    seen = [ids(loader), ids(loader)]
    sampler.set_epoch(9)
    seen += [ids(loader), ids(loader)]
    assert seen == [list(zoo.np.random.default_rng(epoch).permutation(N)) for epoch in (4, 5, 9, 10)]
    state = state_after(loader, 2)
    loader.load_state_dict(state)
    loader.set_epoch(11)
    assert len(list(loader)) == 6


def test_distributed_sampler_gives_its_own_batches_and_len():
    def work():
        results = []
        for drop, drop_last, length in itertools.product((False, True), (False, True), (2, 11, 17)):
            sampler = DistributedSampler(range(length), 3, int(os.environ["RANK"]), drop_last=drop)
            plain = DataLoader(range(length), 2, sampler=sampler, drop_last=drop_last)
            loader = prepare(plain)
            for _ in range(2):
                results.append(((lists(loader), len(loader)), (lists(plain), len(plain))))
        return results

    for results in ranks.run(3, work):
        assert [got for got, _ in results] == [want for _, want in results]


@pytest.mark.parametrize("dispatch", [False, True])
def test_empty_and_tiny_data(dispatch):
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        datasets = [make(range(length)) for make in (list, zoo.Stream) for length in (0, 1, 2)]
        return [
            sorted(ids(map(accelerator.gather_for_metrics, accelerator.prepare(DataLoader(it, 2))))) for it in datasets
        ]

    assert ranks.run(3, work) == [[[], [0], [0, 1]] * 2] * 3


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


class Anything(IterableDataset):
    def __iter__(self):
        for size in range(1, 6):
            values = torch.arange(size * 900).view(size, -1).t()
            yield {
                "text": "é" * size,
                "pair": Pair(values.bfloat16(), None),
                "record": Record(values > 4, "r"),
                "set": {size},
            }


def test_dispatch_delivers_any_batch():
    def work():
        return list(prepare(DataLoader(Anything(), None)))

    results, want = ranks.run(3, work), list(Anything())
    for number, batch in enumerate(want):
        got = results[number % 3][number // 3]
        assert (got["text"], got["set"], got["record"].name, got["pair"].right) == (
            batch["text"],
            batch["set"],
            "r",
            None,
        )
        assert torch.equal(got["pair"].left, batch["pair"].left)
        assert torch.equal(got["record"].values, batch["record"].values)


def test_split_batches_cuts_finished_batches_of_a_stream():
    class Finished(IterableDataset):
        def __iter__(self):
            return iter(torch.arange(11).split(6))

    def work():
        accelerator = Accelerator(split_batches=True)
        return [
            (batch.tolist(), accelerator.gather_for_metrics(batch).tolist())
            for batch in accelerator.prepare(DataLoader(Finished(), None))
        ]

    assert ranks.run(3, work)[2] == [([4, 5], [0, 1, 2, 3, 4, 5]), ([10], [6, 7, 8, 9, 10])]


def test_batches_of_any_structure_are_moved():
    class Movable:
        def to(self, device):
            return device

    one = torch.ones(1)
    batch = send_to_device(
        {"a": Pair(one, [one, "text"]), "b": Record(one, "r"), "c": Movable(), "kept": one}, "meta", skip_keys="kept"
    )
    assert all(it.is_meta for it in (batch["a"].left, batch["a"].right[0], batch["b"].values))
    assert (batch["a"].right[1], batch["b"].name, batch["c"], batch["kept"].is_cpu) == ("text", "r", "meta", True)


def test_models_and_batches_go_to_the_accelerators_device(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "meta")
    loader = DataLoader([{"x": torch.ones(1)}])
    model, moved, left = Accelerator().prepare(
        torch.nn.Linear(1, 1), loader, loader, device_placement=[True, True, False]
    )
    assert (model.weight.is_meta, next(iter(moved))["x"].is_meta, next(iter(left))["x"].is_meta) == (True, True, False)


@pytest.mark.parametrize("workers", [0, 2])
def test_datasets_stream_with_enough_shards_is_read_once_in_all(tmp_path, workers):
    def work():
        def note(row):
            with (tmp_path / "reads").open("a") as log:
                log.write(f"{row['i']}\n")
            return row

        list(prepare(DataLoader(zoo.hf_stream(7).map(note), 3, num_workers=workers), dispatch_batches=False))

    ranks.run(3, work)
    assert sorted(map(int, (tmp_path / "reads").read_text().split())) == list(range(N))


def test_datasets_stream_that_sharding_would_change_keeps_its_rows():
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
        loader = accelerator.prepare(DataLoader(zoo.hf_stream(6).skip(5), 2))
        return ids(accelerator.gather_for_metrics(batch["i"]) for batch in loader)

    assert ranks.run(2, work)[0] == list(range(5, N))


def test_stream_with_state_resumes_without_reading_what_was_consumed():
    state, stream = state_after(prepare(DataLoader(zoo.Seekable(100), 5)), 18), zoo.Seekable(100)
    loader = prepare(DataLoader(stream, 4))
    loader.load_state_dict(state)
    assert (ids(loader), stream.reads) == (list(range(90, 100)), 10)
    reads = []
    rows = zoo.hf_rows(100).to_iterable_dataset(5).map(lambda row: reads.append(row["i"]) or row)
    state, loader = state_after(prepare(DataLoader(rows, 5)), 18), prepare(DataLoader(rows, 5))
    loader.load_state_dict(state)
    reads.clear()
    assert ids(lists(loader)) == reads == list(range(90, 100))


class Endless(IterableDataset):
    def __init__(self, pause=0.0):
        self.pause = pause

    def __iter__(self):
        first, step = zoo.lane()
        for value in itertools.count(first, step):
            time.sleep(self.pause)
            yield value + random.random() / 2


@pytest.mark.parametrize("workers", [0, 2])
def test_endless_stream_resumes(workers):
    def work():
        loader, resumed = (prepare(DataLoader(Endless(), 2, num_workers=workers)) for _ in range(2))
        batches = iter(loader)
        lists(itertools.islice(batches, 5))
        resumed.load_state_dict(loader.state_dict())
        return lists(itertools.islice(resumed, 4)), lists(itertools.islice(batches, 4))

    for got, want in ranks.run(3, work):
        assert got == want


def test_long_replay_shows_a_bar_and_outlasts_the_collectives_timeout(tmp_path):
    def work():
        import contextlib
        import io

        accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=4))])
        state = state_after(accelerator.prepare(DataLoader(Endless(), 10)), 30)
        loader = accelerator.prepare(DataLoader(Endless(pause=0.01), 10, num_workers=0))
        loader.load_state_dict(state)
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            return int(next(iter(loader))[0]), "Replaying the stream" in shown.getvalue()

    assert ranks.run(2, work) == [(600, True), (610, False)]


def test_masked_language_modelling_over_a_stream_with_workers_resumes(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[MASK]", *map(str, range(40))])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "0")), pad_token="[PAD]", mask_token="[MASK]"
    )

    def build():
        rows = zoo.hf_stream(4).map(lambda row: {"input_ids": list(range(2, row["i"] + 9))}, remove_columns=["i"])
        return prepare(
            DataLoader(
                rows, 3, num_workers=2, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.4)
            )
        )

    loader, resumed = build(), build()
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    want = [batch["input_ids"].tolist() for batch in batches]
    assert [batch["input_ids"].tolist() for batch in resumed] == want
    assert any(1 in row for batch in want for row in batch)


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


class Failing(zoo.Augmented):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def __getitem__(self, index):
        if index == 7:
            if self.error is None:
                os.kill(os.getpid(), signal.SIGKILL)
            raise self.error
        return index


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


def test_error_in_a_dispatched_loader_reaches_every_rank():
    def work():
        with pytest.raises((OSError, DataError), match="reading sample 7"):
            list(prepare(DataLoader(Failing(OSError("bad file")), 1), dispatch_batches=True))

    ranks.run(3, work)


@pytest.mark.parametrize("dataset", [range(N), zoo.RestartingStream()], ids=["map", "stream"])
def test_raw_skip_survives_prepare_and_pickle(dataset):
    raw = skip_first_batches(DataLoader(dataset, 2), 3)
    assert isinstance(raw, DataLoader)
    assert ids(raw) == ids(pickle.loads(pickle.dumps(raw))) == list(range(6, N))

    def work():
        accelerator = Accelerator()
        accelerator, loader = pickle.loads(pickle.dumps((accelerator, accelerator.prepare(raw))))
        return ids(map(accelerator.gather_for_metrics, loader)), isinstance(dataset, range) and (len(raw), len(loader))

    assert ranks.run(2, work) == [(list(range(6, N)), isinstance(dataset, range) and (9, 5))] * 2


@pytest.mark.parametrize("kind", ["shuffled", "buckets", "distributed", "presharded map", "stream", "datasets by node"])
def test_skip_counts_from_the_start_of_the_epoch_and_shares_progress(kind):
    def work():
        def build():
            set_seed(0)
            return zoo.prepare(Accelerator(), kind)

        whole, loader, restored = build(), build(), build()
        want = [lists(whole) for _ in range(2)]
        restored.load_state_dict(state_after(build(), 2))
        for one in (loader, restored):
            skipped = skip_first_batches(one, 2)
            skipped.set_epoch(0)
            assert [lists(skipped), lists(one)] == [want[0][2:], want[1]]

    ranks.run(2, work)


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


def test_subclass_with_its_own_iter_is_run_and_resumes():
    def work():
        warnings.filterwarnings("ignore", "Doubling has an __iter__ of its own")
        accelerator = Accelerator()
        loader, resumed = (
            accelerator.prepare(Doubling(range(N), 3, shuffle=True, generator=zoo.seeded())) for _ in range(2)
        )
        first = ids(map(accelerator.gather_for_metrics, loader))
        batches = iter(loader)
        next(batches), next(batches)
        resumed.load_state_dict(loader.state_dict())
        return sorted(first), len(loader), [lists(resumed), lists(resumed)] == [lists(batches), lists(loader)]

    assert ranks.run(2, work) == [(list(range(0, 2 * N, 2)), 4, True)] * 2


def test_what_cannot_be_exact_is_said():
    with pytest.warns(PacelineWarning, match="in_order=False"):
        loader = prepare(DataLoader(range(9), num_workers=2, in_order=False))
    assert ids(loader) == list(range(9))
    with pytest.warns(PacelineWarning, match="an __iter__ of its own"):
        prepare(Doubling(range(3)))


class Forgetful:
    def __init__(self):
        self.order = list(range(N))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def test_sampler_with_hidden_state_is_refused_in_mid_epoch_and_warned_of_between_epochs():
    loader = prepare(DataLoader(range(N), 3, sampler=Forgetful()))
    list(loader)
    with pytest.warns(PacelineWarning, match="give it state_dict"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(loader.state_dict())
    with pytest.warns(PacelineWarning, match="give it state_dict"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(state_after(loader, 8))
    with pytest.raises(ResumeError, match=r"another order.*digest [0-9a-f]{16}, and now 6 have [0-9a-f]{16}"):
        prepare(DataLoader(range(N), 3, sampler=Forgetful())).load_state_dict(state_after(loader, 2))


@pytest.mark.parametrize(("values", "message"), [(range(50, 90), "now it has"), (range(4), "ends after 4")])
def test_live_stream_is_refused(values, message):
    loader = prepare(DataLoader(zoo.Stream(values), 3))
    loader.load_state_dict(state_after(prepare(DataLoader(zoo.Stream(), 3)), 2))
    with pytest.raises(ResumeError, match=message):
        list(loader)


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (DataLoader(Subset(range(9), range(6))), DataLoader(Subset(range(9), range(1, 7))), "split otherwise"),
        (DataLoader(range(20), 2), DataLoader(range(21), 2), "20 samples, but this one has 21"),
        (
            DataLoader(range(20), 2),
            DataLoader(range(20), 2, shuffle=True),
            "sequential order, but this one has shuffled",
        ),
        (
            DataLoader(zoo.Stream(), 2, num_workers=2),
            DataLoader(zoo.Stream(), 3, num_workers=2),
            "batch_size=2, so batch_size=3",
        ),
    ],
)
def test_state_that_does_not_fit_is_refused_until_the_epoch_restarts(tmp_path, saved, other, message):
    accelerator = Accelerator()
    loader = accelerator.prepare(saved)
    list(loader), list(itertools.islice(loader, 2))
    accelerator.save_state(tmp_path)
    accelerator = Accelerator(project_dir=tmp_path)
    loader = accelerator.prepare(other)
    for load in (accelerator.resume, lambda **options: accelerator.load_state(tmp_path, **options)):
        with pytest.raises(ResumeError, match=message + ".*restart_epoch=True"):
            load()
        load(restart_epoch=True)
        assert loader.state_dict()["position"]["epoch"] == 1
        assert sorted(ids(loader)) == sorted(ids(other))


def test_another_librarys_state_and_a_newer_one_are_refused():
    loader, foreign = prepare(DataLoader(range(4))), StatefulDataLoader(range(4))
    with pytest.raises(ResumeError, match=r"paceline\.loader.*_num_yielded"):
        loader.load_state_dict(foreign.state_dict())
    with pytest.raises(ResumeError, match="version 2, but this release reads up to 1"):
        loader.load_state_dict({**loader.state_dict(), "version": 2})
    foreign.load_state_dict(foreign.state_dict())
    with pytest.raises(ConfigurationError, match="torchdata state"):
        prepare(foreign)


@pytest.mark.parametrize("kind", ["shuffled", "weighted", "stateful stream", "stream"])
def test_another_batch_size_gets_the_remaining_samples_in_order(kind):
    loader = zoo.prepare(Accelerator(), kind)
    batches = iter(loader)
    next(batches), next(batches)
    original = zoo.KINDS[kind](0, 1)
    sampler = None if kind in zoo.STREAMS else original.sampler
    resumed = prepare(DataLoader(original.dataset, 5, sampler=sampler))
    resumed.load_state_dict(loader.state_dict())
    assert ids(resumed) == ids(batches)


def test_ranks_with_different_data_are_refused():
    def work():
        accelerator = Accelerator()
        rank = accelerator.process_index
        set_seed(0, device_specific=True)
        for loader, cause in [
            (DataLoader(range(8 + rank)), r"length is \[8, 9\]"),
            (DataLoader(random_split(range(20), [15, 5])[0]), "shuffle or subset"),
            (DataLoader(zoo.hf_rows(8).shuffle(rank)), "shuffle or subset"),
            (DataLoader(range(8), sampler=DistributedSampler(range(8), 4, rank)), "of 4, but this is process"),
        ]:
            with pytest.raises(ConfigurationError, match=cause + ".*presharded=True"):
                accelerator.prepare(loader)
        with pytest.raises(ConfigurationError, match="shuffle or subset"):
            prepare(DataLoader(zoo.hf_stream(4).shuffle(rank)), dispatch_batches=False)
        loader = accelerator.prepare(DataLoader(range(8), sampler=list(range(8))[:: 1 - 2 * rank]))
        try:
            list(loader)
        except DataError as error:
            return str(error)

    assert any("different orders" in (said or "") for said in ranks.run(2, work))


def test_map_style_dataset_that_is_split_by_node_is_not_split_again():
    def work():
        from datasets.distributed import split_dataset_by_node

        accelerator, seen = Accelerator(), []
        for rows in (zoo.hf_rows(), zoo.hf_rows().shuffle(1), zoo.hf_rows(24)):
            loader = accelerator.prepare(DataLoader(split_dataset_by_node(rows, accelerator.process_index, 3), 2))
            seen.append(sorted(ids(accelerator.gather_for_metrics(batch["i"]) for batch in loader)))
        with pytest.raises(ConfigurationError, match="different data"):
            accelerator.prepare(DataLoader(zoo.hf_rows().shuffle(accelerator.process_index)))
        return seen

    assert ranks.run(3, work) == [[list(range(N)), list(range(N)), list(range(24))]] * 3


def test_loader_that_is_freed_does_not_shift_the_others_states(tmp_path):
    def script(load):
        accelerator = Accelerator(project_dir=tmp_path)
        first, second = accelerator.prepare(DataLoader(range(5)), DataLoader(range(9)))
        if load:
            accelerator.resume()
            return ids(first), ids(second)
        del first
        list(itertools.islice(second, 4))
        return accelerator.save_state(tmp_path)

    script(False)
    assert script(True) == ([0, 1, 2, 3, 4], [4, 5, 6, 7, 8])


def test_rng_types_shares_torchs_generator_at_each_pass():
    def work():
        loader = Accelerator(rng_types=["torch"]).prepare(DataLoader(range(2)))
        return [torch.rand(()).item() for _ in loader]

    first, second = ranks.run(2, work)
    assert first == second
