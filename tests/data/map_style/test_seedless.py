"""Seeding is left out only for datasets and collations that cannot draw."""

import random

import datasets
import pytest
import torch
from batches import assert_same, described, table
from torch.utils.data import DataLoader, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from paceline import Accelerator, DataLoaderConfiguration
from paceline.core import rng
from paceline.data.map_style import bytecode, seedless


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
    monkeypatch.setattr(rng, "seed_host", None)
    assert described(loader) == described(DataLoader(table(source), 5))


@pytest.mark.parametrize("unknown", ["Python", "opcode"])
def test_dataset_whose_bytecode_is_not_known_is_seeded_and_gives_the_same_batches(monkeypatch, unknown):
    dataset = table("self.columns['a'][index] + 1")
    assert seedless.Proof.of(dataset) is not None
    if unknown == "Python":
        monkeypatch.setattr(bytecode, "KNOWN_PYTHONS", set())
    else:
        monkeypatch.setattr(bytecode, "KNOWN_OPCODES", bytecode.KNOWN_OPCODES - {"BINARY_OP"})
    monkeypatch.setattr(bytecode, "_names_read", bytecode._names_read.__wrapped__)  # Without its cache.
    keys = []
    monkeypatch.setattr(rng, "seed_host", keys.append)
    assert_same(DataLoader(dataset, 5))
    assert len(set(keys)) >= len(dataset)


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
    monkeypatch.setattr(rng, "seed_host", None)
    for dataset, collate in [(plain, padding), (Subset(plain, [0, -1]), transformers.default_data_collator)]:
        assert batches(dataset, collate) == described(map(dict, DataLoader(dataset, 2, collate_fn=collate)))
