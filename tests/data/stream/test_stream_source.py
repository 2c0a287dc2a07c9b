"""Streams that are long, endless, sharded or have a state."""

import itertools
import random
import time
from datetime import timedelta

import pytest
import ranks
import zoo
from loaders import lists, prepare, state_after
from torch.utils.data import DataLoader, IterableDataset
from zoo import N, ids

from paceline import (
    Accelerator,
    DataLoaderConfiguration,
    InitProcessGroupKwargs,
)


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
