"""How the ranks divide a loader, and what they settle when it is prepared."""

import pytest
import ranks
import torch
import zoo
from loaders import Failing, Pair, Record, prepare
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, random_split
from zoo import N, ids

from paceline import (
    Accelerator,
    ConfigurationError,
    DataError,
    DataLoaderConfiguration,
    set_seed,
)


@pytest.mark.parametrize("dispatch", [False, True])
def test_empty_and_tiny_data(dispatch):
    def work():
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        datasets = [make(range(length)) for make in (list, zoo.Stream) for length in (0, 1, 2)]
        return [
            sorted(ids(map(accelerator.gather_for_metrics, accelerator.prepare(DataLoader(it, 2))))) for it in datasets
        ]

    assert ranks.run(3, work) == [[[], [0], [0, 1]] * 2] * 3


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


def test_error_in_a_dispatched_loader_reaches_every_rank():
    def work():
        with pytest.raises((OSError, DataError), match="reading sample 7"):
            list(prepare(DataLoader(Failing(OSError("bad file")), 1), dispatch_batches=True))

    ranks.run(3, work)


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


def test_pair_of_lists_is_gathered_as_two_fields_of_objects():
    def labels(images):
        return [[image] * (image + 1) for image in images], [str(image) for image in images]

    def work():
        accelerator = Accelerator()
        loader = accelerator.prepare(DataLoader(range(7), batch_size=2, collate_fn=labels))
        return [accelerator.gather_for_metrics(pair, use_gather_object=True) for pair in loader]

    assert ranks.run(3, work) == [[labels(range(6)), labels([6])]] * 3
