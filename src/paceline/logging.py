"""Logging that speaks once, not once for each process."""

import logging
from typing import Any

from paceline.config import environment
from paceline.core import checks
from paceline.core.pickling import pickled_with_added
from paceline.distributed.functions import wait_for_everyone
from paceline.distributed.process import placement

__all__ = ["MultiProcessAdapter", "get_logger"]


@pickled_with_added("logger", "extra", "_said")
class MultiProcessAdapter(logging.LoggerAdapter[logging.Logger]):
    """A logger that logs on the main rank only, unless a call says otherwise. `get_logger` makes one.

    `info`, `warning` and the other methods take the two keywords that `log` describes.

    Args:
        logger: The logger that gets the records.
        extra: It is kept as the attribute `extra`, and is not added to the records.
    """

    _CALLER = 1
    """The `stacklevel` that means the line which logs."""

    def __init__(self, logger: logging.Logger, extra: dict[str, object] | None = None) -> None:
        super().__init__(logger, extra)
        self._said: set[str] = set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        """Log a message on the main rank, or on all.

        With `in_order=True` every rank must make the call. Otherwise it waits for no other rank.

        Args:
            level: The record's level, such as `logging.INFO`.
            msg: The message, or its `%` format.
            *args: The format's values.
            **kwargs: Those of `logging.Logger.log`, and two more. `main_process_only=False` logs on each rank that
                makes the call. `in_order=True` logs on all ranks, one after the other.
        """
        main_process_only = kwargs.pop("main_process_only", True)
        in_order = kwargs.pop("in_order", False)
        kwargs["stacklevel"] = kwargs.get("stacklevel", self._CALLER) + 2 - self._CALLER
        place = placement()
        if not in_order:
            if place.rank == 0 or not main_process_only:
                self.logger.log(level, msg, *args, **kwargs)
            return
        # Every process waits, whatever its log level: scripts often set a higher one away from the main process.
        for turn in range(place.size):
            if turn == place.rank:
                self.logger.log(level, msg, *args, **kwargs)
            wait_for_everyone()

    def warning_once(self, msg: object, *args: object, **kwargs: Any) -> None:
        """Log a warning, unless this adapter has been given the same message and values here before.

        Args:
            msg: The message, or its `%` format.
            *args: The format's values.
            **kwargs: As for `log`.
        """
        if (text := repr((msg, args))) not in self._said:
            self._said.add(text)
            kwargs["stacklevel"] = kwargs.get("stacklevel", self._CALLER) + 1
            self.warning(msg, *args, **kwargs)


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """Get a logger that logs once for the job, and not once for each rank.

    It needs no `Accelerator`, and waits for no other rank.

    Args:
        name: The name of the logger to wrap, usually `__name__`.
        log_level: A level's name, such as `"INFO"`, to set on that logger and on the root logger. By default the one
            in `ACCELERATE_LOG_LEVEL`. Without either, the levels stay as they are.

    Returns:
        A new adapter around `logging.getLogger(name)`.

    Raises:
        ConfigurationError: There is no level of that name.
    """
    logger = logging.getLogger(name)
    if (level := log_level or environment.text(environment.LOG_LEVEL)) is not None:
        level = checks.choice("log_level", level, logging.getLevelNamesMapping())
        logger.setLevel(level)
        logger.root.setLevel(level)
    return MultiProcessAdapter(logger)
