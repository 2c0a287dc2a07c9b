"""The user's sampler and dataset together: telling them the epoch, and putting them where a position says."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader

from paceline.core.fingerprint import fingerprint
from paceline.data import sampling
from paceline.data.state import PickledState, Position, UserState
from paceline.data.user_state import DatasetState, Given, SamplerState, tell_epoch


class UserObjects:
    """`holders` are the objects whose RNGs and states decide the order, and `epoch_owners` those that may choose the
    epoch. A map-style dataset may not, because it can serve several loaders."""

    def __init__(
        self,
        loader: DataLoader[Any],
        holders: Sequence[Any],
        epoch_owners: Sequence[Any],
        given: Given,
        stream: Any = None,
    ) -> None:
        self.sampler = SamplerState(holders, given, stream)
        self.dataset = DatasetState(loader.dataset, given)
        self._loader = loader
        self._epoch_owners = _with_epochs(epoch_owners)

    @property
    def length_may_change(self) -> bool:
        """Whether restoring a position may give the dataset another length."""
        return self.dataset.carries or hasattr(self._loader.dataset, "set_epoch")

    def state(self) -> UserState:
        """As this process sees them now."""
        dataset = self.carried_dataset_state()
        return UserState(self.sampler.get(), dataset)

    def carried_dataset_state(self) -> PickledState:
        """The dataset's state, if that matters to its next epoch."""
        return self.dataset.get() if self.dataset.carries else None

    def attributes(self) -> int | None:
        """A fingerprint of what the samplers remember outside any state."""
        return self.sampler.attributes(self._loader.dataset)

    def rng_fingerprint(self) -> int:
        """Changes whenever something draws from the samplers' RNGs."""
        return fingerprint(self.sampler.rng_states())

    def set_epoch(self, epoch: int) -> None:
        """Tell all that have a `set_epoch`."""
        for target in self._epoch_targets():
            tell_epoch(target, epoch)

    def epochs_shown(self) -> list[int | None]:
        """The epochs that the `epoch_owners` say they are in."""
        shown: list[Any] = [getattr(owner, "epoch", None) for owner in self._epoch_owners]
        return [operator.index(epoch) if hasattr(epoch, "__index__") else None for epoch in shown]

    def leave_at(self, position: Position, read_ahead: bool) -> UserState:
        """Leave them as they were after the last batch that the loop took. Returns the next epoch's origin."""
        self.sampler.put(position.sampler, samplers=read_ahead)
        workers = position.worker_positions
        if not workers or not self.dataset.carries:
            return UserState()
        if not position.workers:
            self.dataset.put(workers[0].state if read_ahead else None)
            return UserState()
        if not self._loader.persistent_workers:
            return UserState()
        origins = position.origin.worker_datasets or (None,) * len(workers)
        states = [worker.state or origin for worker, origin in zip(workers, origins, strict=True)]
        return UserState(worker_datasets=tuple(states))

    def back_up(self, epoch: int) -> Callable[[], None]:
        """What puts them back as they are now. Those that do not show their epoch are taken to be in `epoch`."""
        state = self.state()
        epochs = [(target, getattr(target, "epoch", epoch)) for target in self._epoch_targets()]

        def undo() -> None:
            for target, its_epoch in epochs:
                tell_epoch(target, its_epoch)
            self.sampler.put(state.sampler)
            self.dataset.put(state.dataset)

        return undo

    def _epoch_targets(self) -> list[Any]:
        return _with_epochs([*sampling.all_samplers(self._loader), self._loader.dataset])


def _with_epochs(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if hasattr(value, "set_epoch")]
