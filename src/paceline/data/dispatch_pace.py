"""Noticing that the main rank, which reads for all, cannot keep up. That work grows with the job, and no other does."""

import logging
import time
from collections.abc import Callable

_log = logging.getLogger("paceline")
_FIRST_STEPS = 2
"""They include the start of the workers, and the filling of a shuffle buffer."""
_FEWEST_STEPS = 5
_LEAST_SECONDS = 3
_MOST_SHARE = 0.3


class DispatchPace:
    """Times one pass on the main rank. It speaks at most once."""

    def __init__(self, ranks: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._ranks = ranks
        self._clock = clock
        self._steps = 0
        self._counted_from = 0.0
        self._step_began = 0.0
        self._dispatching = 0.0
        self._has_spoken = False

    def begin_step(self) -> None:
        """The loop asks for a batch."""
        self._step_began = self._clock()
        if self._steps == _FIRST_STEPS:
            self._counted_from = self._step_began

    def end_step(self) -> None:
        """All ranks' batches are read, and on their way."""
        self._steps += 1
        steps = self._steps - _FIRST_STEPS
        if steps <= 0 or self._has_spoken:
            return
        now = self._clock()
        self._dispatching += now - self._step_began
        is_known = steps >= _FEWEST_STEPS and self._dispatching >= _LEAST_SECONDS
        if is_known and (share := self._dispatching / (now - self._counted_from)) > _MOST_SHARE:
            self._has_spoken = True
            _log.warning(
                "Paceline: dispatch cannot keep up. The main process reads and sends the batches of all %s processes, "
                "and they wait for that %.0f%% of the time (%.0f ms in each step). Let each process read its own part: "
                "pass dispatch_batches=False for a stream of `datasets` with a shard for each, or split the data by "
                "rank and use prepare_data_loader(loader, presharded=True). If reading is what is slow, add workers.",
                f"{self._ranks:,}",
                100 * share,
                1000 * self._dispatching / steps,
            )
