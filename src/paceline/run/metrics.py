"""Which batch a call of `gather_for_metrics` is about."""

from typing import Any

from paceline.core import passes
from paceline.core.errors import ConfigurationError, DataError, warn
from paceline.core.passes import Pass
from paceline.core.receipt import Receipt
from paceline.core.step import StepState
from paceline.data.batches import DESIGNATE
from paceline.data.loader import PreparedLoader
from paceline.runtime import metrics, mismatch
from paceline.runtime.process import Runtime


def gather(step: StepState, runtime: Runtime, value: Any, as_objects: bool, loader: Any) -> Any:
    record, receipt = _pass_and_receipt(step, value, as_objects, loader, runtime)
    mismatch.check(runtime, "gather_for_metrics", receipt.ranks if receipt and receipt.uneven else None)
    return metrics.gather_for_metrics(runtime, value, receipt, as_objects, record.start if record else "")


def _pass_and_receipt(
    step: StepState, value: Any, as_objects: bool, loader: Any, runtime: Runtime
) -> tuple[Pass | None, Receipt | None]:
    if not isinstance(loader, PreparedLoader | None):
        raise ConfigurationError(f"loader must be one that prepare() returned, but is a {type(loader).__name__}.")
    if runtime.size == 1:
        return None, None
    if loader is not None:
        record = loader._progress.last_pass
        if record is None:
            raise DataError("gather_for_metrics was given a loader that has not given a batch yet.")
        return record, record.next_to_gather()
    related = [it for it in passes.live() if it.receipt and it.step.family == step.family]
    current = step.current_pass() or (related[-1] if related else None)
    if current is None:
        _warn_of_untrimmed(step, value, as_objects, runtime.rank)
        return None, None
    assert current.receipt is not None
    zipped = [it.receipt for it in current.companions if it.live and it.receipt and it.handed == current.handed]
    if any(other.shares != current.receipt.shares and (other.padded or current.receipt.padded) for other in zipped):
        raise DataError(
            "gather_for_metrics cannot tell which of the zipped loaders these rows come from, and their batches are "
            "filled up differently. Pass loader=."
        )
    if current.receipt.window and not current.governed and not current.receipt.window.closes:
        warn(
            "Paceline took this loader for the training one, so global_batch_size lays out its batches and they are "
            f"gathered in another order. {DESIGNATE}"
        )
    return current, current.receipt


def _warn_of_untrimmed(step: StepState, value: Any, as_objects: bool, rank: int) -> None:
    if any(record.receipt and record.receipt.padded for record in passes.live()):
        warn(
            "gather_for_metrics keeps the repeated samples of a loader that another Accelerator prepared. "
            "Call it on that accelerator, or pass loader=."
        )
    ended = step.last_pass
    if ended is None or ended.receipt is None or not ended.receipt.padded:
        return
    share = ended.receipt.shares[rank]
    if {metrics.rows(column) for column in metrics.columns(value, as_objects, None)} & {
        ended.rows,
        share and share.rows,
    }:
        warn(
            "gather_for_metrics was called after its loader's pass had ended, so it keeps the repeated samples that "
            "filled up the last batch. Call it inside the loop or, if the loop reads ahead, with loader=."
        )
