"""Restoring all components or none.

1. Each component makes a plan, which changes nothing. Nearly every refusal comes here.
2. The plans' warnings are given, so that one which the script has made an error changes nothing either.
3. The plans are applied. Up to the last that may still refuse, each is backed up first, and undone if one does.
4. Whatever does not have its saved state now is named in a warning.

When the ranks load together they compare their outcomes after each plan, so all of them refuse or none does.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from paceline.checkpoint.components.base import LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.run_state import Components
from paceline.core.errors import PacelineError, ResumeWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime
from paceline.storage.opened import SupersededError

T = TypeVar("T")


def restore(
    components: Components,
    saved: SavedCheckpoint,
    options: LoadOptions,
    ranks: Runtime | None,
    after_reading: Callable[[], None] = lambda: None,
) -> None:
    """`ranks` are those that load together, or None if this one may be loading by itself."""
    plans = {}
    for component in components.to_plan:
        plans[id(component)] = on_all_or_none(ranks, partial(component.plan_restore, saved, options))
    on_all_or_none(ranks, after_reading)
    in_order = [plans[id(component)] for component in components.to_apply]
    for plan in in_order:
        for message in plan.warnings:
            warn(message, ResumeWarning)
    revocable = max((number for number, plan in enumerate(in_order, 1) if plan.may_refuse), default=0)
    if ranks is not None:
        revocable = max(objects.distinct(ranks, revocable).values())
    _apply_or_undo(in_order[:revocable], ranks)
    for plan in in_order[revocable:]:
        plan.apply()
    for plan in in_order:
        for message in plan.findings:
            warn(message, ResumeWarning)


def _apply_or_undo(plans: Sequence[Restore], ranks: Runtime | None) -> None:
    # All copies come first, because objects overlap: a scheduler's load sets its optimizer's rate.
    undos = []
    for plan in plans:
        assert plan.back_up is not None
        undos.append(plan.back_up())
    try:
        for plan in plans:
            on_all_or_none(ranks, plan.apply)
    except Exception:  # The user's sampler may raise anything.
        for undo in undos:
            undo()
        raise


def on_all_or_none(ranks: Runtime | None, action: Callable[[], T]) -> T:
    """Run an action on each rank. If one refuses, all raise."""
    if ranks is None or ranks.size == 1:
        return action()
    try:
        result = action()
    except (PacelineError, OSError) as error:
        _raise_if_superseded(objects.of_those_with_one(ranks, error).values())
        raise
    refusals: dict[int, Exception] = objects.of_those_with_one(ranks, None)
    _raise_if_superseded(refusals.values())
    for rank, refusal in refusals.items():
        raise type(refusal)(f"{refusal} (On process {rank}.)")
    return result


def _raise_if_superseded(errors: Iterable[Exception]) -> None:
    """That one has all ranks look again, so it must be the one that all raise."""
    for error in errors:
        if isinstance(error, SupersededError):
            raise error
