"""Paceline's trackers, and the names of those that it refuses."""

from logging import getLogger

from paceline.compat.refusals import Refused, refused
from paceline.tracking import *
from paceline.tracking import MLflowTracker, TensorBoardTracker, WandBTracker

register_tracker_class = refused("register_tracker_class")


class AimTracker(Refused): ...


class ClearMLTracker(Refused): ...


class CometMLTracker(Refused): ...


class DVCLiveTracker(Refused): ...


class SwanLabTracker(Refused): ...


class TrackioTracker(Refused): ...


logger = getLogger(__name__)

LOGGER_TYPE_TO_CLASS = {
    "aim": AimTracker,
    "clearml": ClearMLTracker,
    "comet_ml": CometMLTracker,
    "dvclive": DVCLiveTracker,
    "mlflow": MLflowTracker,
    "swanlab": SwanLabTracker,
    "tensorboard": TensorBoardTracker,
    "trackio": TrackioTracker,
    "wandb": WandBTracker,
}
