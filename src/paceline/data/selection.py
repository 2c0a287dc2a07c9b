"""Fingerprints that tell apart datasets which were shuffled or split in other ways. They read no sample."""

from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from paceline.core.fingerprint import fingerprint
from paceline.data import huggingface

_HEAD = 1000


def selection(dataset: Any) -> int:
    """Of the first indices of each subset or shuffled table, and of a stream's seeds. Checkpoints hold this."""
    if isinstance(dataset, Subset):
        return fingerprint([dataset.indices[:_HEAD], selection(dataset.dataset)])
    if isinstance(dataset, ConcatDataset):
        return fingerprint(list(map(selection, dataset.datasets)))
    if huggingface.is_table(dataset):
        return fingerprint(huggingface.selected_rows(dataset)[:_HEAD].tolist())
    return huggingface.shuffle_seeds(dataset)


def may_select(dataset: Any) -> bool:
    """Whether a map-style dataset is of a kind whose `selection` can change."""
    return isinstance(dataset, Subset | ConcatDataset) or huggingface.is_table(dataset)


def long_selection(dataset: Any) -> int | None:
    """Of all the indices, or None if `selection` has covered them. Its time grows with their number."""
    long_lists = [indices for indices in _index_lists(dataset) if len(indices) > _HEAD]
    return fingerprint([_fingerprint_of(indices) for indices in long_lists]) if long_lists else None


def _index_lists(dataset: Any) -> list[Any]:
    if isinstance(dataset, Subset):
        return [dataset.indices, *_index_lists(dataset.dataset)]
    if isinstance(dataset, ConcatDataset):
        return [indices for part in dataset.datasets for indices in _index_lists(part)]
    return [huggingface.selected_rows(dataset)] if huggingface.is_table(dataset) else []


def _fingerprint_of(indices: Any) -> int:
    if isinstance(indices, list | tuple) and type(indices[0]) is int and len(set(map(type, indices))) == 1:
        return fingerprint(np.array(indices))  # Several times as fast as their text.
    return fingerprint(indices)
