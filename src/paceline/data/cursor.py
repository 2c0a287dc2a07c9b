"""A loader's place from pass to pass."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from paceline.core.errors import DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data import partition, spec, validate
from paceline.data.map_style.order import Walk
from paceline.data.pipeline import Pipeline
from paceline.data.spec import LoaderOptions
from paceline.data.state import Carry, Frozen, LoaderState, Position
from paceline.data.user_state import Given
from paceline.data.workers.pool import Pool
from paceline.distributed.process import Runtime
from paceline.loop import iteration
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop

Loader = DataLoader[Any]


@dataclass(eq=False)
class Run:
    """A pass that has taken its place."""

    record: Iteration
    start: Position
    position: Position
    dataset_before: Frozen
    previous: Position
    """Before the batch in hand."""
    generators_left: int = 0
    """The fingerprint of the user's generators as this pass last set them."""
    outer: "Run | None" = None
    """A pass over the same loader that was live when this one began."""


class Cursor:
    """Shared by a prepared loader and its `skip_first_batches` views. Methods take the loader, to form no cycle."""

    def __init__(
        self, step: Loop, runtime: Runtime, options: LoaderOptions, ordinal: int, seed: int, persistent: bool
    ) -> None:
        self.step, self.runtime, self.options, self.ordinal = step, runtime, options, ordinal
        self.seed, self.persistent = seed, persistent
        self.name = ""
        """Identifies the loader among the ranks."""
        self.longest: int | None = None
        self.upcoming = Position()
        self.following = 0
        """The least epoch that the pass after `upcoming` may have."""
        self.run: Run | None = None
        self.last_pass: Iteration | None = None
        self.passes = self.peeks = 0
        self.trains = False
        """The loop has trained on this loader."""
        self.given: Given = {}
        self.pool: Pool | None = None
        self.bookmark: LoaderState | None = None
        """A position that `load_state` restored without seeking."""
        self._walk: Walk | None = None
        self._copied: LoaderState | None = None
        self._arrived_with: LoaderState | None = None
        self._epochs_seen: list[int | None] | None = None

    def govern(self, loader: Loader) -> None:
        """Lay the loader's batches out in updates of `global_batch_size`, or raise if they cannot be."""
        self.step.num_steps = partition.ceil_div(
            spec.micro_batches(loader, self.options, self.runtime), self.runtime.size
        )
        self.options = replace(self.options, governed=True)
        guess, self.step.guessed_training_loader = (
            self.step.guessed_training_loader and self.step.guessed_training_loader(),
            None,
        )
        if guess is not None and guess is not self and not guess.upcoming.offset:
            guess.options = replace(guess.options, governed=False)

    def rewind(self, pipeline: Pipeline, run: Run) -> None:
        """Make the next pass start where `run` did."""
        self.upcoming, self.run = run.start, None
        if not run.start.started and fingerprint(pipeline.sampler_state.generator_states()) == run.generators_left:
            pipeline.sampler_state.put(run.start.origin.sampler)
        if not run.start.workers:
            pipeline.dataset_state.put(run.dataset_before)

    def before_copy(self, state: Callable[[], LoaderState]) -> None:
        self._copied = self._arrived_with or state()

    def __getstate__(self) -> dict[str, Any]:
        left_out = dict.fromkeys(("run", "last_pass", "pool", "_walk", "_copied"))
        # The copy's sampler and dataset have read ahead. It sets them right on first use, when it is whole.
        return {**vars(self), **left_out, "_arrived_with": self._copied, "name": f"{self.name}+"}

    def pipeline(self, loader: Loader) -> Pipeline:
        """The loader's present set-up, with the position brought up to date."""
        pipeline = self.bare_pipeline(loader)
        if (state := self._arrived_with) is not None:
            validate.check(state, pipeline, same_on_all_ranks=True)
            self._arrived_with, bookmark = None, self.bookmark
            self.go_to(pipeline, state)
            self.bookmark = bookmark
        seen, self._epochs_seen = self._epochs_seen, _epochs_shown(pipeline)
        # A script may call set_epoch on its sampler or stream, and not on the loader.
        if seen is not None and not (self.run and self.run.record.live and self.run.record.delivered > 1):
            for before, now in zip(seen, self._epochs_seen, strict=False):
                if now is not None and now != before:
                    self.set_epoch(pipeline, now)
                    break
        return pipeline

    def set_epoch(self, pipeline: Pipeline, epoch: int) -> None:
        run = self.run
        if run is None or not run.record.live or run.record.is_peek:
            self.settle(pipeline)
        if epoch != self.upcoming.epoch:
            lanes = self.upcoming.origin.lanes
            self.upcoming, self.following, self._walk = Position(epoch, origin=Carry(lanes=lanes)), 0, None
        self.tell_epoch(pipeline, epoch)

    def settle(self, pipeline: Pipeline) -> None:
        """Put the last pass behind. After a peek, the next one starts where that did."""
        run, self.run = self.run, None
        if run is not None:
            self.trains |= run.record.trained
            self.peeks = self.peeks + 1 if run.record.is_peek else 0
            if run.record.is_peek:
                self.rewind(pipeline, run)
            left_early = not (run.record.completed or run.position.finished)
            if (
                left_early
                and not (pipeline.layout.is_stream and run.start.workers)
                and pipeline.sampler_state.hold_an_iterator()
            ):
                warn(
                    "The sampler or stream goes on from one pass to the next, and the last pass had read ahead of the "
                    "loop, so some samples are skipped. Keep one iterator over the loader, or give it a state_dict.",
                    DataWarning,
                )
            if self.peeks == 3 and pipeline.layout.order != spec.SEQUENTIAL:
                warn(
                    "next(iter(loader)) gives the same batch each time, because a look at one batch does not count as "
                    "a pass. For different batches, keep one iterator and call next on that.",
                    DataWarning,
                )

    def claim(self, pipeline: Pipeline, record: Iteration, skip: int) -> tuple[Run, Walk | None]:
        """Start a pass at the upcoming position."""
        previous = self.run
        if previous is None or previous.record not in record.companions:
            self.settle(pipeline)
        self._use_bookmark(pipeline, record, skip)
        if self.upcoming.finished and self.step.epochs.awaits_first_turn:
            # A look at the data before the loop must find some. The first turn restores the position again.
            self.upcoming = Position(self.upcoming.epoch)
        walk, self._walk = self._walk, None
        if walk is None:
            self.tell_epoch(pipeline, self.upcoming.epoch)
        start = pipeline.begin(self.upcoming)
        walk = walk or self._open_walk(pipeline, start)
        before = (
            pipeline.dataset_state.get() if start.started and pipeline.dataset_state.carries else start.origin.dataset
        )
        outer = previous if previous and previous.record.live and not previous.record.is_peek else None
        if outer is not None and not (outer.record.trained or self.step.work == 0):
            outer = None
        if previous is not None and outer is None and previous.record not in record.companions:
            iteration.take_off_stack(previous.record)  # If its iterator is still around, it is no part of the loop.
        self.run = Run(record, start, start, before, start, outer=outer)
        self.upcoming, self.following = Position(max(start.epoch + 1, self.following)), 0
        self.passes += 1
        pipeline.pool, self.pool = self.pool, None
        record.trained = start.started and (self.step.has_optimizer or self.step.work > 0) and start.finished
        return self.run, walk

    def commit(self, pipeline: Pipeline, run: Run, position: Position) -> None:
        run.previous, run.position = run.position, position
        if self.run is not run:
            if self.run is not None and self.run.record.live and self.run.record in run.record.companions:
                warn(
                    "Two passes over one loader run side by side, and a checkpoint holds only one. Prepare two loaders.",
                    DataWarning,
                )
            self.run = run
        if run.record.delivered == 1:
            self.given.clear()
            # A loader that is zipped with this one may share its generator, and must not draw the same order.
            pipeline.sampler_state.put(None if run.start.started else position.sampler, samplers=False)
            run.generators_left = fingerprint(pipeline.sampler_state.generator_states())

    def close(self, pipeline: Pipeline, run: Run, failed: bool) -> None:
        ran_out = run.record.ran_out and not run.start.finished
        # Workers that keep state have read past what the loop took.
        pipeline.close(keep_workers=not failed and (ran_out or not pipeline.dataset_state.carries))
        self.pool = self.pool or pipeline.pool
        self.given.clear()
        if self.run is not run:
            return
        self.upcoming = replace(self.upcoming, origin=self.leave(pipeline, run.position, read_ahead=not ran_out))
        run.generators_left = fingerprint(pipeline.sampler_state.generator_states())
        if not (ran_out or run.position.finished or self.step.drives(run.record)) and run.position.marks:
            # An evaluation that stops early must see the same samples each time, or its results cannot be compared.
            pipeline.dataset_state.put(run.start.origin.dataset if not run.start.workers else None)
            self.upcoming = replace(self.upcoming, origin=Carry(lanes=run.start.origin.lanes))
        self._epochs_seen = _epochs_shown(pipeline)
        if run.outer is not None and run.outer.record.live and not run.record.trained:
            self.run = run.outer

    def where(self) -> Position:
        """Where a run that resumed from now would go on."""
        run = self.run
        if run is None:
            return self.upcoming
        if run.record.live:
            return run.position
        if run.record.is_peek:
            return run.start
        return run.position if self.step.was_interrupted(run.record) else self.upcoming

    def bare_pipeline(self, loader: Loader) -> Pipeline:
        return Pipeline(loader, self.options, self.runtime, self.given)

    def go_to(self, pipeline: Pipeline, state: LoaderState, checks_length: bool = True) -> None:
        position, dataset = state.position, pipeline.loader.dataset
        self.seed, self.persistent, self.upcoming, self.following = (
            state.seed,
            state.persistent,
            position,
            state.next_epoch,
        )
        self.run = self.pool = self.bookmark = self._walk = self._arrived_with = None
        self.tell_epoch(pipeline, position.epoch)
        pipeline.sampler_state.put(state.now.sampler, samplers=not position.started)
        pipeline.dataset_state.put(state.now.dataset)
        if checks_length and position.started:
            validate.check_length(state.shape, pipeline.layout.shape(dataset, self.runtime))
        if position.started:
            # Now, so that another order is refused by the call that loads it. The pass takes over from here.
            self._walk = self._open_walk(pipeline, position)
        compared = state.attributes is not None and not pipeline.layout.split
        if compared and state.attributes != pipeline.sampler_state.attributes(dataset):
            warn(
                "The attributes of the sampler or stream differ from those at the save. If it remembers anything "
                "from one epoch to the next, its order now differs from the uninterrupted run's: give it "
                "state_dict and load_state_dict.",
                DataWarning,
            )
        self._epochs_seen = _epochs_shown(pipeline)

    def _open_walk(self, pipeline: Pipeline, start: Position) -> Walk | None:
        if pipeline.layout.is_stream or start.finished or (pipeline.layout.dispatch and self.runtime.rank > 0):
            return None
        return pipeline.walk(self.seed, start, draws_first=not self.persistent or start.epoch == 0)

    def _use_bookmark(self, pipeline: Pipeline, record: Iteration, skip: int) -> None:
        saved = self.bookmark
        if saved is None or saved.position.epoch != self.upcoming.epoch or self.upcoming.started:
            self.bookmark = None
        elif skip == saved.position.steps:
            self.go_to(pipeline, saved)
        elif not skip:
            record.caveat = (
                f"The checkpoint was saved {saved.position.steps} batches into epoch {saved.position.epoch}, and "
                "training starts that epoch again. To go on where it stopped, use resume(), "
                "use_stateful_dataloader=True or skip_first_batches."
            )

    def leave(self, pipeline: Pipeline, position: Position, read_ahead: bool) -> Carry:
        """Leave the sampler and the dataset as they were after the last batch that the loop took."""
        pipeline.sampler_state.put(position.sampler, samplers=read_ahead)
        if not position.marks or not pipeline.dataset_state.carries:
            return Carry()
        if not position.workers:
            pipeline.dataset_state.put(position.marks[0].state if read_ahead else None)
        if not position.workers or not pipeline.loader.persistent_workers:
            return Carry()
        origins = position.origin.lanes or (None,) * len(position.marks)
        return Carry(lanes=tuple(mark.state or origin for mark, origin in zip(position.marks, origins, strict=True)))

    def tell_epoch(self, pipeline: Pipeline, epoch: int) -> None:
        for target in (*pipeline.samplers, pipeline.loader.dataset):
            if hasattr(target, "set_epoch"):
                target.set_epoch(epoch)
        self._epochs_seen = _epochs_shown(pipeline)


def _epochs_shown(pipeline: Pipeline) -> list[int | None]:
    """The epochs that samplers and streams say they are in. A map-style dataset may serve several loaders."""
    targets = pipeline.samplers or ([pipeline.loader.dataset] if pipeline.layout.order == spec.STREAM else [])
    shown = [getattr(target, "epoch", None) for target in targets if hasattr(target, "set_epoch")]
    return [operator.index(epoch) if hasattr(epoch, "__index__") else None for epoch in shown]  # type: ignore[arg-type]
