"""A prepared loader's order, epochs and randomness."""

import itertools
import os
import pickle
import warnings

import pytest
import ranks
import torch
import zoo
from loaders import Doubling, Pair, Record, lists, prepare, state_after
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from zoo import N, ids

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
    send_to_device,
    set_seed,
    skip_first_batches,
)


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


def test_rng_types_shares_torchs_generator_at_each_pass():
    def work():
        loader = Accelerator(rng_types=["torch"]).prepare(DataLoader(range(2)))
        return [torch.rand(()).item() for _ in loader]

    first, second = ranks.run(2, work)
    assert first == second
