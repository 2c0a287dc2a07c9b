"""Whether the ranks hold parts of one `datasets.Dataset`. `split_dataset_by_node` leaves no mark on a table.

Tables count as parts only if their contents show it. `prepare` refuses any other tables that differ.
"""

from typing import Any

import numpy as np

from paceline.data import huggingface
from paceline.distributed import objects
from paceline.distributed.process import Runtime

_COMPARED = 4_000_000
"""The rows, of all ranks together, that are looked for on the other ranks. More are sampled."""


def are_parts_of_a_table(dataset: Any, runtime: Runtime) -> bool:
    """Whether the ranks hold different rows, in equal numbers. Every rank must call this."""
    if runtime.size == 1 or not huggingface.is_table(dataset):
        return False
    own = len(dataset), huggingface.end_rows(dataset), huggingface.history(dataset), huggingface.base_table(dataset)
    lengths, ends, histories, bases = zip(*objects.exchange(runtime, own), strict=True)
    if max(lengths) - min(lengths) > 1:
        return False
    # Tables with one history and different rows were not split, but mapped with a function that draws.
    if not _all_differ([history for history, length in zip(histories, lengths, strict=True) if length]):
        return False
    if None not in bases and len(set(bases)) == 1:
        indices = np.unique(huggingface.selected_rows(dataset))
        return _none_is_elsewhere(indices, indices, runtime)
    return _all_differ([end for end in ends if end is not None]) and _hold_different_rows(dataset, runtime)


def _hold_different_rows(dataset: Any, runtime: Runtime) -> bool:
    """A row that repeats within a table, such as an empty line, proves nothing by being in another one too."""
    rows, counts = np.unique(huggingface.row_fingerprints(dataset), return_counts=True)
    single_rows = rows[counts == 1]
    enough_are_single = 2 * len(single_rows) >= len(dataset)
    return all(objects.exchange(runtime, enough_are_single)) and _none_is_elsewhere(single_rows, rows, runtime)


def _none_is_elsewhere(sought: Any, held: Any, runtime: Runtime) -> bool:
    """Whether no rank's `sought` values are among another's `held` ones."""
    limit = max(_COMPARED // runtime.size, 1000)
    sample = sought[:: len(sought) // limit + 1]
    samples = objects.exchange(runtime, sample)
    others = np.concatenate([values for rank, values in enumerate(samples) if rank != runtime.rank])
    return not any(objects.exchange(runtime, bool(np.isin(others, held).any())))


def _all_differ(values: list[Any]) -> bool:
    return len(set(values)) == len(values)
