"""A `Trainer`'s save at a failure.

`Trainer`'s own files can only be written from the live objects, which may be in the middle of a step. So the survivors
write a checkpoint in Paceline's format, under `paceline-failure` in the run's folder or bucket. A session that resumes
from it restores the weights, the optimizer and the schedule in `Trainer`'s place. The next ordinary save deletes it.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paceline.checkpoint import loading
from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.custody import Custody, Series
from paceline.checkpoint.failure import marks
from paceline.checkpoint.failure.keeper import Unchanging
from paceline.checkpoint.failure.marks import Mark
from paceline.checkpoint.failure.rescue import Owner, Rescue
from paceline.compat.trainer import folders
from paceline.compat.trainer.saves import SERIES, Saves
from paceline.core.errors import CheckpointError


@dataclasses.dataclass
class TrainersOwn(Component):
    """What `Trainer` keeps in `scheduler.pt` and `trainer_state.json`. It is captured after `Progress`."""

    trainer: Any

    def capture(self, capture: Capture) -> None:
        state = self.trainer.state
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        fields["log_history"] = Unchanging(list(state.log_history))  # Its entries stay as they are.
        capture.state["trainer"]["only_model"] = False
        capture.state["trainers_own"] = {"state": fields, "scheduler": self.trainer.lr_scheduler.state_dict()}

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        return loading.plan(["The scheduler"], [self.trainer.lr_scheduler], [saved.state["trainers_own"]["scheduler"]])


def write_state_file(saved: SavedCheckpoint, folder: Path) -> None:
    """`Trainer` insists on reading this one itself."""
    (folder / folders.STATE_FILE).write_text(json.dumps(saved.state["trainers_own"]["state"]), "utf-8")


class TrainersRescue(Owner):
    """`run` is the folder or the bucket that has the run's checkpoints."""

    def __init__(self, trainer: Any, run: str, saves: Saves, has_signal: Callable[[], bool]) -> None:
        self.project = folders.failure_project(run)
        self.custody = Custody()
        self.on_each_node = trainer.args.save_on_each_node
        self._trainer = trainer
        self._saves = saves
        self._has_signal = has_signal
        self.rescue = Rescue(trainer.accelerator._run, self, ["share of the next logged loss"])

    def mark(self, components: Sequence[Component], info: dict[str, Any]) -> None:
        """Take a mark of the present step, unless it has one."""
        state = self._trainer.state
        newest = self.rescue.marks.newest
        if newest is None or newest.progress != state.global_step:
            capture = marks.new_capture(self._trainer.accelerator._run)
            capture.snapshot.info.update(info)
            components = [*components, TrainersOwn(self._trainer)]
            self.rescue.marks.take(capture, components, state.global_step, state.best_model_checkpoint, within=None)

    def least_number(self) -> int:
        return 0

    def wait_for_save(self) -> None:
        self._saves.join()
        self._saves.custody.release()

    def is_saved(self, mark: Mark) -> bool:
        folder = self._saves.folder
        if folder is None:
            return False
        if not folder.exists() and mark.details and Path(mark.details).name == folder.name:
            raise CheckpointError(f"{folder.name} has the best model, and its save was cut short")
        return self._saves.resumable_step is not None and self._saves.resumable_step >= mark.progress

    def series(self, mark: Mark, number: int) -> Series:
        return Series(SERIES, self.project, number, keep=1, damaged=())

    def has_signal(self) -> bool:
        return self._has_signal()

    def loaders_in(self, process: dict[str, Any]) -> list[Any]:
        return list(filter(None, [process["trainer"]["loader"]]))
