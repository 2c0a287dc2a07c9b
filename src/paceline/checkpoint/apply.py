"""Restoring all components or none.

1. Each component makes a plan, which changes nothing. Nearly every refusal comes here.
2. The plans' warnings are given, so that one which the script has made an error changes nothing either.
3. The plans are applied. Up to the last that may still refuse, each is backed up first, and undone if one does.
4. Whatever does not have its saved state now is named in a warning.

When the ranks load together they compare their outcomes after each plan, so all of them refuse or none does.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from paceline.checkpoint.components.base import LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.run_state import Components
from paceline.core.errors import PacelineError, ResumeWarning, warn
from paceline.distributed import objects
from paceline.distributed.process import Runtime

T = TypeVar("T")


def restore(components: Components, saved: SavedCheckpoint, options: LoadOptions, ranks: Runtime | None) -> None:
    """`ranks` are those that load together, or None if this one may be loading by itself."""
    plans = {}
    for component in components.to_plan:
        plans[id(component)] = _on_all_or_none(ranks, partial(component.plan_restore, saved, options))
    in_order = [plans[id(component)] for component in components.to_apply]
    for plan in in_order:
        for message in plan.warnings:
            warn(message, ResumeWarning)
    revocable = max((number for number, plan in enumerate(in_order, 1) if plan.may_refuse), default=0)
    if ranks is not None:
        revocable = max(objects.exchange(ranks, revocable))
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
            _on_all_or_none(ranks, plan.apply)
    except Exception:  # The user's sampler may raise anything.
        for undo in undos:
            undo()
        raise


def _on_all_or_none(ranks: Runtime | None, action: Callable[[], T]) -> T:
    if ranks is None or ranks.size == 1:
        return action()
    try:
        result = action()
    except PacelineError as error:
        objects.exchange(ranks, error)
        raise
    for rank, refusal in enumerate(objects.exchange(ranks, None)):
        if refusal is not None:
            raise type(refusal)(f"{refusal} (On process {rank}.)")
    return result
