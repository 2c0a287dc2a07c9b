"""Seeding a worker's global generators as its stream opens, so that what holds under torch's loader holds here.

Streams rely on two things to shuffle alike in all workers before each takes its part: `torch.initial_seed()` less the
worker's id is the same in all, and a generator stays as the `worker_init_fn` has left it.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from paceline.core import rng, torch_private
from paceline.core.fingerprint import fingerprint
from paceline.data import held
from paceline.data.stream import web_shards

_SETTERS: Sequence[Callable[[Any], Any]] = (torch.set_rng_state, np.random.set_state, random.setstate)
_SEEDERS: Sequence[Callable[[int], Any]] = (torch.default_generator.manual_seed, np.random.seed, random.seed)


class WorkerSeeds:
    """What one worker's generators were like when it had started."""

    def __init__(self) -> None:
        self._chosen: dict[int, Any] = {}
        """The states that the `worker_init_fn` has set, by their place in a `HostState`."""
        self._held: list[tuple[Any, Any]] | None = None
        self._counts: dict[str, int] = {}
        self.persists = False

    def initialise(self, users_function: Callable[[], None]) -> None:
        """Run the `worker_init_fn`, and see what it seeds."""
        before = rng.host_state()
        users_function()
        pairs = enumerate(zip(before, rng.host_state(), strict=True))
        self._chosen = {place: new for place, (old, new) in pairs if fingerprint(old) != fingerprint(new)}

    def apply(self, worker_seed: int, epoch: int) -> None:
        """After the generators have been seeded by the worker's own key."""
        torch_private.show_initial_seed(worker_seed)
        for place, state in self._chosen.items():
            if self.persists and epoch:
                _SEEDERS[place](_later_seed(state, epoch))
            else:
                _SETTERS[place](state)

    def apply_to_held(self, generators: Sequence[Any], epoch: int) -> None:
        """A persistent worker would go on drawing from the last epoch's state, which a resumed one does not have."""
        if not self.persists:
            return
        if self._held is None:
            self._held = [(generator, held.state_of(generator)) for generator in generators]
        for generator, state in self._held:
            if epoch:
                held.seed(generator, _later_seed(state, epoch))
            else:
                held.set_state(generator, state)

    def count_epochs(self, dataset: Any, epoch: int) -> None:
        """Likewise, it would have counted the epochs in a webdataset's stages."""
        for name, (values, key) in web_shards.settings(dataset).items() if self.persists else ():
            if key == "epoch":
                values[key] = self._counts.setdefault(name, values[key]) + epoch


def _later_seed(state: Any, epoch: int) -> int:
    """Workers that began alike stay alike."""
    return rng.derive(fingerprint(state), epoch) & 0xFFFFFFFF
