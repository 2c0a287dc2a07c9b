"""What Paceline knows of `datasets` and of transformers' batches, private names included. It imports neither."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from paceline.core.fingerprint import fingerprint

_LOSES_ROWS_ON_LOAD = {"BufferShuffledExamplesIterable"}
_FIRST_RELIABLE = (5, 2)
"""In earlier versions, the state of these stages skips or repeats rows when it is loaded."""
_ONCE_UNRELIABLE = {"CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"}
# These give other rows when each shard is read by itself.
_DEPENDS_ON_SHARDING = {
    "SkipExamplesIterable",
    "TakeExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
}


def is_stream(dataset: Any) -> bool:
    """Whether this is a `datasets.IterableDataset`."""
    return _is_a(dataset, "IterableDataset")


def streams_in(dataset: Any, depth: int = 4) -> list[Any]:
    """The stream itself, or those that users' datasets wrap, alone or in lists."""
    if is_stream(dataset):
        return [dataset]
    if not depth or "datasets" not in sys.modules:
        return []
    parts: Any = vars(dataset).values() if isinstance(dataset, IterableDataset) and hasattr(dataset, "__dict__") else ()
    if isinstance(dataset, list | tuple | dict) and len(dataset) <= 1000:
        parts = dataset.values() if isinstance(dataset, dict) else dataset
    return [stream for part in parts for stream in streams_in(part, depth - 1)]


def split_by_node(dataset: Any) -> tuple[int, int] | None:
    """The rank and the number of ranks that `split_dataset_by_node` was given."""
    for stream in streams_in(dataset):
        if stream._distributed is not None:
            return stream._distributed.rank, stream._distributed.world_size
    return None


def state_is_whole(dataset: Any) -> bool:
    """Whether loading the streams' `state_dict` loses no row. It does not hold a shuffle buffer's."""
    stages = {stage for stream in streams_in(dataset) for stage in _stages(stream)}
    if stages & _ONCE_UNRELIABLE and _version() < _FIRST_RELIABLE:
        return False
    return not stages & _LOSES_ROWS_ON_LOAD


def can_shard(dataset: Any, ranks: int) -> bool:
    """Whether this is a stream whose shards, divided among the ranks, give the rows that all of it gives."""
    if not is_stream(dataset) or dataset.num_shards < ranks or _stages(dataset) & _DEPENDS_ON_SHARDING:
        return False
    maps = [node for node in _nodes(dataset._ex_iterable) if hasattr(node, "with_indices")]
    return not any(node.with_indices or getattr(node, "drop_last_batch", False) for node in maps)


def forget_state(dataset: Any) -> None:
    """Drop a loaded state, from which a stream would start again each time that it is read in the same epoch."""
    for stream in streams_in(dataset):
        stream.load_state_dict(None)


def shuffle_seeds(dataset: Any) -> int:
    """A fingerprint of the RNGs with which the streams shuffle and interleave."""
    nodes = [node for stream in streams_in(dataset) for node in _nodes(stream._ex_iterable)]
    return fingerprint([node.generator.bit_generator.state for node in nodes if hasattr(node, "generator")])


def is_table(dataset: Any) -> bool:
    """Whether this is a `datasets.Dataset`."""
    return _is_a(dataset, "Dataset")


def is_plain_table(dataset: Any) -> bool:
    """Whether its rows are just what Arrow holds: no subclass or feature changes them, though a format may."""
    return (
        type(dataset) is getattr(sys.modules.get("datasets"), "Dataset", None)
        and not vars(dataset).keys() & {"__getitems__", "__getitem__", "_getitem"}
        and bool(dataset.column_names)
        and _is_stored_as_is(dict(dataset.features))
    )


def is_unformatted(dataset: Any) -> bool:
    """Whether a table gives all its columns as Python objects. A format is set in place, so this can change."""
    shown = dataset._format_columns
    return not (dataset._format_type or dataset._format_kwargs) and (
        shown is None or {*shown} == {*dataset.column_names}
    )


def only_pads(collate: Any) -> bool:
    """Whether this is a collator of transformers' that stacks or pads, and so draws no random number."""
    collators = sys.modules.get("transformers.data.data_collator")
    if collators is None:
        return False
    if type(collate) is collators.DataCollatorWithPadding:
        methods = [getattr(collate.tokenizer, name, None) for name in ("pad", "_pad")]
        modules = [str(getattr(method, "__module__", "")) for method in methods]
        return all(module.startswith("transformers.tokenization_utils") for module in modules)
    return collate is collators.default_data_collator or type(collate) is collators.DefaultDataCollator


def is_plain_batch(value: Any) -> bool:
    """One of transformers' mappings, whose `to` only moves the values in its `data`."""
    kind = type(value)
    return kind.__name__ in ("BatchEncoding", "BatchFeature") and kind.__module__.startswith("transformers.")


def stored_rows(dataset: Any, indices: Sequence[int]) -> list[dict[str, Any]] | None:
    """What a plain, unformatted table's `__getitems__` gives. That converts row by row; this joins the rows first."""
    if min(indices) < 0 or max(indices) >= len(dataset):
        return None
    if dataset._indices is not None:
        indices = dataset._indices.fast_gather(indices).column(0).to_pylist()
    return list(dataset.data.fast_gather(indices).combine_chunks().to_pylist())


def history(dataset: Any) -> str:
    """`datasets`' own fingerprint of where a table came from, and of the calls that have made it since."""
    return str(dataset._fingerprint)


def base_table(dataset: Any) -> int | None:
    """If a table is a selection of another's rows: a fingerprint of that one's length and of some of its rows."""
    if dataset._indices is None or not len(dataset.data):
        return None
    length = len(dataset.data)
    rows = dataset.data.fast_gather(np.linspace(0, length - 1, 16, dtype=np.int64))
    return fingerprint([length, rows.to_pylist()])


def row_fingerprints(dataset: Any) -> Any:
    """An array with the fingerprint of each row of a table, as stored: no transform runs."""
    blocks = dataset.with_format("arrow").iter(1000)
    rows = (row for block in blocks for row in zip(*map(_cells, block.columns), strict=True))
    return np.fromiter(map(fingerprint, rows), np.uint64, len(dataset))


def selected_rows(dataset: Any) -> Any:
    """Which rows of its table a shuffled or filtered dataset has; none are listed if it has all."""
    return np.empty(0) if dataset._indices is None else dataset._indices.column(0).to_numpy()


def end_rows(dataset: Any) -> int | None:
    """The fingerprint of a map-style dataset's first and last row, as stored: no transform runs."""
    if not is_table(dataset) or not len(dataset):
        return None
    rows = dataset.with_format("arrow")[[0, len(dataset) - 1]]
    return fingerprint(rows.to_pylist())


def _cells(column: Any) -> list[tuple[Any, bytes]]:
    """Lists come as arrays, which are quick to hash. A separator keeps the cells 1, 23 apart from 12, 3."""
    return [(cell, b"|") for cell in column.to_numpy()]


def _is_a(dataset: object, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), name, ()))


def _is_stored_as_is(feature: Any) -> bool:
    if type(feature) is dict:
        return all(map(_is_stored_as_is, feature.values()))
    name = type(feature).__name__ if type(feature).__module__.startswith("datasets.") else None
    return _is_stored_as_is(feature.feature) if name in ("List", "LargeList") else name in ("Value", "ClassLabel")


def _version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["datasets"].__version__.split(".")[:2]))


def _stages(stream: Any) -> set[str]:
    return {type(node).__name__ for node in _nodes(stream._ex_iterable)}


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for child in [node.ex_iterable] if hasattr(node, "ex_iterable") else getattr(node, "ex_iterables", ()):
        yield from _nodes(child)
