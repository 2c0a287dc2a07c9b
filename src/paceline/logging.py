"""Logging that speaks once, not once for each process."""

import logging
from typing import Any

from paceline.config import environment
from paceline.core import checks
from paceline.distributed.functions import wait_for_everyone
from paceline.distributed.process import placement

__all__ = ["MultiProcessAdapter", "get_logger"]


class MultiProcessAdapter(logging.LoggerAdapter[logging.Logger]):
    """Logs on the main process. Pass `main_process_only=False` for all, or `in_order=True` for all in turn."""

    def __init__(self, logger: logging.Logger, extra: dict[str, object] | None = None) -> None:
        super().__init__(logger, extra)
        self._said: set[str] = set()

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        main_process_only, in_order = kwargs.pop("main_process_only", True), kwargs.pop("in_order", False)
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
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
        """Warn, unless this logger has given the same warning before."""
        if (text := repr((msg, args))) not in self._said:
            self._said.add(text)
            self.warning(msg, *args, stacklevel=2, **kwargs)


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """A logger for several processes. The level defaults to `ACCELERATE_LOG_LEVEL`, or else is left as it is."""
    logger = logging.getLogger(name)
    if (level := log_level or environment.text(environment.LOG_LEVEL)) is not None:
        level = checks.choice("log_level", level, logging.getLevelNamesMapping())
        logger.setLevel(level)
        logger.root.setLevel(level)
    return MultiProcessAdapter(logger)
