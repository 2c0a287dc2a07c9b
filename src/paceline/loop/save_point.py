"""What a save holds of the loop's course. Looking changes nothing."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from paceline.loop import script
from paceline.loop.backlog import Taken
from paceline.loop.course import Course
from paceline.loop.iteration import Iteration
from paceline.loop.journal import Journal, Stage, Way
from paceline.loop.resume_point import Facts, Resume, in_pass, is_lap_complete, resume_point, shortest


@dataclass(frozen=True)
class ResumePoint:
    """Where a run that is saved now goes on."""

    resume: Resume
    journal: Journal
    given_back: dict[int, Any] = field(default_factory=dict)
    """By loader: the place of the first batch that the loop has taken and not trained on."""
    caveat: str | None = None
    """Why a resume from here would not be exact."""
    is_awkward: bool = False
    """A later batch will offer a better point, so a save that can wait should."""


@dataclass(frozen=True)
class Situation:
    """What the `Loop` knows at a save."""

    live: list[Iteration]
    untouched: dict[int, Any]
    """By loader: the place of a batch in hand with which the training loop has done nothing yet."""
    has_trained_in_turn: bool
    has_broken_off: bool
    has_registered: bool
    is_last_turn: bool


_IN_ROUND = (
    "This save comes in a `for` over several loaders' iterators, which a resumed run begins again with the first, so "
    "it is not exact. Save after that loop, or call checkpoint(), which waits for its end."
)
_EMPTY_PASS = (
    "This save comes after a pass's last batch, so a resume from it makes an empty pass, on which the script's "
    "next(batches) raises StopIteration. Write next(batches, None), or call checkpoint(), which waits for the next "
    "batch."
)
_IN_INNER_LOOP = (
    "This save comes inside a training loop that lies in the body of another, after that body has trained too. A "
    "resume cannot enter the middle of a body, so it is not exact. Save at the end of the outer loop's body."
)


def find(course: Course, now: Situation) -> ResumePoint:
    """Look at the course."""
    if course.replay is not None:
        return ResumePoint(Resume.AT_SAVE if course.journal.stage.loader is None else Resume.IN_PASS, course.journal)
    loops = script.loops_around()
    leader = course.leader or _pass_around_save(course, now, loops)
    is_at_top = leader is not None and leader.ordinal in now.untouched
    trained = [other for other in now.live if _is_trained_with(other, leader or course.last_leader)]
    waiting = course.read_ahead.waiting(trained, is_at_top)
    given_back = _untouched_with(leader, now) | _first_places(waiting)
    way = course.journal.way.with_stages([*course.journal.way.stages[:-1], course.recording.stage_so_far()])
    facts = _facts(course, now, way, loops, leader, bool(given_back))
    resume = resume_point(facts)
    if resume is Resume.IN_PASS:
        way = _way_into_pass(course, way, leader, waiting)
    journal = _journal(course, way, resume, facts, now.has_registered or _fails_when_empty(course, way))
    _note_kept_iterators(journal, course, now, given_back)
    in_hand = len(_first_places(waiting)) if is_at_top else 0
    if len(waiting) > in_hand:
        journal.gives_back = journal.stage.reader
    is_in_body = leader is not None and leader.ordinal not in given_back and _is_in_inner_loop(leader, now, loops)
    point = ResumePoint(resume, journal, given_back, _IN_INNER_LOOP if is_in_body else None)
    return _with_hazards(point, course, now, loops)


def _with_hazards(point: ResumePoint, course: Course, now: Situation, loops: dict[script.LoopKey, bool]) -> ResumePoint:
    if _is_in_round(course, now, loops):
        return replace(point, caveat=_IN_ROUND, is_awkward=True)
    if point.given_back or now.is_last_turn or not _would_be_empty(course, loops):
        return point
    return replace(point, caveat=_EMPTY_PASS if point.resume is Resume.IN_PASS else None, is_awkward=True)


def _would_be_empty(course: Course, loops: Collection[script.LoopKey]) -> bool:
    """Whether the save comes in the last body of a pass whose reader may fail on an empty one."""
    if (leader := course.leader) is None:
        last = course.last_leader
        return last is not None and last.reader.needs_batch and course.last_body in loops
    # One whose `next` lies in the training loop goes on to its next batch by itself.
    is_primed = leader.reader.needs_batch and leader.reader.loop != next(iter(loops), None)
    return is_primed and leader.batch_info is not None and leader.batch_info.last and leader.backlog is None


def _is_in_round(course: Course, now: Situation, loops: dict[script.LoopKey, bool]) -> bool:
    """Whether the save comes in a `for` over several iterators, which has more of them to go."""
    leader = course.leader
    if leader is None or leader.reader.is_for or not now.live or now.live[-1].reader != leader.reader:
        return False
    key = leader.reader.loop
    if key is None or loops.get(key, True) or key in course.outer_loops or script.is_counting(key):
        return False
    latest = now.live[-1]
    waiting = [other for other in latest.companions if other.live and other.number > latest.number]
    return any(other.delivered < latest.delivered for other in waiting)


def _fails_when_empty(course: Course, way: Way) -> bool:
    return any(course.journal.habit(stage.reader).needs_batch for stage in way.stages if stage.reader)


def _first_places(waiting: list[Taken]) -> dict[int, Any]:
    return {taken.loader: taken.place for taken in reversed(waiting)}


def _note_kept_iterators(journal: Journal, course: Course, now: Situation, given_back: Collection[int]) -> None:
    """The script may never read such an iterator again, and a resumed run may not have it."""
    journal.renewed = journal.renewed | {other.ordinal for other in now.live if not other.is_made_on_demand}
    idle = {other.ordinal for other in now.live if other not in course.lately_read}
    journal.doubted |= idle - {journal.stage.loader, *given_back}


def _is_trained_with(iteration: Iteration, leader: Iteration | None) -> bool:
    return iteration.trained or (leader is not None and iteration.reader.loop == leader.reader.loop)


def _pass_around_save(course: Course, now: Situation, loops: Collection[script.LoopKey]) -> Iteration | None:
    """Where none leads yet: the pass at the top of whose body, or in whose evaluation, the save comes."""
    around = []
    for iteration in (read.iteration for read in course.recording.reads if read.iteration in now.live):
        is_untouched = iteration.ordinal in now.untouched
        if iteration.reader.is_for:
            is_around = iteration.reader.loop in loops and (is_untouched or not iteration.trained)
        else:
            reads_ahead = iteration.backlog is not None and iteration.backlog.burst > 1
            is_around = is_untouched and (reads_ahead or iteration.reader.loop == next(iter(loops), None))
        around += [iteration] * is_around
    return course.recording.choose_leader(around) if around else None


def _untouched_with(leader: Iteration | None, now: Situation) -> dict[int, Any]:
    """At the top of the body, the batches in hand. Later, one that is read after the training has had its use."""
    if leader is None or leader.ordinal not in now.untouched:
        return {}
    in_body = [
        other.ordinal
        for other in now.live
        if other.reader.loop == leader.reader.loop or (other.trained and not other.reader.is_for)
    ]
    return {ordinal: place for ordinal, place in now.untouched.items() if ordinal in in_body}


def _is_in_inner_loop(leader: Iteration, now: Situation, loops: Collection[script.LoopKey]) -> bool:
    if leader.reader.loop not in loops:
        return False
    inner_loops = list(takewhile(lambda key: key != leader.reader.loop, loops))
    return any(other.trained and other.reader.is_for and other.reader.loop in inner_loops for other in now.live)


def _facts(
    course: Course,
    now: Situation,
    way: Way,
    loops: dict[script.LoopKey, bool],
    leader: Iteration | None,
    has_waiting: bool,
) -> Facts:
    in_turn = course.journal.turn is not None
    has_left = in_turn and leader is not None and _has_left_at_limit(course, leader, loops)
    last = leader if has_left else course.last_leader
    shared = _loops_shared_with(last, course, loops)
    passes = sum(stage.loader is not None for stage in _since_epochs(way))
    facts = Facts(
        in_turn=in_turn,
        has_trained=now.has_trained_in_turn,
        in_pass=has_waiting or (leader is not None and not has_left),
        has_broken_off=now.has_broken_off,
        keeps_iterator=any(other.trained and other is not leader for other in now.live),
        is_in_loop=bool(shared) or (last is None and passes > 0),  # A replay has just ended at such a save.
        needs_batch=not has_waiting and _can_skip_empty_pass(course, now, loops),
        passes=passes,
    )
    return (
        facts
        if in_turn
        else _without_epochs(
            facts, course, now, way, is_in_while=set(shared) == {True} and course.last_body not in loops
        )
    )


def _loops_shared_with(last: Iteration | None, course: Course, loops: dict[script.LoopKey, bool]) -> list[bool]:
    """For each loop around both the save and the last pass: whether it is a `while`."""
    around_last = {*(last.loops if last else ()), course.last_body}
    return [is_while for key, is_while in loops.items() if key in around_last]


def _can_skip_empty_pass(course: Course, now: Situation, loops: Collection[script.LoopKey]) -> bool:
    """A pass that is still live would be the next epoch's, unless there is none."""
    return (course.leader is None or now.is_last_turn) and _would_be_empty(course, loops)


def _without_epochs(facts: Facts, course: Course, now: Situation, way: Way, is_in_while: bool) -> Facts:
    stages = _since_epochs(way)
    holds_iterator = any(other.reader.is_direct and not other.is_made_on_demand for other in now.live)
    is_plain = not (stages[0].rngs or stages[0].side or holds_iterator)
    counters = course.recording.counters(in_body=True) | stages[max(facts.passes - 1, 0)].counters
    return replace(
        facts,
        has_trained=facts.passes > 0,
        counts_itself=now.has_registered or not script.counter_names().isdisjoint(counters),
        repeats_alike=is_in_while and is_plain and is_lap_complete(way),
    )


def _has_left_at_limit(course: Course, leader: Iteration, loops: Collection[script.LoopKey]) -> bool:
    """Whether the script keeps the leader's iterator, and has taken as much from it as in each earlier epoch."""
    if leader.reader.loop is None or leader.reader.loop in loops:
        return False
    return leader.steps - leader.has_led_from == course.journal.habit(leader.reader.name).stops_after


def _since_epochs(way: Way) -> list[Stage]:
    starts = [index for index, stage in enumerate(way.stages) if stage.follows_epochs]
    return way.stages[max(starts, default=0) :]


def _way_into_pass(course: Course, way: Way, leader: Iteration | None, waiting: list[Taken]) -> Way:
    stages = way.stages
    if leader is not None and course.leader is None:
        stages[-1] = course.recording.stage_led_by(leader)
    holds_earlier = bool(waiting) and len(stages) > 1 and stages[-2].loader == waiting[0].loader != stages[-1].loader
    if (stages[-1].loader is None or holds_earlier) and len(stages) > 1:
        stages.pop()
    stages[-1] = in_pass(stages[-1])
    return way


def _journal(course: Course, way: Way, resume: Resume, facts: Facts, avoids_empty_laps: bool) -> Journal:
    journal = replace(
        course.journal, counters={}, draws_first=False, doubted=set(course.doubts.loaders), gives_back=None
    )
    if resume is Resume.NEXT_EPOCH and facts.in_turn:
        journal.turn = Way(Stage())
        return journal
    since = _since_epochs(way)
    led = next((stage for stage in reversed(since) if stage.loader is not None), Stage())
    if resume is Resume.NEXT_EPOCH:
        kept = way.stages[: len(way.stages) - len(since)]
        journal.opening = way.with_stages([*kept, Stage(follows_epochs=bool(kept))]) if kept else Way(Stage())
        journal.counters = course.recording.counters(in_body=True, next_lap=True)
        return journal
    journal.way = way if facts.in_turn else shortest(way, avoids_empty_laps)
    if resume is Resume.IN_PASS:
        journal.counters = _largest(led.counters, course.recording.counters(in_body=True))
        leader = course.leader
        if leader is not None and leader.reader.follows_calls and leader.backlog is None:
            journal.draws_first = journal.habit(leader.reader.name).draws_first is not False
    return journal


def _largest(first: script.Counters, second: script.Counters) -> script.Counters:
    return {name: max(value, first.get(name, value)) for name, value in (first | second).items()}
