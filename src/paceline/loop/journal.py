"""What the script did on its way to where it stands: the record that a resumed run follows.

The way is a list of *stages*. A stage begins at `resume()`, at the top of an epoch's body, or where the last one's
training ended. It holds the RNGs of that moment, the *side passes* that did not train, and then the pass that led the
training. What happens inside that pass's loop is not recorded, because a resumed run does not go through it again.

Invariants:

- The last stage is the present one. All before it are over.
- The size does not grow with the passes. Without `epochs()`, two laps of the script's outer loop are kept. Stages older
  than the last `RECENT` lose their RNGs, and those that repeat are counted.
- The keys in `to_dict` are a stored format. One may be added if its absence has a meaning.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from paceline.loop.backlog import Habit
from paceline.loop.script import Counters

Rngs = dict[str, bytes]
"""The global generators, as `rng.freeze` gives them."""

RECENT = 32
_LONGEST_PATTERN = 8
_SHORTEST_RUN = 24
_LONGEST_TAIL = 256


@dataclass
class SidePass:
    """Passes of one reader over one loader that did not lead the training: peeks, evaluations, statistics."""

    loader: int
    reader: str
    start: dict[str, Any] | None
    """Where the first of them began, in the loader's own terms."""
    count: int = 1
    is_zipped: bool = False
    """It is read together with the leading pass, just before that."""


@dataclass
class Stage:
    """The way to one training pass, and that pass."""

    rngs: Rngs | None = None
    """At the start. None if nothing was drawn on the way."""
    loaders: int | None = None
    """The ordinal that the next loader to be prepared would have got, at the start."""
    prepared: int = 0
    """The loaders that were prepared on the way."""
    scheduler_steps: int = 0
    side: list[SidePass] = field(default_factory=list)
    loader: int | None = None
    """That of the leading pass, once there is one. Below 0 it counts back among those just prepared."""
    reader: str = ""
    counters: Counters = field(default_factory=dict)
    """The script's own, as that pass began. Under `epochs()` they are not needed."""
    spent: list[int] = field(default_factory=list)
    """Loaders whose passes began together with the leading one, and have run out before it, as in `zip_longest`."""
    rngs_at_end: int | None = None
    """Their fingerprint at the end of the way, where the last pass read ahead and so its loop's end was not seen."""
    follows_epochs: bool = False
    """It began where a loop over `epochs()` ended."""

    def shares_with(self, other: "Stage") -> set[tuple[int, str] | None]:
        """What both stages do on their way: each side pass by its loader and reader, and None for a draw."""
        own, others = (
            {(side.loader, side.reader) for side in stage.side if not side.is_zipped} for stage in (self, other)
        )
        return {*(own & others), *([None] if self.rngs and other.rngs else [])}

    def with_way_of(self, other: "Stage") -> "Stage":
        """This stage's pass, reached as `other`'s was."""
        return replace(other, loader=self.loader, reader=self.reader, counters=self.counters, spent=self.spent)

    def outline(self) -> "Stage":
        """What stays of an old stage. Those of one loop are equal, also if each prepares its own loader."""

        def relative(loader: int) -> int:
            is_own = self.loaders is not None and loader >= self.loaders
            return loader - (self.loaders or 0) - self.prepared if is_own else loader

        side = [replace(side, loader=relative(side.loader), start=None) for side in self.side]
        loader = None if self.loader is None else relative(self.loader)
        return replace(self, rngs=None, rngs_at_end=None, loaders=None, side=side, loader=loader, counters={})


class Way:
    """A list of stages, whose old ones are folded."""

    def __init__(self, first: Stage) -> None:
        self.stages = [first]
        """The first stage, and the recent ones."""
        self.folded: list[tuple[list[Stage], int]] = []
        """Patterns and their counts. They lie between the first stage and the second."""

    def append(self, stage: Stage) -> None:
        """Begin the next stage."""
        self.stages.append(stage)
        if len(self.stages) > RECENT + 1:
            self._fold(self.stages.pop(1).outline())

    def unfolded(self) -> list[Stage]:
        """All stages, in order."""
        old = [stage for pattern, count in self.folded for stage in pattern * count]
        return [self.stages[0], *old, *self.stages[1:]]

    def with_stages(self, stages: list[Stage]) -> "Way":
        """A copy with other stages in place of `stages`."""
        way = Way(stages[0])
        way.stages = stages
        way.folded = list(self.folded)
        return way

    def laps_of(self, loader: int | None) -> list[int]:
        """The stages that this loader has led."""
        return [index for index, stage in enumerate(self.stages) if loader is not None and stage.loader == loader]

    def without_old_laps(self) -> "Way":
        """Without the laps between the first and the present one, unless they did more of what the first did."""
        way = self
        laps = self.laps_of(self.stages[-1].loader)
        first = self.stages[laps[0]]
        for before, middle in reversed(list(pairwise(laps[:-1]))):
            if first.shares_with(self.stages[middle]) <= first.shares_with(self.stages[-1]):
                way = way.without_lap(before, middle)
        return way

    def without_lap(self, start: int, end: int) -> "Way":
        """The script goes from the stage `start` straight to the pass of the stage `end`, which has the same loader."""
        stages = self.stages
        return self.with_stages([*stages[:start], stages[end].with_way_of(stages[start]), *stages[end + 1 :]])

    def _fold(self, stage: Stage) -> None:
        if not self.folded or self.folded[-1][1] > 1:
            self.folded.append(([], 1))
        tail = [*self.folded.pop()[0], stage]
        if self.folded and self.folded[-1][0] == tail:
            self.folded[-1] = tail, self.folded[-1][1] + 1
            return
        # A short pattern may be part of a longer one, so only a long run of it counts.
        for length in range(1, _LONGEST_PATTERN + 1):
            count = _SHORTEST_RUN // length
            if tail[-length * count :] == tail[-length:] * count:
                self.folded += [(tail[: -length * count], 1), (tail[-length:], count)]
                return
        self.folded.append((tail, 1))
        if len(tail) > _LONGEST_TAIL:
            self.folded[-1:] = [(tail[:-_SHORTEST_RUN], 1), (tail[-_SHORTEST_RUN:], 1)]


@dataclass
class Journal:
    """The way from `resume()` to the loop over `epochs()` and, inside that, from the top of the present turn."""

    opening: Way = field(default_factory=lambda: Way(Stage()))
    turn: Way | None = None
    habits: dict[str, Habit] = field(default_factory=dict)
    """By the reader's name."""
    renewed: set[int] = field(default_factory=set)
    """Loaders that are read inside another's pass, and whose iterator was dropped when that ended."""
    counters: Counters = field(default_factory=dict)
    """In a saved journal: the script's own, at the save."""
    draws_first: bool = False
    """In a saved journal: the loop draws before each batch, so the RNGs must be back before it is entered."""
    doubted: set[int] = field(default_factory=set)
    """In a saved journal: loaders with a position from an earlier resume, which the script may have dropped."""
    gives_back: str | None = None
    """In a saved journal: the reader whose waiting batches are to come again."""

    @property
    def way(self) -> Way:
        """The one that the script is on."""
        return self.turn or self.opening

    @way.setter
    def way(self, way: Way) -> None:
        if self.turn is None:
            self.opening = way
        else:
            self.turn = way

    @property
    def stage(self) -> Stage:
        """The present one."""
        return self.way.stages[-1]

    @property
    def has_side_passes(self) -> bool:
        """Whether a resumed run gives any pass again."""
        return any(stage.side for stage in self._stages())

    def fit_to_other_ranks(self) -> None:
        """Drop what holds only on the number of ranks that saved."""
        for stage in self._stages():
            stage.rngs_at_end = None
        for side in (side for stage in self._stages() for side in stage.side):
            if side.start is not None and side.start["position"]["marks"] and side.start["position"]["steps"]:
                side.start = None

    def _stages(self) -> list[Stage]:
        return [*self.opening.stages, *(self.turn.stages if self.turn else ())]

    def habit(self, reader: str) -> Habit:
        """What a reader has shown."""
        return self.habits.setdefault(reader, Habit())

    def to_dict(self) -> dict[str, Any]:
        """Plain values throughout."""
        return {
            "opening": _stored_way(self.opening),
            "turn": self.turn and _stored_way(self.turn),
            "habits": {reader: _stored_habit(habit) for reader, habit in self.habits.items()},
            "renewed": sorted(self.renewed),
            "counters": dict(self.counters),
            "draws_first": self.draws_first,
            "doubted": sorted(self.doubted),
            "gives_back": self.gives_back,
        }

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Journal":
        """Read what `to_dict` gave."""
        return Journal(
            opening=_read_way(stored["opening"]),
            turn=stored["turn"] and _read_way(stored["turn"]),
            habits={reader: _read_habit(habit) for reader, habit in stored["habits"].items()},
            renewed=set(stored["renewed"]),
            counters=stored["counters"],
            draws_first=stored["draws_first"],
            doubted=set(stored["doubted"]),
            gives_back=stored["gives_back"],
        )


_HABIT_KEYS = (
    "reads_ahead",
    "depth",
    "uses",
    "skipped",
    "is_inside_block",
    "needs_batch",
    "draws_first",
    "stops_after",
)
_SIDE_KEYS = ("loader", "reader", "start", "count", "is_zipped")
_STAGE_KEYS = (
    *("rngs", "loaders", "prepared", "scheduler_steps", "loader", "reader", "counters"),
    *("spent", "rngs_at_end", "follows_epochs"),
)


def _stored_habit(habit: Habit) -> dict[str, Any]:
    return {key: getattr(habit, key) for key in _HABIT_KEYS}


def _read_habit(stored: dict[str, Any]) -> Habit:
    return Habit(**{key: stored[key] for key in _HABIT_KEYS})


def _stored_stage(stage: Stage) -> dict[str, Any]:
    side = [{key: getattr(side, key) for key in _SIDE_KEYS} for side in stage.side]
    return {key: getattr(stage, key) for key in _STAGE_KEYS} | {"side": side}


def _read_stage(stored: dict[str, Any]) -> Stage:
    side = [SidePass(**{key: side[key] for key in _SIDE_KEYS}) for side in stored["side"]]
    return Stage(**{key: stored[key] for key in _STAGE_KEYS}, side=side)


def _stored_way(way: Way) -> dict[str, Any]:
    return {
        "stages": list(map(_stored_stage, way.stages)),
        "folded": [{"stages": list(map(_stored_stage, pattern)), "count": count} for pattern, count in way.folded],
    }


def _read_way(stored: dict[str, Any]) -> Way:
    way = Way(Stage())
    way.stages = list(map(_read_stage, stored["stages"]))
    way.folded = [(list(map(_read_stage, run["stages"])), run["count"]) for run in stored["folded"]]
    return way
