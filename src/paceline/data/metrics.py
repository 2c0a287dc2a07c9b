"""Which batch a call of `gather_for_metrics` is about. `metric_rows` then joins the ranks' values for it."""

from typing import Any

from paceline.core.errors import ConfigurationError, DataError, DataWarning, warn
from paceline.data import metric_rows
from paceline.data.iterator import DESIGNATE
from paceline.data.loader import PreparedLoader
from paceline.distributed import debug
from paceline.distributed.process import Runtime
from paceline.loop.batch_info import BatchInfo
from paceline.loop.iteration import Iteration, all_live
from paceline.loop.state import Loop


def gather(loop: Loop, runtime: Runtime, value: Any, as_objects: bool, loader: Any) -> Any:
    """Join the ranks' values for a batch, so that each sample counts once. Every rank that has a batch must call this.

    The batch is the oldest of `loader` that has not been gathered. Without a `loader`, it is the one in hand.
    """
    if not isinstance(loader, PreparedLoader | None):
        raise ConfigurationError(f"loader must be one that prepare() returned, but is a {type(loader).__name__}.")
    if runtime.size == 1:
        iteration = None
        batch_info = None
    elif loader is not None:
        iteration = _last_iteration_of(loader)
        batch_info = iteration.next_to_gather()
    elif (iteration := _iteration_in_hand(loop)) is not None:
        batch_info = _checked_batch_info(iteration)
    else:
        batch_info = None
        _warn_of_kept_repeats(loop, value, as_objects, runtime.rank)
    debug.check(runtime, "gather_for_metrics", batch_info.ranks if batch_info and batch_info.uneven else None)
    return metric_rows.gather_for_metrics(runtime, value, batch_info, as_objects, iteration.start if iteration else "")


def _last_iteration_of(loader: PreparedLoader) -> Iteration:
    iteration = loader._progress.last_pass
    if iteration is None:
        raise DataError("gather_for_metrics was given a loader that has not given a batch yet.")
    return iteration


def _iteration_in_hand(loop: Loop) -> Iteration | None:
    """The loop's own, or else the latest over a loader of a copy of its accelerator."""
    if (current := loop.current_iteration()) is not None:
        return current
    related = [iteration for iteration in all_live() if iteration.batch_info and iteration.loop.family == loop.family]
    return related[-1] if related else None


def _checked_batch_info(iteration: Iteration) -> BatchInfo:
    """That of the batch in hand, unless the values could as well be another loader's, with other repeats."""
    batch_info = iteration.batch_info
    assert batch_info is not None
    for companion in iteration.companions:
        other = companion.batch_info
        if not (companion.live and other and companion.delivered == iteration.delivered):
            continue
        if other.row_counts != batch_info.row_counts and (other.padded or batch_info.padded):
            raise DataError(
                "gather_for_metrics cannot tell which of the zipped loaders these rows come from, and their batches "
                "are filled up differently. Pass loader=."
            )
    if batch_info.window and not iteration.is_training_loader and not batch_info.window.closes:
        warn(
            "Paceline took this loader for the training one, so global_batch_size lays out its batches and they are "
            f"gathered in another order. {DESIGNATE}",
            DataWarning,
        )
    return batch_info


def _warn_of_kept_repeats(loop: Loop, value: Any, as_objects: bool, rank: int) -> None:
    """With no batch in hand nothing is dropped. Warn if the values seem to be of a batch that was filled up."""
    if any(iteration.batch_info and iteration.batch_info.padded for iteration in all_live()):
        warn(
            "gather_for_metrics keeps the repeated samples of a loader that another Accelerator prepared. "
            "Call it on that accelerator, or pass loader=.",
            DataWarning,
        )
    ended = loop.last_iteration
    if ended is None or ended.batch_info is None or not ended.batch_info.padded:
        return
    last_batch = ended.batch_info.row_counts[rank]
    rows_of_epoch_or_batch = {ended.rows, last_batch.rows if last_batch else None}
    columns = metric_rows.columns(value, as_objects, None)
    if any(metric_rows.rows(column) in rows_of_epoch_or_batch for column in columns):
        warn(
            "gather_for_metrics was called after its loader's pass had ended, so it keeps the repeated samples that "
            "filled up the last batch. Call it inside the loop or, if the loop reads ahead, with loader=.",
            DataWarning,
        )
