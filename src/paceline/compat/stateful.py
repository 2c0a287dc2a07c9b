"""The three loaders as `StatefulDataLoader`s, for `isinstance` alone. This module needs torchdata."""

from torchdata.stateful_dataloader import StatefulDataLoader

from paceline.compat.loaders import DataLoaderDispatcher, DataLoaderShard, SkipDataLoader


class StatefulShard(DataLoaderShard, StatefulDataLoader):  # type: ignore[misc]
    """`DataLoaderShard(use_stateful_dataloader=True)`."""


class StatefulDispatcher(DataLoaderDispatcher, StatefulDataLoader):  # type: ignore[misc]
    """`DataLoaderDispatcher(use_stateful_dataloader=True)`."""


class StatefulSkipper(SkipDataLoader, StatefulDataLoader):  # type: ignore[misc]
    """`SkipDataLoader(use_stateful_dataloader=True)`."""


VARIANTS: dict[type, type] = {
    DataLoaderShard: StatefulShard,
    DataLoaderDispatcher: StatefulDispatcher,
    SkipDataLoader: StatefulSkipper,
}
