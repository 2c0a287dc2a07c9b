"""Whether a saved position means the same in this run."""

from paceline.data import spec
from paceline.data.pipeline import Pipeline
from paceline.data.state import RESTART, LoaderState, MismatchError, Shape


def find_mismatch(state: LoaderState, pipeline: Pipeline, same_on_all_ranks: bool) -> MismatchError | None:
    try:
        _check(state, pipeline, same_on_all_ranks)
    except MismatchError as mismatch:
        return mismatch
    return None


def check(state: LoaderState, pipeline: Pipeline, same_on_all_ranks: bool) -> None:
    if mismatch := find_mismatch(state, pipeline, same_on_all_ranks):
        raise mismatch.refusal()


def check_length(saved: Shape, here: Shape) -> None:
    try:
        _check_length(saved, here)
    except MismatchError as mismatch:
        raise mismatch.refusal() from None


def _check(state: LoaderState, pipeline: Pipeline, same_on_all_ranks: bool) -> None:
    """Raise unless the rest of the saved epoch can be delivered, with nothing lost or repeated."""
    saved, here = state.shape, pipeline.layout.shape(pipeline.loader.dataset, pipeline.runtime)
    position = state.position
    if saved.order != here.order:
        _refuse(f"The loader was saved with {saved.order} order, but this one has {here.order} order.", "loader")
    if not (pipeline.dataset_state.carries or hasattr(pipeline.loader.dataset, "set_epoch")):
        _check_length(saved, here)  # Otherwise the length may depend on what is about to be restored.
    pipeline.sampler_state.fits(state.now.sampler)
    pipeline.dataset_state.fits(state.now.dataset)
    moved = (saved.processes, saved.rank) != (here.processes, here.rank)
    where = f"by process {saved.rank} of {saved.processes}, but this is process {here.rank} of {here.processes}"
    own_state = saved.split or (saved.order != spec.STREAM and not saved.dispatched and saved.processes > 1)
    if saved.selection != here.selection and not (moved and (saved.split or here.split or here.dispatched)):
        _refuse(
            f"The dataset is shuffled or split otherwise than at the save: its order had the fingerprint "
            f"{saved.selection:016x}, and has {here.selection:016x}.",
            "seed for that",
        )
    if moved and own_state and pipeline.dataset_state.carries and not same_on_all_ranks:
        _refuse(f"The dataset has a state for each process. It was saved {where}.", "number of processes")
    if saved.window is not None and pipeline.options.reproducible and saved.batch_size != here.batch_size:
        raise MismatchError(
            f"The run was saved with batch_size={saved.batch_size}, but this loader has {here.batch_size}. With "
            "reproducible=True the micro-batch decides the bits.",
            "Use the same batch size, or leave out reproducible.",
        )
    if not position.started or position.finished:
        return
    if position.offset and (saved.processes, saved.batch_size, saved.window) != (
        here.processes,
        here.batch_size,
        here.window,
    ):
        _refuse(
            f"The loader was saved inside an update of {saved.window} batches of {saved.batch_size} on "
            f"{saved.processes} processes, but now has {here.window} of {here.batch_size} on {here.processes}.",
            "number of processes and batch sizes",
        )
    if moved and (saved.split or here.split):
        _refuse(f"Each process reads its own part of this data. The position was saved {where}.", "number of processes")
    if saved.split != here.split:
        _refuse(f"The data was {_split(saved)} at the save, but is {_split(here)} now.", "loader and dispatch_batches")
    if saved.order != spec.STREAM:
        return
    if saved.dispatched and saved.rank > 0 and not (here.dispatched and here.rank > 0):
        _refuse(
            f"Only the main process knows a dispatched stream's position. This was saved {where}.", "process's state"
        )
    if len(position.marks) > 1 and saved.batch_size != here.batch_size:
        _refuse(
            f"The stream was batched in {len(position.marks)} workers with batch_size={saved.batch_size}, so "
            f"batch_size={here.batch_size} would give its samples in another order.",
            "batch size",
        )


def _check_length(saved: Shape, here: Shape) -> None:
    if saved.length != here.length and not (saved.split and saved.processes != here.processes):
        _refuse(
            f"The loader was saved with a dataset of {saved.length or 0:,} samples, but this one has "
            f"{here.length or 0:,}.",
            "dataset",
        )


def _split(shape: Shape) -> str:
    return "split by rank" if shape.split else "not split by rank"


def _refuse(cause: str, same: str) -> None:
    raise MismatchError(cause, f"Use the same {same}, or {RESTART}")
