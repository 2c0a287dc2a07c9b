"""What all groups of `Accelerator`'s methods work on."""

from typing import Any

from paceline.checkpoint.save import Run
from paceline.checkpoint.schedule import Saver
from paceline.config.options import DataLoaderConfiguration, ProjectConfiguration, StrPath
from paceline.distributed.partial_state import ProcessControl
from paceline.loop.state import Loop
from paceline.training.engine import Engine


class Base(ProcessControl):
    dataloader_config: DataLoaderConfiguration
    _handlers: dict[type, Any]
    _step: Loop
    _engine: Engine
    _run: Run
    _saver: Saver

    @property
    def project_configuration(self) -> ProjectConfiguration:
        return self._saver.project

    @property
    def project_dir(self) -> StrPath | None:
        return self._saver.project.project_dir

    @property
    def logging_dir(self) -> StrPath | None:
        return self._saver.project.logging_dir

    @property
    def save_iteration(self) -> int:
        return self._saver.project.iteration
