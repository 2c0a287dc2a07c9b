"""What `global_batch_size` asks of a loop: one training loader, each batch of which enters `accumulate()` in turn."""

from paceline.core.errors import ConfigurationError, TrainingWarning, warn
from paceline.loop.iteration import Iteration
from paceline.loop.state import Loop

_ONE_LOADER = "Train on one loader, over a StackDataset for instance."


def training_iteration(loop: Loop) -> Iteration:
    """The iteration whose batch enters `accumulate()`. From now on its loader is the training loader."""
    live = loop.live_iterations()
    if not live:
        raise ConfigurationError("global_batch_size needs accumulate() to run inside a loop over a prepared loader.")
    laid_out = [iteration for iteration in live if iteration.is_training_loader or _has_window(iteration)]
    training = (laid_out or live)[-1]
    if not training.is_training_loader and training.make_training_loader:
        lay_out = training.make_training_loader()
        if lay_out is not None:
            lay_out()
    return training


def check_next_batch(loop: Loop, training: Iteration, entered: int) -> None:
    """Raise unless the batch in hand follows number `entered`, and is the one that the open window needs."""
    if training.delivered != entered + 1:
        raise ConfigurationError(
            "With global_batch_size every batch must enter accumulate() before the next is taken. Do not read "
            "ahead. To leave a batch out, call backward(loss, weight=0), or use skip_first_batches."
        )
    window = training.batch_info.window if training.batch_info else None
    if window is not None and window.step != loop.micro_step:
        raise ConfigurationError(
            f"This batch is number {window.step} of its update, but {loop.micro_step} are accumulated. With "
            "global_batch_size, leave or enter a loop only between updates, when sync_gradients is true."
        )
    for other in loop.live_iterations():
        if other is training or other.work_at_batch != loop.work:
            continue
        if other in training.companions and other.delivered == training.delivered:
            raise ConfigurationError(f"global_batch_size cannot govern zipped loaders. {_ONE_LOADER}")
        if other.delivered > 1:  # Otherwise it is an iterator that was kept after a look.
            warn(
                f"A second loader feeds the loop, with samples that depend on the number of processes. {_ONE_LOADER}",
                TrainingWarning,
            )


def check_same_batch(loop: Loop, training: Iteration) -> None:
    """A model enters `accumulate()` again, and `training` has given no batch since. Raise if another loader has."""
    if any(other is not training and other.work_at_batch == loop.work for other in loop.live_iterations()):
        raise ConfigurationError(f"global_batch_size cannot govern micro-batches from several loaders. {_ONE_LOADER}")


def _has_window(iteration: Iteration) -> bool:
    return iteration.batch_info is not None and iteration.batch_info.window is not None
