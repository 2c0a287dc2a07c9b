"""`accelerator.profile`."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from paceline.config.options import KwargsHandler, StrPath
from paceline.core import checks
from paceline.core.errors import ConfigurationError, TrackingWarning, warn

_FLAGS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_SCHEDULE = ("wait", "warmup", "active", "repeat", "skip_first", "skip_first_wait")


@dataclass
class ProfileKwargs(KwargsHandler):
    """Arguments of `torch.profiler.profile` and of its schedule, and where the traces go."""

    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[[Any], Any] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: StrPath | None = None

    def __post_init__(self) -> None:
        self._arguments()

    def build(self) -> torch.profiler.profile:
        """A profiler with these settings."""
        arguments = self._arguments()
        if self.schedule_option is not None:
            arguments["schedule"] = torch.profiler.schedule(**self.schedule_option)
        return torch.profiler.profile(**arguments, on_trace_ready=self.on_trace_ready)

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {name: checks.flag(name, getattr(self, name)) for name in _FLAGS}
        if self.activities is not None:
            kinds = {name.lower(): kind for name, kind in ProfilerActivity.__members__.items()}
            names = [self.activities] if isinstance(self.activities, str) else self.activities
            arguments["activities"] = [
                it if isinstance(it, ProfilerActivity) else kinds[checks.choice("activities", it, kinds)]
                for it in names
            ]
        if self.schedule_option is not None:
            given = checks.instance("schedule_option", self.schedule_option, dict)
            if not {*_SCHEDULE[:3]} <= given.keys() <= {*_SCHEDULE}:
                raise ConfigurationError(
                    f"schedule_option={given!r} is not valid. It needs wait, warmup and active, and may have repeat, "
                    "skip_first and skip_first_wait."
                )
            for name, value in given.items():
                checks.integer(f"schedule_option[{name!r}]", value, int(name == "active"))
        return arguments


@contextmanager
def profiling(options: ProfileKwargs, rank: int, output: Callable[[str, object], Path]) -> Iterator[Any]:
    """Uses no collective, so one process may profile by itself."""
    checks.instance("profile_handler", options, ProfileKwargs)
    if options.output_trace_dir is None:
        with options.build() as profiler:
            yield profiler
        return
    folder, cycles = output("output_trace_dir", options.output_trace_dir).absolute(), itertools.count()
    folder.mkdir(parents=True, exist_ok=True)

    def export(profiler: torch.profiler.profile) -> None:
        cycle = next(cycles)
        profiler.export_chrome_trace(str(folder / f"profile_{rank}{f'_{cycle}' if cycle else ''}.json"))
        if options.on_trace_ready is not None:
            options.on_trace_ready(profiler)

    with replace(options, on_trace_ready=export).build() as profiler:
        yield profiler
    if not next(cycles):
        warn(
            "The profiler's schedule reached no active step, so there is no trace. Call step() on it in the loop.",
            TrackingWarning,
        )
