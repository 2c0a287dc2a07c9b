"""The loaders as `StatefulDataLoader`s, for `isinstance` alone. This module needs torchdata."""

from torchdata.stateful_dataloader import StatefulDataLoader

from paceline.compat.loaders import DataLoaderAdapter, DataLoaderDispatcher, DataLoaderShard, SkipDataLoader


class StatefulAdapter(DataLoaderAdapter, StatefulDataLoader):  # type: ignore[misc]
    """`DataLoaderAdapter(use_stateful_dataloader=True)`."""


class StatefulShard(DataLoaderShard, StatefulDataLoader):  # type: ignore[misc]
    """`DataLoaderShard(use_stateful_dataloader=True)`."""


class StatefulDispatcher(DataLoaderDispatcher, StatefulDataLoader):  # type: ignore[misc]
    """`DataLoaderDispatcher(use_stateful_dataloader=True)`."""


class StatefulSkipper(SkipDataLoader, StatefulDataLoader):  # type: ignore[misc]
    """`SkipDataLoader(use_stateful_dataloader=True)`."""


VARIANTS: dict[type, type] = {
    DataLoaderAdapter: StatefulAdapter,
    DataLoaderShard: StatefulShard,
    DataLoaderDispatcher: StatefulDispatcher,
    SkipDataLoader: StatefulSkipper,
}
