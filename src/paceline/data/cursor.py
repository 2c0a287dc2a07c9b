"""Where a loader's next iteration starts. Only `Cursor`'s methods change that.

1. `claim` gives an iteration the `upcoming` position, and makes the next epoch the upcoming one.
2. `commit` records each step as its batch is handed over. A position is never worked out backwards from a later one.
3. `release` leaves the user's sampler and dataset as they were after the last batch that the loop took.
4. The next `claim` or `set_epoch` puts that iteration behind. If it was only a peek, its start is upcoming again.

`capture` gives the state for a checkpoint at any moment, and `go_to` goes back to one.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader

from paceline.core import pickling
from paceline.core.errors import DataWarning, warn
from paceline.data import partition, selection, validate
from paceline.data.loader_options import LoaderOptions, micro_batches_in_update
from paceline.data.spec import LoaderSpec, describe
from paceline.data.state import LoaderState, PickledState, Position, UserState, WorkerPosition
from paceline.data.user_state import DatasetState, Given
from paceline.data.workers.pool import Pool
from paceline.distributed.topology import Topology
from paceline.loop.iteration import Iteration, take_off_stack
from paceline.loop.state import Loop

Loader = DataLoader[Any]


@dataclass(eq=False)
class Claim:
    """The part of an epoch that one iteration has taken."""

    iteration: Iteration
    start: Position
    position: Position
    """After the batch in hand."""
    previous: Position
    """Before the batch in hand."""
    dataset_at_start: PickledState
    outer: "Claim | None"
    """That of an iteration over the same loader, which was live when this one began."""
    rngs_left: int = 0
    """The fingerprint of the user's RNGs as this iteration last set them."""
    long_selection: int | None = None
    """Kept, because some loops ask for the loader's state after every batch."""


class Cursor:
    """Shared by a prepared loader and its `skip_first_batches` views. It refers to none of them, to form no cycle."""

    _PICKLED = (
        *("loop", "topology", "options", "ordinal", "seed", "persistent", "name", "longest", "upcoming", "next_epoch"),
        *("iterations", "peeks", "trains", "given", "pending_seek", "_arrived_with", "_epochs_seen"),
    )

    def __init__(
        self,
        loop: Loop,
        topology: Topology,
        options: LoaderOptions,
        ordinal: int,
        seed: int,
        persistent: bool,
        name: str,
        longest: int | None,
    ) -> None:
        self.loop = loop
        self.topology = topology
        self.options = options
        self.ordinal = ordinal
        """The loader's number among those of its accelerator."""
        self.seed = seed
        self.persistent = persistent
        self.name = name
        """Identifies the loader among the ranks."""
        self.longest = longest
        """If each rank has its own data: the most steps that any of them has."""
        self.upcoming = Position()
        self.next_epoch = 0
        """The least epoch that the iteration after `upcoming` may have."""
        self.iterations = 0
        self.peeks = 0
        """How many of the last iterations were peeks."""
        self.trains = False
        """The loop has trained on this loader."""
        self.given: Given = {}
        self.pending_seek: LoaderState | None = None
        """A position that `load_state` restored without seeking. `skip_first_batches` may still ask for it."""
        self._arrived_with: LoaderState | None = None
        """In a copy: where it is to go on first use, when its sampler and dataset are all there."""
        self._epochs_seen: list[int | None] | None = None
        self._reset_unpickled()

    def _reset_unpickled(self) -> None:
        self.latest: Claim | None = None
        """Until it is put behind."""
        self.last_iteration: Iteration | None = None
        self._pool: Pool | None = None
        self._sought: Any = None
        """What the source's `seek` gave for `upcoming`."""
        self._for_copy: LoaderState | None = None

    def before_copy(self, loader: Loader) -> None:
        """The loader is about to be pickled. The copy's sampler and dataset will have read ahead, and must go back."""
        self._for_copy = self._arrived_with or self.capture(loader)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self, self._PICKLED, _arrived_with=self._for_copy, name=f"{self.name}+")

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.unpack(self, state, self._PICKLED)
        self._reset_unpickled()

    # The loader's set-up

    def describe(self, loader: Loader, options: LoaderOptions | None = None) -> LoaderSpec:
        """The loader's present set-up, or the one that it would have with other `options`. This changes nothing."""
        return describe(loader, options or self.options, self.topology.data, self.given)

    def refresh(self, loader: Loader) -> LoaderSpec:
        """`describe`, after catching up with a copy's arrival, and with a `set_epoch` on the sampler or stream."""
        spec = self.describe(loader)
        if (state := self._arrived_with) is not None:
            validate.check(state, spec, same_on_all_ranks=True)
            pending_seek = self.pending_seek
            self.go_to(spec, state)
            self.pending_seek = pending_seek
        seen = self._epochs_seen
        self._epochs_seen = spec.user.epochs_shown()
        latest = self.latest
        if seen is not None and not (latest and latest.iteration.live and latest.iteration.delivered > 1):
            for before, now in zip(seen, self._epochs_seen, strict=False):
                if now is not None and now != before:
                    self.set_epoch(spec, now)
                    break
        return spec

    def join(self, loop: Loop, ordinal: int) -> None:
        """Follow another accelerator from now on."""
        self.loop = loop
        self.ordinal = ordinal

    def make_presharded(self, longest: int) -> None:
        """From now on each rank has its own data, with at most this many steps."""
        self.options = replace(self.options, presharded=True)
        self.longest = longest

    def make_training_loader(self, loader: Loader, is_guess: bool = False) -> None:
        """Lay the loader's batches out in updates of `global_batch_size`, or raise if they cannot be."""
        ranks = self.topology.data.size
        self.loop.set_window_size(partition.ceil_div(micro_batches_in_update(loader, self.options, ranks), ranks))
        self.options = replace(self.options, is_training_loader=True)
        earlier_guess = self.loop.guessed_training_loader and self.loop.guessed_training_loader()
        self.loop.guess_training_loader(weakref.ref(self) if is_guess else None)
        if earlier_guess is not None and earlier_guess is not self and not earlier_guess.upcoming.offset:
            earlier_guess.options = replace(earlier_guess.options, is_training_loader=False)

    def set_epoch(self, spec: LoaderSpec, epoch: int) -> None:
        """Choose the next iteration's epoch. A position that is upcoming in that epoch is kept."""
        if self.latest is None or not self.latest.iteration.live or self.latest.iteration.is_peek:
            self._put_behind(spec)
        if epoch != self.upcoming.epoch:
            self._begin_epoch(epoch, UserState(worker_datasets=self.upcoming.origin.worker_datasets))
        self._tell_epoch(spec, epoch)

    # One iteration

    def claim(self, spec: LoaderSpec, iteration: Iteration, skip: int) -> tuple[Claim, Any]:
        """Start an iteration at the upcoming position. Returns its claim, and what the source's `seek` gave."""
        previous = self.latest
        is_beside_previous = previous is not None and previous.iteration in iteration.companions
        if not is_beside_previous:
            self._put_behind(spec)
        self._use_pending_seek(spec, iteration, skip)
        if self.upcoming.finished and self.loop.epochs.awaits_first_turn:
            # A look at the data before the loop must find some. The first turn restores the position again.
            self.upcoming = Position(self.upcoming.epoch)
        start, sought = self._open_upcoming(spec)
        dataset = spec.user.dataset.get() if start.started and spec.user.dataset.carries else start.origin.dataset
        outer = previous if previous is not None and self._goes_on_around(previous.iteration) else None
        if previous is not None and outer is None and not is_beside_previous:
            take_off_stack(previous.iteration)  # If its iterator is still around, it is no part of the loop.
        self.latest = Claim(iteration, start, start, start, dataset, outer)
        self.last_iteration = iteration
        self._begin_epoch(max(start.epoch + 1, self.next_epoch), UserState())
        self.iterations += 1
        iteration.trained = start.started and start.finished and (self.loop.has_optimizer or self.loop.work > 0)
        return self.latest, sought

    def lend_pool(self) -> Pool | None:
        """The persistent workers, for one iteration alone. `release` takes them back."""
        pool = self._pool
        self._pool = None
        return pool

    def commit(self, spec: LoaderSpec, claim: Claim, position: Position) -> None:
        """A step is handed over, and `position` is the one after it."""
        claim.previous = claim.position
        claim.position = position
        if self.latest is not claim:
            if self.latest and self.latest.iteration.live and self.latest.iteration in claim.iteration.companions:
                warn(
                    "Two passes over one loader run side by side, and a checkpoint holds only one. Prepare two "
                    "loaders.",
                    DataWarning,
                )
            self.latest = claim
        if claim.iteration.delivered == 1:
            self.given.clear()
            # A loader that is zipped with this one may share its RNG, and must not draw the same order.
            spec.user.sampler.put(None if claim.start.started else position.sampler, samplers=False)
            claim.rngs_left = spec.user.rng_fingerprint()

    def release(self, spec: LoaderSpec, claim: Claim, ran_out: bool, pool: Pool | None) -> None:
        """The iteration has ended, and so have its workers, other than the persistent ones in `pool`."""
        self._pool = self._pool or pool
        self.given.clear()
        if self.latest is not claim:
            return
        origin = spec.user.leave_at(claim.position, read_ahead=not ran_out)
        claim.rngs_left = spec.user.rng_fingerprint()
        stopped_early = not (ran_out or claim.position.finished)
        if stopped_early and claim.position.worker_positions and not self.loop.drives(claim.iteration):
            # An evaluation that stops early must see the same samples each time, or its results cannot be compared.
            spec.user.dataset.put(None if claim.start.workers else claim.start.origin.dataset)
            origin = UserState(worker_datasets=claim.start.origin.worker_datasets)
        self.upcoming = replace(self.upcoming, origin=origin)
        self._epochs_seen = spec.user.epochs_shown()
        if claim.outer is not None and claim.outer.iteration.live and not claim.iteration.trained:
            self.latest = claim.outer

    def start_over_late(self, spec: LoaderSpec, claim: Claim) -> None:
        """Make a released claim's start upcoming again, as that of a window whose first step has been dealt."""
        self._rewind(spec, claim)
        self.upcoming = replace(self.upcoming, late=True)

    # Saving

    def resumes_at(self) -> Position:
        """Where a run that resumed from now would go on, if the loop is done with the batch in hand."""
        claim = self.latest
        if claim is None:
            return self.upcoming
        if claim.iteration.live:
            return claim.position
        if claim.iteration.is_peek:
            return claim.start
        return claim.position if self.loop.was_interrupted(claim.iteration) else self.upcoming

    def next_start(self) -> Position:
        """Where the next iteration will start."""
        return self.latest.start if self.latest is not None and self.latest.iteration.is_peek else self.upcoming

    def has_untouched_batch(self, loader: Loader) -> bool:
        """Whether the training loop holds a batch that it has done nothing with, as at the top of its body."""
        claim = self.latest
        if claim is None or self.resumes_at() is not claim.position or claim.previous is claim.position:
            return False
        is_training = self.loop.backwards > 0 and (self.trains or claim.iteration.trained)
        if not is_training or claim.iteration.work_at_batch != self.loop.work:
            return False
        # Unless the position holds it, a dataset's state from before the batch is gone.
        return bool(claim.position.worker_positions) or not DatasetState(loader.dataset).carries

    def capture(self, loader: Loader, before_batch: bool = False) -> LoaderState:
        """The state from which a resumed run goes on: after the batch in hand or, with `before_batch`, at it."""
        spec = self.refresh(loader)
        claim = self.latest
        position = claim.previous if claim is not None and before_batch else self.resumes_at()
        is_at_start = claim is not None and position is claim.start
        now = UserState(position.origin.sampler, claim.dataset_at_start) if claim and is_at_start else spec.user.state()
        next_epoch = self.next_epoch if position is self.upcoming else self.upcoming.epoch
        is_between_epochs = position.finished or not (position.started or is_at_start)
        attributes = spec.user.attributes() if is_between_epochs else None
        signature = spec.signature(self._long_selection(loader))
        return LoaderState(signature, self.seed, position, next_epoch, now, self.persistent, attributes)

    # Restoring

    def back_up(self, loader: Loader) -> Callable[[], None]:
        """What takes the loader, its sampler and its dataset back to where they are now."""
        fields = vars(self).copy()
        given = self.given.copy()
        window_size = self.loop.num_steps
        guess = self.loop.guessed_training_loader
        undo_users_objects = self.describe(loader).user.back_up(self.resumes_at().epoch)

        def undo() -> None:
            vars(self).update(fields)
            self.given.clear()
            self.given.update(given)
            self.loop.set_window_size(window_size)
            self.loop.guess_training_loader(guess)
            undo_users_objects()

        return undo

    def go_to(self, spec: LoaderSpec, state: LoaderState) -> None:
        """Go to a state that fits. Raises `ResumeError` if the restored sampler or dataset turns out to differ."""
        position = state.position
        self.seed = state.seed
        self.persistent = state.persistent
        self.upcoming = position
        self.next_epoch = state.next_epoch
        self.latest = self._pool = self.pending_seek = self._sought = self._arrived_with = None
        self._tell_epoch(spec, position.epoch)
        spec.user.sampler.put(state.now.sampler, samplers=not position.started)
        spec.user.dataset.put(state.now.dataset)
        if position.started:
            validate.check_length(state, spec)
            # Now, so that another order is refused by the call that loads it. The iteration takes over from here.
            self._sought = self._seek(spec, position)
        is_comparable = state.attributes is not None and not spec.distribution.has_own_data
        if is_comparable and state.attributes != spec.user.attributes():
            warn(
                "The attributes of the sampler or stream differ from those at the save. If it remembers anything "
                "from one epoch to the next, its order now differs from the uninterrupted run's: give it "
                "state_dict and load_state_dict.",
                DataWarning,
            )
        self._epochs_seen = spec.user.epochs_shown()

    def go_past(self, spec: LoaderSpec, state: LoaderState) -> None:
        """Go to the start of the epoch after that of a state whose epoch is finished."""
        self.go_to(spec, state)
        epoch = max(state.position.epoch + 1, state.next_epoch)
        self._begin_epoch(epoch, spec.user.leave_at(state.position, read_ahead=True))
        self._tell_epoch(spec, epoch)

    def go_to_epoch_start(self, spec: LoaderSpec, state: LoaderState, with_origin: bool) -> None:
        """Go to the start of the state's epoch. `with_origin` puts the sampler and the dataset back there too."""
        position = state.position
        if not with_origin:
            origin = UserState()
        elif position.started:
            origin = position.origin
        else:
            origin = replace(state.now, worker_datasets=position.origin.worker_datasets)
        start = Position(position.epoch, origin=UserState(worker_datasets=origin.worker_datasets))
        self.go_to(spec, replace(state, position=start, now=origin, attributes=None))

    def go_to_on_request(self, spec: LoaderSpec, state: LoaderState) -> None:
        """Go to the start of the state's epoch, and to the state itself if the script skips just that many batches."""
        self.go_to_epoch_start(spec, state, with_origin=True)
        self.pending_seek = state

    def _begin_epoch(self, epoch: int, origin: UserState) -> None:
        self.upcoming = Position(epoch, origin=origin)
        self.next_epoch = 0
        self._sought = None

    def _tell_epoch(self, spec: LoaderSpec, epoch: int) -> None:
        spec.user.set_epoch(epoch)
        self._epochs_seen = spec.user.epochs_shown()

    def _seek(self, spec: LoaderSpec, start: Position) -> Any:
        return spec.source.seek(self.seed, start, draws_first=not self.persistent or start.epoch == 0)

    def _open_upcoming(self, spec: LoaderSpec) -> tuple[Position, Any]:
        sought = self._sought
        self._sought = None
        if sought is None:
            self._tell_epoch(spec, self.upcoming.epoch)
        if self.upcoming.started:
            start = self.upcoming
            _warn_of_other_workers(spec, start)
        else:
            start = _with_origin(spec, self.upcoming)
        return start, sought or self._seek(spec, start)

    def _goes_on_around(self, iteration: Iteration) -> bool:
        """Whether the loop over an earlier iteration will go on after one that begins now."""
        return iteration.live and not iteration.is_peek and (iteration.trained or self.loop.work == 0)

    def _use_pending_seek(self, spec: LoaderSpec, iteration: Iteration, skip: int) -> None:
        saved = self.pending_seek
        if saved is None or saved.position.epoch != self.upcoming.epoch or self.upcoming.started:
            self.pending_seek = None
        elif skip == saved.position.steps:
            self.go_to(spec, saved)
        elif not skip:
            iteration.caveat = (
                f"The checkpoint was saved {saved.position.steps} batches into epoch {saved.position.epoch}, and "
                "training starts that epoch again. To go on where it stopped, use resume(), "
                "use_stateful_dataloader=True or skip_first_batches."
            )

    def _put_behind(self, spec: LoaderSpec) -> None:
        claim = self.latest
        if claim is None:
            return
        self.latest = None
        iteration = claim.iteration
        self.trains |= iteration.trained
        self.peeks = self.peeks + 1 if iteration.is_peek else 0
        if iteration.is_peek:
            self._rewind(spec, claim)
        if not (iteration.completed or claim.position.finished) and spec.source.may_lose_read_ahead(claim.start):
            warn(
                "The sampler or stream goes on from one pass to the next, and the last pass had read ahead of the "
                "loop, so some samples are skipped. Keep one iterator over the loader, or give it a state_dict.",
                DataWarning,
            )
        if self.peeks == 3 and not spec.source.is_sequential:
            warn(
                "next(iter(loader)) gives the same batch each time, because a look at one batch does not count as "
                "a pass. For different batches, keep one iterator and call next on that.",
                DataWarning,
            )

    def _rewind(self, spec: LoaderSpec, claim: Claim) -> None:
        self.upcoming = claim.start
        self.latest = None
        if not claim.start.started and spec.user.rng_fingerprint() == claim.rngs_left:
            spec.user.sampler.put(claim.start.origin.sampler)
        if not claim.start.workers:
            spec.user.dataset.put(claim.dataset_at_start)

    def _long_selection(self, loader: Loader) -> int | None:
        claim = self.latest
        if claim is None or not claim.iteration.live:
            return selection.long_selection(loader.dataset)
        if claim.long_selection is None:
            claim.long_selection = selection.long_selection(loader.dataset)
        return claim.long_selection


def _with_origin(spec: LoaderSpec, start: Position) -> Position:
    """The start of an epoch, with what a replay of it will need: the user's state, and the workers."""
    worker_datasets = start.origin.worker_datasets
    if worker_datasets and (len(worker_datasets) != spec.workers or not spec.loader.persistent_workers):
        warn(
            f"The states that {len(worker_datasets)} persistent workers had built up in their datasets cannot pass to "
            f"num_workers={spec.workers}. The workers start from the state of the main process's dataset.",
            DataWarning,
        )
        worker_datasets = ()
    origin = replace(spec.user.state(), worker_datasets=worker_datasets)
    tracked = (spec.workers or 1) if spec.source.tracks_workers(spec.workers) else 0
    return replace(start, origin=origin, workers=spec.workers, worker_positions=(WorkerPosition(),) * tracked)


def _warn_of_other_workers(spec: LoaderSpec, start: Position) -> None:
    """For an iteration that goes on inside an epoch."""
    if start.worker_positions or spec.user.dataset.carries:
        if start.workers != spec.workers and not start.finished:
            warn(
                f"The loader was saved with num_workers={start.workers}, and its dataset has a state in each "
                f"worker. This epoch is finished with that many; the next one uses {spec.workers}.",
                DataWarning,
            )
    elif spec.workers and not spec.options.config.seed_samples:
        warn(
            "With seed_samples=False, random draws in loader workers are not those of the uninterrupted run.",
            DataWarning,
        )
