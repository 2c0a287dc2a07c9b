"""`Accelerator`'s methods for trackers and the profiler."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from paceline import _setup
from paceline.facade.base import Base
from paceline.tracking.general import GeneralTracker
from paceline.tracking.profiler import ProfileKwargs, profiling
from paceline.tracking.registry import LoggerType
from paceline.tracking.session import Options as TrackerOptions


class Tracking(Base):
    @property
    def log_with(self) -> list[LoggerType | GeneralTracker]:
        return self._run.trackers.chosen

    @property
    def trackers(self) -> list[GeneralTracker]:
        """The trackers that `init_trackers` started on this process."""
        return self._run.trackers.active

    def init_trackers(
        self, project_name: str, config: dict[str, Any] | None = None, init_kwargs: TrackerOptions = None
    ) -> None:
        """Start the trackers of `log_with`, and store `config`. A job that resumes goes on with the same runs."""
        newest = partial(_setup.expected_trackers, self.project_dir)
        self._run.trackers.start(project_name, config, init_kwargs, self.logging_dir, newest)

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: TrackerOptions = None) -> None:
        """Give the main process's `values` to every tracker."""
        self._run.trackers.log(values, step, log_kwargs)

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """A tracker, or with `unwrap` its library's own object. On other processes, one that does nothing."""
        return self._run.trackers.get(name, unwrap)

    def profile(self, profile_handler: ProfileKwargs | None = None) -> AbstractContextManager[Any]:
        """Run torch's profiler over a block, with these settings or those in `kwargs_handlers`."""
        options = profile_handler or self._handlers.get(ProfileKwargs) or ProfileKwargs()
        return profiling(options, self.process_index, self._saver.output)
