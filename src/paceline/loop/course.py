"""The script's course through its passes: which one leads the training, and what the journal gets of that.

A course is in one of three states:

| State | Begins | Each pass that is read |
|---|---|---|
| Replaying | at a resume | is matched with the saved journal (`replay`) |
| On the way | at `resume()`, at the top of a turn, when the leading pass ends | is noted (`recording`) |
| Led | at the first training, or on arrival in the interrupted pass | lies inside the leading pass's loop |

An iteration reports its first read after each change of `moment`. All its other reads cost one comparison.
"""

import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from paceline.core import rng
from paceline.core.errors import ConfigurationError
from paceline.loop import script
from paceline.loop.backlog import Backlog
from paceline.loop.doubts import Doubts
from paceline.loop.iteration import Iteration, all_live
from paceline.loop.journal import Journal, Rngs
from paceline.loop.own_counters import OwnCounters
from paceline.loop.read_ahead import ReadAhead
from paceline.loop.recording import Recording
from paceline.loop.replay import Destination, Match, Replay, Treatment
from paceline.loop.script import LoopKey
from paceline.loop.seedings import Seedings

_EVENTS_IN_A_USE = 3
"""Entering `accumulate()`, the backward pass and the optimizer's step."""


class Course:
    """One `Loop`'s journal, and its replay. `device` gives the device whose RNG the loop draws from."""

    def __init__(self, loop: object, device: Callable[[], torch.device]) -> None:
        self.recording = Recording(Journal(), self.take_rngs)
        self.replay: Replay | None = None
        self.read_ahead = ReadAhead()
        self.own_counters = OwnCounters()
        self.seedings = Seedings()
        self.moment = object()
        self.is_settled = False
        """Until the next read that is reported, training changes nothing here."""
        self.leader: Iteration | None = None
        self.last_leader: Iteration | None = None
        """That of the stage before, if it was on this way."""
        self.outer_loops = set(script.loops_around())
        """Those around the top of this way."""
        self.lately_read: weakref.WeakSet[Iteration] = weakref.WeakSet()
        """In this turn or, without one, in this stage."""
        self.doubts = Doubts()
        self._loop_id = id(loop)
        self._device = device
        self._known: list[Iteration] = []
        """The passes that have trained in this stage."""
        self.last_body: LoopKey | None = None
        """The loop that goes on training on batches of the last pass, which it had read ahead."""
        self._late_events = 0
        """How much more training may belong to batches of the last pass."""
        self._rngs_after_update: Rngs | None = None
        self._beside: set[int] = set()
        """From the arrival until the first training: the other loaders that were inside a pass at the save."""

    @property
    def journal(self) -> Journal:
        """The one that is being written or, in a replay, followed."""
        return self.recording.journal

    def take_rngs(self) -> Rngs | None:
        """The generators' present state. None if it cannot be saved, which a save then says."""
        with suppress(ConfigurationError):
            return rng.freeze(rng.capture(self._device()))
        return None

    # The script's outer structure

    def begin(self) -> None:
        """The script has called `resume()`, or loaded a checkpoint, and there is no journal to follow."""
        self.replay = None
        self.recording.outer_counters = set(script.counters())
        self.recording.begin_opening()
        self._begin_way()

    def follow(self, journal: Journal, destination: Destination) -> None:
        """Lead the script back to where this journal was saved."""
        self.recording.journal = journal
        self.recording.reads = []
        self.recording.outer_counters = set(script.counters())
        self._begin_way()
        self.replay = Replay(journal, destination, self._device(), self.recording.counters)
        self.read_ahead = ReadAhead()
        self.doubts = Doubts()
        if journal.gives_back is not None:
            self.read_ahead.assumed = journal.habit(journal.gives_back)
        self.own_counters.expect(journal.counters)

    def begin_turn(self) -> None:
        """The script is at the top of an epoch's body."""
        replay = self.replay
        if replay is not None and self.journal.turn is not None and not replay.is_in_turn:
            replay.begin_turn()
            self.doubts.add(self.journal.doubted)
            if not replay.destination.is_between_epochs:
                self._begin_way()
                return
        self._finish_replay()
        self.recording.begin_turn()
        self._begin_way()

    def end_turn(self) -> None:
        """The epoch's body has run to its end."""
        if self.replay is not None and self.replay.is_in_turn:
            if self.replay.awaits_pass:
                self.replay.warn_of_departure("ends the epoch")
            self._finish_replay()
        self.own_counters.note_gone_on(self.leader or self.last_leader, self.journal)

    def end_epochs(self) -> None:
        """A loop over `epochs()` has ended."""
        if self.replay is not None and self.replay.end_epochs():
            self._change_moment()
            return
        self._finish_replay()
        self.recording.end_epochs()
        self._begin_way()

    def note_prepared(self, ordinal: int) -> None:
        """A loader has been prepared."""
        self.seedings.forget()
        if self.replay is not None and self.replay.is_through:
            self._finish_replay()
        if self.replay is None:
            self.recording.note_prepared(ordinal)
        else:
            self.replay.note_prepared()
            self.recording.next_ordinal = max(self.recording.next_ordinal, ordinal + 1)

    def allows_scheduler_step(self) -> bool:
        """A scheduler is about to step. False if the saved run has made this step on the same way."""
        if self.replay is not None and self.replay.has_had_scheduler_step():
            return False
        if self.leader is None:
            self.recording.note_scheduler_step()
        return True

    def note_save(self) -> None:
        """The script calls for a save. If it is the call that made the loaded checkpoint, the replay is over."""
        if self.replay is not None and self.replay.is_through:
            self.replay.arrive_at_save()
            self._finish_replay()
        self._note_in_last_body()

    # Passes

    def consult(self, iteration: Iteration) -> Match:
        """In a replay: what a pass that is being read is to get."""
        replay = self.replay
        assert replay is not None
        stage = replay.stage
        match = replay.consult(iteration.ordinal, iteration.reader)
        if replay.stage is not stage or match.treatment is Treatment.EMPTY:
            self._change_moment()
        iteration.side = iteration.side or match.side
        if match.treatment is not Treatment.AGAIN and stage.loader is not None:
            for companion in iteration.companions:
                companion.is_empty |= companion.ordinal in stage.spent and companion.delivered == 0
        if match.treatment is Treatment.GO_ON:
            self._arrive(iteration)
        return match

    def pass_over(self, loader: int, has_just_ended: bool) -> None:
        """The script finds for itself that its training on this loader is done, perhaps with the saved update."""
        replay = self.replay
        if replay is None:
            return
        if has_just_ended and replay.is_in_last_stage and replay.stage.loader == loader:
            self._finish_replay()
            self.recording.begin_stage()
        else:
            replay.pass_over(loader)
            self._change_moment()

    def note_read(self) -> None:
        """An iteration is read for the first time since `moment` changed."""
        self.is_settled = False
        if self._rngs_after_update is not None:
            self.journal.habit(self.journal.stage.reader).draws_first = self._rngs_after_update != self.take_rngs()
            self._rngs_after_update = None

    def note_start(self, iteration: Iteration, start: Callable[[], dict[str, Any]]) -> None:
        """That read begins at `start`."""
        self._beside.discard(iteration.ordinal)
        self.lately_read.add(iteration)
        if self.replay is None and iteration.ordinal in self.journal.stage.spent:
            self.journal.stage.spent = [loader for loader in self.journal.stage.spent if loader != iteration.ordinal]
        if iteration.backlog is not None and iteration.began_inside_epoch:
            iteration.backlog.is_resumed = True
        if self.leader is not None or self.replay is not None:
            return
        if iteration.reader.is_for and iteration.reader.loop == self.last_body:
            self.last_body = None
        if not self._note_in_last_body():
            self.recording.note_read(iteration, start)

    def _note_in_last_body(self) -> bool:
        """What the last pass's loop still does is no part of the way to the next. Returns whether this is such."""
        if self.last_body is not None and self.last_body not in script.loops_around():
            self.last_body = None
        if self.last_body is not None:
            self.recording.begin_stage_again()
        return self.last_body is not None

    def watch(self, iteration: Iteration, is_inside_block: bool) -> None:
        """A pass is read for the first time, perhaps inside `accumulate()`."""
        habit = self.journal.habit(iteration.reader.name)
        habit.needs_batch = iteration.reader.needs_batch
        if habit.is_inside_block is None:
            habit.is_inside_block = is_inside_block
        if habit.reads_ahead is not False:
            iteration.backlog = Backlog(iteration.reader, habit)

    def note_end(self, iteration: Iteration) -> None:
        """An iteration has ended."""
        if self.leader is not None and self._cuts_off_leader(iteration):
            iteration.trained |= self.leader.trained
            self.leader.is_done_with = True
        self.read_ahead.note_end(iteration)
        if iteration.ran_out and iteration.trained and self.own_counters.may_repeat_epochs:
            is_in_while = iteration.is_counted or any(self._own_loops().values())
            self.own_counters.note_epoch_ended(is_in_while, self.recording.counters())
        if iteration is self.leader or self._cuts_off_leader(iteration):
            if iteration.reader.is_for:
                self.doubts.add(self._beside)
            self._end_stage()
        else:
            self._note_end_of_other(iteration)

    def _note_end_of_other(self, iteration: Iteration) -> None:
        if self.leader is None and iteration in self._known and not iteration.ran_out:
            self.journal.renewed.add(iteration.ordinal)
        elif iteration.ran_out and self.leader in iteration.companions:
            self.journal.stage.spent = sorted({*self.journal.stage.spent, iteration.ordinal})
        else:
            self._note_in_last_body()

    def _cuts_off_leader(self, ended: Iteration) -> bool:
        """Whether a `zip` has ended that a prefetcher still holds, and with it the leader's iterator."""
        leader = self.leader
        return ended.ran_out and leader is not None and leader in ended.companions and leader.backlog is not None

    # Training

    def note_training(self, live: list[Iteration], is_use: bool) -> None:
        """The loop trains, while these iterations are live. `is_use` says that a micro-batch begins."""
        if self.replay is not None:
            self._train_in_replay(live)
        trained = [iteration for iteration in live if iteration.trained]
        if self.leader is not None:
            self._check_newcomers(trained)
        if self.leader is None:
            self._find_leader(trained)
        if is_use:
            self.read_ahead.note_use(trained)
        self.own_counters.note_training()
        self._known += [iteration for iteration in trained if iteration not in self._known]
        self._known = [iteration for iteration in self._known if iteration.live]
        self._beside = set()
        has_backlog = self.read_ahead.ended is not None or any(iteration.backlog for iteration in trained)
        self.is_settled = (self.leader is not None or self.recording.is_unled) and not has_backlog

    def note_update(self) -> None:
        """An update has been counted. The first of a loop that might draw before each batch shows whether it does."""
        leader = self.leader
        may_draw = leader is not None and leader.reader.follows_calls
        if may_draw and self.journal.habit(self.journal.stage.reader).draws_first is None:
            self._rngs_after_update = self.take_rngs()
            self._change_moment()

    def lead(self, leader: Iteration) -> None:
        """This pass leads the training from now on."""
        recording = self.recording
        last = self.last_leader
        if last is not None and _is_same_loop(last, leader) and len(self.journal.way.stages) > 1:
            leader.reader = last.reader
            recording.lead_on(leader)
        elif not (leader.side is not None and recording.lead_from(leader, leader.side)):
            self.own_counters.note_gone_on(last, self.journal)
            self.own_counters.compare(recording.reads[-1].counters if recording.reads else {})
            self.own_counters.note_leader(leader.ordinal)
            recording.lead(leader)
        self._set_leader(leader)

    def _set_leader(self, leader: Iteration) -> None:
        self.leader = leader
        self._late_events = 0
        self.last_body = None
        leader.side = None
        leader.loops = self._own_loops()
        leader.has_led_from = leader.steps - 1 if leader.steps > 1 and leader.backlog is None else 0

    def _own_loops(self) -> dict[LoopKey, bool]:
        return {key: is_while for key, is_while in script.loops_around().items() if key not in self.outer_loops}

    def _find_leader(self, trained: list[Iteration]) -> None:
        read = [iteration for iteration in trained if any(read.iteration is iteration for read in self.recording.reads)]
        ended = self.read_ahead.ended
        if not read and (short := self.read_ahead.short_pass()) is not None and not short.trained:
            short.trained = True
            self.lead(short)
            self._end_stage()
        if not read and ((ended is not None and ended.trained) or self._late_events) and self.last_leader:
            habit = self.journal.habit(self.last_leader.reader.name)
            self._late_events = _EVENTS_IN_A_USE * habit.uses if ended is not None else self._late_events - 1
            self.last_body = next(iter(script.loops_around()), None)
            self.recording.begin_stage_again()
        elif trained:
            self.lead(self.recording.choose_leader(trained))
        else:
            self.recording.note_unled_training()

    def _check_newcomers(self, trained: list[Iteration]) -> None:
        """A `for` over another pass trains. Unless that is inside the leader's loop, the script has left that."""
        leader = self.leader
        assert leader is not None
        newcomers = [other for other in trained if other not in self._known and not (other.side or other.takes_over)]
        has_other_loop = any(other.reader.is_for and other.reader.loop != leader.reader.loop for other in newcomers)
        if has_other_loop and leader.backlog is None and leader.reader.loop not in script.loops_around():
            self._end_stage()

    def _end_stage(self) -> None:
        self.last_leader = self.leader
        self.leader = self._rngs_after_update = None
        self.recording.begin_stage()
        if self.journal.turn is None:
            self.lately_read.clear()
        self._change_moment()

    def _begin_way(self) -> None:
        self.leader = self.last_leader = self._rngs_after_update = self.last_body = None
        self.seedings.forget()
        self._late_events = 0
        self.outer_loops = set(script.loops_around())
        self.lately_read.clear()
        if self.read_ahead.ended is not None and not self.read_ahead.ended.trained:
            self.read_ahead.ended = None
        self._change_moment()

    def _change_moment(self) -> None:
        self.moment = object()
        self.is_settled = False

    # Arriving

    def _arrive(self, iteration: Iteration) -> None:
        """The script reads a pass that goes on from its saved position."""
        replay = self.replay
        assert replay is not None
        is_in_pass = replay.stage.loader is not None
        if is_in_pass:
            replay.check_draws()
        self._finish_replay()
        if is_in_pass:
            self.own_counters.compare(self.recording.counters())
            self.own_counters.note_arrival(iteration)
            # Another reader may only want a look at the data.
            iteration.trained = iteration.reader.name == self.journal.stage.reader
            self._beside = set(replay.destination.loaders) - {iteration.ordinal}
            self._set_leader(iteration)
        elif iteration.reader.is_for or iteration.is_made_on_demand:
            iteration.takes_over = False  # It was made after the point of the save.

    def _train_in_replay(self, live: list[Iteration]) -> None:
        replay = self.replay
        assert replay is not None
        holds_its_batch = replay.is_in_last_stage and any(other.ordinal == replay.stage.loader for other in live)
        if replay.awaits_pass and not holds_its_batch:
            replay.warn_of_departure("trains")
        self._finish_replay(keeps_passes=True)
        self.journal.way.stages[-1].loader = None

    def _finish_replay(self, keeps_passes: bool = False) -> None:
        replay = self.replay
        if replay is None:
            return
        self.replay = None
        replay.finish(keeps_passes)
        if replay.stage.loader is not None:
            self.seedings.forget()
        if not replay.is_in_turn:
            self.journal.turn = None
            self.doubts.add(self.journal.doubted)
        stage = self.journal.stage
        if stage.loader is None and stage.rngs is None:
            stage.rngs = replay.destination.rngs
        restored = {*replay.destination.loaders, *self.doubts.loaders}
        for iteration in all_live():
            if id(iteration.loop) == self._loop_id and iteration.ordinal in restored:
                iteration.takes_over |= iteration.delivered == 0 and not iteration.is_empty
        self._change_moment()


def _is_same_loop(ended: Iteration, new: Iteration) -> bool:
    """Whether a loop that calls `next` has gone on to a new iterator. A resumed run must not give it an empty one."""
    loop = ended.reader.loop
    if loop is None or loop != new.reader.loop or ended.reader.is_for or new.reader.is_for:
        return False
    # A prefetcher takes its first batch outside the training loop, once for each pass.
    return loop == next(iter(script.loops_around()), None) or bool(loop[0].co_flags & inspect.CO_GENERATOR)
