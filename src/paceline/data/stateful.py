"""The prepared loader as a `StatefulDataLoader`. This module needs torchdata."""

from torchdata.stateful_dataloader import StatefulDataLoader

from paceline.data.loader import PreparedLoader


class PreparedStatefulLoader(PreparedLoader, StatefulDataLoader):  # type: ignore[misc]
    """Has torchdata's class as a base for `isinstance` alone."""
