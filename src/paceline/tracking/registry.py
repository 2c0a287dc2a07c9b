"""From `log_with` to trackers."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from paceline.config.options import StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError, TrackingWarning, UnsupportedError, warn
from paceline.tracking.builtin import BuiltInTracker
from paceline.tracking.general import GeneralTracker
from paceline.tracking.jsonl import JSONLinesTracker
from paceline.tracking.mlflow import MLflowTracker
from paceline.tracking.tensorboard import TensorBoardTracker
from paceline.tracking.wandb import WandBTracker


class LoggerType(StrEnum):
    """The names that `log_with` knows. Each member equals its text.

    Paceline implements `JSONL`, `TENSORBOARD`, `WANDB` and `MLFLOW`, and `ALL` stands for those that are installed.
    Scripts compare with Accelerate's other trackers, so those members exist too, but `log_with` refuses them.
    """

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
        """Name the members.

        Returns:
            The text of each, also of `ALL` and of the trackers that are not implemented.
        """
        return [member.value for member in cls]


LogWith = str | GeneralTracker | Sequence[str | GeneralTracker] | None

CLASSES: dict[str, type[BuiltInTracker]] = {
    kind.name: kind for kind in (JSONLinesTracker, TensorBoardTracker, WandBTracker, MLflowTracker)
}


def get_available_trackers() -> list[LoggerType]:
    """Find the trackers that can be used here. It imports no tracker's library, and involves no other rank.

    Returns:
        Those that Paceline implements and whose library is installed.
    """
    return [LoggerType(name) for name, kind in CLASSES.items() if kind._is_installed()]


def filter_trackers(log_with: LogWith, logging_dir: StrPath | None = None) -> list[LoggerType | GeneralTracker]:
    """Check a `log_with` as `Accelerator` does. It starts no tracker, and involves no other rank.

    Args:
        log_with: A tracker's name, a `LoggerType` or a `GeneralTracker`; a list or tuple of those; or None.
        logging_dir: Where trackers would write. Without it, `"all"` leaves out those that need one, with a warning.

    Returns:
        The trackers in the given order, each once: names as `LoggerType`s, and objects as they are. `"all"` is
        replaced by the installed trackers, except those whose name one of the objects has.

    Raises:
        UnsupportedError: A name is that of one of Accelerate's trackers that Paceline does not implement.
        ConfigurationError: A name is unknown, its tracker is not installed or lacks `logging_dir`, or an object has
            no `name`.
    """
    if log_with is None:
        return []
    given: Any = log_with if isinstance(log_with, list | tuple) else [log_with]
    objects = [item for item in given if isinstance(item, GeneralTracker)]
    for tracker in objects:
        if not isinstance(getattr(tracker, "name", None), str):
            raise ConfigurationError(f"The tracker {type(tracker).__name__} lacks a name. Define `name`.")
    chosen: dict[object, LoggerType | GeneralTracker] = {}
    for item in given:
        if isinstance(item, GeneralTracker):
            chosen[id(item)] = item
        elif (name := _checked_name(item)) == "all":
            chosen |= {kind.value: kind for kind in _all_usable(logging_dir, objects)}
        else:
            CLASSES[name]._require_installed()
            if _lacks_directory(name, logging_dir):
                raise ConfigurationError(
                    f"log_with={name!r} needs a directory. Pass project_dir or, beside a bucket, logging_dir."
                )
            chosen[name] = LoggerType(name)
    return list(chosen.values())


def build(name: str, project_name: str, logging_dir: StrPath | None, options: Mapping[str, Any]) -> BuiltInTracker:
    """The built-in tracker of this name, not yet started."""
    kind: Any = CLASSES[name]
    arguments = [project_name, logging_dir] if kind.requires_logging_directory else [project_name]
    try:
        tracker: BuiltInTracker = kind(*arguments, **options)
    except TypeError as error:
        raise ConfigurationError(f"init_kwargs for {name} are not valid: {error}.") from error
    return tracker


def _all_usable(logging_dir: StrPath | None, objects: list[GeneralTracker]) -> list[LoggerType]:
    usable = []
    for kind in get_available_trackers():
        if _lacks_directory(kind, logging_dir):
            warn(f"log_with='all' leaves out {kind}, which needs a directory. Pass project_dir.", TrackingWarning)
        elif all(tracker.name != kind for tracker in objects):
            usable.append(kind)
    return usable


def _checked_name(item: object) -> str:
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
