"""Tables count as split among the ranks by their rows, and never by what the script has imported."""

import random

import pytest
from torch.utils.data import DataLoader

from paceline import Accelerator, ConfigurationError

N = 31


def table(**columns):
    import datasets

    return datasets.Dataset.from_dict(columns or {"id": range(N), "tokens": [[n] * (n % 4) for n in range(N)]})


def part(rows, rank):
    return rows.shard(3, rank, contiguous=True)  # This is all that split_dataset_by_node does to a table.


def doubled(rows):
    return rows.map(lambda row: {"double": 2 * row["id"]})


SPLIT = {
    "plain": lambda rank: part(table(), rank),
    "strided": lambda rank: table().shard(3, rank, contiguous=False),
    "mapped afterwards": lambda rank: doubled(part(table().shuffle(0), rank)),
    "shuffled afterwards": lambda rank: part(table(), rank).shuffle(rank),
    "with empty lines": lambda rank: part(table(id=[n if n % 4 else -1 for n in range(N)]), rank),
    "selected from equal rows": lambda rank: part(table(id=[n % 2 for n in range(N)]).shuffle(0), rank),
}
NOT_SPLIT = {
    "shuffled": lambda rank: table().shuffle(rank),
    "shuffled and mapped": lambda rank: doubled(table().shuffle(rank)),
    "shuffled, then split": lambda rank: part(table().shuffle(rank), rank),
    "shuffled, split and mapped": lambda rank: doubled(part(table().shuffle(rank), rank)),
    "one row in common": lambda rank: doubled(table().select(range(9 * rank, 9 * rank + 10))),
    "few values": lambda rank: doubled(table(id=[n % 5 for n in range(N)]).shuffle(rank)),
    "mapped with draws": lambda rank: table().map(lambda row: {"noise": random.random()}),
}


def ids(rows):
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(rows, 2, collate_fn=lambda samples: [row["id"] for row in samples]))
    return sorted(value for batch in loader for value in accelerator.gather_for_metrics(batch))


@pytest.mark.parametrize("name", SPLIT)
def test_parts_of_a_table_give_each_row_once(name, reused_ranks):
    def work():
        return ids(SPLIT[name](Accelerator().process_index))

    assert reused_ranks.run(3, work) == [sorted(value for rank in range(3) for value in SPLIT[name](rank)["id"])] * 3


@pytest.mark.parametrize("name", NOT_SPLIT)
def test_tables_that_differ_otherwise_are_refused(name, reused_ranks):
    def work():
        import datasets.distributed  # noqa: F401

        with pytest.raises(ConfigurationError, match=r"different data.*presharded=True"):
            ids(NOT_SPLIT[name](Accelerator().process_index))

    reused_ranks.run(3, work)
