"""The `Observer` inside a script that `paceline verify` runs.

1. It writes one line of JSON for each update to its rank's log: digests of the batches, the weights and other state.
2. If the plan has a `save_at`, it saves once, at the first end of the loop's body from that update on.
3. After the update `last`, it kills the process.

All files go to the plan's `folder`, so that none of the user's is replaced.
"""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.core import rng
from paceline.core.fingerprint import fingerprint
from paceline.distributed import objects
from paceline.loop.iteration import Iteration
from paceline.loop.observer import Observer
from paceline.training import wrappers
from paceline.training.engine import Engine
from paceline.verify import script_state


class Recorder(Observer):
    """Records a run by a plan, which is JSON with `folder`, `last` and `save_at`."""

    is_rehearsal = True

    def __init__(self, engine: Engine, plan: str, save_to: Callable[[str], None]) -> None:
        settings = json.loads(plan)
        self._engine = engine
        self._save_to = save_to
        self._folder = Path(settings["folder"])
        self._last: int = settings["last"]
        self._save_at: int | None = settings["save_at"]
        self._batches: dict[tuple[Iteration, int], list[int]] = {}
        """The place and digest of each batch since the last step."""
        self._entry: dict[str, Any] = {}
        self._rates: list[float] = []
        self._write(reproducible=engine.settings.reproducible)

    def own_project(self) -> str:
        return str(self._folder / "project")

    def output_path(self, location: str) -> str:
        return str(self._folder / "own" / f"{fingerprint(os.path.abspath(location)):x}" / Path(location).name)

    def on_load(self) -> None:
        self._write(loaded=True)

    def on_checkpoint(self) -> bool:
        self._save_if_due(saves_itself=True)
        return False

    def before_batch(self, iteration: Iteration) -> None:
        if iteration.trained:  # A script that has not called `checkpoint()` in its loop's body is saved here.
            self._save_if_due(saves_itself=False)

    def on_batch(self, iteration: Iteration, batch: Any, rank: int) -> None:
        assert iteration.batch_info is not None
        counts = iteration.batch_info.row_counts[rank]
        places = iteration.batch_info.places
        place = places[rank] if places else rank
        self._batches[iteration, iteration.delivered] = [place, fingerprint(batch)] if counts and counts.real else []

    def before_step(self) -> None:
        prepared = self._engine.prepared
        if not self._entry:
            self._write(initial_weights=fingerprint(prepared.all_parameters()))
        groups = [group for optimizer in prepared.optimizers for group in optimizer.param_groups]
        self._rates = [float(group["lr"]) for group in groups if "lr" in group]

    def on_step(self) -> None:
        update = self._engine.loop.updates
        if update > self._last:
            self._stop()
        data = [digest for (iteration, _), digest in self._batches.items() if iteration.live and digest]
        self._batches.clear()
        if self._entry.get("update") == update:  # With several optimizers, the last one's entry replaces the others'.
            data += self._entry["data"]
        parameters = self._engine.prepared.all_parameters()
        tracked, variables = script_state.digests({parameter.shape for parameter in parameters})
        weights = [wrappers.bare(model).state_dict() for model in self._engine.prepared.models]
        self._entry = {
            "update": update,
            "data": data,
            "random generators": fingerprint(rng.capture(self._engine.topology.world.device)),
            "learning rate": self._rates,
            "weights": fingerprint([weights, parameters]),
            "other state": tracked,
            "variables": variables,
        }
        self._write(**self._entry)

    def _save_if_due(self, saves_itself: bool) -> None:
        updates = self._engine.loop.updates
        if self._save_at is not None and updates >= self._save_at and not self._engine.window_is_open:
            self._save_at = None
            self._save_to(os.path.join(self.own_project(), "checkpoints", "checkpoint_0"))
            self._write(saved_at=updates, saves_itself=saves_itself)

    def _stop(self) -> None:
        self._write(was_stopped=True)
        objects.barrier(self._engine.topology.world)
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def _write(self, **entry: Any) -> None:
        with (self._folder / f"{self._engine.topology.world.rank}.jsonl").open("a") as log:
            print(json.dumps(entry), file=log)
