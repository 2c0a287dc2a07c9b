"""Where a loader stands, and how that is stored.

The keys in `_stored_*` and `_read_*`, and the values of `Order`, are version 1 of the format. A key may be added if its
absence has a meaning. Anything else needs a new `VERSION`, and a way to read the old one.
"""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from paceline.core import pickling
from paceline.core.errors import ResumeError
from paceline.loop.batch_info import BatchInfo

FORMAT = "paceline.loader"
VERSION = 1

RESTART = "pass restart_epoch=True to load_state or resume, to begin the epoch again."

PickledState = bytes | None
"""A user's state, pickled at once: the object that it came from moves on."""


class Order(StrEnum):
    """What decides the order of an epoch's samples. Messages put the word "order" after these texts."""

    STREAM = "a stream"
    SEQUENTIAL = "sequential"
    SHUFFLED = "shuffled"
    SEEDABLE = "the seedable sampler's"
    DISTRIBUTED = "a DistributedSampler's"
    SAMPLER = "a sampler's"
    BATCH_SAMPLER = "a batch sampler's"


@pickling.pickled("count", "state", "upcoming", "ended", "generators", "drawn", seeds_as_torch=False)
@dataclass(frozen=True, slots=True)
class WorkerPosition:
    """How far one worker's copy of the dataset has been consumed."""

    count: int = 0
    state: PickledState = None
    upcoming: int | None = None
    """The fingerprint of a stream's next sample, by which a resume knows that it arrived."""
    ended: bool = False
    generators: bytes | None = None
    """A stream's global RNGs, as they were when `state` was taken."""
    drawn: int | None = None
    """Their fingerprint after the next sample. A state that omits earlier draws shows in this."""
    seeds_as_torch: bool = False
    """The worker was seeded by `WorkerSeeds`. One of release 0.1.0 was not, and finishes its epoch as it began."""


@pickling.pickled("sampler", "dataset", "worker_datasets")
@dataclass(frozen=True, slots=True)
class UserState:
    """The state that the user's sampler and dataset take from one epoch into the next."""

    sampler: PickledState = None
    dataset: PickledState = None
    worker_datasets: tuple[PickledState, ...] = ()
    """The state of each persistent worker's copy of the dataset."""


@pickling.pickled(
    *("epoch", "samples", "steps", "finished", "origin", "digest", "sampler"),
    *("workers", "worker_positions", "turn", "offset", "late"),
)
@dataclass(frozen=True)
class Position:
    """How much of an epoch the ranks together have received. For data split by rank, how much this rank has."""

    epoch: int = 0
    samples: int = 0
    steps: int = 0
    finished: bool = False
    """The epoch's last batch has been handed over."""
    origin: UserState = UserState()
    """As the epoch began."""
    digest: int | None = None
    """Of the indices so far, for an order that has to be replayed."""
    sampler: PickledState = None
    workers: int = 0
    worker_positions: tuple[WorkerPosition, ...] = ()
    """For a stream, and for a dataset with state that is read ahead. Without workers, this process counts as one."""
    turn: int = 0
    """The worker whose batch comes next."""
    offset: int = 0
    """Steps taken in a window of `global_batch_size`. Until it closes, the rest describes its start."""
    late: bool = False
    """That window was laid out after its first step."""

    @property
    def started(self) -> bool:
        """Whether some of the epoch has been handed over."""
        return self.steps > 0 or self.samples > 0

    @property
    def is_inside_epoch(self) -> bool:
        """Whether some of the epoch has been handed over, and some has not."""
        return self.started and not self.finished

    def moved(self, **fields: Any) -> "Position":
        """`dataclasses.replace` at a fifth of its cost, which every batch pays."""
        position = object.__new__(Position)
        object.__setattr__(position, "__dict__", self.__dict__ | fields)
        return position


class Step(NamedTuple):
    """The batches that this process holds for one step, by rank, and the position after it."""

    batches: dict[int, Any]
    info: BatchInfo
    position: Position


@pickling.pickled(
    *("order", "length", "selection", "batch_size", "processes", "rank"),
    *("presharded", "dispatched", "window", "long_selection"),
)
@dataclass(frozen=True, slots=True)
class LoaderSignature:
    """What a position refers to."""

    order: str
    length: int | None
    selection: int
    """The fingerprint of a dataset's own shuffle or subset, as far as its first 1,000 indices."""
    batch_size: int | None
    processes: int
    rank: int
    presharded: bool
    """Each rank reads its own data."""
    dispatched: bool
    window: int | None
    """The micro-batches in an update, if this is the training loader under `global_batch_size`."""
    long_selection: int | None = None
    """The fingerprint of all those indices, if there are more. A state without it is compared by `selection` alone."""

    def has_place_of(self, other: "LoaderSignature") -> bool:
        """Whether both are of the same rank, among the same number of them."""
        return (self.processes, self.rank) == (other.processes, other.rank)

    def saved_where(self, here: "LoaderSignature") -> str:
        """The sentence that tells this saved place from the present one, without its subject."""
        return f"saved by process {self.rank} of {self.processes}, but this is process {here.rank} of {here.processes}."


@pickling.pickled(
    *("signature", "seed", "position", "next_epoch", "now", "persistent", "attributes"),
    as_prepared=None,
    seeded=(),
    trains=False,
    after_peek=None,
    held_seed=None,
)
@dataclass(frozen=True, slots=True)
class LoaderState:
    """All that a loader needs to go on in another run."""

    signature: LoaderSignature
    seed: int
    position: Position
    next_epoch: int
    """The least epoch that may follow the position's."""
    now: UserState
    """The sampler and dataset as this process saw them at the save."""
    persistent: bool
    """Whether the run began with persistent workers, which changes what torch draws from a user's RNG."""
    attributes: int | None
    """The fingerprint of a sampler's plain attributes, between epochs."""
    as_prepared: tuple[int | None, int] | None = None
    """The dataset's length and selection when the loader was prepared, if the script has changed them since."""
    seeded: tuple[tuple[int, int], ...] = ()
    """The seeds under which the script has evaluated, each with the epoch that it gets."""
    trains: bool = False
    """The loop has trained on this loader."""
    after_peek: "LoaderState | None" = None
    """If the loop has just looked at one batch: the state that holds once it trains, and that counts as a pass."""
    held_seed: int | None = None
    """As in `LoaderOptions`."""

    def to_dict(self) -> dict[str, Any]:
        """Plain values throughout. Users' states appear as themselves, so that storing them needs no pickle."""
        optional = {
            "as_prepared": self.as_prepared,
            "seeded": self.seeded,
            "trains": self.trains,
            "held_seed": self.held_seed,
            "after_peek": self.after_peek and self.after_peek.to_dict(),
        }
        return {key: value for key, value in optional.items() if value} | {
            "format": FORMAT,
            "version": VERSION,
            "shape": _stored_signature(self.signature),
            "seed": self.seed,
            "position": _stored_position(self.position),
            "next_epoch": self.next_epoch,
            "now": _stored_user_state(self.now),
            "persistent": self.persistent,
            "attributes": self.attributes,
        }

    @staticmethod
    def from_dict(stored: Any) -> "LoaderState":
        """Read what `to_dict` gave. Raises `ResumeError` for anything else."""
        if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
            is_mapping = isinstance(stored, Mapping)
            found = f"the keys {sorted(map(str, stored))}" if is_mapping else f"a {type(stored).__name__}"
            raise ResumeError(
                f"This is not the state of a Paceline loader: expected format={FORMAT!r}, found {found}. "
                "Another library's position cannot be continued exactly; leave it out to begin the epoch again."
            )
        if stored["version"] > VERSION:
            raise ResumeError(
                f"The loader's state has format version {stored['version']}, but this release reads up to {VERSION}. "
                "Upgrade Paceline."
            )
        return LoaderState(
            signature=_read_signature(stored["shape"]),
            seed=stored["seed"],
            position=_read_position(stored["position"]),
            next_epoch=stored["next_epoch"],
            now=_read_user_state(stored["now"]),
            persistent=stored["persistent"],
            attributes=stored["attributes"],
            as_prepared=stored.get("as_prepared") and tuple(stored["as_prepared"]),
            seeded=tuple(map(tuple, stored.get("seeded", ()))),
            trains=stored.get("trains", False),
            held_seed=stored.get("held_seed"),
            after_peek=LoaderState.from_dict(stored["after_peek"]) if "after_peek" in stored else None,
        )


class PassStart(NamedTuple):
    """What a loader needs to give a pass once more. The journal holds it as `to_dict` gives it."""

    seed: int
    position: Position
    dataset: PickledState

    def to_dict(self) -> dict[str, Any]:
        """Plain values throughout."""
        return {"seed": self.seed, "position": _stored_position(self.position), "dataset": _thaw(self.dataset)}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "PassStart":
        """Read what `to_dict` gave."""
        return PassStart(stored["seed"], _read_position(stored["position"]), freeze(stored["dataset"]))


class MismatchError(Exception):
    """Why a saved state does not fit a loader."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = cause
        self.remedy = remedy

    @staticmethod
    def of(cause: str, same: str) -> "MismatchError":
        """With the usual remedy: use the `same` thing as at the save, or begin the epoch again."""
        return MismatchError(cause, f"Use the same {same}, or {RESTART}")

    def refusal(self) -> ResumeError:
        """What the user sees."""
        return ResumeError(f"{self.cause} {self.remedy}")


def freeze(state: Any) -> PickledState:
    """A copy of a user's state that nothing can change."""
    return None if state is None else pickle.dumps(state, pickle.HIGHEST_PROTOCOL)


def _thaw(pickled: PickledState) -> Any:
    return None if pickled is None else pickle.loads(pickled)


def _stored_signature(signature: LoaderSignature) -> dict[str, Any]:
    stored = {
        "order": signature.order,
        "length": signature.length,
        "selection": signature.selection,
        "batch_size": signature.batch_size,
        "processes": signature.processes,
        "rank": signature.rank,
        "split": signature.presharded,
        "dispatched": signature.dispatched,
        "window": signature.window,
    }
    if signature.long_selection is not None:
        stored["long_selection"] = signature.long_selection
    return stored


def _read_signature(stored: Mapping[str, Any]) -> LoaderSignature:
    return LoaderSignature(
        order=stored["order"],
        length=stored["length"],
        selection=stored["selection"],
        batch_size=stored["batch_size"],
        processes=stored["processes"],
        rank=stored["rank"],
        presharded=stored["split"],
        dispatched=stored["dispatched"],
        window=stored["window"],
        long_selection=stored.get("long_selection"),
    )


def _stored_position(position: Position) -> dict[str, Any]:
    return {
        "epoch": position.epoch,
        "samples": position.samples,
        "steps": position.steps,
        "finished": position.finished,
        "origin": _stored_user_state(position.origin),
        "digest": position.digest,
        "sampler": _thaw(position.sampler),
        "workers": position.workers,
        "marks": [_stored_worker(worker) for worker in position.worker_positions],
        "turn": position.turn,
        "offset": position.offset,
        "late": position.late,
    }


def _read_position(stored: Mapping[str, Any]) -> Position:
    return Position(
        epoch=stored["epoch"],
        samples=stored["samples"],
        steps=stored["steps"],
        finished=stored["finished"],
        origin=_read_user_state(stored["origin"]),
        digest=stored["digest"],
        sampler=freeze(stored["sampler"]),
        workers=stored["workers"],
        worker_positions=tuple(map(_read_worker, stored["marks"])),
        turn=stored["turn"],
        offset=stored["offset"],
        late=stored["late"],
    )


def _stored_worker(worker: WorkerPosition) -> dict[str, Any]:
    return {
        "count": worker.count,
        "state": _thaw(worker.state),
        "upcoming": worker.upcoming,
        "ended": worker.ended,
        "generators": worker.generators,
        "drawn": worker.drawn,
    } | ({"seeds_as_torch": True} if worker.seeds_as_torch else {})


def _read_worker(stored: Mapping[str, Any]) -> WorkerPosition:
    return WorkerPosition(
        count=stored["count"],
        state=freeze(stored["state"]),
        upcoming=stored["upcoming"],
        ended=stored["ended"],
        generators=stored["generators"],
        drawn=stored["drawn"],
        seeds_as_torch=stored.get("seeds_as_torch", False),
    )


def _stored_user_state(state: UserState) -> dict[str, Any]:
    return {
        "sampler": _thaw(state.sampler),
        "dataset": _thaw(state.dataset),
        "lanes": tuple(map(_thaw, state.worker_datasets)),
    }


def _read_user_state(stored: Mapping[str, Any]) -> UserState:
    return UserState(freeze(stored["sampler"]), freeze(stored["dataset"]), tuple(map(freeze, stored["lanes"])))
