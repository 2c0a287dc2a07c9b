"""The components that are about a run and no part of its training: its settings, and its trackers."""

from dataclasses import dataclass
from typing import Any

import torch

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.tracking.session import Trackers
from paceline.training import replicas
from paceline.training.engine import Engine


@dataclass
class EqualReplicas(Component):
    """A checkpoint has the main rank's weights alone, so a save checks that all ranks have those. It stores nothing."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        if parameters := self.engine.strategy.replicated_parameters():
            own = replicas.summary(parameters)
            if name := replicas.first_drifted(own, capture.of_main_rank("replicas", own)):
                raise replicas.drift_error(name, self.engine.topology.world.rank)

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        return Restore(lambda: None)


@dataclass
class RunSettings(Component):
    """What decides the bits besides the script. A load compares these, and restores none of them."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        capture.state["settings"] = self._settings()
        if self.engine.settings.reproducible and self.engine.input_order.is_changed is not False:
            capture.state["units_change_order"] = self.engine.input_order.is_changed

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        then = dict(saved.state["settings"])
        now = self._settings()
        promises_bits = then["reproducible"] and now["reproducible"]
        for settings in (then, now):
            numerics = settings.pop("numerics")
            if promises_bits:
                settings.update(numerics)
        changes = [f"{name} was {then[name]!r} and is {now[name]!r}" for name in now if then[name] != now[name]]
        warnings = []
        if changes and self.engine.prepared.optimizers:
            warnings.append(
                "The run goes on with other settings, and so with other bits than if it had not stopped: "
                f"{'; '.join(changes)}."
            )
        order = saved.state.get("units_change_order", False) if promises_bits else None
        return Restore(lambda: self.engine.input_order.expect(order), warnings)

    def _settings(self) -> dict[str, Any]:
        engine = self.engine
        return {
            "mixed_precision": engine.settings.precision.mode,
            "global_batch_size": engine.global_batch_size,
            "reproducible": engine.settings.reproducible,
            "numerics": _numerics(engine.topology.world.device),
        }


def _numerics(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        kind = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    else:
        kind = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return {
        "torch": str(torch.__version__),
        "device": kind,
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


@dataclass
class TrackerRuns(Component):
    """The trackers' runs and steps. They are in the manifest, where `init_trackers` can read them before a load."""

    engine: Engine
    trackers: Trackers

    def capture(self, capture: Capture) -> None:
        capture.snapshot.info["trackers"] = self.trackers.state()

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        def apply() -> None:
            # A script that only evaluates is not the job that saved.
            if options.is_resume or self.engine.prepared.optimizers:
                self.trackers.restore(saved.info.get("trackers"), saved.info["created"] / 1e9)

        return Restore(apply)
