"""The iterator of a prepared loader.

A batch goes from the source, through the distribution, onto the device (`_steps`). Its position is committed last, as
the loop gets it (`_commit`), so reading ahead at any stage loses nothing.
"""

import os
import sys
import weakref
from collections.abc import Generator, Sequence
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from tqdm.auto import tqdm

from paceline.core import nested, rng
from paceline.core.errors import ConfigurationError, DataError, DataWarning, warn
from paceline.core.fingerprint import fingerprint
from paceline.data import device_transfer
from paceline.data.claim import Claim, Loader, Place
from paceline.data.cursor import Cursor
from paceline.data.distribution import checked_alike
from paceline.data.spec import LoaderSpec
from paceline.data.state import PassStart, Position, Step
from paceline.data.workers.pool import ClosedWhenDropped, Workers
from paceline.distributed import objects
from paceline.distributed.process import Runtime, first_to_say_if_there
from paceline.loop import script
from paceline.loop.batch_info import StepCounts, require_one_start
from paceline.loop.iteration import UNREAD, all_live
from paceline.loop.replay import Match, Treatment
from paceline.loop.state import Loop

DESIGNATE = "Pass the training loader, and no other, in one prepare() call with the optimizer."


class _Reading(NamedTuple):
    """What an iterator has from its first `next` on."""

    spec: LoaderSpec
    claim: Claim
    workers: Workers
    steps: Generator[Step, None, None]


class Batches(ClosedWhenDropped):
    """Gives this rank's batches, from the `skip`-th of the epoch on. It reads nothing until the first `next`."""

    def __init__(
        self, loader: Loader, cursor: Cursor, skip: int, places_batches: bool, rng_types: Sequence[str]
    ) -> None:
        self._loader = loader
        self._cursor = cursor
        self._skip = skip
        self._rng_types = rng_types
        self._loop = cursor.loop
        self._runtime = cursor.topology.data
        self._is_copied = places_batches and device_transfer.overlaps(self._runtime.device)
        """A `Copier` puts the batches on the device."""
        self._is_sent = places_batches and not self._is_copied
        """`__next__` does."""
        self._on_host = self._runtime.device.type == "cpu"
        self.iteration = self._loop.begin_iteration(cursor.ordinal)
        self.iteration.is_empty = self._loop.epochs.is_owed(cursor.ordinal)
        self.iteration.loader = weakref.ref(loader)
        self.iteration.make_training_loader = weakref.WeakMethod(self._make_training_loader)
        self.iteration.iterator = weakref.ref(self)
        self._reading: _Reading | None = None
        self._steps_done = 0
        self._index_of_first = 0
        self._steps_skipped = 0
        self._failed = False
        self._at_first_batch: tuple[int, int] | None = None
        """For a loader in a wrapper: the loop's work, and the fingerprint of its generators."""
        self._process = os.getpid()

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def index(self) -> int:
        """That of the batch in hand, among this rank's in the epoch."""
        return self._index_of_first + self.iteration.delivered - 1

    def __next__(self) -> Any:
        iteration = self.iteration
        if self._failed:
            raise DataError("This pass failed earlier, and cannot go on without losing samples. Start another one.")
        if not iteration.live:
            raise StopIteration
        iteration.asked += 1
        self._loop.observer.before_batch(iteration)
        try:
            if iteration.seen_at is not self._loop.course.moment:
                self._report_read(sys._getframe().f_back)
            step = None if iteration.is_empty else next((self._reading or self._begin()).steps, None)
        except BaseException:
            self._failed = True
            self.close()
            raise
        if step is None or not self._commit(step):
            iteration.ran_out = True
            iteration.trained |= self.iteration.is_empty
            self.close()
            raise StopIteration
        batch = step.batches[self._runtime.rank]
        if self._is_sent and not (self._on_host and device_transfer.is_on_host(batch)):
            batch = nested.send_to_device(batch, self._runtime.device, self._cursor.options.config.non_blocking)
        if iteration.backlog is not None:
            claim = cast(_Reading, self._reading).claim
            iteration.backlog.note_batch(iteration.ordinal, Place(claim, claim.previous), batch)
        if iteration.delivered <= 2:
            self._watch_start(batch)
        return batch

    def _watch_start(self, batch: Any) -> None:
        if self._cursor.is_wrapped:
            self._watch_wrapper()
        if self.iteration.delivered == 1:
            self._loop.cycles.note_first_batch(self.iteration, self, batch)

    def _watch_wrapper(self) -> None:
        """A resume gives a prefetcher the batch that it had read ahead once more, but not the draws that it made."""
        now = self._loop.work, fingerprint(rng.capture(self._runtime.device))
        before = self._at_first_batch
        self._at_first_batch = now if self._loop.course.replay is None else None
        if before is not None and before[0] == now[0] and before[1] != now[1] and self._loop.has_optimizer:
            warn(
                "The wrapper around this loader reads ahead and draws random numbers, so a resume inside an epoch "
                "gets other draws. Move those into the dataset or the collate_fn: in timm, use_prefetcher=False.",
                DataWarning,
            )

    def pause(self) -> None:
        """End this iteration, and have the loader's next one go on from here."""
        state = self._cursor.capture(self._loader)
        self.iteration.is_done_with = True
        self.close()
        if not state.position.finished:
            self._cursor.go_to(self._cursor.describe(self._loader), state)

    def close(self) -> None:
        if not self.iteration.live:
            return
        self._loop.end_iteration(self.iteration)
        if (reading := self._reading) is not None:
            self._end(reading)
            if self._cursor.options.reproducible and self.iteration.ran_out:
                # Ranks have drawn different amounts. What follows must not depend on which rank this is.
                key = rng.derive(self._cursor.seed, reading.claim.start.epoch, "after")
                rng.seed_loop(key, self._runtime.device)
        elif self.iteration.takes_over or self._is_dropped_after_save():
            self._cursor.come_back(self._loader, keeps_pass=False)
            self._cursor.leave_behind(self._loader)
        self._loop.course.note_end(self.iteration)

    def _is_dropped_after_save(self) -> bool:
        """Whether the resumed script has passed the point of a save at which this iterator's pass was live."""
        replay = self._loop.course.replay
        if replay is None or not replay.is_through or not (self.iteration.is_empty or self.iteration.reader is UNREAD):
            return False
        return self._cursor.ordinal in {*replay.destination.loaders, *replay.journal.doubted}

    def _report_read(self, caller: FrameType | None) -> None:
        """Tell the loop's course of this read, and do as its journal says."""
        iteration = self.iteration
        course = self._loop.course
        is_first = iteration.reader is UNREAD
        if is_first:
            iteration.reader = script.reader(caller)
            in_generator = caller is not None and script.is_generator(caller)
            iteration.is_made_on_demand = not in_generator and iteration.maker == script.maker(caller)
        course.note_read()
        if course.replay is not None and not self.iteration.is_empty:
            self._follow(course.consult(iteration))
        if is_first and not self.iteration.is_empty:
            course.watch(iteration, self._loop.accumulating)
        if self._reading is None and not self.iteration.is_empty:
            self._give_way()
            self._begin()
        if self._reading is not None:
            claim = self._reading.claim
            start = PassStart(self._cursor.seed, claim.position, claim.dataset_at_start)
            course.note_start(iteration, start.to_dict)
        iteration.seen_at = course.moment

    def _follow(self, match: Match) -> None:
        self.iteration.is_empty = match.treatment is Treatment.EMPTY
        if match.treatment is Treatment.AGAIN:
            start = match.side.start if match.side is not None and match.is_first else None
            if start is not None:
                self.reseat()
            if self._reading is None:
                self._cursor.detour(self._loader, PassStart.from_dict(start) if start else None, match.side is not None)

    def _give_way(self) -> None:
        """Leave a restored position to the iterator that it belongs to, or behind if that one is gone."""
        iteration = self.iteration
        course = self._loop.course
        is_renewed = not self._cursor.is_away and course.doubts.is_new_pass(iteration.ordinal, course.journal.renewed)
        if iteration.takes_over or not self._cursor.upcoming.started:
            return
        for other in all_live():
            is_same_loader = other.loop is self._loop and other.ordinal == iteration.ordinal
            if (
                is_same_loader
                and other.takes_over
                and other.iterator is not None
                and (holder := other.iterator()) is not None
            ):
                other.trained = True
                holder._begin()
                return
        if is_renewed:
            self._cursor.leave_behind(self._loader)

    def reseat(self) -> None:
        """Stop reading. The next batch comes from wherever the cursor then stands."""
        if (reading := self._reading) is not None:
            self._reading = None
            self._end(reading)

    def _begin(self) -> _Reading:
        cursor = self._cursor
        spec = cursor.refresh(self._loader)
        claim, sought = cursor.claim(spec, self.iteration, self._skip)
        start = claim.start
        skip = self._skip if cursor.is_away else max(self._skip, cursor.left_out.get(start.epoch, 0))
        self._steps_skipped = max(skip - max(start.steps, spec.source.count_steps_before(start)), 0)
        self._steps_done = start.steps + self._steps_skipped
        self._index_of_first = spec.source.count_steps_before(start) + self._steps_skipped - self.iteration.delivered
        self.iteration.takes_over = False
        pins = self._is_copied and not spec.distribution.sends_batches
        workers = Workers(self._loader, spec.workers_from(start), cursor.lend_pool(), self._is_copied, pins)
        name = f"{cursor.name}/{cursor.iterations}/{start.epoch}/{self._steps_done}"
        steps = _steps(cursor, spec, start, sought, self._steps_skipped, workers, name)
        self._reading = _Reading(spec, claim, workers, steps)
        if not start.started:
            _share_rngs(self._runtime, self._rng_types)
        self._describe_to_loop(spec, start)
        if self._is_copied:
            self._reading = self._reading._replace(steps=self._on_device(spec, workers, steps))
        return self._reading

    def _describe_to_loop(self, spec: LoaderSpec, start: Position) -> None:
        iteration = self.iteration
        cuts_finished_batches = spec.plan.split_batches and spec.plan.batch_size is None
        iteration.batch_size = 1 if cuts_finished_batches else spec.plan.size * self._runtime.size
        if spec.distribution.ranks_can_drift() and not spec.source.is_sequential:
            iteration.start = f"epoch {start.epoch}, batch {self._steps_done}"
            iteration.on_training = partial(_check_start, self._runtime, self._cursor.name, self._loop, iteration.start)

    def _on_device(
        self, spec: LoaderSpec, workers: Workers, steps: Generator[Step, None, None]
    ) -> Generator[Step, None, None]:
        copier = device_transfer.Copier(
            self._runtime.device,
            self._runtime.rank,
            owns_pinned=workers.count > 0,
            pins=self._loader.pin_memory and not workers.count,
            non_blocking=spec.options.config.non_blocking,
        )
        # Workers have read ahead in any case. Without them, an early read might miss what the loop changes.
        return copier.copied(steps, ahead=spec.distribution.agree_on_workers(workers.count > 0))

    def _commit(self, step: Step) -> bool:
        """Returns whether this rank has a batch in the step."""
        reading = self._reading
        assert reading is not None
        iteration = self.iteration
        cursor = self._cursor
        rank = self._runtime.rank
        batches, info, position = step
        counts = info.row_counts[rank]
        self._steps_done += 1
        iteration.steps += 1
        if counts is not None:
            iteration.delivered += 1
        if position.steps != self._steps_done:
            position = position.moved(steps=self._steps_done)
        cursor.commit(reading.spec, reading.claim, position)
        if counts is None:
            return False
        iteration.batch_info = info
        iteration.rows += counts.rows
        iteration.samples += StepCounts.of(info.row_counts).real
        if not iteration.batch_infos or iteration.batch_infos[-1][1] != info:
            iteration.batch_infos.append((iteration.delivered, info))
        self._loop.note_batch(iteration)
        self._loop.observer.on_batch(iteration, batches[rank], rank)
        if cursor.options.reproducible and info.places:
            iteration.key = rng.derive(cursor.seed, position.epoch, "loop", info.places[rank])
            rng.seed_loop(iteration.key, self._runtime.device)
        return True

    def _end(self, reading: _Reading) -> None:
        reading.steps.close()
        ran_out = self.iteration.ran_out and not reading.claim.start.finished
        # Workers that keep state have read past what the loop took.
        keeps_pool = not self._failed and (ran_out or not reading.spec.user.dataset.carries)
        self._cursor.release(reading.spec, reading.claim, ran_out, reading.workers.close(keeps_pool))

    def _make_training_loader(self) -> None:
        """This iteration has entered `accumulate()`, so `global_batch_size` applies from the batch in hand on."""
        reading = self._reading
        assert reading is not None
        iteration = self.iteration
        was_another = self._loop.guessed_training_loader is not None and not self._cursor.options.is_training_loader
        self._cursor.make_training_loader(self._loader)
        iteration.is_training_loader = True
        if was_another:
            warn(
                "Paceline expected another loader to drive the training, so len(loader) and "
                f"gradient_accumulation_steps were those for that one until now. {DESIGNATE}",
                DataWarning,
            )
        if reading.spec.plan.window is not None or reading.spec.distribution.fills_up:
            return
        if not self._can_start_over(reading.spec):
            raise ConfigurationError(
                f"global_batch_size must know the training loader before it gives batches. {DESIGNATE}"
            )
        self._end(reading)
        self._cursor.start_over_late(reading.spec, reading.claim)
        iteration.delivered = iteration.rows = iteration.samples = iteration.steps = 0
        iteration.batch_infos.clear()
        self._commit(next(self._begin().steps))  # The same batch again, now with its place in the update.

    def _can_start_over(self, spec: LoaderSpec) -> bool:
        """Whether the only step so far is the one with which a window of `global_batch_size` can begin."""
        info = self.iteration.batch_info
        assert info is not None
        is_cut = any(counts is None or 0 < counts.real < counts.rows for counts in info.row_counts)
        is_first = self.iteration.delivered <= 1 and not self._steps_skipped
        return is_first and not (is_cut or info.strided or spec.distribution.has_own_data)


def _steps(
    cursor: Cursor, spec: LoaderSpec, start: Position, sought: Any, skip: int, workers: Workers, name: str
) -> Generator[Step, None, None]:
    """This rank's steps after `start` and `skip` more. `name` identifies the iteration among the ranks."""
    if start.finished:
        return
    source = spec.source
    topology = cursor.topology
    skipped_unread = skip if source.skips_unread else 0
    steps = source.steps(cursor.seed, start, sought, skipped_unread, workers)
    other_order = None if source.order_is_computed else source.report_other_order
    steps = spec.distribution.deliver(steps, start, name, other_order)
    if topology.batch.size > 1:
        steps = checked_alike(topology.batch, topology.data.rank, steps, name)
    if skip > skipped_unread:
        quiet = topology.data.rank > 0
        for _ in tqdm(islice(steps, skip), "Skipping batches", skip, leave=False, delay=1, disable=quiet):
            pass
    yield from steps


def _share_rngs(runtime: Runtime, rng_types: Sequence[str]) -> None:
    if "torch" in rng_types:
        torch.set_rng_state(objects.share(runtime, torch.get_rng_state()))
    if runtime.device.type != "cpu" and runtime.device.type in rng_types:
        module = torch.get_device_module(runtime.device)
        module.set_rng_state(objects.share(runtime, module.get_rng_state(runtime.device)), runtime.device)


def _check_start(runtime: Runtime, name: str, loop: Loop, start: str) -> None:
    """As training on an iteration begins: raise if another rank began it elsewhere. The first rank does not wait."""
    other = first_to_say_if_there(runtime.store("start"), f"{name}/{loop.updates}/{loop.backwards}", start)
    require_one_start([start, other])
