"""Which batch a call of `gather_for_metrics` is about."""

from typing import Any

from paceline.core.errors import ConfigurationError, DataError, DataWarning, warn
from paceline.data import metric_rows
from paceline.data.iterator import DESIGNATE
from paceline.data.loader import PreparedLoader
from paceline.distributed import debug
from paceline.distributed.process import Runtime
from paceline.loop import iteration
from paceline.loop.batch_info import BatchInfo
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop


def gather(step: Loop, runtime: Runtime, value: Any, as_objects: bool, loader: Any) -> Any:
    record, receipt = _pass_and_receipt(step, value, as_objects, loader, runtime)
    debug.check(runtime, "gather_for_metrics", receipt.ranks if receipt and receipt.uneven else None)
    return metric_rows.gather_for_metrics(runtime, value, receipt, as_objects, record.start if record else "")


def _pass_and_receipt(
    step: Loop, value: Any, as_objects: bool, loader: Any, runtime: Runtime
) -> tuple[Iteration | None, BatchInfo | None]:
    if not isinstance(loader, PreparedLoader | None):
        raise ConfigurationError(f"loader must be one that prepare() returned, but is a {type(loader).__name__}.")
    if runtime.size == 1:
        return None, None
    if loader is not None:
        record = loader._progress.last_pass
        if record is None:
            raise DataError("gather_for_metrics was given a loader that has not given a batch yet.")
        return record, record.next_to_gather()
    related = [it for it in iteration.all_live() if it.batch_info and it.loop.family == step.family]
    current = step.current_iteration() or (related[-1] if related else None)
    if current is None:
        _warn_of_untrimmed(step, value, as_objects, runtime.rank)
        return None, None
    assert current.batch_info is not None
    zipped = [
        it.batch_info for it in current.companions if it.live and it.batch_info and it.delivered == current.delivered
    ]
    if any(
        other.row_counts != current.batch_info.row_counts and (other.padded or current.batch_info.padded)
        for other in zipped
    ):
        raise DataError(
            "gather_for_metrics cannot tell which of the zipped loaders these rows come from, and their batches are "
            "filled up differently. Pass loader=."
        )
    if current.batch_info.window and not current.is_training_loader and not current.batch_info.window.closes:
        warn(
            "Paceline took this loader for the training one, so global_batch_size lays out its batches and they are "
            f"gathered in another order. {DESIGNATE}",
            DataWarning,
        )
    return current, current.batch_info


def _warn_of_untrimmed(step: Loop, value: Any, as_objects: bool, rank: int) -> None:
    if any(record.batch_info and record.batch_info.padded for record in iteration.all_live()):
        warn(
            "gather_for_metrics keeps the repeated samples of a loader that another Accelerator prepared. "
            "Call it on that accelerator, or pass loader=.",
            DataWarning,
        )
    ended = step.last_iteration
    if ended is None or ended.batch_info is None or not ended.batch_info.padded:
        return
    share = ended.batch_info.row_counts[rank]
    if {metric_rows.rows(column) for column in metric_rows.columns(value, as_objects, None)} & {
        ended.rows,
        share and share.rows,
    }:
        warn(
            "gather_for_metrics was called after its loader's pass had ended, so it keeps the repeated samples that "
            "filled up the last batch. Call it inside the loop or, if the loop reads ahead, with loader=.",
            DataWarning,
        )
