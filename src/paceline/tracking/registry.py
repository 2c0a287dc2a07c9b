"""From `log_with` to trackers."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError, TrackingWarning, UnsupportedError, warn
from paceline.tracking.builtin import BuiltIn
from paceline.tracking.general import GeneralTracker
from paceline.tracking.jsonl import JSONLinesTracker
from paceline.tracking.mlflow import MLflowTracker
from paceline.tracking.tensorboard import TensorBoardTracker
from paceline.tracking.wandb import WandBTracker


class LoggerType(StrEnum):
    """The names that `log_with` knows. Scripts compare with Accelerate's other trackers, so those exist too."""

    ALL = "all"
    JSONL = "jsonl"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"
    AIM = "aim"
    TRACKIO = "trackio"
    COMETML = "comet_ml"
    CLEARML = "clearml"
    DVCLIVE = "dvclive"
    SWANLAB = "swanlab"

    @classmethod
    def list(cls) -> list[str]:
        return [it.value for it in cls]


LogWith = str | GeneralTracker | Sequence[str | GeneralTracker] | None

CLASSES: dict[str, type[BuiltIn]] = {
    it.name: it for it in (JSONLinesTracker, TensorBoardTracker, WandBTracker, MLflowTracker)
}


def get_available_trackers() -> list[LoggerType]:
    """The trackers that Paceline implements and that are installed."""
    return [LoggerType(name) for name, kind in CLASSES.items() if kind._is_installed()]


def filter_trackers(log_with: LogWith, logging_dir: StrPath | None = None) -> list[LoggerType | GeneralTracker]:
    """Check `log_with`, spell out `all`, and drop repeats."""
    given: Any = log_with if isinstance(log_with, list | tuple) else [] if log_with is None else [log_with]
    objects = {id(it): it for it in given if isinstance(it, GeneralTracker)}
    for tracker in objects.values():
        if not isinstance(getattr(tracker, "name", None), str):
            raise ConfigurationError(f"The tracker {type(tracker).__name__} lacks a name. Define `name`.")
    chosen: dict[object, LoggerType | GeneralTracker] = {}
    for item in given:
        if isinstance(item, GeneralTracker):
            chosen[id(item)] = item
        elif (name := _name(item)) != "all":
            CLASSES[name]._require()
            if _lacks_directory(name, logging_dir):
                raise ConfigurationError(f"log_with={name!r} needs a directory. Pass project_dir to the Accelerator.")
            chosen[name] = LoggerType(name)
        else:
            for kind in get_available_trackers():
                if _lacks_directory(kind, logging_dir):
                    warn(
                        f"log_with='all' leaves out {kind}, which needs a directory. Pass project_dir.", TrackingWarning
                    )
                elif all(it.name != kind for it in objects.values()):
                    chosen[kind.value] = kind
    return list(chosen.values())


def build(name: str, project_name: str, logging_dir: StrPath | None, options: dict[str, Any]) -> BuiltIn:
    kind: Any = CLASSES[name]
    try:
        tracker: BuiltIn = kind(project_name, *[logging_dir] * kind.requires_logging_directory, **options)
    except TypeError as error:
        raise ConfigurationError(f"init_kwargs for {name} are not valid: {error}.") from error
    return tracker


def _name(item: object) -> str:
    text = str(getattr(item, "value", item)).lower()
    if text in LoggerType.list() and text not in ("all", *CLASSES):
        raise UnsupportedError(
            f"Paceline does not implement log_with={text!r}. Use one of: {', '.join(CLASSES)}, or pass a "
            "GeneralTracker of your own."
        )
    if isinstance(item, type):
        raise ConfigurationError(f"log_with holds the class {item.__name__}. Pass an instance of it.")
    return checks.choice("log_with", item, ["all", *CLASSES])


def _lacks_directory(name: str, logging_dir: StrPath | None) -> bool:
    return logging_dir is None and CLASSES[name].requires_logging_directory
