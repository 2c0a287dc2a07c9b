"""The part of an epoch that one iteration takes, and how it begins."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from paceline.core.errors import DataWarning, warn
from paceline.data.spec import LoaderSpec
from paceline.data.state import PickledState, Position, WorkerPosition
from paceline.data.user_state import DatasetState
from paceline.loop.iteration import Iteration

Loader = DataLoader[Any]


@dataclass(eq=False)
class Claim:
    """The part of an epoch that one iteration has taken."""

    iteration: Iteration
    start: Position
    position: Position
    """After the batch in hand."""
    previous: Position
    """Before the batch in hand."""
    dataset_at_start: PickledState
    outer: "Claim | None"
    """That of an iteration over the same loader, which was live when this one began."""
    next_epoch: int = 0
    """That of the iteration after this one."""
    rngs_left: int = 0
    """The fingerprint of the user's RNGs as this iteration last set them."""
    long_selection: int | None = None
    """Kept, because some loops ask for the loader's state after every batch."""


class Place(NamedTuple):
    """Where a batch lies that the loop has taken."""

    claim: Claim
    before: Position


def can_go_back(claim: Claim, loader: Loader) -> bool:
    """Unless the positions hold it, a dataset's state from before a batch is gone."""
    return bool(claim.position.worker_positions) or not DatasetState(loader.dataset).carries


def with_origin(spec: LoaderSpec, start: Position) -> Position:
    """The start of an epoch, with what a replay of it will need: the user's state, and the workers."""
    worker_datasets = start.origin.worker_datasets
    if worker_datasets and (len(worker_datasets) != spec.workers or not spec.loader.persistent_workers):
        warn(
            f"The states that {len(worker_datasets)} persistent workers had built up in their datasets cannot pass to "
            f"num_workers={spec.workers}. The workers start from the state of the main process's dataset.",
            DataWarning,
        )
        worker_datasets = ()
    origin = replace(spec.user.state(), worker_datasets=worker_datasets)
    tracked = (spec.workers or 1) if spec.source.tracks_workers(spec.workers) else 0
    return replace(start, origin=origin, workers=spec.workers, worker_positions=(WorkerPosition(),) * tracked)


def warn_of_other_workers(spec: LoaderSpec, start: Position) -> None:
    """For an iteration that goes on inside an epoch."""
    if start.worker_positions or spec.user.dataset.carries:
        if start.workers != spec.workers and not start.finished:
            warn(
                f"The loader was saved with num_workers={start.workers}, and its dataset has a state in each "
                f"worker. This epoch is finished with that many; the next one uses {spec.workers}.",
                DataWarning,
            )
    elif spec.workers and not spec.options.config.seed_samples:
        warn(
            "With seed_samples=False, random draws in loader workers are not those of the uninterrupted run.",
            DataWarning,
        )
