"""Who has survived a failure, and which mark they save. The ranks meet in the job's store, and in no collective.

1. Each survivor says at once that it is there, and then offers its marks in a `Presence`.
2. The call is closed when each rank has offered or is known to have ended, or when nobody has come for a moment.
3. The first rank to see that calls `decide`, and posts the `Decision` for all.

A rank that lacks the chosen mark is *absent*, whether it is dead or an update behind. A replica stands in for it.
"""

import json
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from paceline.storage.coordination import LOOKS_IN_A_SECOND

_QUIET_SECONDS = 1.5
LONGEST_SECONDS = 30
"""A rank that has come makes its offer within this time."""


class Presence(NamedTuple):
    """One survivor's."""

    rank: int
    machine: int
    """The first rank of its machine."""
    replicas: Sequence[int]
    """The `range` of the ranks that hold the same weights or shards."""
    marks: Sequence[Sequence[int]]
    """For each: its serial, and its two `MarkDigests`."""
    least_number: int
    """No save of this job has had this number, or a higher one."""
    in_body_of: int = 0
    """The serial of the mark after which its loop's body has not ended."""
    machine_size: int = 0
    """The ranks on its machine, which are counted only under `save_on_each_node`."""


class Decision(NamedTuple):
    """What is saved, and by whom."""

    serial: int = 0
    absent: Sequence[int] = ()
    stand_ins: Sequence[int] = ()
    """For each absent rank, the one whose parts it gets."""
    writers: Sequence[int] = ()
    """The first rank that takes part on each machine."""
    script_differs: bool = False
    least_number: int = 0
    is_in_body: bool = False
    """No rank has come to the end of the loop's body after the mark, so the failure may have cut that code short."""
    is_machine_lost: bool = False
    """Some machine is to have a copy, and all its ranks are absent."""
    why_not: str = ""
    """If nothing can be saved."""


Objection = Callable[[Decision], tuple[str, bool]]
"""Says why a decision would not be exact, if it would not, and whether that rules it out."""


def decide(offers: Sequence[Presence], size: int, objection: Objection) -> Decision:
    """The latest mark against which nothing speaks, or else the latest that can be saved at all."""
    serials = sorted({mark[0] for offer in offers for mark in offer.marks}, reverse=True)
    decisions = [_for_mark(serial, offers, size) for serial in serials]
    objections = [(one.why_not, True) if one.why_not else objection(one) for one in decisions]
    exact = [one for one, (cause, _) in zip(decisions, objections, strict=True) if not cause]
    possible = [one for one, (_, rules_out) in zip(decisions, objections, strict=True) if not rules_out]
    cause = objections[0][0] if objections else "the weights have changed since the last call of checkpoint()"
    return next(iter(exact or possible), Decision(why_not=cause))


def _for_mark(serial: int, offers: Sequence[Presence], size: int) -> Decision:
    digests = {offer.rank: mark[1:] for offer in offers for mark in offer.marks if mark[0] == serial}
    present = sorted((offer for offer in offers if offer.rank in digests), key=lambda offer: offer.rank)
    absent = [rank for rank in range(size) if rank not in digests]
    stand_in_for = _stand_ins(present)
    if orphans := [rank for rank in absent if rank not in stand_in_for]:
        return Decision(why_not=f"no replica of the shards of {named(orphans)} has survived")
    of_training, of_script = map(set, zip(*digests.values(), strict=True))
    if absent and len(of_training) > 1:
        return Decision(why_not=no_replica_of(absent))
    return Decision(
        serial,
        absent,
        stand_ins=[stand_in_for[rank] for rank in absent],
        writers=_first_on_each_machine(present),
        script_differs=len(of_script) > 1,
        least_number=max(offer.least_number for offer in offers),
        is_in_body=_are_all_in_body(present, serial),
        is_machine_lost=_is_machine_lost(present, size),
    )


def _are_all_in_body(present: Sequence[Presence], serial: int) -> bool:
    return all(offer.in_body_of == serial for offer in present)


def _is_machine_lost(present: Sequence[Presence], size: int) -> bool:
    return 0 < sum({offer.machine: offer.machine_size for offer in present}.values()) < size


def _stand_ins(present: Sequence[Presence]) -> dict[int, int]:
    """For each rank that has a replica among those present, the first of these.

    The main rank comes last, because it is the likeliest to have a state that the others do not.
    """
    in_order = sorted(present, key=lambda offer: offer.rank == 0)
    first_replica = {tuple(offer.replicas): offer.rank for offer in reversed(in_order)}
    return {rank: first for replicas, first in first_replica.items() for rank in range(*replicas)}


def _first_on_each_machine(present: Sequence[Presence]) -> list[int]:
    return sorted({offer.machine: offer.rank for offer in reversed(present)}.values())


def no_replica_of(ranks: Sequence[int]) -> str:
    """Why a run whose ranks train different states cannot be saved."""
    return f"no replica of the weights or the optimizer state of {named(ranks)} has survived"


def named(ranks: Sequence[int]) -> str:
    """Some ranks, for a message."""
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8:,} more" if len(ranks) > 8 else "")
    return f"process{'es' if len(ranks) > 1 else ''} {listed}"


class RollCall:
    """One rank's side. `ended` gives the ranks that are known to be gone."""

    def __init__(self, store: Any, size: int, ended: Callable[[], Collection[int]]) -> None:
        self._store = store
        self._size = size
        self._ended = ended
        self._pause = max(0.004, size / LOOKS_IN_A_SECOND)
        store.add("here", 1)

    def answer(self, offer: Presence, objection: Objection) -> Decision:
        """Make this rank's offer, and wait for the decision. A rank that comes too late finds itself absent."""
        store = self._store
        store.append("offers", json.dumps(offer) + "\n")
        store.add("offered", 1)
        self._wait_for_close()
        if store.add("closing", 1) == 1:
            offers = [Presence(*json.loads(line)) for line in store.get("offers").splitlines()]
            store.set("decision", json.dumps(decide(offers, self._size, objection)))
        deadline = time.monotonic() + LONGEST_SECONDS
        while not store.check(["decision"]):
            if time.monotonic() > deadline:
                return Decision(why_not="another process has failed while the survivors met")
            time.sleep(self._pause)
        return Decision(*json.loads(store.get("decision")))

    def _wait_for_close(self) -> None:
        started = last_came = time.monotonic()
        here = 0
        while not self._store.add("closing", 0) and time.monotonic() - started < LONGEST_SECONDS:
            offered = self._store.add("offered", 0)
            if (now_here := self._store.add("here", 0)) != here:
                here = now_here
                last_came = time.monotonic()
            is_quiet = time.monotonic() - last_came > _QUIET_SECONDS + 2 * self._pause
            if offered == here and (is_quiet or offered + len(self._ended()) >= self._size):
                return
            time.sleep(self._pause)
