"""Choosing where to stop a run, from the moments that the reference run has passed.

There is one stop of each `Kind` that the run has, at a call of the script's own if there is one. Each other line from
which the script saves gets a stop too, and so does an update beside the one in mid-epoch.
"""

from dataclasses import dataclass, replace
from enum import Enum

from paceline.verify.plan import BOUND
from paceline.verify.trace import Moment, Source, Trace

_MORE_LINES = 3
"""Each stop costs a launch."""


class Kind(Enum):
    """Where in the loop a stop lies."""

    MID_EPOCH = "in mid-epoch"
    LAST_BATCH = "at an epoch's last batch"
    BETWEEN_EPOCHS = "between epochs"
    IN_WINDOW = "inside an accumulation window"
    AT_END = "after the last update"


@dataclass(frozen=True, slots=True)
class Stop:
    """A save, and the resume from it."""

    kind: Kind
    moment: Moment
    is_hypothetical: bool
    """The script has shown where it saves, and that is never at such a moment."""
    unit: str

    def __str__(self) -> str:
        count = f"{self.unit} {self.moment.update}"
        line = self.moment.lines.partition("\n")[0]
        origin = f"{self.moment.source}() at {line}" if self.moment.is_own else "a save of verify's own"
        return f"{self.kind.value} ({count}, {origin})"


@dataclass(frozen=True, slots=True)
class Choice:
    """The stops, and a sentence for each thing that they leave out."""

    stops: list[Stop]
    gaps: list[str]


def choose(reference: Trace) -> Choice:
    """The stops at which the script may really save come first."""
    kinds = _classified(reference)
    own = {kind for moment, kind in kinds.items() if moment.is_own}
    stops = _one_of_each_kind(kinds, own, reference)
    stops += _beside_mid_epoch(kinds, stops)
    gaps = _unreached(reference, [kind for kind in Kind if kind not in kinds.values()])
    if not own - {Kind.AT_END}:
        gaps.append(
            f"Note: the script called neither checkpoint() nor save_state() on its way to {reference.unit} "
            f"{reference.last_update}, so it was saved where its loop's body ends."
        )
    more = _at_other_lines(kinds, stops, reference.unit)
    gaps += [f"Not tested: the save {stop}. The script saves from too many lines." for stop in more[_MORE_LINES:]]
    return Choice(sorted(stops + more[:_MORE_LINES], key=lambda stop: stop.is_hypothetical), gaps)


def _one_of_each_kind(kinds: dict[Moment, Kind], own: set[Kind], reference: Trace) -> list[Stop]:
    stops = []
    for kind in Kind:
        moments = [moment for moment in kinds if kinds[moment] is kind and moment.is_own == (kind in own)]
        if moments:
            stops.append(Stop(kind, _best(kind, moments), not _may_save(kind, own, reference), reference.unit))
    return stops


def _beside_mid_epoch(kinds: dict[Moment, Kind], stops: list[Stop]) -> list[Stop]:
    """One update from the stop in mid-epoch, because what a script does at every n-th update may hide a fault there."""
    for stop in stops:
        for moment, kind in kinds.items():
            is_alike = kind is stop.kind is Kind.MID_EPOCH and moment.is_own and moment.lines == stop.moment.lines
            if is_alike and abs(moment.update - stop.moment.update) == 1:
                return [replace(stop, moment=moment)]
    return []


def _at_other_lines(kinds: dict[Moment, Kind], stops: list[Stop], unit: str) -> list[Stop]:
    """For each line that has no stop yet: its last moment that leaves some training, or else its last."""
    covered = {stop.moment.lines for stop in stops if stop.moment.is_own}
    moments = [moment for moment in kinds if moment.is_own and moment.lines not in covered]
    moments.sort(key=lambda moment: kinds[moment] is not Kind.AT_END)
    return [
        Stop(kinds[moment], moment, False, unit) for moment in {moment.lines: moment for moment in moments}.values()
    ]


def _classified(reference: Trace) -> dict[Moment, Kind]:
    """The moments that leave something to compare, in their order."""
    last = reference.last_update
    ends = _epoch_ends(reference)
    moments = [moment for moment in reference.moments if 0 < moment.update <= last - reference.was_stopped]
    # A line that is ever reached in mid-epoch lies in the loop's body, also when the loader has run out before it.
    in_body = {moment.lines for moment in moments if moment.is_own and moment.update not in ends}
    kinds = {}
    for moment in moments:
        if moment.in_window:
            kinds[moment] = Kind.IN_WINDOW
        elif moment.update == last:
            kinds[moment] = Kind.AT_END
        elif moment.source == Source.EPOCH_END:
            kinds[moment] = Kind.BETWEEN_EPOCHS
        elif moment.update not in ends:
            kinds[moment] = Kind.MID_EPOCH
        else:
            kinds[moment] = Kind.LAST_BATCH if moment.in_pass or moment.lines in in_body else Kind.BETWEEN_EPOCHS
    return kinds


def _epoch_ends(reference: Trace) -> set[int]:
    """The last update of each epoch, or what the run made of it."""
    epochs = {number: entry["epoch"] for number, records in reference.updates.items() for entry in records.values()}
    return set({epochs[number]: number for number in sorted(epochs)}.values())


def _best(kind: Kind, moments: list[Moment]) -> Moment:
    if kind in (Kind.LAST_BATCH, Kind.AT_END):
        return moments[0]
    if kind is Kind.BETWEEN_EPOCHS:
        return moments[min(1, len(moments) - 1)]
    # A script's own count of epochs is still right in the first one.
    epoch = next((moment.epoch for moment in moments if moment.epoch > 1), moments[0].epoch)
    moments = [moment for moment in moments if moment.epoch == epoch]
    return moments[len(moments) // 2]


def _may_save(kind: Kind, own: set[Kind], reference: Trace) -> bool:
    """Whether a script that was seen to save at these kinds of moments may ever save at this one."""
    if kind in own or not own - {Kind.AT_END}:
        return True
    saves_in_loop = reference.may_save_later or bool(own & {Kind.MID_EPOCH, Kind.IN_WINDOW})
    # A save every so many steps falls on a last batch sooner or later.
    return kind in (Kind.MID_EPOCH, Kind.LAST_BATCH, Kind.AT_END) and saves_in_loop


def _unreached(reference: Trace, kinds: list[Kind]) -> list[str]:
    """Each of these kinds with the reason, and the way to reach it."""
    by_reason: dict[str, list[str]] = {}
    for kind in kinds:
        by_reason.setdefault(_reason(reference, kind), []).append(kind.value)
    return [f"Not reached: a stop {' or '.join(names)}. {reason}" for reason, names in by_reason.items()]


def _reason(reference: Trace, kind: Kind) -> str:
    is_at_boundary = kind in (Kind.LAST_BATCH, Kind.BETWEEN_EPOCHS)
    has_one_epoch = len(_epoch_ends(reference)) == 1
    stopped = f"The script was stopped after {reference.unit} {reference.last_update}"
    if kind is Kind.IN_WINDOW:
        return "The script was not seen to accumulate gradients."
    if kind is Kind.AT_END and reference.was_stopped:
        return f"{stopped}. To reach its end, pass a larger --updates, or give it arguments for a shorter run."
    if is_at_boundary and has_one_epoch and (length := reference.epoch_length):
        return (
            f"An epoch has about {length} updates, and by default verify makes at most {BOUND}. Pass --updates "
            f"{length + length // 10}, or give the script less data."
        )
    if is_at_boundary and has_one_epoch and reference.was_stopped:
        return f"{stopped}, in its first epoch. Pass a larger --updates, or give the script less data."
    if is_at_boundary and has_one_epoch:
        return "The script has only one epoch. Give it a second one."
    return "The script does not save there, and its loop shows no such place. To test one, call checkpoint() there."
