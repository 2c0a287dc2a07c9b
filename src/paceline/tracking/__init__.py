"""Experiment trackers, under the names that Accelerate's module of this name has."""

from paceline.tracking.general import GeneralTracker, on_main_process
from paceline.tracking.jsonl import JSONLinesTracker
from paceline.tracking.mlflow import MLflowTracker
from paceline.tracking.registry import LoggerType, filter_trackers, get_available_trackers
from paceline.tracking.tensorboard import TensorBoardTracker
from paceline.tracking.wandb import WandBTracker

__all__ = [
    "GeneralTracker",
    "JSONLinesTracker",
    "LoggerType",
    "MLflowTracker",
    "TensorBoardTracker",
    "WandBTracker",
    "filter_trackers",
    "get_available_trackers",
    "on_main_process",
]
