"""Reading a whole batch at once gives what torch's own loader gives."""

import functools

import datasets
import numpy as np
import PIL.Image
import pytest
import torch
from batches import DTYPES, SHAPES, assert_same, described, values
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, TensorDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from paceline import Accelerator
from paceline.data.map_style import batched_read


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
