"""The fast paths give what torch's own loader gives."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import os
import random
import re
import resource
import threading
import warnings
import weakref

import datasets
import numpy as np
import PIL.Image
import pytest
import ranks
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from paceline import Accelerator, DataLoaderConfiguration
from paceline.core import rng as seeds
from paceline.data import device_transfer as placing
from paceline.data.map_style import batched_read, seedless
from paceline.data.workers import shared_memory as transport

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
    for kind in (np.array, torch.tensor):
        assert_same(DataLoader(Subset(dataset, kind(indices)), 3))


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


@pytest.mark.parametrize("patch", ["instance", "class", "subset", "collation"])
def test_shortcut_steps_aside_for_what_the_script_has_patched(monkeypatch, patch):
    dataset, read = TensorDataset(torch.arange(6)), TensorDataset.__getitem__
    if patch == "instance":
        dataset.__getitems__ = lambda indices: [(-index,) for index in indices]
    elif patch == "class":
        monkeypatch.setattr(TensorDataset, "__getitem__", functools.wraps(read)(lambda *it: (*read(*it), it[1])))
    elif patch == "subset":
        monkeypatch.setattr(Subset, "__getitems__", lambda _, indices: [(-index,) for index in indices])
    else:
        monkeypatch.setitem(default_collate_fn_map, tuple, lambda samples, **_: tuple(samples))
    assert_same(DataLoader(Subset(dataset, range(6)), 4))


COLUMNS = {
    "int32": st.integers(-(2**31), 2**31 - 1),
    "uint64": st.integers(0, 2**64 - 1),
    "float32": st.floats(width=32),
    "bool": st.booleans(),
    "string": st.text(max_size=3),
    "binary": st.binary(max_size=3),
    "date32": st.dates(),
}
FEATURES = st.recursive(
    st.sampled_from([(datasets.Value(name), it) for name, it in COLUMNS.items()])
    | st.just((datasets.ClassLabel(names=["no", "yes"]), st.integers(0, 1))),
    lambda inner: st.one_of(
        inner.map(lambda it: (datasets.List(it[0]), st.lists(st.none() | it[1], max_size=3))),
        inner.map(lambda it: (datasets.List(it[0], 2), st.lists(it[1], min_size=2, max_size=2))),
        inner.map(lambda it: (datasets.LargeList(it[0]), st.lists(it[1], max_size=3))),
        inner.map(lambda it: ({"field": it[0]}, st.fixed_dictionaries({"field": it[1]}))),
    ),
    max_leaves=3,
)


@settings(max_examples=60)
@given(st.lists(FEATURES, min_size=1, max_size=3), st.lists(st.integers(0, 5), min_size=1), st.data())
def test_table_gives_the_samples_that_it_gives_torch(columns, indices, data):
    features = datasets.Features({f"column {at}": feature for at, (feature, _) in enumerate(columns)})
    rows = st.fixed_dictionaries({name: st.none() | it for name, (_, it) in zip(features, columns, strict=True)})
    parts = [datasets.Dataset.from_list([data.draw(rows) for _ in range(3)], features) for _ in range(2)]
    whole = datasets.concatenate_datasets(parts)
    for dataset in (whole, whole.select(range(1, 5)), whole.select(indices), Subset(whole.shuffle(0), indices)):
        assert batched_read.TableRows.of(dataset).read([0]) is not None
        assert_same(DataLoader(dataset, 4, collate_fn=repr))


def test_table_shortcut_steps_aside():
    class Doubling(datasets.Dataset):
        def __getitems__(self, keys):
            return super().__getitems__(keys) * 2

    plain = datasets.Dataset.from_dict({"a": [[1], [2], [3], [4]], "b": list("wxyz")})
    pictures = datasets.Dataset.from_dict({"a": [PIL.Image.new("L", (2, 2))]})
    changed = [
        plain.with_format("torch"),
        plain.with_format(columns=["a"]),
        plain.with_transform(lambda it: {"c": it["b"]}),
    ]
    for dataset in [*changed, Doubling(plain.data), Subset(plain, [-1, 2])]:
        assert_same(DataLoader(dataset, 3, collate_fn=repr))
    assert_same(DataLoader(pictures, collate_fn=lambda samples: type(samples[0]["a"]).__name__))
    with pytest.raises(IndexError, match="out of bounds for size 4"):
        list(Accelerator().prepare(DataLoader(plain, 2, sampler=[1, 4])))
    batches = iter(Accelerator().prepare(DataLoader(plain, 2, collate_fn=list)))
    next(batches)
    plain.set_transform(lambda it: {"c": it["b"]})
    assert next(batches) == [{"c": "y"}, {"c": "z"}]


def test_table_and_collator_that_cannot_draw_are_not_seeded_and_others_are(monkeypatch):
    import transformers

    class Masking(transformers.BertTokenizer):
        def pad(self, *arguments, **options):
            return {**super().pad(*arguments, **options), "mask": torch.rand(1)}

    def batches(dataset, collate):
        config, before = DataLoaderConfiguration(data_seed=1), torch.get_rng_state()
        loader = Accelerator(dataloader_config=config).prepare(DataLoader(dataset, 2, collate_fn=collate))
        result = described(map(dict, loader))
        assert torch.equal(before, torch.get_rng_state())
        torch.rand(1)
        return result

    plain = datasets.Dataset.from_dict({"input_ids": [[1], [2, 3], [4]], "label": [0, 1, 0]})
    padding, masking = (transformers.DataCollatorWithPadding(it()) for it in (transformers.BertTokenizer, Masking))
    noisy = plain.with_transform(lambda rows: {**rows, "label": torch.rand(len(rows["label"])).tolist()})
    for case in [(plain, masking), (noisy, padding)]:
        assert batches(*case) == batches(*case)
    monkeypatch.setattr(seeds, "seed_host", None)
    for dataset, collate in [(plain, padding), (Subset(plain, [0, -1]), transformers.default_data_collator)]:
        assert batches(dataset, collate) == described(map(dict, DataLoader(dataset, 2, collate_fn=collate)))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("changed", ["dataset", "indices", "tensors"])
@pytest.mark.parametrize(
    "kind", [lambda rows: TensorDataset(torch.tensor(rows)), lambda rows: datasets.Dataset.from_dict({"a": rows})]
)
def test_dataset_that_is_changed_in_mid_epoch_or_by_a_worker_is_read_as_it_is_then(kind, changed, workers):
    def change(subset):
        if changed == "tensors":
            subset.dataset.tensors = (torch.arange(16.0, requires_grad=not workers)[::2],)
        else:
            setattr(subset, changed, kind(list(range(100, 108))) if changed == "dataset" else range(7, -1, -1))

    def batches(prepare):
        subset = Subset(kind(list(range(8))), range(8))
        loader = DataLoader(subset, 2, num_workers=workers, worker_init_fn=lambda _: change(get_worker_info().dataset))
        rest = iter(prepare(loader))
        first = next(rest)
        change(subset)
        return described([first, *rest])

    assert batches(Accelerator().prepare) == batches(lambda loader: loader)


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
    sent, orders = [], transport.Receiver.orders
    monkeypatch.setattr(
        transport.Receiver, "orders", lambda *given: (sent.append(it[1]) or it for it in orders(*given))
    )
    assert len(list(Accelerator().prepare(DataLoader(rows, num_workers=1, **options)))) == 40
    count = sum(type(it) is list for it in sent)
    assert count == 1 if bundles == "at first" else (count > 3 if bundles else count == 0)


def test_error_among_batches_that_travel_together_shows_the_datasets_line():
    with pytest.raises(ZeroDivisionError) as caught:
        list(Accelerator().prepare(DataLoader(table("1 // (9 - index)"), num_workers=1)))
    assert re.search(r'(?s)sample 9.*"<string>", line 1, in <lambda>', " ".join(caught.value.__notes__))


def test_batch_larger_than_a_slot_arrives(monkeypatch):
    monkeypatch.setattr(transport, "SLOT_BYTES", 4096)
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


class Failing(Filled):
    def __getitem__(self, index):
        return {"row": torch.tensor([10 // (10 - index)]), "id": index, "name": str(index)}


@pytest.mark.parametrize("workers", [0, 1])
def test_side_stream_copies_change_neither_batches_nor_position_nor_errors(monkeypatch, workers):
    """On torch's stand-ins for streams on the CPU. Only a loader with workers may copy ahead."""
    copied = []
    monkeypatch.setattr(placing, "overlaps", lambda _: True)
    monkeypatch.setattr(placing, "WORTH_OVERLAPPING", 1)
    monkeypatch.setattr(placing, "_pinned_copy", lambda it: copied.append(it.clone()) or copied[-1])
    loader, got = Accelerator().prepare(DataLoader(Failing(), 2, num_workers=workers)), []
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError):
        warnings.filterwarnings("ignore", "'pin_memory' argument")
        for number, batch in enumerate(loader, 1):
            got.append(batch)
            assert len(copied) == 2 * min(number + workers, 5)
            assert not {it.data_ptr() for it in copied} & {batch["row"].data_ptr(), batch["id"].data_ptr()}
            assert loader.state_dict()["position"]["samples"] == 2 * number
    assert described(got) == described(DataLoader(Subset(Failing(), range(10)), 2))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_freed_without_the_collector_and_workers_leave_inherited_garbage_alone(monkeypatch, workers):
    monkeypatch.setattr(placing, "overlaps", lambda _: True)
    monkeypatch.setattr(placing, "WORTH_OVERLAPPING", 1000)
    monkeypatch.setattr(placing, "_pinned_copy", torch.clone)
    gc.disable()
    garbage = Filled()
    garbage.itself, inherited = garbage, weakref.ref(garbage)
    del garbage
    loader = DataLoader(range(3), collate_fn=lambda _: (gc.collect(0), torch.ones(999), inherited() is None)[1:])
    loader.num_workers = workers
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            seen = [(weakref.ref(tensor), freed) for tensor, freed in Accelerator().prepare(loader)]
        assert [(tensor(), freed) for tensor, freed in seen] == [(None, not workers)] * 3
        assert not gc.isenabled()
    finally:
        gc.enable()


@dataclasses.dataclass
class Pinning:
    x: torch.Tensor
    y: torch.Tensor
    pinned: bool = False

    def pin_memory(self):
        self.x = self.x.clone()
        self.y = self.y.clone()  # It may take the place in memory that x had.
        self.pinned = True
        return self


@pytest.mark.parametrize("copied", [False, True])
def test_users_batch_classes_pin_and_move_themselves(monkeypatch, copied):
    class BatchFeature:
        def to(self, device):
            return "moved"

    monkeypatch.setattr(placing, "overlaps", lambda _: copied)
    monkeypatch.setattr(placing, "WORTH_OVERLAPPING", 1)
    monkeypatch.setattr(placing, "_pinned_copy", torch.clone)
    loader = DataLoader(range(9), collate_fn=lambda _: Pinning(torch.zeros(1), torch.ones(1)), pin_memory=True)
    assert [(it.x.item(), it.y.item(), it.pinned) for it in Accelerator().prepare(loader)] == [(0, 1, copied)] * 9
    assert list(Accelerator().prepare(DataLoader([0], collate_fn=lambda _: BatchFeature()))) == ["moved"]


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


def test_torchs_own_transport_serves_under_a_limit_on_file_size():
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 28, resource.RLIM_INFINITY))
        assert_same(DataLoader(Subset(Filled(), range(9)), 2, num_workers=2))

    ranks.run(1, work)


class Table:
    scale = 2

    def __init__(self):
        self.columns, self.labels = {"a": torch.arange(12.0), "b": np.arange(12)}, [[1, "x"]] * 12
        self.random, self.transform, self.parts = True, None, [zoo.Augmented()]
        self.switches, self.steps = {random.random: True}, [None]

    def __len__(self):
        return 12


def table(source):
    scope = {"torch": torch, "np": np, "random": random, "rand": torch.rand, "SIZE": 3, "NOISE": [random.random]}
    scope |= {"TRANSFORM": None, "STEPS": []}
    read = eval(f"lambda self, index: {source}", scope)
    return type("Reading", (Table,), {"__getitem__": read, "draw": property(lambda _: random.random())})()


@pytest.mark.parametrize(
    "source",
    [
        "{key: torch.as_tensor(column[index]) for key, column in self.columns.items()}",
        "(self.columns['a'][index].long() * self.scale + SIZE, int(self.labels[index][0]))",
        "self.transform(index) if self.transform else index",
    ],
)
def test_dataset_that_only_looks_up_is_not_seeded(monkeypatch, source):
    loader = Accelerator().prepare(DataLoader(table(source), 5))
    monkeypatch.setattr(seeds, "seed_host", None)
    assert described(loader) == described(DataLoader(table(source), 5))


@pytest.mark.parametrize(
    "source",
    [
        "torch.rand(())",
        "rand(())",
        "torch.initial_seed()",
        "np.random.random() if self.random else 0",
        "int(np.random.get_state()[1][0])",
        "torch.zeros(2).normal_()",
        "random.random() if index == 7 else 0.0",
        "[random.random() for _ in range(2)]",
        "self.draw",
        "[self][0].draw",
        "getattr(self, 'draw')",
        "(self if index else torch).draw if index else 0.0",
        "self.parts[0][index]",
        "NOISE[0]()",
        "[draw() for draw in self.switches]",
        "__import__('random').random()",
    ],
)
def test_dataset_that_might_draw_is_seeded(monkeypatch, source):
    def batches():
        config = DataLoaderConfiguration(data_seed=1)
        return described(Accelerator(dataloader_config=config).prepare(DataLoader(table(source), 5)))

    assert seedless.Proof.of(table(source)) is None
    assert batches() == batches()


@pytest.mark.parametrize(
    "give",
    [
        lambda dataset: setattr(dataset, "transform", random.random),
        lambda dataset: dataset.steps.append(random.random),
        lambda dataset: dataset.steps.__setitem__(0, random.random),
        lambda dataset: dataset.__getitem__.__globals__.update(TRANSFORM=random.random),
        lambda dataset: dataset.__getitem__.__globals__["STEPS"].append(random.random),
        lambda dataset: setattr(type(dataset), "__getitem__", lambda *_: random.random()),
    ],
)
def test_transform_given_in_mid_epoch_is_seeded(give):
    def rows(since):
        dataset = table("(self.transform or self.steps[-1] or TRANSFORM or (STEPS and STEPS[0]) or float)()")
        loader = Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=1)).prepare(DataLoader(dataset, 3))
        batches = iter(loader)
        before = [next(batches) for _ in range(since)]
        give(dataset)
        return torch.cat([*before, *batches])[6:].tolist()

    assert rows(2) == rows(0) != [0.0] * 6


def test_subset_whose_indices_draw_is_seeded():
    class Drawn(list):
        def __getitem__(self, _):
            return random.randrange(1000)

    def batches():
        loader = DataLoader(Subset(TensorDataset(torch.arange(1000)), Drawn(range(8))), 4)
        return described(Accelerator(dataloader_config=DataLoaderConfiguration(data_seed=1)).prepare(loader))

    assert batches() == batches()


class Noisy(dict):
    def __getitem__(self, key):
        return random.random()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sample", [Noisy(x=0.0), {"x": Noisy(x=0.0)}, range(0), "registered text"], ids=repr)
def test_draws_inside_torchs_collation_resume_exactly(monkeypatch, sample, workers):
    if not isinstance(sample, dict):
        monkeypatch.setitem(default_collate_fn_map, type(sample), lambda samples, **_: torch.rand(2))
    loader, resumed = (Accelerator().prepare(DataLoader([sample] * 12, 2, num_workers=workers)) for _ in range(2))
    before = random.getstate(), torch.get_rng_state().tolist()
    batches = iter(loader)
    first, state = next(batches), loader.state_dict()
    rest = list(map(repr, batches))
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    resumed.load_state_dict(state)
    assert list(map(repr, resumed)) == rest and repr(first) != rest[0]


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


@given(st.integers(0, 2**32 - 1), st.integers(0, 700), st.integers(0, 3))
def test_quick_reading_of_numpys_state_equals_numpys_own(seed, uniforms, normals):
    np.random.seed(seed)
    np.random.random(uniforms), np.random.standard_normal(normals)
    name, words, *rest = np.random.get_state()
    assert seeds.host_state()[1] == (name, words.tolist(), *rest)
    with seeds.RngSnapshot():
        np.random.standard_normal(uniforms)
    np.testing.assert_equal(np.random.get_state(), (name, words, *rest))


def test_optimizers_own_zero_grad_is_called():
    class Keeping(torch.optim.SGD):
        def zero_grad(self, set_to_none=False):
            super().zero_grad(set_to_none)

    parameter = torch.ones(1, requires_grad=True)
    for kind, want in [(Keeping, [0.0]), (torch.optim.SGD, None)]:
        parameter.grad = torch.ones(1)
        Accelerator().prepare(kind([parameter])).zero_grad()
        assert (None if parameter.grad is None else parameter.grad.tolist()) == want
