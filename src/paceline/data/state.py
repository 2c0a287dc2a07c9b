"""Where a loader stands, and how that is stored."""

import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from paceline.core.errors import ResumeError
from paceline.loop.batch_info import BatchInfo

FORMAT = "paceline.loader"
VERSION = 1

RESTART = "pass restart_epoch=True to load_state or resume, to begin the epoch again."

Frozen = bytes | None
"""A user's state, pickled at once: the object that it came from moves on."""


@dataclass(frozen=True, slots=True)
class Mark:
    """How far one worker's copy of the dataset has been consumed."""

    count: int = 0
    state: Frozen = None
    upcoming: int | None = None
    """The fingerprint of a stream's next sample, by which a resume knows that it arrived."""
    ended: bool = False
    generators: bytes | None = None
    """A stream's global generators, as they were when `state` was taken."""
    drawn: int | None = None
    """Their fingerprint after the next sample. A state that omits earlier draws shows in this."""


@dataclass(frozen=True, slots=True)
class Carry:
    """The state that the user's sampler and dataset take from one epoch into the next."""

    sampler: Frozen = None
    dataset: Frozen = None
    lanes: tuple[Frozen, ...] = ()
    """The state of each persistent worker's copy of the dataset."""


@dataclass(frozen=True)
class Position:
    """How much of an epoch the ranks together have received. For data split by rank, how much this rank has."""

    epoch: int = 0
    samples: int = 0
    steps: int = 0
    finished: bool = False
    """The epoch's last batch has been handed over."""
    origin: Carry = Carry()
    digest: int | None = None
    """Of the indices so far, for an order that has to be replayed."""
    sampler: Frozen = None
    workers: int = 0
    marks: tuple[Mark, ...] = ()
    turn: int = 0
    """The worker whose batch comes next."""
    offset: int = 0
    """Steps taken in a window of `global_batch_size`. Until it closes, the rest describes its start."""
    late: bool = False
    """That window was laid out after its first step."""

    @property
    def started(self) -> bool:
        return self.steps > 0 or self.samples > 0

    def moved(self, **fields: Any) -> "Position":
        """`dataclasses.replace` at a fifth of its cost, which every batch pays."""
        position = object.__new__(Position)
        object.__setattr__(position, "__dict__", self.__dict__ | fields)
        return position

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        # Stored pickles may hold the fields as a list.
        vars(self).update(state if isinstance(state, dict) else zip(self.__dataclass_fields__, state, strict=False))


class Step(NamedTuple):
    """The batches that this process holds for one step, by rank, and the position after it."""

    batches: dict[int, Any]
    receipt: BatchInfo
    position: Position


@dataclass(frozen=True, slots=True)
class Shape:
    """What a position refers to."""

    order: str
    length: int | None
    selection: int
    """The fingerprint of a dataset's own shuffle or subset."""
    batch_size: int | None
    processes: int
    rank: int
    split: bool
    """Each rank walks its own data."""
    dispatched: bool
    window: int | None
    """The micro-batches in an update, if `global_batch_size` governs the loader."""


@dataclass(frozen=True, slots=True)
class LoaderState:
    shape: Shape
    seed: int
    position: Position
    next_epoch: int
    now: Carry
    """The sampler and dataset as this process saw them at the save."""
    persistent: bool
    """Whether the run began with persistent workers, which changes what torch draws from a user's generator."""
    attributes: int | None
    """The fingerprint of a sampler's plain attributes, between epochs."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values throughout. Users' states appear as themselves, so that storing them needs no pickle."""
        return {"format": FORMAT, "version": VERSION, **_convert(asdict(self), _thaw)}

    @staticmethod
    def from_dict(state: Any) -> "LoaderState":
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            found = f"the keys {sorted(map(str, state))}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise ResumeError(
                f"This is not the state of a Paceline loader: expected format={FORMAT!r}, found {found}. "
                "Another library's position cannot be continued exactly; leave it out to begin the epoch again."
            )
        if state["version"] > VERSION:
            raise ResumeError(
                f"The loader's state has format version {state['version']}, but this release reads up to {VERSION}. "
                "Upgrade Paceline."
            )
        values = _convert({key: value for key, value in state.items() if key not in ("format", "version")}, freeze)
        position = values.pop("position")
        position.update(origin=Carry(**position["origin"]), marks=tuple(Mark(**mark) for mark in position["marks"]))
        shape, now = Shape(**values.pop("shape")), Carry(**values.pop("now"))
        return LoaderState(shape=shape, position=Position(**position), now=now, **values)


class MismatchError(Exception):
    """Why a saved state does not fit a loader."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = remedy

    def refusal(self) -> ResumeError:
        """What the user sees."""
        return ResumeError(f"{self.cause} {self.remedy}")


def freeze(state: Any) -> Frozen:
    return None if state is None else pickle.dumps(state, pickle.HIGHEST_PROTOCOL)


def _thaw(frozen: Frozen) -> Any:
    return None if frozen is None else pickle.loads(frozen)


def _convert(values: Mapping[str, Any], convert: Any) -> dict[str, Any]:
    def carry(parts: Mapping[str, Any]) -> dict[str, Any]:
        lanes = tuple(map(convert, parts["lanes"]))
        return {"sampler": convert(parts["sampler"]), "dataset": convert(parts["dataset"]), "lanes": lanes}

    position = values["position"]
    return {
        **values,
        "now": carry(values["now"]),
        "position": {
            **position,
            "origin": carry(position["origin"]),
            "sampler": convert(position["sampler"]),
            "marks": [{**mark, "state": convert(mark["state"])} for mark in position["marks"]],
        },
    }
