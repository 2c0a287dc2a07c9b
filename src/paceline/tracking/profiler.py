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
from paceline.core.pickling import pickled_with_added

_FLAGS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")
_SCHEDULE_NEEDS = {"wait", "warmup", "active"}
_SCHEDULE_TAKES = {*_SCHEDULE_NEEDS, "repeat", "skip_first", "skip_first_wait"}


@pickled_with_added("activities", "schedule_option", "on_trace_ready", *_FLAGS, "output_trace_dir")
@dataclass
class ProfileKwargs(KwargsHandler):
    """Settings for `Accelerator.profile`. Pass them to it, or in the accelerator's `kwargs_handlers`.

    Args:
        activities: What to record, such as `["cpu", "cuda"]`. By default, all that is available.
        schedule_option: Arguments of `torch.profiler.schedule`: `wait`, `warmup` and `active`, and optionally
            `repeat`, `skip_first` and `skip_first_wait`. The loop then calls the profiler's `step()`. Without it, the
            whole block is recorded.
        on_trace_ready: Called with the profiler at the end of each cycle.
        record_shapes: Record the shapes of each operator's inputs.
        profile_memory: Record when tensors' memory is allocated and freed.
        with_stack: Record the source file and line of each operator's call.
        with_flops: Estimate the floating-point operations of matrix products and convolutions.
        with_modules: Record the module that each operator belongs to. torch does that for TorchScript models only.
        output_trace_dir: A folder in which each rank writes a Chrome trace, `profile_RANK.json`. Later cycles go to
            `profile_RANK_CYCLE.json`.

    Raises:
        ConfigurationError: An activity is unknown, the schedule is incomplete or invalid, or a flag is no bool.
    """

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
        """Make a profiler with these settings, except `output_trace_dir`, which `Accelerator.profile` applies.

        Returns:
            torch's profiler, not yet started.
        """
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
                name if isinstance(name, ProfilerActivity) else kinds[checks.choice("activities", name, kinds)]
                for name in names
            ]
        if self.schedule_option is not None:
            given = checks.instance("schedule_option", self.schedule_option, dict)
            if not _SCHEDULE_NEEDS <= given.keys() <= _SCHEDULE_TAKES:
                raise ConfigurationError(
                    f"schedule_option={given!r} is not valid. It needs wait, warmup and active, and may have repeat, "
                    "skip_first and skip_first_wait."
                )
            for name, value in given.items():
                checks.integer(f"schedule_option[{name!r}]", value, 1 if name == "active" else 0)
        return arguments


@contextmanager
def profiling(options: ProfileKwargs, rank: int, output: Callable[[str, object], Path]) -> Iterator[Any]:
    """Profile a block. `output` maps the traces' folder to where they go. One rank may do this by itself."""
    checks.instance("profile_handler", options, ProfileKwargs)
    if options.output_trace_dir is None:
        with options.build() as profiler:
            yield profiler
        return
    folder = output("output_trace_dir", options.output_trace_dir).absolute()
    cycles = itertools.count()
    folder.mkdir(parents=True, exist_ok=True)

    def export(profiler: torch.profiler.profile) -> None:
        cycle = next(cycles)
        name = f"profile_{rank}_{cycle}.json" if cycle else f"profile_{rank}.json"
        profiler.export_chrome_trace(str(folder / name))
        if options.on_trace_ready is not None:
            options.on_trace_ready(profiler)

    with replace(options, on_trace_ready=export).build() as profiler:
        yield profiler
    if not next(cycles):
        warn(
            "The profiler's schedule reached no active step, so there is no trace. Call step() on it in the loop.",
            TrackingWarning,
        )
