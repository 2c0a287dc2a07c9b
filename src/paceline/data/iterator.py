"""The iterator of a prepared loader."""

import os
import weakref
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from paceline.core import nested, rng
from paceline.core.errors import ConfigurationError, DataError, DataWarning, warn
from paceline.data import device_transfer, distribution, partition, spec
from paceline.data.cursor import Run
from paceline.data.pipeline import Pipeline
from paceline.data.state import Position, Step
from paceline.data.workers.pool import ClosedWhenDropped
from paceline.distributed import objects

if TYPE_CHECKING:
    from paceline.data.loader import PreparedLoader

DESIGNATE = "Pass the training loader, and no other, in one prepare() call with the optimizer."


class Batches(ClosedWhenDropped):
    """Commits each step's position as its batch is handed over. It reads nothing until the first `next`."""

    def __init__(self, loader: "PreparedLoader") -> None:
        self._loader, self._progress = loader, loader._progress
        ordinal = self._progress.ordinal
        self._loop = self._progress.step
        self._owed = self._progress.step.epochs.begin_iteration(ordinal)
        self._record = self._progress.step.begin_iteration(ordinal)
        self._pipeline: Pipeline | None = None
        self._run: Run | None = None
        self._steps: Generator[Step, None, None] | None = None
        self._count = self._skipped = 0
        self._failed = self._is_placed = False
        self._on_host = self._progress.runtime.device.type == "cpu"
        self._process = os.getpid()
        self._record.loader = weakref.ref(loader)
        self._record.make_training_loader = weakref.WeakMethod(self._govern)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        record = self._record
        if self._failed:
            raise DataError("This pass failed earlier, and cannot go on without losing samples. Start another one.")
        if not record.live:
            raise StopIteration
        self._loop.observer.before_batch(record)
        try:
            step = None if self._owed else next(self._steps or self._begin(), None)
        except BaseException:
            self._failed = True
            self.close()
            raise
        if step is None or not self._commit(step):
            record.ran_out = True
            record.trained |= self._owed
            self.close()
            raise StopIteration
        batch = step.batches[self._progress.runtime.rank]
        if self._is_placed or not self._loader._places_batches or (self._on_host and device_transfer.is_on_host(batch)):
            return batch
        return nested.send_to_device(batch, self._progress.runtime.device, self._progress.options.config.non_blocking)

    def close(self) -> None:
        if not self._record.live:
            return
        self._loop.end_iteration(self._record)
        if self._steps is not None:
            self._steps.close()
        if self._pipeline is not None and self._run is not None:
            self._progress.close(self._pipeline, self._run, self._failed)
            if self._progress.options.reproducible and self._record.ran_out:
                # Ranks have drawn different amounts. What follows the pass must not depend on which rank this is.
                key = rng.derive(self._progress.seed, self._run.start.epoch, "after")
                rng.seed_loop(key, self._progress.runtime.device)

    def _commit(self, step: Step) -> bool:
        """Returns whether this rank has a batch in the step."""
        assert self._pipeline is not None and self._run is not None
        record, receipt, progress = self._record, step.receipt, self._progress
        share = receipt.row_counts[progress.runtime.rank]
        self._count += 1
        record.delivered += share is not None
        position = step.position if step.position.steps == self._count else step.position.moved(steps=self._count)
        progress.commit(self._pipeline, self._run, position)
        if share is None:
            return False
        record.batch_info = receipt
        record.rows += share.rows
        if not record.batch_infos or record.batch_infos[-1][1] != receipt:
            record.batch_infos.append((record.delivered, receipt))
        self._loop.note_batch(record)
        self._loop.observer.on_batch(record, step.batches[progress.runtime.rank], progress.runtime.rank)
        if progress.options.reproducible and receipt.places:
            record.key = rng.derive(progress.seed, step.position.epoch, "loop", receipt.places[progress.runtime.rank])
            rng.seed_loop(record.key, progress.runtime.device)
        return True

    def _govern(self) -> None:
        """This pass has entered `accumulate()`, so `global_batch_size` applies to it from the batch in hand on."""
        record, progress, pipeline, run = self._record, self._progress, self._pipeline, self._run
        assert pipeline is not None and run is not None and record.batch_info is not None and self._steps is not None
        surprise = self._loop.guessed_training_loader is not None and not progress.options.governed
        progress.govern(self._loader)
        record.is_training_loader = True
        if surprise:
            warn(
                "Paceline expected another loader to drive the training, so len(loader) and "
                f"gradient_accumulation_steps were those for that one until now. {DESIGNATE}",
                DataWarning,
            )
        if pipeline.layout.window is not None or (pipeline.layout.split and pipeline.layout.even):
            return
        receipt = record.batch_info
        cut = any(share is None or 0 < share.real < share.rows for share in receipt.row_counts)
        if record.delivered > 1 or self._skipped or receipt.strided or cut or pipeline.layout.split:
            raise ConfigurationError(
                f"global_batch_size must know the training loader before it gives batches. {DESIGNATE}"
            )
        self._steps.close()
        progress.close(pipeline, run, failed=False)
        progress.rewind(pipeline, run)
        progress.upcoming = replace(progress.upcoming, late=True)
        record.delivered = record.rows = 0
        record.batch_infos.clear()
        self._commit(next(self._begin()))  # The same batch again, now with its place in the update.

    def _begin(self) -> Generator[Step, None, None]:
        loader, progress = self._loader, self._progress
        pipeline = self._pipeline = progress.pipeline(loader)
        self._run, walk = progress.claim(pipeline, self._record, loader._skip)
        start = self._run.start
        progress.last_pass = self._record
        self._record.batch_size = pipeline.layout.size * progress.runtime.size
        if pipeline.layout.split_batches and pipeline.layout.batch_size is None:
            self._record.batch_size = 1
        if not start.started:
            self._share_generators()
        skip = max(loader._skip - max(start.steps, steps_taken(pipeline, start)), 0)
        self._count, self._skipped = start.steps + skip, skip
        name = f"{progress.name}/{progress.passes}/{start.epoch}/{self._count}"
        if progress.runtime.size > 1 and pipeline.layout.order != spec.SEQUENTIAL and not pipeline.layout.dispatch:
            self._record.start = f"epoch {start.epoch}, batch {self._count}"
            self._record.on_training = partial(
                distribution.check_in_step, progress.runtime, progress.name, self._loop, self._record.start
            )
        self._steps = pipeline.steps(progress.seed, start, skip, walk, name)
        self._is_placed = pipeline.is_copied = loader._places_batches and device_transfer.overlaps(
            progress.runtime.device
        )
        if self._is_placed:
            workers = pipeline.workers_from(start)
            copier = device_transfer.Copier(
                progress.runtime.device,
                progress.runtime.rank,
                owns_pinned=workers > 0,
                pins=loader.pin_memory and not workers,
                non_blocking=progress.options.config.non_blocking,
            )
            self._steps = copier.copied(self._steps, pipeline.may_read_ahead(start))
        return self._steps

    def _share_generators(self) -> None:
        runtime = self._progress.runtime
        if "torch" in self._loader._rng_types:
            torch.set_rng_state(objects.share(runtime, torch.get_rng_state()))
        if runtime.device.type != "cpu" and runtime.device.type in self._loader._rng_types:
            module = torch.get_device_module(runtime.device)
            module.set_rng_state(objects.share(runtime, module.get_rng_state(runtime.device)), runtime.device)


def steps_taken(pipeline: Pipeline, position: Position) -> int:
    """How many of this run's steps lie before a position, which another batch size may have reached."""
    layout = pipeline.layout
    if layout.batch_size is None or layout.is_stream or layout.split or pipeline.options.dropped_batches:
        return position.steps
    if layout.window is not None:
        return (
            partition.count_window_steps(partition.ceil_div(position.samples, layout.size), layout.window, layout.ranks)
            + position.offset
        )
    return partition.ceil_div(position.samples, layout.size * layout.ranks)
