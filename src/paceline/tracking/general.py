"""What every tracker offers."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from paceline.core.errors import ConfigurationError
from paceline.distributed.process import placement

Method = TypeVar("Method", bound=Callable[..., Any])


class GeneralTracker:
    """The base of trackers. A subclass defines `name`, `requires_logging_directory` and `tracker`."""

    name: str
    requires_logging_directory: bool
    main_process_only = True

    def __init__(self, _blank: bool = False) -> None:
        self._blank = _blank
        # Looked up without running a property, which may need what the subclass has yet to set.
        missing = [it for it in ("name", "requires_logging_directory", "tracker") if it not in dir(self)]
        if missing and not _blank:
            raise ConfigurationError(f"The tracker {type(self).__name__} lacks {', '.join(missing)}. Define them.")

    def start(self) -> None:
        """Open the run. `init_trackers` calls this."""

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        """Record the run's hyperparameters."""

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Record named values."""

    def finish(self) -> None:
        """Close the run. `end_training` calls this."""


class Blank(GeneralTracker):
    """Stands in where a tracker does not run. Any of its methods does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        return None


def runs_here(tracker: object) -> bool:
    return not getattr(tracker, "main_process_only", False) or placement().rank == 0


def on_main_process(function: Method) -> Method:
    """Decorate a tracker's method so that it runs on the main process only, unless `main_process_only` is false."""

    @functools.wraps(function)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs) if runs_here(self) else None

    return cast(Method, guarded)
