"""Where a run goes on if it is saved now. These are pure functions, and docs/guarantees.md has their table."""

from dataclasses import dataclass, replace
from enum import Enum

from paceline.loop.journal import Stage, Way


class Resume(Enum):
    """Where the resumed script is led."""

    IN_PASS = "into the pass that leads the training, at its first batch that was not trained on"
    AT_SAVE = "to the call that saved, through empty passes"
    NEXT_EPOCH = "to the top of the next epoch's body, or of the script's own loop"


@dataclass(frozen=True, slots=True)
class Facts:
    """What is known at a save."""

    in_turn: bool
    """The script is in the body of a loop over `epochs()`, or has left that by `break`."""
    has_trained: bool = False
    """In this turn or, without one, in any pass since the last."""
    in_pass: bool = False
    """A pass leads the training, or the loop holds batches of one that it has not trained on."""
    has_broken_off: bool = False
    """The last leading pass was left early, and not at a limit that the script is known to have."""
    keeps_iterator: bool = False
    """Another pass that has trained is still live."""
    is_in_loop: bool = False
    """A loop of the script's, inside the turn if there is one, is around both the save and the last pass."""
    counts_itself: bool = False
    """Without `epochs()`: the script may have a counter, with which it leaves out the passes that are done."""
    repeats_alike: bool = False
    """Without `epochs()`: a `while` is about to begin its next lap, and nothing before it needs to be given again."""
    needs_batch: bool = False
    """The last pass has nothing left, and the code that reads it may fail on an empty one."""
    passes: int = 0
    """Without `epochs()`: the training passes in the journal."""


def resume_point(facts: Facts) -> Resume:
    """Decide."""
    if facts.needs_batch:
        return Resume.NEXT_EPOCH
    if facts.in_pass or facts.has_broken_off:
        return Resume.IN_PASS
    if not facts.has_trained:
        return Resume.AT_SAVE
    if facts.in_turn:
        return Resume.AT_SAVE if facts.keeps_iterator or facts.is_in_loop else Resume.NEXT_EPOCH
    if facts.counts_itself or facts.repeats_alike:
        return Resume.NEXT_EPOCH
    # A script with one pass and no loop makes one more epoch each time that it is run.
    return Resume.AT_SAVE if facts.is_in_loop or facts.passes > 1 else Resume.NEXT_EPOCH


def shortest(way: Way, avoids_empty_laps: bool) -> Way:
    """Without `epochs()`: the way without its earlier lap, unless that is needed to get the present lap's start right.

    The first stage has what comes before the script's loop together with the top of its first lap. If both that and the
    present lap's top draw or read, only an empty lap between them lets each get its own. A script
    with a counter, which may be in a registered object, would count that lap.
    """
    for stage in way.stages:
        laps = way.laps_of(stage.loader)
        if len(laps) > 1:
            first, *later = (way.stages[index] for index in laps)
            between = way.stages[laps[0] + 1 : laps[-1]]
            differs = any(map(first.shares_with, later)) or any(map(way.stages[0].shares_with, between))
            if differs and not (avoids_empty_laps or later[-1].counters):
                return way
            return way.without_lap(laps[0], laps[-1])
    return way


def is_lap_complete(way: Way) -> bool:
    """Whether the passes of the present lap are all that a lap has, as far as the way shows."""
    loaders = [stage.loader for stage in way.stages if stage.loader is not None]
    half = len(loaders) // 2
    return len(set(loaders)) == 1 or loaders[:half] == loaders[half:]


def in_pass(stage: Stage) -> Stage:
    """The stage as a resume into its pass needs it: passes that are zipped with that one go on, too."""
    return replace(stage, side=[side for side in stage.side if not side.is_zipped])
