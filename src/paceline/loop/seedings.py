"""Evaluations under a fixed seed.

In torch, a script that seeds the generators before a pass decides that pass's order, masks and crops. A prepared
loader's are decided by its epoch. So a pass that begins under a seed which an earlier one had gets that one's epoch.
"""

import torch

from paceline.core import torch_private
from paceline.core.fingerprint import fingerprint

_KEPT = 8


class Seedings:
    """Notices that the script has called `torch.manual_seed` or `set_seed`. A loop's loaders share one of these."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """What was seeded so far is not meant for the next pass."""
        self._last = torch_private.last_seeding()
        self._state = fingerprint(torch.get_rng_state())

    def take(self) -> int | None:
        """A pass begins. If the script has seeded since the last, this gives a fingerprint of the generator."""
        before = self._last
        state_before = self._state
        self.forget()
        if all(now is then for now, then in zip(self._last, before, strict=True)):
            return None
        fresh = torch.Generator().manual_seed(torch.initial_seed())
        # Otherwise the seed was set and taken back, as `fork_rng` does, and nothing has drawn since the last pass.
        return self._state if self._state != state_before or self._state == fingerprint(fresh.get_state()) else None


def epoch_for(seeded: dict[int, int], seeding: int, epoch: int) -> int:
    """The epoch of the first pass under this seeding. `seeded` remembers that, and `epoch` is the upcoming one."""
    epoch = seeded[seeding] = seeded.pop(seeding, epoch)
    while len(seeded) > _KEPT:
        del seeded[next(iter(seeded))]
    return epoch
