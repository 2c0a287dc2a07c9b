"""What every tracker offers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from paceline.core.errors import ConfigurationError
from paceline.distributed.process import placement

Method = TypeVar("Method", bound=Callable[..., Any])


class GeneralTracker:
    """The base of trackers. Pass an instance of your subclass to `Accelerator(log_with=...)`.

    A subclass defines the first three attributes, and overrides the methods that it needs. To resume it with the run,
    give it `state_dict` and `load_state_dict` and pass it to `Accelerator.register_for_checkpointing`.

    Attributes:
        name: Its name for `Accelerator.get_tracker` and in `log_kwargs`.
        requires_logging_directory: Whether it writes into a directory.
        tracker: What `get_tracker(name, unwrap=True)` returns. It may be a property.
        main_process_only: Whether the accelerator calls it on the main rank only. If false, every rank does.

    Raises:
        ConfigurationError: The subclass lacks one of the first three attributes.
    """

    name: str
    requires_logging_directory: bool
    main_process_only = True

    def __init__(self, _blank: bool = False) -> None:
        self._blank = _blank
        # Looked up without running a property, which may need what the subclass has yet to set.
        missing = [name for name in ("name", "requires_logging_directory", "tracker") if name not in dir(self)]
        if missing and not _blank:
            raise ConfigurationError(f"The tracker {type(self).__name__} lacks {', '.join(missing)}. Define them.")

    def start(self) -> None:
        """Open the run. `Accelerator.init_trackers` calls this."""

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """Record the run's hyperparameters. `Accelerator.init_trackers` calls this if it is given a `config`.

        Args:
            values: The hyperparameters, by name.
        """

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record named values. `Accelerator.log` calls this.

        Args:
            values: The values, by name.
            step: The step that they belong to, or None if the script gave none.
            **kwargs: Options for the tracker's library: this tracker's entry in `log_kwargs`.
        """

    def finish(self) -> None:
        """Close the run. `Accelerator.end_training` calls this."""


class Blank(GeneralTracker):
    """Stands in where a tracker does not run. Any of its methods does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None


def runs_here(tracker: object) -> bool:
    """Whether a tracker logs on this rank."""
    return not getattr(tracker, "main_process_only", False) or placement().rank == 0


def on_main_process(function: Method) -> Method:
    """Decorate a tracker's method so that it runs on the main rank only. No rank waits for another.

    Args:
        function: The method. If its tracker's `main_process_only` is false or missing, it runs on every rank.

    Returns:
        A method that does nothing and returns None on the ranks where it does not run.
    """

    @functools.wraps(function)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs) if runs_here(self) else None

    return cast(Method, guarded)
