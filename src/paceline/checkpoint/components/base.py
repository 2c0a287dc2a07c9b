"""`Component`, which is one kind of thing that checkpoints hold, and what a save and a load hand to it.

A checkpoint has these parts, whose keys are the format:

| Part | Stored | Holds |
|---|---|---|
| a file for each model | once | its weights |
| `optimizer`, `optimizer_1`, ... | once | an optimizer's state |
| `state` | once | `loop`, `models`, `optimizers`, `schedulers`, `scaler`, `settings` |
| `process` | for each rank | `generators`, `loaders`, and optionally `journal`, `variables`, `variables_on_device` |
| `replica` | for each rank | buffers, and the gradients of an open window |
| `registered` | for each rank | the states of registered objects |
| `carried` | for each rank, if there are any | the states of other objects that `prepare` was given |
| `own_optimizers` | for some ranks | the optimizers' states that are not the main rank's |
| `local_sgd` | for each rank, under `LocalSGD` | its count of steps, and the weights that are not the main rank's |
| `inner_optimizers` | once, if there are any | the states of optimizers that others hold and leave out |

`state` may also have `optimizer_records` and `freezing`. A checkpoint without the first is of release 0.1.0.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from paceline.checkpoint.reshard import Resharder
from paceline.distributed.topology import Topology
from paceline.storage.reader import CheckpointReader
from paceline.storage.writer import Snapshot
from paceline.training.prepared import Prepared

PARTS = ("models", "optimizers", "schedulers", "registered", "loaders", "generators")
"""What `resume(parts=...)` chooses among."""

Undo = Callable[[], None]
T = TypeVar("T")


@dataclass
class Capture:
    """One rank's save while the components add to it. It holds their own tensors, and not copies."""

    writes: bool
    """This rank may write the files that all ranks share."""
    stores_shared_state: bool
    """It `writes`, or has its own shards of what all ranks otherwise have alike."""
    safe_serialization: bool
    hooks_folder: Callable[[], Path]
    """Makes a folder whose files join the checkpoint."""
    of_main_rank: Callable[[str, Any], Any]
    """Takes a name and this rank's small value, and gives the value that the main rank has under that name."""
    sets_frozen_apart: bool = False
    """The models' files may lack the weights that are not trained."""
    snapshot: Snapshot = field(default_factory=Snapshot)
    state: dict[str, Any] = field(default_factory=lambda: {"loop": {}})
    """Becomes the part `state`."""
    process: dict[str, Any] = field(default_factory=dict)
    """Becomes the part `process`."""


@dataclass(frozen=True, slots=True)
class LoadOptions:
    """What the script asks of a load."""

    seek: bool
    """Loaders go to the saved batch, and not to the start of its epoch."""
    is_resume: bool
    """The run must have all the objects that were saved. Otherwise it may only evaluate, and have no optimizer."""
    restart_epoch: bool
    weights_only: bool
    strict: bool = True
    parts: frozenset[str] | None = None
    """Some of `PARTS`, or None for all."""
    uses_scripts_hyperparameters: bool = False
    skip_batches: int = 0

    def restores(self, part: str) -> bool:
        """Whether one of `PARTS` is to be restored."""
        return self.parts is None or part in self.parts

    @property
    def is_plain(self) -> bool:
        """Whether the run will be as it was saved."""
        return self.parts is None and not (self.uses_scripts_hyperparameters or self.skip_batches)


class SavedCheckpoint:
    """A verified checkpoint, as one rank of the loading run sees it."""

    def __init__(self, reader: CheckpointReader, topology: Topology, run_has_shards: bool) -> None:
        self.reader = reader
        self.location = reader.location
        self.info = reader.manifest.info
        self.state: dict[str, Any] = reader.part("state")
        self.grid: list[int] = self.info.get("grid", [self.info["processes"], 1, 1])
        self.is_resized = self.grid != topology.grid
        self.was_saved_alone = None in self.info["parts"]["process"]
        """The main rank saved it without the others."""
        self.resharder = Resharder() if run_has_shards or reader.manifest.has_shards else None
        """None if the tensors are whole both in the files and in the run."""
        self._rank = topology.world.rank
        self._data_rank = topology.data.rank

    def split(self, members: Sequence[T], prepared: Prepared) -> tuple[list[T], list[T]]:
        """Those that the checkpoint must have, and those that the release which saved it did not prepare."""
        unknown = set() if "optimizer_records" in self.state else set(map(id, prepared.once_passed_through))
        return [one for one in members if id(one) not in unknown], [one for one in members if id(one) in unknown]

    @cached_property
    def processes(self) -> dict[int, dict[str, Any]]:
        """The main rank's part `process` and this one's, by the rank that saved them in its `data` group."""
        if self.is_resized or self.was_saved_alone:
            sharing = self.grid[2]
            return self._read([one * sharing + offset for one in (0, self._data_rank) for offset in range(sharing)])
        return self._read([0, self._rank])

    def all_processes(self) -> dict[int, dict[str, Any]]:
        """On another layout, those of all ranks, which is much reading for a large job."""
        return self._read(range(self.info["processes"])) if self.is_resized else self.processes

    def _read(self, wanted: Iterable[int]) -> dict[int, dict[str, Any]]:
        files = self.info["parts"]["process"]
        ranks = [rank for rank in sorted(set(wanted)) if rank < len(files) and files[rank]]
        # Of the ranks that shared a batch one speaks for all: this rank, if it is among them.
        ranks.sort(key=lambda rank: rank == self._rank)
        return {rank // self.grid[2]: self.reader.part("process", files[rank]) for rank in ranks}


@dataclass(frozen=True)
class Restore:
    """A component's checked plan. Making it has changed nothing."""

    apply: Callable[[], None]
    warnings: Sequence[str] = ()
    """Given as `ResumeWarning`s once all components have a plan."""
    may_refuse: bool = False
    """`apply` has a check that no plan can make, because it runs the user's code."""
    back_up: Callable[[], Undo] | None = None
    """Copies what `apply` will change. A component needs this if it is applied before one that `may_refuse`."""
    findings: Sequence[str] = ()
    """`apply` puts here what did not come out as it was saved. Given as `ResumeWarning`s once all is applied."""

    def then(self, action: Callable[[], None], back_up: Callable[[], Undo]) -> "Restore":
        """This plan with one more step."""

        def apply() -> None:
            self.apply()
            action()

        def back_up_both() -> Undo:
            assert self.back_up is not None
            undos = [self.back_up(), back_up()]

            def undo() -> None:
                for one in undos:
                    one()

            return undo

        return replace(self, apply=apply, back_up=back_up_both)


class Component(Protocol):
    """One kind of thing that checkpoints hold."""

    def capture(self, capture: Capture) -> None:
        """Add this component's entries. Every rank calls this, for all components in the same order."""

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        """Read and validate this component's entries, and change nothing. Raise `ResumeError` if they do not fit."""
