"""The format of a run's history, which docs/report.md describes, and reading it. This module needs no torch.

An *attempt* is one start of the job. Its ranks append lines of JSON to `ATTEMPT-RANK.log`, and the main one overwrites
`ATTEMPT.tip` with its `Totals` at each update. No attempt writes to another's files, so a line that a kill has cut
short is always a file's last.
"""

import json
import re
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paceline.core.errors import PacelineError
from paceline.storage import small_files
from paceline.storage.choose import storage_for

FOLDER = "_paceline_history"
"""With this beginning, `Trainer` does not push it to the Hub."""
VERSION = 1
GROWTH = 50
"""So many updates and saves get a line each, and later ones whenever their count has grown by 1 in so many."""
TIP = struct.Struct("<8d")
_NAME = re.compile(r"([0-9a-f]+)(?:-[0-9]+\.log|\.tip)")
_FIELDS: dict[str, dict[str, type]] = {
    "start": {"time": float, "update": int, "processes": int},
    "progress": {"totals": list},
    "save": {"time": float, "update": int, "seconds": float, "kind": str},
    "stop": {"time": float, "update": int, "cause": str, "detail": str},
}

Event = dict[str, Any]


class Totals(NamedTuple):
    """One rank's, from the start of its attempt."""

    time: float
    """Seconds since 1970."""
    update: float
    samples: float
    """Of all ranks."""
    elapsed: float
    data: float
    """The seconds of `elapsed` in which the loop waited for a batch. The next two are likewise."""
    waiting: float
    saving: float
    saves: float


@dataclass
class AttemptLog:
    """All that one attempt has written. Each list is in order of time."""

    start: Event
    progress: list[Event] = field(default_factory=list)
    saves: list[Event] = field(default_factory=list)
    stops: list[Event] = field(default_factory=list)
    tip: Totals | None = None


def line(event: str, **fields: Any) -> bytes:
    """One event as it is stored."""
    return json.dumps({"version": VERSION, "event": event, **fields}, separators=(",", ":")).encode() + b"\n"


def folder_of(project: str) -> str:
    """Where a project's history is."""
    return storage_for(project).join(project, FOLDER)


def read(project: str) -> list[AttemptLog]:
    """A project's attempts, the oldest first."""
    events: dict[str, list[Event]] = defaultdict(list)
    tips = {}
    for name, data in small_files.read_all(folder_of(project)).items():
        if (match := _NAME.fullmatch(name)) is None:
            continue
        if name.endswith(".log"):
            events[match[1]] += filter(None, (_event_in(text, name) for text in data.splitlines()))
        elif len(data) == TIP.size:
            tips[match[1]] = Totals(*TIP.unpack(data))
    attempts = [_attempt_of(own, tips.get(attempt)) for attempt, own in events.items()]
    return sorted(filter(None, attempts), key=lambda attempt: attempt.start["time"])


def _event_in(text: bytes, name: str) -> Event | None:
    """None for a line that is cut or damaged, and for a kind of event that a later release has added."""
    try:
        event = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("version"), int):
        return None
    if event["version"] > VERSION:
        raise PacelineError(
            f"{name} has the newer format version {event['version']}, and this release reads up to {VERSION}. "
            "Upgrade Paceline."
        )
    fields = _FIELDS.get(str(event.get("event")))
    is_whole = fields is not None and all(isinstance(event.get(key), kind) for key, kind in fields.items())
    return event if is_whole else None


def _attempt_of(events: list[Event], tip: Totals | None) -> AttemptLog | None:
    of_kind = {kind: [event for event in events if event["event"] == kind] for kind in _FIELDS}
    if not of_kind["start"]:
        return None
    saves, stops = (sorted(of_kind[kind], key=lambda event: event["time"]) for kind in ("save", "stop"))
    return AttemptLog(of_kind["start"][0], of_kind["progress"], saves, stops, tip)
