"""The accelerator, its loop, and prepared models, optimizers and schedulers."""

from enum import Enum
from typing import Any

from paceline._old_pickles.tables import Moved, Upgrades, naming, now_in, renaming
from paceline.core import pickling

_HERE = "_old_pickles.training"

MOVED: Moved = {
    "paceline.core.step": now_in("loop.state", StepState="Loop"),
    "paceline.core.epochs": now_in("loop.epochs", "Epochs") | now_in(_HERE, "_Saved"),
    "paceline.core.scaling": now_in("training.loss_scaling", "LossScaling"),
    "paceline.run.contents": now_in("checkpoint.run_state", Run="RunState"),
    "paceline.run.saver": now_in("checkpoint.schedule", Saver="Checkpointer"),
    "paceline.runtime.mesh": now_in("distributed.topology", "flat"),
    "paceline.training.ddp": now_in("training.strategies.ddp", _attach="attach"),
    "paceline.training.models": (
        now_in("training.strategies.base", "ModelSettings") | now_in("training.wrappers", "extract_model_from_parallel")
    ),
    "paceline.training.sharded": now_in("training.engine", "LeftOut") | now_in(_HERE, Sharding="_Sharding"),
    "paceline.training.weighting": now_in(_HERE, WeightedMean="_Attributes"),
    "paceline.training.reproducible": now_in(_HERE, Reproducible="_Attributes", Update="_Attributes"),
    "paceline.training.units": now_in("training.strategies.activation_checkpoint", "Recomputed"),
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


class _Attributes:
    """An object that is gone. It holds its attributes until the upgrade of its owner reads them."""


class _Sharding:
    def __init__(self, topology: Any, plugin: None, loop: Any) -> None:
        self.topology = topology


def _epochs(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.loop.epochs import SavePoint

    return state | {"_saved": state["_saved"] and SavePoint[state["_saved"].name]}


def _accelerator(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.accelerator import Accelerator

    state = renaming(_step="_loop", _saver="_checkpointer")(state)
    return pickling.with_added(state, own=[*Accelerator._PICKLED, *Accelerator._NOT_PICKLED])


def _run_state(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.tracking.session import Trackers

    return state if "trackers" in state else state | {"trackers": Trackers(state["step"])}


def _engine(state: dict[str, Any]) -> dict[str, Any]:
    from paceline.distributed.topology import flat

    reproducible = state["reproducible"]
    window = {"mean": vars(state["mean"]), "reproducible": vars(reproducible.update) if reproducible else {}}
    return state | {
        "loop": state["step"],
        "topology": state["sharding"].topology if "sharding" in state else flat(state["runtime"]),
        "classes_before_marks": _trained_classes(state),
        "window": window,
    }


def _trained_classes(state: dict[str, Any]) -> tuple[type, ...]:
    """That release took any module of a trained model's class for a copy of it, so its copies bear no mark."""
    from paceline.training import wrappers
    from paceline.training.strategies.base import TRAINED_MARK

    for model in state["prepared_alone"]:
        vars(model)[TRAINED_MARK] = True
    replicated = [wrapper.module for model in state["models"] if (wrapper := wrappers.ddp_of(model))]
    return tuple({type(model) for model in (*state["prepared_alone"], *replicated)})


def _model_settings(values: list[Any]) -> dict[str, Any]:
    from paceline.config.options import DistributedDataParallelKwargs

    precision, ddp, dynamo = values
    return {
        "precision": precision,
        "ddp": ddp or DistributedDataParallelKwargs(),
        "dynamo": dynamo,
        "reproducible": ddp is None,
    }


UPGRADES: Upgrades = {
    "paceline.accelerator.Accelerator": _accelerator,
    "paceline.checkpoint.run_state.RunState": _run_state,
    "paceline.loop.epochs.Epochs": _epochs,
    "paceline.loop.state.Loop": lambda state: {"is_private": False, **state},
    "paceline.training.engine.Engine": _engine,
    "paceline.loop.gradient_state.GradientState": renaming(_step="_loop"),
    "paceline.training.optimizer.PreparedOptimizer": renaming(_step_state="_loop"),
    "paceline.training.precision.Precision": naming("mode", "options"),
    "paceline.training.scheduler.PreparedScheduler": renaming(_step_state="_loop"),
    "paceline.training.strategies.base.ModelSettings": _model_settings,
}
