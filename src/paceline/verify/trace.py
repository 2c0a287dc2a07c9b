"""What one run under `paceline verify` has recorded.

Each rank writes a file with one JSON object on each line: `{kind: value}`. In a loop without an optimizer, an *update*
is a batch that `checkpoint()` has counted.
"""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

UpdateRecords = dict[int, dict[str, Any]]
"""What each rank recorded of one update."""


class Source(StrEnum):
    """What makes a moment one to save at."""

    CHECKPOINT = "checkpoint"
    SAVE_STATE = "save_state"
    BODY_END = "body"
    EPOCH_END = "epoch"


@dataclass(frozen=True, slots=True)
class Moment:
    """One at which the run could be saved."""

    key: str
    """The same in every run and on every rank."""
    source: str
    lines: str
    """The script's calls that led here, the innermost first."""
    update: int
    """The updates so far."""
    epoch: int
    """Counts the training passes and the turns of `epochs()`, from 1."""
    in_pass: bool
    in_window: bool
    batches: int
    """The batches that the main rank has taken so far."""
    logs: int
    """Its calls of `log()` so far."""
    body: int
    """Grows whenever the body of the training loop or of the epoch ends."""
    generators: int
    """The fingerprint of the global random generators."""
    rates: int
    """That of the learning rates."""

    @property
    def is_own(self) -> bool:
        """Whether the script itself calls for a save here."""
        return self.source in (Source.CHECKPOINT, Source.SAVE_STATE)


class Batch(NamedTuple):
    """One that a training pass gave to a rank."""

    number: int
    """Among all that the rank has taken, from 1."""
    loader: int
    place: int
    digest: int


@dataclass(frozen=True, slots=True)
class Logged:
    """One call of `log()` on the main rank."""

    update: int
    body: int
    values: dict[str, str]
    """Each as a text that is equal only for an equal value and step."""


@dataclass(frozen=True, slots=True)
class Alarm:
    """A warning or an error."""

    kind: str
    """The name of its class."""
    text: str
    line: str = ""
    """For an error that ended the script: its innermost line."""
    origin: str = ""
    """For an error of Paceline's own classes: the module that raised it."""
    save: str | None = None
    """The key of the planned save that it is about."""

    def __str__(self) -> str:
        return f"{self.kind}: {' '.join(self.text.split())}"


@dataclass
class Trace:
    """What the ranks of one run recorded."""

    processes: int
    updates: dict[int, UpdateRecords] = field(default_factory=dict)
    """By their numbers, from 1."""
    moments: list[Moment] = field(default_factory=list)
    logs: list[Logged] = field(default_factory=list)
    warnings: list[Alarm] = field(default_factory=list)
    refusals: list[Alarm] = field(default_factory=list)
    """Of planned saves."""
    crash: Alarm | None = None
    exit_code: int = 0
    saved: list[str] = field(default_factory=list)
    """The keys of the planned saves that were made."""

    # The last entry with each of these names
    initial_weights: int | None = None
    """Their fingerprint, before the first update."""
    reproducible: bool = False
    trains: bool = True
    """False for a loop without an optimizer."""
    loaded: bool = False
    """The script loaded a checkpoint."""
    epoch_length: int | None = None
    """The updates that the loader's length suggests, if the first epoch was too long to wait for."""
    may_save_later: bool = False
    """The run was stopped, and the body of its training loop has a call that saves."""
    was_stopped: bool = False
    """The recorder killed the script, which had more updates to make."""

    @property
    def last_update(self) -> int:
        """The number of the last recorded update, or 0."""
        return max(self.updates, default=0)

    @property
    def unit(self) -> str:
        """What the loop counts."""
        return "update" if self.trains else "batch"


def log_file(folder: str | Path, rank: int) -> Path:
    """Where a rank writes."""
    return Path(folder, f"{rank}.jsonl")


def read(folder: Path, processes: int) -> Trace:
    """Read the ranks' files. A later entry for an update replaces an earlier one, as with several optimizers."""
    trace = Trace(processes)
    crashes = []
    for rank in range(processes):
        log = log_file(folder, rank)
        # A rank that is killed may leave half a line.
        for line in log.read_text().split("\n")[:-1] if log.exists() else []:
            ((kind, value),) = json.loads(line).items()
            if kind == "crash":
                crashes.append(value)
            else:
                _add(trace, rank, kind, value)
    if crashes:  # The other ranks may fail only because the first has gone.
        trace.crash = Alarm(**min(crashes, key=lambda crash: crash["time"])["error"])
    return trace


def _add(trace: Trace, rank: int, kind: str, value: Any) -> None:
    match kind:
        case "update":
            value["data"] = [Batch(*batch) for batch in value["data"]]
            trace.updates.setdefault(value["number"], {})[rank] = value
        case "warning":
            trace.warnings.append(Alarm(**value))
        case "refusal":
            trace.refusals.append(Alarm(**value))
        case "was_stopped":
            trace.was_stopped = True
        case _ if rank > 0:
            pass
        case "moment":
            trace.moments.append(Moment(**value))
        case "log":
            trace.logs.append(Logged(**value))
        case "saved":
            trace.saved.append(value)
        case _:
            setattr(trace, kind, value)
