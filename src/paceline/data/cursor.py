"""Where a loader's next iteration starts. Only `Cursor`'s methods change that.

1. `claim` gives an iteration the `upcoming` position, and makes the next epoch the upcoming one.
2. `commit` records each step as its batch is handed over. A position is never worked out backwards from a later one.
3. `release` leaves the user's sampler and dataset as they were after the last batch that the loop took.
4. The next `claim` or `set_epoch` puts that iteration behind. If it was only a peek, its start is upcoming again.

`capture` gives the state for a checkpoint at any moment, and `go_to` goes back to one. On its way back to where it
saved, a resumed script may take the cursor on a `detour`, from which it then has to `come_back`.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from paceline.core import pickling
from paceline.core.errors import DataWarning, ResumeError, warn
from paceline.data import partition, selection, validate
from paceline.data.claim import Claim, Loader, Place, can_go_back, warn_of_other_workers, with_origin
from paceline.data.loader_options import LoaderOptions, micro_batches_in_update
from paceline.data.recent_state import RecentState
from paceline.data.spec import LoaderSpec, describe
from paceline.data.state import LoaderState, PassStart, PickledState, Position, UserState
from paceline.data.user_state import Given
from paceline.data.workers.pool import Pool
from paceline.distributed.topology import Topology
from paceline.loop import seedings
from paceline.loop.iteration import Iteration, take_off_stack
from paceline.loop.state import Loop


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
        self._as_prepared: tuple[int | None, int] | None = None
        """The dataset's length and selection at that time."""
        self._seeded: dict[int, int] = {}
        self._reset_unpickled()

    def _reset_unpickled(self) -> None:
        self.latest: Claim | None = None
        """Until it is put behind."""
        self.last_iteration: Iteration | None = None
        self.is_wrapped = False
        """`prepare` has found the loader inside an iterable of the user's."""
        self._pool: Pool | None = None
        self._sought: Any = None
        """What the source's `seek` gave for `upcoming`."""
        self._for_copy: LoaderState | None = None
        self._recent = RecentState()
        self._loaded: LoaderState | None = None
        """The last state that was restored, to which a detour comes back."""
        self._after_peek: LoaderState | None = None
        """What that state becomes if the loop trains before the next iteration."""
        self._work_at_load = 0
        self._is_checked = True
        """False while that state waits for the script to give the dataset its length for the epoch."""
        self._chosen_epoch: int | None = None
        """What the script has passed to `set_epoch` since the last iteration began."""
        self.left_out: dict[int, int] = {}
        """By epoch: the batch from which a resume with `skip_batches` goes on."""
        self.is_away = False
        """The resumed script is on its way to where it saved, and has moved the cursor."""

    def before_copy(self, loader: Loader) -> None:
        """The loader is about to be pickled. The copy's sampler and dataset will have read ahead, and must go back."""
        self._for_copy = self._arrived_with or self.capture(loader, self._first_waiting())

    def _first_waiting(self) -> Place | None:
        waiting = self.loop.course.read_ahead.waiting(self.loop.live_iterations())
        return next((taken.place for taken in waiting if taken.loader == self.ordinal), None)

    def __getstate__(self) -> dict[str, Any]:
        later = {"as_prepared": self._as_prepared, "seeded": self._seeded}
        return pickling.pack(self, self._PICKLED, _arrived_with=self._for_copy, name=f"{self.name}+", **later)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.unpack(self, state, self._PICKLED)
        self._as_prepared = state.get("as_prepared")
        self._seeded = state.get("seeded", {})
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
        elif (state := self._after_peek) is not None and self.loop.work != self._work_at_load:
            has_chosen_epoch = self._epochs_seen != spec.user.epochs_shown()
            if not (has_chosen_epoch or self.is_away):
                self.go_to(spec, state)
        seen = self._epochs_seen
        self._epochs_seen = spec.user.epochs_shown()
        latest = self.latest
        if seen is not None and not (latest and latest.iteration.live and latest.iteration.delivered > 1):
            for before, now in zip(seen, self._epochs_seen, strict=False):
                if now is not None and now != before:
                    self.set_epoch(spec, now)
                    break
        return spec

    def note_prepared(self, loader: Loader) -> None:
        """The loader has just been prepared."""
        self._as_prepared = validate.extent(self.refresh(loader))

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
        self._chosen_epoch = epoch
        self._after_peek = None
        if self.loop.course.replay is not None and epoch != self.upcoming.epoch:
            self._leave(spec.loader, is_matched=False)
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
        self._follow_seeding(spec)
        start, sought = self._open_upcoming(spec)
        dataset = spec.user.dataset.get() if start.started and spec.user.dataset.carries else start.origin.dataset
        outer = previous if previous is not None and self._goes_on_around(previous.iteration) else None
        if previous is not None and outer is None and not is_beside_previous:
            take_off_stack(previous.iteration)  # If its iterator is still around, it is no part of the loop.
        self.latest = Claim(iteration, start, start, start, dataset, outer)
        self.last_iteration = iteration
        self._begin_epoch(max(start.epoch + 1, self.next_epoch), UserState())
        self.latest.next_epoch = self.upcoming.epoch
        self._chosen_epoch = self._after_peek = None
        self.iterations += 1
        iteration.began_inside_epoch = start.started
        iteration.trained |= (
            not self.is_away and start.started and start.finished and (self.loop.has_optimizer or self.loop.work > 0)
        )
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
        if claim.previous is claim.start:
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
        origin = self._leave_at(spec, claim.position, read_ahead=not ran_out)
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

    def untouched_batch(self, loader: Loader) -> Place | None:
        """The batch in hand, if the training loop has done nothing with it, as at the top of its body."""
        claim = self.latest
        if claim is None or self.resumes_at() is not claim.position or claim.previous is claim.position:
            return None
        if not (self.loop.backwards or self.loop.updates) or not self.loop.is_untouched(claim.iteration):
            return None
        return Place(claim, claim.previous) if can_go_back(claim, loader) else None

    def capture(self, loader: Loader, at: Place | None = None) -> LoaderState:
        """The state from which a resumed run goes on: after the batch in hand, or else with the batch `at`."""
        if at is not None:
            return self._capture(loader, at)
        state = self._recent.at(self.resumes_at(), self._circumstances(), loader)
        if state is None:
            state = self._capture(loader, None)
            is_own = state is not self._loaded and not self._epochs_seen
            self._recent.note(state if is_own else None, self._circumstances(), loader)
        return state

    def _circumstances(self) -> list[Any]:
        """All of its own that goes into a state, but for the position."""
        last = self.latest and self.latest.iteration
        of_pass = [self.latest, last and last.live, last and last.trained, last and last.is_peek]
        of_load = [self._loaded, self._arrived_with, self._after_peek, self._is_checked, self.is_away]
        return [*of_pass, *of_load, self.upcoming, self.next_epoch, self.options, self.seed, self.trains]

    def _capture(self, loader: Loader, at: Place | None) -> LoaderState:
        spec = self.refresh(loader)
        if self._loaded is not None and (self.is_away or (not self._is_checked and self.upcoming.started)):
            return self._loaded
        state = (
            self._state_at(spec, self.resumes_at(), self.latest)
            if at is None
            else self._state_at(spec, at.before, at.claim)
        )
        last = self.latest.iteration if self.latest is not None else None
        if last is None:
            return replace(state, after_peek=self._after_peek)
        if last.is_peek and not last.live and self.loop.trains:
            after_peek = replace(state, position=self.upcoming, next_epoch=self.next_epoch, now=spec.user.state())
            return replace(state, after_peek=after_peek)
        return state

    def _state_at(self, spec: LoaderSpec, position: Position, claim: Claim | None) -> LoaderState:
        is_at_start = claim is not None and position is claim.start
        now = UserState(position.origin.sampler, claim.dataset_at_start) if claim and is_at_start else spec.user.state()
        next_epoch = self.next_epoch if position is self.upcoming else self.upcoming.epoch
        if claim is not None and claim is not self.latest:
            next_epoch = claim.next_epoch
        is_between_epochs = position.finished or not (position.started or is_at_start)
        signature = spec.signature(self._long_selection(spec.loader))
        has_changed = self._as_prepared != (signature.length, signature.selection)
        return LoaderState(
            signature,
            self.seed,
            position,
            next_epoch,
            now,
            self.persistent,
            attributes=spec.user.attributes() if is_between_epochs else None,
            as_prepared=self._as_prepared if has_changed else None,
            seeded=tuple(self._seeded.items()),
            held_seed=self.options.held_seed,
            trains=self.trains or (claim is not None and claim.iteration.trained),
        )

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
        self._move_to(spec, state)
        self._loaded = state
        self._after_peek = state.after_peek
        self._work_at_load = self.loop.work
        self._seeded = dict(state.seeded)
        self.trains = state.trains
        self._chosen_epoch = None
        self.is_away = False

    def _move_to(self, spec: LoaderSpec, state: LoaderState) -> None:
        position = state.position
        self.peeks = 0
        self.seed = state.seed
        self.persistent = state.persistent
        if state.held_seed is not None:
            self.options = replace(self.options, held_seed=state.held_seed)
        self.upcoming = position
        self.next_epoch = state.next_epoch
        self.latest = self._pool = self.pending_seek = self._sought = self._arrived_with = None
        self._tell_epoch(spec, position.epoch)
        spec.user.sampler.put(state.now.sampler, samplers=not position.started)
        spec.user.dataset.put(state.now.dataset)
        if not spec.user.dataset.is_whole(state.now.dataset):
            warn(
                "The loader was saved without the state_dict of a dataset inside one of torch's wrappers, so that "
                "dataset starts afresh.",
                DataWarning,
            )
        self._is_checked = not validate.awaits_extent(state, spec)
        if position.started and self._is_checked:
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
        self._begin_epoch(epoch, self._leave_at(spec, state.position, read_ahead=True))
        self._tell_epoch(spec, epoch)

    def leave_out(self, loader: Loader, batches: int) -> None:
        """Have the iterations pass over so many of the next batches. Data without a length stops at its epoch's end."""
        source = self.refresh(loader).source
        length = source.count_steps() if hasattr(loader.dataset, "__len__") else None
        position = self.upcoming
        epoch = position.epoch + position.finished
        first = batches + (0 if position.finished else max(position.steps, source.count_steps_before(position)))
        self.left_out = {epoch: first}
        while length and first > length:
            epoch += 1
            first -= length
            self.left_out[epoch] = first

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
        self.go_to(spec, replace(state, position=start, now=origin, attributes=None, after_peek=None))

    def go_to_on_request(self, spec: LoaderSpec, state: LoaderState) -> None:
        """Go to the start of the state's epoch, and to the state itself if the script skips just that many batches."""
        self.go_to_epoch_start(spec, state, with_origin=True)
        self.pending_seek = state

    # A resumed script's way back

    def detour(self, loader: Loader, start: PassStart | None, is_matched: bool) -> None:
        """Give a pass that the resumed script makes on its way, from `start` if the journal has that."""
        spec = self.refresh(loader)
        was_away = self.is_away
        self._leave(loader, is_matched)
        if start is not None:
            now = UserState(start.position.origin.sampler, start.dataset)
            signature = spec.signature(None)
            self._move_to(spec, LoaderState(signature, start.seed, start.position, 0, now, self.persistent, None))
            self._chosen_epoch = start.position.epoch
        elif self.upcoming.finished or (is_matched and self.upcoming.started and not was_away):
            self.upcoming = Position(self.upcoming.epoch)  # A look at the data must find some.
            self._sought = None

    def leave_behind(self, loader: Loader) -> None:
        """The script has dropped the iterator that stood for the restored pass, before it read from it."""
        spec = self.refresh(loader)
        if self.latest is None and self.upcoming.started:
            self._is_checked = True
            epoch = max(self.upcoming.epoch + 1, self.next_epoch)
            self._begin_epoch(epoch, self._leave_at(spec, self.upcoming, read_ahead=True))
            self._epochs_seen = spec.user.epochs_shown()

    def _leave(self, loader: Loader, is_matched: bool) -> None:
        replay = self.loop.course.replay
        assert replay is not None
        self.is_away = self._loaded is not None
        if self.is_away:
            replay.note_away(self.ordinal, partial(_come_back, weakref.ref(self), weakref.ref(loader)), is_matched)

    def come_back(self, loader: Loader, keeps_pass: bool) -> None:
        """Return from a detour to the restored state. An iterator that the script holds goes on from there."""
        iteration = self.latest.iteration if self.latest is not None and self.latest.iteration.live else None
        if not self.is_away or self._loaded is None or (iteration is not None and keeps_pass):
            self.is_away = False
            return
        if iteration is not None and iteration.iterator is not None and (iterator := iteration.iterator()) is not None:
            iterator.reseat()
            iteration.takes_over = True
        chosen_epoch = self._chosen_epoch
        work_at_load = self._work_at_load
        spec = self.describe(loader)
        self.go_to(spec, replace(self._loaded, attributes=None))
        self._work_at_load = work_at_load
        if chosen_epoch is not None and not self.upcoming.started:
            self.set_epoch(spec, chosen_epoch)

    def _follow_seeding(self, spec: LoaderSpec) -> None:
        seeding = self.loop.course.seedings.take()
        is_free = not (self.trains or self.upcoming.started or self._chosen_epoch is not None)
        if seeding is not None and is_free:
            epoch = seedings.epoch_for(self._seeded, seeding, self.upcoming.epoch)
            if epoch != self.upcoming.epoch:
                following = self.upcoming.epoch + 1
                self._begin_epoch(epoch, self.upcoming.origin)
                self.next_epoch = following

    def _leave_at(self, spec: LoaderSpec, position: Position, read_ahead: bool) -> UserState:
        if read_ahead and position.started and not spec.user.sampler.is_whole(position.sampler):
            position = position.moved(sampler=self._replayed_sampler_state(spec, position))
        return spec.user.leave_at(position, read_ahead)

    def _replayed_sampler_state(self, spec: LoaderSpec, position: Position) -> PickledState:
        """A position inside an epoch lacks the sampler's `state_dict`, which may be as large as the data."""
        present = spec.user.sampler.get()
        try:
            order = self._seek(spec, position.moved(finished=False))
        except ResumeError:  # The sampler follows the loop. It stays where it has read to, as with torch's workers.
            spec.user.sampler.put(present)
            return position.sampler
        return order.whole_state() if order else position.sampler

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
        if not self._is_checked and self._loaded is not None and self.upcoming.is_inside_epoch and not self.is_away:
            validate.check(replace(self._loaded, as_prepared=None), spec, same_on_all_ranks=True)
        self._is_checked = True
        sought = self._sought
        self._sought = None
        if sought is None:
            self._tell_epoch(spec, self.upcoming.epoch)
        if self.upcoming.started:
            start = self.upcoming
            warn_of_other_workers(spec, start)
        else:
            start = with_origin(spec, self.upcoming)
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


def _come_back(cursor: "weakref.ref[Cursor]", loader: "weakref.ref[Loader]", keeps_pass: bool) -> None:
    if (its_cursor := cursor()) is not None and (its_loader := loader()) is not None:
        its_cursor.come_back(its_loader, keeps_pass)
