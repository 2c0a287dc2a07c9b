"""One rank's marks: the last two finished updates, each as a save at that moment would have captured it.

The light components capture as they do for a save. Models and optimizers give only their states, and are encoded if the
mark is ever saved. The training thread takes marks, and the alarm's thread reads them, each under `Marks.lock`.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from paceline.checkpoint.components import models, optimizers
from paceline.checkpoint.components.base import Capture, Component
from paceline.checkpoint.failure import model_tensors, own_state
from paceline.checkpoint.failure.keeper import Keeper, Kept, Unchanging
from paceline.checkpoint.failure.model_tensors import ModelTensors
from paceline.checkpoint.failure.optimizer_states import OptimizerStates
from paceline.checkpoint.failure.own_state import Bequest, Bequests, MarkDigests
from paceline.checkpoint.run_state import RunState
from paceline.core import torch_private
from paceline.core.errors import CheckpointWarning, warn
from paceline.loop.iteration import Iteration
from paceline.storage.writer import Snapshot

_NO_REPLICAS = (
    "on_failure=True cannot save this run when a process dies: each process has weights or an optimizer state of its "
    "own, of which no other has a copy. A restart then goes on from the last checkpoint."
)
_NO_ROOM = (
    "on_failure=True has no memory for a copy of the weights and the optimizer, so a failure between optimizer.step() "
    "and checkpoint() goes back to the last checkpoint. Call checkpoint() right after the step, before any gather."
)
_COPIES = ("generators", "loaders")
"""The entries of a part `process` that refer to nothing of the run's."""
_MOST_RANKS_THAT_ALL_LEAVE = 256
"""In a larger job, the store gets only the bequests without which nothing could be saved."""


@dataclass
class Contents:
    """What a mark keeps."""

    state: dict[str, Any]
    process: dict[str, Any]
    snapshot: Snapshot
    models: list[dict[str, Any]]
    freezing: dict[str, bool]
    optimizers: list[dict[str, Any]]
    records: list[list[dict[str, Any]]]
    """Each optimizer's, in two halves."""


class Body:
    """The turn of the script's loop that is under way. A resume leaves out what remains of it."""

    def __init__(self, iteration: Iteration | None) -> None:
        self._iteration = iteration
        self._asked = iteration.asked if iteration else 0

    @property
    def has_ended(self) -> bool:
        """Whether the loop has asked for its next batch, or has had its last."""
        iteration = self._iteration
        return iteration is None or iteration.asked != self._asked or iteration.completed


@dataclass
class Mark:
    """One finished update."""

    serial: int
    """The same on all ranks."""
    progress: int
    kept: Kept
    positions_needed: str
    """As `own_state.positions_needed` has it."""
    body: Body
    details: Any = None
    """Whatever the owner needs for saving it."""


@dataclass
class Findings:
    """What the ranks' comparisons have shown so far."""

    has_compared: bool = False
    training_differs: bool = False
    script_differs: bool = False
    script_has_state: bool = False
    """Variables or registered objects, which the main rank may at any time change by itself."""


class Marks:
    """`loaders_in` finds the loaders' states in a part `process`. With `always_leaves`, each mark has a bequest."""

    def __init__(
        self, run: RunState, bequests: Bequests, loaders_in: Callable[[dict[str, Any]], list[Any]], always_leaves: bool
    ) -> None:
        self.lock = threading.Lock()
        self.findings = Findings()
        self.is_stepping = False
        """An optimizer has begun to step since the newest mark."""
        self._run = run
        self._world = run.engine.topology.world
        self._bequests = bequests
        self._always_leaves = always_leaves
        self._loaders_in = loaders_in
        self._keeper = Keeper()
        self._models: ModelTensors | None = None
        self._optimizers: list[OptimizerStates] = []
        self._marks: list[Mark] = []
        self._serial = 0
        self._updates_marked = 0
        self._calls_at_step = 0
        self._copies_before_step = False

    @property
    def newest(self) -> Mark | None:
        """It may no longer be valid."""
        return self._marks[-1] if self._marks else None

    @property
    def in_body_of(self) -> int:
        """The serial of the newest mark while the loop's body goes on after it, and otherwise 0."""
        mark = self.newest
        return 0 if mark is None or mark.body.has_ended or self.is_stepping else mark.serial

    @property
    def has_buffers(self) -> bool:
        """Whether a model has any, such as BatchNorm's."""
        return self._models is not None and bool(self._models.buffers)

    def valid(self) -> list[Mark]:
        """Those that can be saved."""
        return [mark for mark in self._marks if mark.kept.is_valid]

    def has_copy(self) -> bool:
        """Whether some mark has outlasted the step that is under way."""
        return any(not mark.kept.is_overwritten for mark in self._marks)

    def clear(self) -> None:
        """The run has been taken elsewhere."""
        with self.lock:
            self._marks = []

    def take(
        self, capture: Capture, components: Sequence[Component], progress: int, details: Any, within: Iteration | None
    ) -> None:
        """Mark the run as it is, after what `capture` has already. Every rank calls this.

        `within` is the pass whose loop has code left to run for this update. A mark of the same update is replaced.
        """
        engine = self._run.engine
        if self._world.device.type != "cpu":  # The device may lag behind, in a collective that will never end.
            torch.accelerator.current_stream(self._world.device).synchronize()
        for component in components:
            component.capture(capture)
        models = self._look_at_prepared()
        made_just_now = {key: Unchanging(capture.process[key]) for key in _COPIES if key in capture.process}
        contents = Contents(
            capture.state,
            capture.process | made_just_now,
            capture.snapshot,
            models.states(),
            engine.prepared.freezing.changes(models.named),
            [optimizer.state() for optimizer in self._optimizers],
            [optimizer.record() for optimizer in self._optimizers],
        )
        needed = own_state.positions_needed(self._loaders_in(capture.process))
        replaces = self.newest is not None and self.newest.progress == progress
        self._serial += 2 if replaces else 1  # Its bequest then takes the place of the replaced mark's.
        self._updates_marked += not replaces
        with self.lock:
            kept = self._keeper.keep(contents, models.buffers, replaces)
            before = self._marks[-2:-1] if replaces else self._marks[-1:]
            self._marks = [*before, Mark(self._serial, progress, kept, needed, Body(within), details)]
            has_waited = self.is_stepping and bool(kept.watched) and self._calls_at_step != self._count_calls()
            self._copies_before_step |= has_waited or needed != "none"
            self.is_stepping = False
        if self._world.size > 1:
            self._tell_others(capture, kept, needed)

    def _tell_others(self, capture: Capture, kept: Kept, needed: str) -> None:
        self._leave_bequest(capture, needed)
        has_just_parted = bool(self._run.local_rounds) and not self.findings.training_differs
        if self._updates_marked.bit_count() == 1 or has_just_parted:
            self._compare(kept.value())
            self._leave_bequest(capture, needed)  # More may have turned out to be this rank's own.

    def before_step(self) -> None:
        """An optimizer is about to change the weights."""
        if self.is_stepping:
            return
        with self.lock:
            self.is_stepping = True
            mark = self.newest
            if mark is None or not mark.kept.watched:
                return
            self._calls_at_step = self._count_calls()
            assert self._models is not None
            frozen = {id(parameter) for parameter in self._models.named.values() if not parameter.requires_grad}
            is_copied = self._copies_before_step and self._keeper.copy_before_step(mark.kept, frozen)
            mark.kept.is_overwritten |= not is_copied
        if self._copies_before_step and not is_copied:
            warn(_NO_ROOM, CheckpointWarning)

    def digests(self, contents: Contents) -> MarkDigests:
        """What tells this rank's mark from another's."""
        weights = [
            [value for value in state.values() if type(value) is torch.nn.Parameter] for state in contents.models
        ]
        training = None if self._run.engine.strategy.has_shards else [weights, contents.optimizers]
        return own_state.digests(training, contents.process.get("variables"), contents.snapshot.own)

    def capture_of(self, contents: Contents, writes: bool, of_main_rank: Callable[[str, Any], Any]) -> Capture:
        """A mark's contents, as the components of a save would have left them."""
        engine = self._run.engine
        stores_shared_state = writes or engine.strategy.has_shards
        capture = Capture(writes, stores_shared_state, True, _no_folder, of_main_rank)
        capture.snapshot = contents.snapshot
        capture.state = contents.state
        capture.process = contents.process
        component = optimizers.Optimizers(engine, has_registered=False)
        component.add_own_states(contents.optimizers, capture)
        if stores_shared_state:
            records = [lasting | options for lasting, options in contents.records]
            component.add_shared_states(contents.optimizers, records, capture)
            models.add_states(engine, list(map(model_tensors.detached, contents.models)), contents.freezing, capture)
        return capture

    def _look_at_prepared(self) -> ModelTensors:
        prepared = self._run.engine.prepared
        if self._models is None or not self._models.is_current(prepared):
            self._models = ModelTensors(prepared)
        named = self._models.named
        pairs = zip_longest(prepared.optimizers, self._optimizers[: len(prepared.optimizers)])
        self._optimizers = [
            known if known and known.is_current(optimizer, named) else OptimizerStates(optimizer, named)
            for optimizer, known in pairs
        ]
        return self._models

    def _leave_bequest(self, capture: Capture, needed: str) -> None:
        world = self._world
        has_own_things = self._always_leaves or self.findings.script_differs
        self.findings.script_has_state = own_state.has_script_state(capture.process, capture.snapshot.own)
        is_needed = needed == "all" or (world.rank == 0 and (needed == "main" or self.findings.script_has_state))
        leaves = is_needed or (has_own_things and world.size <= _MOST_RANKS_THAT_ALL_LEAVE)
        trackers = capture.snapshot.info.get("trackers") if world.rank == 0 else None
        if leaves or trackers:
            parts = capture.snapshot.own if leaves else {}
            self._bequests.leave(
                world.rank, self._serial, Bequest(capture.process if leaves else None, parts, trackers)
            )

    def _compare(self, contents: Contents) -> None:
        findings = self.findings
        training_differs, script_differs = own_state.differences(self._world, self.digests(contents))
        training_differs |= bool(self._run.local_rounds)  # Under LocalSGD, also if the weights were just averaged.
        if training_differs and not findings.training_differs:
            warn(_NO_REPLICAS, CheckpointWarning)
        findings.training_differs |= training_differs
        findings.script_differs |= script_differs
        findings.has_compared = True

    def _count_calls(self) -> int:
        """Grows with each collective call. One between a step and its mark is where a failure may be noticed."""
        if self._world.size == 1:
            return 0
        return sum(map(torch_private.sequence_number, {dist.group.WORLD, self._world.host_group()}))


def new_capture(run: RunState) -> Capture:
    """For the light components of a mark. Any rank may turn out to be the one that writes."""
    if run.engine.loop.scaling:
        run.engine.loop.scaling.settle()
    run.engine.strategy.settle_weights()
    return Capture(True, True, True, _no_folder, lambda _, value: value)


@contextmanager
def beside_stuck_work(device: torch.device) -> Iterator[None]:
    """The block reads marks on a stream of its own. The training's may be waiting in a collective for good."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index or 0)
    with nullcontext() if device.type == "cpu" else torch.Stream(device):
        yield


def _no_folder() -> NoReturn:
    raise AssertionError("No save hook runs for a mark.")
