"""The accelerator, its loop, and prepared models, optimizers and schedulers."""

from enum import Enum
from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, now_in

MOVED: Moved = {
    "paceline.core.step": now_in("loop.state", StepState="Loop"),
    "paceline.core.epochs": now_in("loop.epochs", "Epochs") | now_in("_old_pickles.training", "_Saved"),
    "paceline.core.scaling": now_in("training.loss_scaling", "LossScaling"),
    "paceline.run.contents": now_in("checkpoint.save", "Run"),
    "paceline.run.saver": now_in("checkpoint.schedule", "Saver"),
    "paceline.runtime.mesh": now_in("distributed.topology", "flat"),
    "paceline.training.ddp": now_in("training.strategies.ddp", "_attach"),
    "paceline.training.models": now_in("training.wrappers", "ModelSettings", "extract_model_from_parallel"),
    "paceline.training.sharded": now_in("training.strategies.fsdp", "Sharding", "LeftOut"),
    "paceline.training.weighting": now_in("training.loss_weighting", "WeightedMean"),
    "paceline.training.reproducible": now_in("training.strategies.reproducible", "Reproducible", "Update"),
    "paceline.training.units": now_in("training.strategies.units", "Recomputed"),
}


class _Saved(Enum):
    """`SavePoint`. Its values were the warnings' texts, and Python pickles a member by its name or by its value."""

    IN_BATCH = "before the next batch"
    AFTER_EPOCH = "in the same epoch"
    LEFT_BEHIND = "left unfinished"
    AFTER_BREAK = ""

    @classmethod
    def _missing_(cls, value: object) -> "_Saved":
        return next(member for member in cls if member.value in str(value))


def _epochs(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.loop.epochs import SavePoint

    return state | {"_saved": state["_saved"] and SavePoint[state["_saved"].name]}


UPGRADES: Upgrades = {
    "paceline.loop.epochs.Epochs": _epochs,
    "paceline.loop.state.Loop": lambda state: {"is_private": False, **state},
}
