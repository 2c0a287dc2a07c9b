"""The seam through which a run's history and `paceline verify` watch it without being a part of it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from paceline.loop.iteration import Iteration


class Observer(Protocol):
    """Hears of each batch, step, epoch, save, load and `log()`, and decides where the run's files go."""

    is_rehearsal: bool
    """The run is only a test of the script, and must leave the user's files and tracker runs alone."""

    def before_batch(self, iteration: Iteration) -> None:
        """The loop asks for a batch, so its body has ended."""

    def on_batch(self, iteration: Iteration, batch: Any, rank: int) -> None:
        """The loop is about to get `batch`. `rank` is this process's among those that divide the data."""

    def before_step(self) -> None:
        """An optimizer is about to step."""

    def on_step(self) -> None:
        """An optimizer has stepped."""

    def on_checkpoint(self) -> bool:
        """The script calls `checkpoint()`. Returns whether the call is to go ahead."""

    def on_save_state(self) -> None:
        """The script calls `save_state()`."""

    def on_epoch_end(self, total: int) -> None:
        """The body of a loop over `epochs(total)` has run to its end."""

    def on_log(self, values: object, step: object) -> None:
        """The script has called `log()`. Without trackers, nothing has checked the arguments."""

    def on_load(self) -> None:
        """A checkpoint has been loaded."""

    def keep_history(self, project: str) -> None:
        """The loop is between two updates of a run that belongs to this project."""

    def saving(self) -> AbstractContextManager[None]:
        """The block in which the loop stands still for a save."""

    def on_saved(self, update: int, seconds: float, kind: str) -> None:
        """This rank has committed a checkpoint, in any thread. `kind` is `checkpoint` or `failure`."""

    def end_history(self, cause: str) -> None:
        """The training has `finished`, or ends after a `signal`."""

    def output_path(self, location: str) -> str:
        """Where to write what the script wants at `location`."""

    def own_project(self) -> str | None:
        """A project directory whose checkpoints are loaded in place of those that the script names."""


class NoObserver(Observer):
    """It does nothing."""

    is_rehearsal = False

    def before_batch(self, iteration: Iteration) -> None:
        pass

    def on_batch(self, iteration: Iteration, batch: Any, rank: int) -> None:
        pass

    def before_step(self) -> None:
        pass

    def on_step(self) -> None:
        pass

    def on_checkpoint(self) -> bool:
        return True

    def on_save_state(self) -> None:
        pass

    def on_epoch_end(self, total: int) -> None:
        pass

    def on_log(self, values: object, step: object) -> None:
        pass

    def on_load(self) -> None:
        pass

    def keep_history(self, project: str) -> None:
        pass

    def saving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def on_saved(self, update: int, seconds: float, kind: str) -> None:
        pass

    def end_history(self, cause: str) -> None:
        pass

    def output_path(self, location: str) -> str:
        return location

    def own_project(self) -> str | None:
        return None
