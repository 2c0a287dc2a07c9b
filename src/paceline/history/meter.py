"""Timing a rank's loop. This reads the host's clock, and waits for neither a device nor another rank."""

import numbers
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from paceline.distributed import watchdog
from paceline.distributed.process import Runtime
from paceline.history.writer import HistoryWriter
from paceline.loop.iteration import Iteration
from paceline.loop.observer import NoObserver
from paceline.loop.state import Loop

_MOST_METRICS = 32
_clock = time.perf_counter


class Meter(NoObserver):
    """The observer of an ordinary run. It counts from the first batch, and writes once it is asked to."""

    def __init__(self, loop: Loop, world: Runtime) -> None:
        self._loop = loop
        self._world = world
        self._writer: HistoryWriter | None = None
        self._before_load: HistoryWriter | None = None
        """A load ends an attempt only if training goes on. A script may just be fetching its best model."""
        self._reset()

    def _reset(self) -> None:
        self._began: float | None = None
        self._began_at = 0.0
        self._first_update = 0
        self._asked_at = 0.0
        self._waited_at_ask = 0.0
        self._waited_elsewhere = 0.0
        """Of the thread's waits for other ranks: those before the loop, for a batch, and for a save."""
        self._data = self._saving = 0.0
        self._samples = self._saves = 0
        self._counted: tuple[int, int] = (-1, 0)
        """The number of the training pass, and how many of its samples are in `_samples`."""
        self._noted_update = -1
        self._workers: int | None = None
        self._metrics: dict[str, Any] = {}
        self._is_saving = False

    def _begin(self) -> None:
        self._began = _clock()
        self._began_at = time.time()
        self._first_update = self._noted_update = self._loop.progress
        self._waited_elsewhere = watchdog.seconds_waited()

    # The loop

    def before_batch(self, iteration: Iteration) -> None:
        if self._began is None:
            self._begin()
        self._waited_at_ask = watchdog.seconds_waited()
        self._asked_at = _clock()

    def on_batch(self, iteration: Iteration, batch: Any, rank: int) -> None:
        if self._asked_at:
            self._data += _clock() - self._asked_at
            self._waited_elsewhere += watchdog.seconds_waited() - self._waited_at_ask
            self._asked_at = 0.0

    def before_step(self) -> None:
        if self._began is None:
            self._begin()

    def on_step(self) -> None:
        update = self._loop.progress
        if update == self._noted_update:
            return
        self._noted_update = update
        if self._loop.last_iteration is not None:
            self._count_samples()
        if self._writer is not None:
            self._writer.note_update(self._totals())

    def on_log(self, values: object, step: object) -> None:
        if self._world.rank == 0 and isinstance(values, Mapping):
            self._keep_numbers(values, "")

    def on_load(self) -> None:
        if self._writer is not None:
            self._writer.freeze()
            self._before_load = self._writer
            self._writer = None
        self._reset()

    # The history

    def keep_history(self, project: str) -> None:
        if self._writer is None:
            self.end_history("loaded")
            if self._began is None:
                self._begin()
            self._count_samples()
            self._writer = HistoryWriter(self._world, project, self._totals, self._metrics, self._loop.trains)
            self._writer.start(self._began_at, self._first_update, self._workers)
            self._noted_update = -1
        self.on_step()  # A loop without an optimizer counts its batches here.

    @contextmanager
    def saving(self) -> Iterator[None]:
        if self._is_saving or self._began is None:
            yield
            return
        self._is_saving = True
        waited = watchdog.seconds_waited()
        start = _clock()
        try:
            yield
        finally:
            self._is_saving = False
            self._saving += _clock() - start
            self._waited_elsewhere += watchdog.seconds_waited() - waited

    def on_saved(self, update: int, seconds: float, kind: str) -> None:
        self._saves += 1
        if self._writer is not None:
            self._writer.note_save(update, seconds, kind)

    def end_history(self, cause: str) -> None:
        if self._before_load is not None and self._before_load.close(cause):
            self._before_load = None
        if self._writer is not None and self._writer.close(cause):
            self._writer = None
            self._reset()

    def _totals(self) -> tuple[float, ...]:
        """As `Totals`. Only the loop's thread may call this."""
        elapsed = _clock() - (self._began or 0.0)
        waiting = watchdog.seconds_waited() - self._waited_elsewhere
        at = self._began_at + elapsed
        return at, self._loop.progress, self._samples, elapsed, self._data, waiting, self._saving, self._saves

    def _count_samples(self) -> None:
        course = self._loop.course
        iteration = course.leader or course.last_leader or self._loop.last_iteration
        if iteration is None:
            return
        number, counted = self._counted
        if number != iteration.number:
            counted = 0
            self._workers = getattr(iteration.loader and iteration.loader(), "num_workers", None)
        self._samples += iteration.samples - counted
        self._counted = iteration.number, iteration.samples

    def _keep_numbers(self, values: Mapping[Any, Any], prefix: str) -> None:
        """The latest of each. A tensor stays on its device, and the writer's thread reads it."""
        for key, value in values.items():
            name = f"{prefix}{key}"
            if isinstance(value, Mapping):
                self._keep_numbers(value, f"{name}/")
            elif name in self._metrics or len(self._metrics) < _MOST_METRICS:
                if type(value) is torch.Tensor and value.numel() == 1:
                    self._metrics[name] = self._loop.progress, value.detach().clone()
                elif isinstance(value, numbers.Real):
                    self._metrics[name] = self._loop.progress, value
