"""A loader's last captured state, for `checkpoint(on_failure=True)`, which asks for a new one at each update.

For most loaders only the position moves inside a pass, and nothing at all between passes. Looking at the loader again
would take longer than the rest of a small model's mark.
"""

from dataclasses import replace
from operator import is_
from typing import Any

from paceline.data import selection
from paceline.data.claim import Loader
from paceline.data.state import LoaderState, Order, Position, UserState


class RecentState:
    """`circumstances` are the cursor's own objects on which the state depends. They are compared by identity."""

    def __init__(self) -> None:
        self._state: LoaderState | None = None
        self._circumstances: list[Any] = []

    def note(self, state: LoaderState | None, circumstances: list[Any], loader: Loader) -> None:
        """Remember a state, unless the user's objects have a part in it."""
        is_plain = (
            state is not None
            and state.signature.order in (Order.SEQUENTIAL, Order.SHUFFLED)
            and state.signature.length is not None
            and state.now == UserState()
            and state.after_peek is None
            and not selection.may_select(loader.dataset)
        )
        self._state = state if is_plain else None
        self._circumstances = [*circumstances, loader.dataset, loader.batch_size] if is_plain else []

    def at(self, position: Position, circumstances: list[Any], loader: Loader) -> LoaderState | None:
        """The state at this position, if it follows from the remembered one."""
        state = self._state
        if state is None or not all(map(is_, self._circumstances, [*circumstances, loader.dataset, loader.batch_size])):
            return None
        if len(loader.dataset) != state.signature.length:  # type: ignore[arg-type]
            return None
        if position is state.position:
            return state
        are_inside = position.is_inside_epoch and state.position.is_inside_epoch
        return replace(state, position=position) if are_inside else None
