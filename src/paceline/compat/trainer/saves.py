"""A `Trainer`'s saves.

1. `Trainer` writes its files, as ever, but into a staging folder. Its large writes are only copied to host memory.
2. The components add Paceline's parts.
3. In the background the files are written and checksummed, the folder is renamed into place, and old ones are deleted.
4. Then, on the training's thread, the folder is pushed to the Hub and the integrations' `on_save` are called.

Code of the user's own may read the folder, or save the model as it is now. Before any such runs, the save is finished.
"""

import copy
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from paceline.checkpoint import save
from paceline.checkpoint.components.base import Component
from paceline.checkpoint.custody import Custody
from paceline.compat.trainer import folders, private
from paceline.compat.trainer.custody import TrainersCustodian
from paceline.compat.trainer.deferred import DeferredWrites
from paceline.compat.trainer.mirror import Mirror
from paceline.core import nested
from paceline.distributed import alarm, objects
from paceline.storage.background import BackgroundSave, HostBuffers
from paceline.storage.coordination import SaveCoordinator
from paceline.storage.writer import CheckpointWriter, Custodian

SERIES = "trainer"


class Saves:
    """At most one is in flight."""

    def __init__(self, trainer: Any, mirror: Mirror | None) -> None:
        self._trainer = trainer
        self._run = trainer.accelerator._run
        self._world = self._run.engine.topology.world
        self._mirror = mirror if self._world.rank == 0 else None
        self._places = [] if mirror is None else [mirror.location]
        self.custody = Custody()
        self._deferred = DeferredWrites()
        self._buffers = HostBuffers()
        self._in_flight: BackgroundSave | None = None
        self._last: BackgroundSave | None = None
        self._afterwards: list[Callable[[], Any]] = []
        self._state: Any = None
        """The trainer's, as it was at the save in flight."""
        self.folder: Path | None = None
        """That of the last save."""
        self.resumable_step: int | None = None
        """That of the last one that was written to its end, and has the optimizer."""

    @property
    def is_busy(self) -> bool:
        """Whether a save is still being written."""
        return self._in_flight is not None and self._in_flight.is_running

    def get_ready(self) -> None:
        """Have the host memory for the first save made in the background. The optimizer must have its state."""
        trainer = self._trainer
        is_sharded = "SHARDED" in str(getattr(trainer.accelerator.state.fsdp_plugin, "state_dict_type", ""))
        if self.folder or is_sharded or not trainer.args.should_save or trainer.args.save_strategy == "no":
            return
        if not private.may_touch_saved_files(trainer):
            trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
            states = [] if trainer.args.save_only_model else list(trainer.optimizer.state.values())
            self._deferred.spares.make([*trained, *nested.tensors(states)])

    def begin(self, stock: Callable[[], Any], run: Path, components: Sequence[Component], info: dict[str, Any]) -> None:
        """Save the present step. `stock` is `Trainer`'s own method. Every rank calls this."""
        self.finish()
        started = time.monotonic()
        trainer = self._trainer
        observer = self._run.engine.loop.observer
        update = trainer.state.global_step
        self.folder = run.absolute() / f"checkpoint-{trainer.state.global_step}"
        draft = folders.FolderDraft(self.folder, self._deferred.run)
        for place in (str(self.folder.parent), *self._places):
            self.custody.hold_on_main_rank(self._world, place)
        if trainer.args.should_save:
            folders.clear_leftovers(self.folder.parent)
        objects.barrier(self._world)
        custodian = TrainersCustodian(self.custody, self.folder, trainer.args.save_total_limit, self._mirror)
        writer = self._writer(self.folder, draft, custodian)
        is_blocking = private.may_touch_saved_files(trainer)
        try:
            writer.arrive(needs_every_rank=False)
            self._stage(stock, run, draft.staging, defers=trainer.args.should_save and not is_blocking)
            snapshot = save.snapshot_of(self._run, components, writer, SERIES)
            snapshot.info.update(info)
            self._buffers.copy(snapshot.parts())
        except BaseException as error:
            writer.abandon(error)
            raise
        custodian.best = trainer.state.best_model_checkpoint
        self._state = copy.copy(trainer.state)
        self._state.log_history = list(trainer.state.log_history)

        step = None if trainer.args.save_only_model else trainer.state.global_step
        custodian.removes_failure_saves = step is not None and not alarm.has_sounded()

        def write() -> None:
            writer.write(snapshot)
            self.resumable_step = step
            if self._world.rank == 0:
                observer.on_saved(update, time.monotonic() - started, "checkpoint")

        self._in_flight = self._last = BackgroundSave(write)
        if is_blocking:
            self.finish()

    def on_save(self, stock: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """Stands in for the callback handler's method."""
        callbacks = self._trainer.callback_handler.callbacks
        if self._in_flight is not None and all(
            type(one).on_save.__module__.startswith("transformers.") for one in callbacks
        ):
            self._afterwards.append(partial(stock, args, self._state, copy.copy(control)))
            control.should_save = False
            return control
        self.finish()
        before = folders.stamps(self.folder) if self.folder else {}
        objects.barrier(self._world)
        control = stock(args, state, control)
        objects.barrier(self._world)
        if self.folder and args.should_save and (self._world.rank == 0 or args.save_on_each_node):
            folders.accept_changes(self.folder, before)
        if self.folder and self._mirror is not None:
            self._mirror.upload(self.folder)
        return control

    def join(self) -> None:
        """Return once no save is being written. Any thread may call this."""
        if self._last is not None:
            self._last.join()

    def finish(self) -> None:
        """Wait for the save in flight, or raise its error, and do what has waited for it."""
        in_flight = self._in_flight
        afterwards = self._afterwards
        self._in_flight = None
        self._afterwards = []
        if in_flight is not None:
            with self._run.engine.loop.observer.saving():
                in_flight.wait()
        for action in afterwards:
            with private.replaced(self._trainer, "state", self._state):
                action()

    def _writer(self, folder: Path, draft: folders.FolderDraft, custodian: Custodian) -> CheckpointWriter:
        trainer = self._trainer
        subject = f"{SERIES} {objects.share(self._world, uuid.uuid4().hex)}"
        return CheckpointWriter(
            str(folder),
            draft,
            SaveCoordinator(self._world, subject) if self._world.size > 1 else None,
            may_write=trainer.args.should_save,
            wait=10,
            deadline=None,
            custodian=custodian,
        )

    def _stage(self, stock: Callable[[], Any], run: Path, staging: Path, defers: bool) -> None:
        trainer = self._trainer
        state = trainer.state
        push = partial(getattr(trainer, private.PUSH), str(run / staging.name))
        staging.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            stack.enter_context(private.replaced(trainer, private.RUN_FOLDER, lambda trial: str(staging.parent)))
            stack.enter_context(private.replaced(trainer, private.PUSH, lambda _: self._afterwards.append(push)))
            if defers:
                stack.enter_context(self._deferred.into(staging))
            stock()
        # `Trainer` has looked for the best checkpoint in the staging folder.
        best = run / f"checkpoint-{state.best_global_step}"
        if state.best_global_step and (best.name == staging.name or best.exists()):
            state.best_model_checkpoint = str(best)
            if trainer.args.should_save:
                state.save_to_json(str(staging / folders.STATE_FILE))
