"""The `Observer` inside a script that `paceline verify` runs. `trace` describes the entries that it writes.

1. For each update it writes digests of the batches, the weights and other state.
2. It writes each moment at which the run could be saved, and saves at those that the plan names.
3. It writes what the script logs, what Paceline warns of, and the error that ends the script.
4. At the first update that the plan does not want, it kills the process.

All files go to the plan's `folder`, so that none of the user's is replaced.
"""

import json
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from paceline.core import call_site, dtensor, nested, rng
from paceline.core.fingerprint import fingerprint
from paceline.distributed import objects
from paceline.distributed.process import first_to_say
from paceline.loop.iteration import Iteration
from paceline.loop.observer import NoObserver
from paceline.training import wrappers
from paceline.training.engine import Engine
from paceline.verify import logged_values, save_calls, script_state, trace
from paceline.verify.alarms import Alarms
from paceline.verify.extent import Extent
from paceline.verify.plan import Plan
from paceline.verify.taken import TakenBatches
from paceline.verify.trace import Logged, Moment, Source


class Recorder(NoObserver):
    """Records a run by a `Plan`, which is given as JSON. `registered` gives the objects that checkpoints hold."""

    is_rehearsal = True

    def __init__(
        self, engine: Engine, plan: str, save_to: Callable[[str], None], registered: Callable[[], list[Any]]
    ) -> None:
        self._engine = engine
        self._loop = engine.loop
        self._plan = Plan.from_json(plan)
        self._save_to = save_to
        self._registered = registered
        self._write = partial(_append, trace.log_file(self._plan.folder, engine.topology.world.rank))
        self._alarms = Alarms(self._write)
        self._extent = Extent(engine.loop)
        self._batches = TakenBatches()
        self._entry: dict[str, Any] = {}
        self._rates: list[float] = []
        self._progress = 0
        """The loop's, at the last entry or load."""
        self._moments: Counter[str] = Counter()
        """How many of each source there have been since then."""
        self._logs = 0
        self._body = 0
        self._work_at_body_end = 0
        self._thread = threading.get_ident()
        """The one that trains."""
        self._write("reproducible", engine.settings.reproducible)

    def own_project(self) -> str:
        return os.path.join(self._plan.folder, "project")

    def output_path(self, location: str) -> str:
        return str(Path(self._plan.folder, "own", f"{fingerprint(os.path.abspath(location)):x}", Path(location).name))

    def on_load(self) -> None:
        self._progress = self._loop.progress
        self._write("loaded", True)

    def on_checkpoint(self) -> bool:
        self._catch_up()
        if not (self._engine.window_is_open or self._is_step_uneven()):
            self._pass_moment(Source.CHECKPOINT)
        return False

    def on_save_state(self) -> None:
        self._catch_up()
        self._pass_moment(Source.SAVE_STATE)

    def on_epoch_end(self, total: int) -> None:
        self._catch_up()
        self._extent.note_turn_end(total)
        self._pass_moment(Source.EPOCH_END)
        self._body += 1

    def on_log(self, values: object, step: object) -> None:
        if self._engine.topology.world.rank == 0:
            self._logs += 1
            self._write("log", asdict(Logged(self._loop.progress, self._body, logged_values.as_texts(values, step))))

    def before_batch(self, iteration: Iteration) -> None:
        if not iteration.trained or threading.get_ident() != self._thread:
            return
        self._catch_up()
        if self._ends_body(iteration):
            self._work_at_body_end = self._loop.work
            # A loop that draws before it asks for a batch has begun its next body by now.
            if not (self._is_step_uneven() or self._loop.course.journal.habit(iteration.reader.name).draws_first):
                self._pass_moment(Source.BODY_END)
            self._body += 1

    def on_batch(self, iteration: Iteration, batch: Any, rank: int) -> None:
        if self._loop.course.replay is None:  # Otherwise the saved run has had this batch too.
            self._batches.add(iteration, batch, rank)

    def before_step(self) -> None:
        self._thread = threading.get_ident()
        if not self._entry:
            self._write("initial_weights", self._digest(self._engine.prepared.all_parameters()))
        self._rates = self._learning_rates()

    def on_step(self) -> None:
        self._record_update()

    def _catch_up(self) -> None:
        """Record an update that no optimizer's `step` has announced."""
        if self._loop.progress > self._progress:
            self._record_update()

    def _record_update(self) -> None:
        update = self._loop.progress
        data = self._batches.for_update()
        if self._entry.get("number") == update:  # With several optimizers, the last one's entry replaces the others'.
            data = self._entry["data"] + data
        else:
            self._begin_update(update)
        prepared = self._engine.prepared
        parameters = prepared.all_parameters()
        script = script_state.digests(
            {parameter.shape for parameter in parameters}, prepared.models, self._registered()
        )
        weights = [wrappers.bare(model).state_dict() for model in prepared.models]
        self._entry = {
            "number": update,
            "epoch": self._extent.epoch,
            "data": data,
            "random generators": self._each_generator(),
            "learning rate": self._rates,
            "weights": self._digest([weights, parameters]),
            "other state": script.state,
            "variables": script.plain,
            "generators": script.generators,
        }
        self._write("update", self._entry)

    def _digest(self, weights: Any) -> int:
        """A reproducible run is compared with one that has other shards, so there it is of the whole tensors."""
        if not self._engine.settings.reproducible:
            return fingerprint(weights)

        def of_whole(tensor: Any) -> int:
            return fingerprint(tensor.detach().full_tensor() if dtensor.is_sharded(tensor) else tensor)

        return fingerprint(nested.map_tensors(of_whole, weights))

    def _begin_update(self, update: int) -> None:
        self._extent.note_update()
        if update > self._plan.last and not (self._plan.extends and self._goes_on(update)):
            self._stop()
        if not self._entry:
            self._write("trains", self._loop.trains)
        self._progress = update
        self._moments.clear()
        self._body += 1

    def _goes_on(self, update: int) -> bool:
        """The ranks' loaders may differ in length, so the first rank to get here decides."""
        answer = str(self._extent.goes_on())
        world = self._engine.topology.world
        if world.size > 1:
            answer = first_to_say(world.store("verify"), str(update), answer)
        return answer == str(True)

    def _ends_body(self, iteration: Iteration) -> bool:
        """Whether the training loop asks for its next batch, as opposed to a statement inside its body."""
        leader = self._loop.course.leader
        has_worked = self._loop.work != self._work_at_body_end
        return has_worked and leader is not None and iteration.reader.loop == leader.reader.loop

    def _is_step_uneven(self) -> bool:
        batch = self._loop.current_batch()
        return batch is not None and batch.uneven

    def _pass_moment(self, source: Source) -> None:
        loop = self._loop
        self._moments[source] += 1
        key = f"{loop.progress}/{source}/{self._moments[source]}"
        moment = Moment(
            key=key,
            source=source,
            lines=_calling_lines(),
            update=loop.progress,
            epoch=self._extent.epoch,
            in_pass=loop.course.leader is not None and source is not Source.EPOCH_END,
            in_window=self._engine.window_is_open,
            batches=self._batches.count,
            logs=self._logs,
            body=self._body,
            generators=self._generators(),
            rates=fingerprint(self._learning_rates()),
        )
        self._write("moment", asdict(moment))
        if key in self._plan.saves:
            with self._alarms.saving(key):
                self._save_to(str(self._plan.project_of(key) / "checkpoints" / "checkpoint_0"))
                self._write("saved", key)

    def _generators(self) -> int:
        return fingerprint(self._each_generator())

    def _each_generator(self) -> dict[str, int]:
        states = rng.capture(self._engine.topology.world.device)
        states |= zip(("torch", "numpy", "Python"), states.pop("host"), strict=True)
        return {name: fingerprint(state) for name, state in states.items()}

    def _learning_rates(self) -> list[float]:
        groups = [group for optimizer in self._engine.prepared.optimizers for group in optimizer.param_groups]
        return [float(group["lr"]) for group in groups if "lr" in group]

    def _stop(self) -> None:
        self._write("epoch_length", self._extent.too_long)
        leader = self._loop.course.leader or self._loop.course.last_leader
        if leader is not None and leader.reader.loop is not None:
            self._write("may_save_later", save_calls.has_save_call(leader.reader.loop))
        self._write("was_stopped", True)
        objects.barrier(self._engine.topology.world)
        sys.stdout.flush()
        os.kill(os.getpid(), signal.SIGKILL)


def _calling_lines() -> str:
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if call_site.is_users(frame):
            lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
        frame = frame.f_back
    return "\n".join(lines)


def _append(file: Path, kind: str, value: Any) -> None:
    with file.open("a") as log:
        print(json.dumps({kind: value}), file=log)
