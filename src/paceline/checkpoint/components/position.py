"""The components that say where the run stands: its loaders, its window and its random generators."""

import sys
from dataclasses import dataclass
from typing import Any

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.core import rng
from paceline.core.errors import CheckpointWarning, ResumeError, warn
from paceline.core.fingerprint import fingerprint
from paceline.data.registry import Loaders, LoadersRestore, has_dataset_state
from paceline.data.state import RESTART
from paceline.loop.save_point import ResumePoint
from paceline.loop.state import Loop
from paceline.storage import codec
from paceline.storage.writer import ALONE
from paceline.training import rank_state
from paceline.training.engine import Engine

_CUT_SHORT = (
    "If that cut a training step short, the checkpoint holds half of the step, and a resume from it is not exact. "
    "To stop exactly, call checkpoint() in the loop and send SIGTERM."
)


class DataPosition(Component):
    """The state of each prepared loader."""

    plan: LoadersRestore
    """What `plan_restore` has made."""
    point: ResumePoint
    """What `capture` has found."""

    def __init__(self, loop: Loop, loaders: Loaders, has_registered: bool) -> None:
        self.loop = loop
        self.loaders = loaders
        self.has_registered = has_registered

    def capture(self, capture: Capture) -> None:
        self.point = self.loop.resume_point(self.loaders.untouched_batches(), self.has_registered)
        state = capture.process["loaders"] = self.loaders.state(self.point.given_back)
        capture.snapshot.info["loaders"] = [
            loader_summary(ordinal, loader_state) for ordinal, loader_state in sorted(state["states"].items())
        ]

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        must_compare = any(map(has_dataset_state, saved.processes[0]["loaders"]["states"].values()))
        processes = saved.all_processes() if must_compare else saved.processes
        known = {rank: process["loaders"] for rank, process in processes.items()}
        by_rank = [known.get(rank) for rank in range(saved.grid[0] * saved.grid[1])]
        plan = self.plan = self.loaders.plan_restore(by_rank, options.seek, options.restart_epoch)
        return Restore(plan.apply, plan.warnings, plan.may_refuse, plan.back_up)


def loader_summary(ordinal: int, state: dict[str, Any]) -> dict[str, Any]:
    """What `paceline inspect` shows of a loader's state."""
    position = {name: state["position"][name] for name in ("epoch", "samples", "steps", "finished")}
    return {"loader": ordinal, "length": state["shape"]["length"], **position}


@dataclass
class Accumulation(Component):
    """The count of updates, the loss scale, and the open window with this rank's gradients and buffers."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        loop = self.engine.loop
        capture.snapshot.own["replica"] = codec.encode(rank_state.capture(self.engine), "A model's buffers")
        capture.snapshot.info.update(updates=loop.updates, micro_step=loop.micro_step)
        capture.state["scaler"] = loop.scaling.scaler.state_dict() if loop.scaling else None
        capture.state["loop"].update(
            updates=loop.updates,
            micro_step=loop.micro_step,
            window_is_open=self.engine.window_is_open,
            sync_gradients=loop.sync_gradients,
            num_steps=loop.num_steps,
            global_batch=loop.global_batch,
            cut_short=self._may_be_cut_short(),
        )

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        engine = self.engine
        world = engine.topology.world
        window = saved.state["loop"]
        replica = saved.reader.of_rank("replica", 0 if saved.is_resized else world.rank)
        if window["window_is_open"] and self._drops_window(options):
            window = window | {"window_is_open": False, "micro_step": 0, "sync_gradients": True}
            replica |= rank_state.CLOSED_WINDOW
        elif window["window_is_open"]:
            self._check_window_fits(saved)
        if saved.resharder:
            parameters = dict(enumerate(engine.prepared.all_parameters()))
            replica["gradients"] = saved.resharder.like(replica["gradients"], parameters)
        has_all_models = len(replica["buffers"]) == len(engine.prepared.models)
        has_all_optimizers = len(replica["optimizers"]) == len(engine.prepared.optimizers)

        def apply() -> None:
            engine.loop.restore_window(
                window["updates"],
                window["micro_step"],
                window["sync_gradients"],
                window["global_batch"],
                window["window_is_open"],
            )
            if engine.loop.scaling and saved.state["scaler"]:
                engine.loop.scaling.load_state_dict(saved.state["scaler"], world.device)
            is_own = not (saved.is_resized or saved.was_saved_alone)
            is_complete = has_all_models and has_all_optimizers and options.strict and options.restores("models")
            rank_state.restore(engine, replica, is_own, is_complete)

        return Restore(apply, self._warnings(saved))

    def _may_be_cut_short(self) -> bool:
        last = self.engine.loop.last_iteration
        error = sys.exception()
        if not isinstance(error, Exception | KeyboardInterrupt) or last is None or not last.trained or last.completed:
            return False
        warn(f"This save comes while a {type(error).__name__} is being handled. {_CUT_SHORT}", CheckpointWarning)
        return True

    def _drops_window(self, options: LoadOptions) -> bool:
        trains = self.engine.prepared.optimizers or self.engine.loop.num_steps > 1 or options.is_resume
        return options.restart_epoch or not trains or not options.restores("models")

    def _check_window_fits(self, saved: SavedCheckpoint) -> None:
        saved_steps = saved.state["loop"]["num_steps"]
        steps = self.engine.loop.num_steps
        if saved.is_resized or (saved_steps != steps and not self.engine.global_batch_size):
            raise ResumeError(
                f"The checkpoint was saved inside an accumulation window, on {_described(saved.grid)} processes with "
                f"{saved_steps} accumulation steps, but this run has {_described(self.engine.topology.grid)} and "
                f"{steps}. Use the same until the next checkpoint, or {RESTART}"
            )
        if saved.was_saved_alone:
            raise ResumeError(
                "The checkpoint was saved inside an accumulation window by the main process alone, so it lacks the "
                f"other processes' gradients. Use an earlier one, or {RESTART}"
            )

    def _warnings(self, saved: SavedCheckpoint) -> list[str]:
        warnings = []
        if saved.state["loop"]["cut_short"] and self.engine.prepared.optimizers:
            warnings.append(
                f"The checkpoint {saved.location} was saved while an exception was being handled. {_CUT_SHORT}"
            )
        if saved.was_saved_alone and len(saved.info["parts"]["process"]) == self.engine.topology.world.size:
            warnings.append(f"The checkpoint {saved.location} {ALONE}")
        if lost := saved.info.get("failure", {}).get("lost"):
            warnings.append(f"The checkpoint {saved.location} was saved after a failure. {lost}")
        return warnings


def _described(grid: list[int]) -> str:
    if grid[3:]:
        return f"{grid[0] * grid[1]} x {grid[2]} ({grid[3]} to a sequence, weights in {grid[4]} shards)"
    return str(grid[0]) if grid[1:] == [1, 1] else "{} replicated x {} sharded x {} tensor-parallel".format(*grid)


@dataclass
class RandomGenerators(Component):
    """The global generators of Python, numpy and torch."""

    engine: Engine

    def capture(self, capture: Capture) -> None:
        capture.process["generators"] = rng.capture(self.engine.topology.world.device)

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        topology = self.engine.topology
        is_lost = topology.world.rank in saved.info.get("failure", {}).get("reseeded", ())
        if (own := saved.processes.get(topology.data.rank)) is not None and not is_lost:
            return Restore(lambda: rng.restore(own["generators"], topology.world.device))
        # A rank that is new, or has lost its generators, must not repeat another's random numbers.
        key = fingerprint(saved.processes[0]["generators"])
        seed = rng.derive(key, saved.state["loop"]["updates"], topology.data.rank)
        return Restore(lambda: rng.seed_all(seed))
