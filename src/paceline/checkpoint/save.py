"""Everything that an accelerator saves, and how it is taken."""

import json
import sys
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline._version import __version__
from paceline.checkpoint import reshard
from paceline.core import rng
from paceline.core.errors import ResumeWarning, warn
from paceline.data.registry import Loaders
from paceline.distributed.process import Runtime
from paceline.loop.state import Loop
from paceline.storage import codec, export, sharded_tensors
from paceline.storage.writer import Contents
from paceline.tracking.session import Trackers
from paceline.training import rank_state, wrappers
from paceline.training.engine import Engine
from paceline.training.strategies import reproducible

CUT_SHORT = (
    "If that cut a training step short, the checkpoint holds half of the step, and a resume from it is not exact. "
    "To stop exactly, call checkpoint() in the loop and send SIGTERM."
)

Hooks = dict[int, Callable[..., None]]


@dataclass
class Run:
    runtime: Runtime
    step: Loop
    engine: Engine
    loaders: Loaders
    registered: list[Any] = field(default_factory=list)
    save_hooks: Hooks = field(default_factory=OrderedDict)
    load_hooks: Hooks = field(default_factory=OrderedDict)
    created: int = 0
    """The time of the last checkpoint that was saved or loaded. The next one is later, whatever the clock says."""
    unclaimed: dict[str, int] = field(default_factory=dict)
    """How many models, optimizers and schedulers the loaded checkpoint had."""

    @cached_property
    def trackers(self) -> Trackers:
        """Not a field, which earlier releases' pickles would lack."""
        return Trackers(self.step)


def capture(run: Run, staging: Path, writes: bool, safe: bool, series: str | None) -> Contents:
    """The run's state, with its own tensors and not copies. A rank that writes no files leaves out what all share."""
    engine, step = run.engine, run.step
    if any(it not in engine.optimizers for it in step.stepped_optimizers):
        warn(
            "A copy of a prepared optimizer has been stepped, and is not saved. Pass it and its model to prepare().",
            ResumeWarning,
        )
    if step.scaling:
        step.scaling.settle()
    sharding, sharded = engine.sharding, bool(engine.sharding.models)
    sharding.reshard()
    needed = writes or sharded or run.save_hooks
    states = [wrappers.bare(model).state_dict() for model in engine.models] if needed else []
    optimizers = [optimizer.state_dict() for optimizer in engine.optimizers] if writes or sharded else []
    if sharded and sharding.plugin and sharding.plugin.state_dict_type.name == "FULL_STATE_DICT":
        states, optimizers = ([reshard.gathered(it, writes) for it in some] for some in (states, optimizers))
    for hook in list(run.save_hooks.values()):
        staging.mkdir(parents=True, exist_ok=True)
        hook(list(engine.models), states, str(staging))
    for stray in staging.parent.glob(f"{staging.name}?*") if run.save_hooks else ():
        warn(
            f"A save hook wrote {stray.name} beside its output_dir, so it is no part of the checkpoint. Write inside "
            "it.",
            ResumeWarning,
        )
    loaders = run.loaders.state()
    own = {
        "process": codec.encode(
            {"generators": rng.capture(run.runtime.device), "loaders": loaders}, "A loader's state"
        ),
        "replica": codec.encode(rank_state.capture(engine), "A model's buffers"),
        "registered": codec.encode(
            {f"{at}.{type(it).__name__}": it.state_dict() for at, it in enumerate(run.registered)},
            "A registered object",
        ),
    }
    loop = _loop(run)
    contents = Contents({}, {}, own, _info(run, loop, loaders, series))
    if writes or sharded:
        _add_shared(contents, run, states, optimizers, loop, safe)
    if any(part.sharded for part in contents.parts().values()):
        own[sharded_tensors.PART] = sharded_tensors.collect(contents.parts())
    if not writes:
        contents.weights, contents.shared = {}, {}
    pickled = [what for part in contents.parts().values() for what in part.pickled]
    if pickled:
        warn(
            f"{'. '.join(pickled[:3])}. Only pickle can store that, so this checkpoint will load only with "
            "weights_only=False. To avoid it, keep to tensors, arrays, numbers, text and the built-in containers.",
            ResumeWarning,
        )
    contents.info["needs_pickle"] = bool(pickled)
    return contents


def _add_shared(
    contents: Contents, run: Run, states: list[Any], optimizers: list[Any], loop: dict[str, Any], safe: bool
) -> None:
    engine, described = run.engine, []
    for number, state in enumerate(states):
        encoded = codec.encode(dict(state), f"Model {number}")
        # Other tools must not take what is left without the shards for the model.
        file = f"unsharded_{number}.safetensors" if encoded.sharded else export.weights_file(number, safe)
        contents.weights[file] = encoded
        # Modules read their version from `_metadata` when they load.
        described.append(
            {"file": file, "structure": json.dumps(encoded.structure), "versions": getattr(state, "_metadata", None)}
        )
    for number, optimizer in enumerate(optimizers):
        contents.shared[optimizer_part(number)] = codec.encode(optimizer, f"Optimizer {number}")
    state = {
        "loop": loop,
        "models": described,
        "optimizers": [type(optimizer.optimizer).__name__ for optimizer in engine.optimizers],
        "schedulers": [scheduler.saved_state() for scheduler in engine.schedulers],
        "scaler": run.step.scaling.scaler.state_dict() if run.step.scaling else None,
        "settings": settings(run),
    }
    contents.shared["state"] = codec.encode(state, "The state")


def optimizer_part(number: int) -> str:
    return f"optimizer_{number}" if number else "optimizer"


def settings(run: Run) -> dict[str, Any]:
    engine = run.engine
    return {
        "mixed_precision": engine.settings.precision.mode,
        "global_batch_size": engine.global_batch_size,
        "reproducible": engine.reproducible is not None,
        "numerics": reproducible.numerics(run.runtime.device),
    }


def _loop(run: Run) -> dict[str, Any]:
    step, epochs = run.step, run.step.epochs
    live, repeated = step.live_iterations(), run.loaders.with_untouched_batch()
    in_iteration = bool(repeated) or any(step.drives(record) or record.delivered > 1 for record in live)
    epoch = epochs.resumes_at(in_iteration)
    if not repeated:
        epochs.note_save(in_iteration, has_batch=bool(live))
    last, error = step.last_iteration, sys.exception()
    cut_short = (
        isinstance(error, Exception | KeyboardInterrupt) and last is not None and last.trained and not last.completed
    )
    if cut_short:
        warn(f"This save comes while a {type(error).__name__} is being handled. {CUT_SHORT}", ResumeWarning)
    return {
        "updates": step.updates,
        "micro_step": step.micro_step,
        "window_is_open": run.engine.window_is_open,
        "sync_gradients": step.sync_gradients,
        "num_steps": step.num_steps,
        "global_batch": step.global_batch,
        "epoch": epoch,
        "cut_short": cut_short,
        "repeated": repeated,
        "in_epochs": epochs.body is not None,
        "between_epochs": epoch > epochs.epoch,
        "passes_done": dict(epochs.done if epochs.body is not None else epochs.owed) if epoch == epochs.epoch else {},
    }


def _info(run: Run, loop: dict[str, Any], loaders: dict[str, Any], series: str | None) -> dict[str, Any]:
    run.created = max(time.time_ns(), run.created + 1)
    return {
        "id": uuid.uuid4().hex,
        "created": run.created,
        "paceline": __version__,
        "series": series,
        "processes": run.runtime.size,
        "grid": run.engine.sharding.grid.grid,
        "updates": loop["updates"],
        "micro_step": loop["micro_step"],
        "epoch": loop["epoch"],
        "trackers": run.trackers.state(),
        "loaders": [
            {"loader": ordinal, "length": state["shape"]["length"]}
            | {name: state["position"][name] for name in ("epoch", "samples", "steps", "finished")}
            for ordinal, state in sorted(loaders["states"].items())
        ],
    }
