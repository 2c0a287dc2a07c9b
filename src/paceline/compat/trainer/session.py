"""One call of `Trainer.train`. For its duration some of the trainer's methods pass through this object.

| When `Trainer` | The session |
|---|---|
| Gets its loader | Chooses the `Layout` |
| Counts its steps | Restores the data's position, and has `Trainer` conclude that it stands there |
| Begins training | Restores the other components |
| Begins its first epoch | Restores the generators |
| Takes an update's batches, and steps through them | Leaves that to `Windows`, unless the layout is `Trainer`'s own |
| Has made a step | Takes a mark for a failure, has the ranks vote on a signal, and finishes a written save |
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from paceline.checkpoint import apply
from paceline.checkpoint.components.base import Component, LoadOptions, SavedCheckpoint
from paceline.checkpoint.components.models import Models
from paceline.checkpoint.components.objects import Carried, Registered
from paceline.checkpoint.components.optimizers import Optimizers
from paceline.checkpoint.components.position import Accumulation, RandomGenerators
from paceline.checkpoint.components.records import EqualReplicas, RunSettings
from paceline.checkpoint.preemption import Poll, SignalTrap, Votes
from paceline.checkpoint.run_state import Components
from paceline.compat.trainer import choice, folders, layout, private, rescue, sequences, windows
from paceline.compat.trainer.layout import Layout
from paceline.compat.trainer.progress import Progress
from paceline.compat.trainer.rescue import TrainersOwn, TrainersRescue
from paceline.compat.trainer.saves import Saves
from paceline.compat.trainer.windows import Windows
from paceline.config import environment
from paceline.core.errors import PREEMPTED, ResumeError, ResumeWarning, warn
from paceline.data.loader import PreparedLoader
from paceline.data.state import RESTART
from paceline.distributed import alarm
from paceline.loop.batch_info import BatchInfo, RowCounts
from paceline.storage.opened import OpenCheckpoint
from paceline.storage.reader import CheckpointReader

_RESTART = "set ignore_data_skip=True, to begin the epoch again."
_ATTRIBUTE = "_paceline_session"
Stock = Callable[..., Any]
"""The method that one of the session's stands in for."""


class Session:
    """As a context, it is in force."""

    _loader: Any
    _progress: Progress

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._accelerator = trainer.accelerator
        self._engine = trainer.accelerator._engine
        self._world = self._engine.topology.world
        self._settings = trainer.accelerator._for_trainer
        self._call = choice.count_call(Path(trainer.args.output_dir))
        self._stack = ExitStack()
        self._saves = Saves(trainer, self._settings["mirror"])
        self._poll = Poll(self._world)
        self._steps = trainer.args.gradient_accumulation_steps
        """As the script has it."""
        self._chosen: choice.Chosen | None = None
        self._saved: SavedCheckpoint | None = None
        """Paceline's parts of that checkpoint, if it has them."""
        self._rescue: TrainersRescue | None = None
        self._saves_on_failure = environment.switch(environment.SAVE_ON_FAILURE)
        self._windows: Windows | None = None
        self._trial: Any = None
        self._saved_step: int | None = None
        """That of the last checkpoint that can be resumed from."""
        self._step_of_last_save: int | None = None
        self._rehearsal_folder: str | None = None
        self._has_loader = True
        """False from the start of the training loop until that has got its loader."""
        self._has_stepped = False
        self._had_stopped = False
        """The saved run had stopped early."""
        self._owes_generators = False
        self._carried_loss = 0.0
        """What a resumed run is still to add to `Trainer`'s sum for the next log."""
        self._idle_steps = 0
        """Placeholders that `training_step` is about to get."""
        self._micro_batches = 0

    @staticmethod
    def of(trainer: Any) -> "Session | None":
        """The session that a trainer is in."""
        session: Session | None = vars(trainer).get(_ATTRIBUTE)
        return session

    def __enter__(self) -> "Session":
        trainer = self._trainer
        self._trap = SignalTrap()
        self._stack.callback(self._trap.release)
        self._stack.callback(self._saves.custody.release)
        self._stack.enter_context(private.replaced(trainer, _ATTRIBUTE, self))
        self._stack.enter_context(private.replaced(trainer.args, "gradient_accumulation_steps", self._steps))
        self._stack.enter_context(private.replaced(self._accelerator._checkpointer, "stand_in", self._rehearse_save))
        handler = trainer.callback_handler
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, private.TRAINING_LOOP, self._run_loop),
            (trainer, "get_train_dataloader", self._get_loader),
            (trainer, "get_total_train_batch_size", self._get_global_batch),
            (trainer, "set_initial_training_values", self._count_steps),
            (trainer, private.LOAD_GENERATORS, self._load_generators),
            (trainer, "get_batch_samples", self._take_batches),
            (trainer, "training_step", self._step),
            (trainer, private.AFTER_STEP, self._after_step),
            (trainer, private.LOAD_BEST, self._once_saved),
            (handler, "on_train_begin", self._on_train_begin),
            (handler, "on_epoch_begin", self._on_epoch_begin),
            (handler, "on_step_end", self._on_step_end),
            (handler, "on_epoch_end", self._on_epoch_end),
            (handler, "on_log", self._on_log),
            (handler, "on_save", self._saves.on_save),
            (handler, "on_train_end", self._once_saved),
        ]
        for owner, name, wrapper in wrappers:
            self._stack.enter_context(private.replaced(owner, name, partial(wrapper, getattr(owner, name))))
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            self._stack.callback(self._engine.loop.observer.end_history, "finished")
            self._stack.callback(self._close_rescue)
            self._saves.finish()

    def _close_rescue(self) -> None:
        if self._rescue is not None:
            self._rescue.rescue.close()
        has_finished = sys.exception() is None and not alarm.has_sounded()
        if self._saves_on_failure and has_finished and self._trainer.args.should_save:
            folders.remove_failure_saves(self._place_of_run())

    def _place_of_run(self) -> str:
        mirror = self._settings["mirror"]
        return str(mirror.location if mirror else Path(self._trainer.args.output_dir).absolute())

    # Resuming

    def choose(self, asked: Any) -> str | None:
        """The checkpoint to give `Trainer`, for the script's `resume_from_checkpoint`."""
        args = self._trainer.args
        run = Path(args.output_dir)
        if rehearsal := self._engine.loop.observer.own_project():
            run = Path(rehearsal, "checkpoints", "checkpoint_0")
            asked = run.exists() or (asked is not True and asked)
        self._chosen = choice.choose(asked, run, self._world, args.should_save, self._call, self._settings["mirror"])
        if self._chosen is None:
            return None
        folder, checkpoint = self._chosen
        if folder is None:
            assert checkpoint is not None
            return self._stand_in_for_files(checkpoint)
        if checkpoint is not None:
            reader = folders.reader(checkpoint, self._world.rank)
            self._saved = SavedCheckpoint(reader, self._engine.topology, run_has_shards=False)
        return str(folder)

    def _stand_in_for_files(self, checkpoint: OpenCheckpoint) -> str:
        """Resume from a failure's save. Returns a folder for `Trainer`, of which it needs to read only its state."""
        trainer = self._trainer
        engine = self._engine
        reader = CheckpointReader(checkpoint, weights_only=True, rank=self._world.rank)
        self._saved = SavedCheckpoint(reader, engine.topology, run_has_shards=False)
        folder = self._stack.enter_context(TemporaryDirectory())
        rescue.write_state_file(self._saved, Path(folder))

        def load(*_: Any) -> None:
            self._saved = SavedCheckpoint(reader, engine.topology, engine.strategy.has_shards)
            with checkpoint:
                self._restore([Models(engine, {}, {}), Optimizers(engine, has_registered=True), TrainersOwn(trainer)])

        self._stack.enter_context(private.replaced(trainer, private.LOAD_MODEL, lambda *_: None))
        self._stack.enter_context(private.replaced(trainer, private.LOAD_OPTIMIZER, load))
        self._say(f"resuming at step {self._saved.info['updates']}, which was saved after a failure.")
        return folder

    def _run_loop(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        """`auto_find_batch_size` may call this again."""
        self._trial = kwargs.get("trial")
        self._trainer.args.gradient_accumulation_steps = self._steps
        self._has_loader = False
        return stock(*args, **kwargs)

    def _get_loader(self, stock: Stock) -> Any:
        loader = stock()
        if self._has_loader:  # A callback or a subclass wants one of its own.
            return loader
        self._has_loader = True
        self._loader = loader
        trainer = self._trainer
        ranks = self._engine.topology.data.size
        saved = self._saved_layout()
        chosen = layout.choose(
            private.batch_size(trainer), self._steps, ranks, self._settings["global_batch_size"], saved
        )
        self._progress = Progress(trainer, chosen, loader if isinstance(loader, PreparedLoader) else None)
        self._windows = None if chosen.is_stock(ranks) else Windows(trainer, loader, chosen)
        if self._windows is not None:
            trainer.args.gradient_accumulation_steps = self._windows.steps
            self._say(layout.explained(chosen, ranks))
        if saved is not None:
            self._warn_of_inexact_resume(saved)
        return loader

    def _saved_layout(self) -> Layout | None:
        if self._saved is not None:
            return Layout(**self._saved.state["trainer"]["layout"])
        topology = self._engine.topology
        ranks = folders.stock_ranks(self._chosen.folder) if self._chosen and self._chosen.folder else None
        if ranks is None or self._trainer.args.save_on_each_node or topology.data.size != topology.world.size:
            return None
        return Layout(private.batch_size(self._trainer), self._steps, self._steps * ranks, ranks)

    def _warn_of_inexact_resume(self, saved: Layout) -> None:
        doubts = []
        global_batch = self._progress.layout.global_batch
        if saved.global_batch != global_batch:
            doubts.append(
                f"Updates had {saved.global_batch} samples and now have {global_batch}, so the number of steps and the "
                "schedule change. To keep them, resume with the same arguments, on any number of processes."
            )
        if self._progress.loader is None:
            doubts.append("The training loader is not prepared, so Paceline cannot restore its position. Prepare it.")
        if self._saved is not None and self._saved.state["trainer"]["only_model"]:
            doubts.append("With save_only_model the checkpoint has no optimizer or schedule, so these start afresh.")
        for doubt in doubts:
            warn(doubt, ResumeWarning)

    def _get_global_batch(self, stock: Stock, *args: Any, **kwargs: Any) -> int:
        return int(stock(*args, **kwargs)) if self._windows is None else self._progress.layout.global_batch

    def _count_steps(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        values = stock(*args, **kwargs)
        if self._saved is None:
            return values
        progress = self._progress
        self._restore([progress])
        if progress.loader is None or self._trainer.args.ignore_data_skip:
            progress.updates = 0
            return values
        return private.with_resume_point(values, progress.epoch, progress.updates)

    def _on_train_begin(self, stock: Stock, *args: Any) -> Any:
        control = stock(*args)
        if self._saved is not None:
            self._restore(self._components())
            self._progress.restore_callbacks(self._saved)
            self._had_stopped = private.has_stopped_early(self._trainer)
            self._owes_generators = True
            self._carried_loss = self._progress.loss
            is_rescued = self._chosen is not None and self._chosen.folder is None
            self._saved_step = None if is_rescued else self._trainer.state.global_step
            private.go_on_summing_loss(self._trainer, self._saved.state["trainer"]["last_logged"], self._carried_loss)
            self._engine.loop.observer.on_load()
        return control

    def _load_generators(self, stock: Stock, *args: Any) -> None:
        if self._saved is None:
            stock(*args)

    def _restore_generators(self) -> None:
        if self._owes_generators:
            self._owes_generators = False
            self._restore([RandomGenerators(self._engine)])

    def _restore(self, components: list[Component]) -> None:
        assert self._saved is not None
        seek = not self._trainer.args.ignore_data_skip
        options = LoadOptions(seek=seek, is_resume=True, restart_epoch=False, weights_only=True)
        try:
            apply.restore(Components(components, components, components), self._saved, options, self._world)
        except ResumeError as error:
            raise ResumeError(str(error).replace(RESTART, _RESTART)) from None

    def _components(self) -> list[Component]:
        """Those that `Trainer`'s own files leave out, but for the generators and the progress."""
        engine = self._engine
        run = self._accelerator._run
        return [
            Registered(engine, run.registered),
            Carried(engine, run.unregistered()),
            Accumulation(engine),
            RunSettings(engine),
        ]

    # The loop

    def _on_epoch_begin(self, stock: Stock, *args: Any) -> Any:
        is_inside_epoch = self._progress.updates > 0
        if not is_inside_epoch:
            self._restore_generators()
        control = stock(*args)
        self._restore_generators()
        return control

    def _take_batches(self, stock: Stock, batches: Iterator[Any], count: int, device: Any) -> tuple[list[Any], Any]:
        if self._has_ended() or self._progress.after_epoch is not None:
            return [], None  # The run was resumed from its last step, or from the epoch's.
        count = private.micro_batches_awaited(self._trainer, self._loader, self._progress.updates, count)
        if self._windows is not None:
            return self._windows.take(stock, batches, count, device)
        samples, items = stock(batches, count, device)
        self._micro_batches = len(samples)
        self._count_filling_as_real()
        if 0 < len(samples) < count and not private.steps_after_short_window():
            # Otherwise their gradients would pass into the next epoch, and be in no checkpoint.
            self._idle_steps = count - len(samples)
            samples = [*[windows.placeholder(samples[0])] * self._idle_steps, *samples]
        return samples, items

    def _count_filling_as_real(self) -> None:
        """`Trainer` trains on it, so it belongs in what a subclass gathers to log."""
        iteration = self._engine.loop.current_iteration()
        if iteration is not None and (info := iteration.batch_info) is not None and info.padded:
            counts = tuple(one and RowCounts(one.rows, one.rows) for one in info.row_counts)
            iteration.batch_info = BatchInfo(counts, info.last, info.strided, info.places)

    def _step(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        if self._idle_steps:
            self._idle_steps -= 1
            private.set_micro_batches(self._trainer, self._micro_batches)
            return torch.zeros((), device=self._trainer.args.device)
        stock = partial(sequences.checked_step, self._trainer, stock)
        loss = stock(*args, **kwargs) if self._windows is None else self._windows.step(stock, *args, **kwargs)
        if self._carried_loss:
            loss = loss.float() + self._carried_loss
            self._carried_loss = 0.0
        return loss

    def _on_step_end(self, stock: Stock, *args: Any) -> Any:
        self._progress.updates += 1
        if not self._has_stepped:
            self._has_stepped = True
            self._saves.get_ready()
            self._engine.loop.observer.keep_history(self._place_of_run())
        return stock(*args)

    def _on_epoch_end(self, stock: Stock, *args: Any) -> Any:
        control = self._trainer.control
        if self._has_ended() and not (self._has_stepped or self._progress.updates):
            control.should_training_stop = True
            return control  # The saved run had ended this way already.
        is_cut_short = (control.should_training_stop or self._has_ended()) and not control.should_epoch_stop
        if not is_cut_short or self._progress.is_at_end_of_epoch():
            self._progress.end_epoch()
        control = stock(*args)
        control.should_training_stop |= self._has_ended()
        return control

    def _has_ended(self) -> bool:
        state = self._trainer.state
        return bool(state.global_step >= state.max_steps or self._had_stopped)

    def _after_step(self, stock: Stock, loss: torch.Tensor, norm: Any, *args: Any, **kwargs: Any) -> None:
        """`Trainer` also calls this after each epoch, which a resumed run may end before it has made a step."""
        progress = self._progress
        if self._has_stepped:
            progress.last_update = norm, kwargs.get("learning_rate")
        else:
            norm, kwargs["learning_rate"] = progress.last_update
            loss += self._carried_loss
            self._carried_loss = 0.0
        progress.loss = loss
        stock(loss, norm, *args, **kwargs)
        progress.settle_loss(has_uneven_shares=self._windows is not None)
        if not self._engine.loop.observer.on_checkpoint():
            return
        if self._saves_on_failure and self._has_stepped:
            self._mark()
        # Here `due` stands for a save that is still being written.
        agreed = self._poll.turn(Votes(stop=self._trap.caught, due=self._saves.is_busy))
        if agreed.stop:
            self._save_and_exit()
        if self._trainer.control.should_training_stop or not (agreed.due or self._has_just_saved()):
            self._saves.finish()

    def _on_log(self, stock: Stock, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> Any:
        observer = self._engine.loop.observer
        if not observer.is_rehearsal and "train_runtime" not in logs:  # That is the summary at the end.
            observer.on_log(logs, state.global_step)
        return stock(args, state, control, logs, **kwargs)

    def _once_saved(self, stock: Stock, *args: Any) -> Any:
        self._saves.finish()
        return stock(*args)

    # Saving

    def save(self, stock: Callable[[], Any]) -> None:
        """Stands in for `Trainer`'s method that saves a checkpoint."""
        trainer = self._trainer
        run = Path(self._rehearsal_folder or getattr(trainer, private.RUN_FOLDER)(trial=self._trial))
        components = [EqualReplicas(self._engine), *self._components(), RandomGenerators(self._engine), self._progress]
        as_in_script = private.replaced(trainer.args, "gradient_accumulation_steps", self._steps)
        with as_in_script, self._engine.loop.observer.saving():
            self._saves.begin(stock, run, components, choice.job_facts(self._call))
        self._saved_step = None if trainer.args.save_only_model else trainer.state.global_step
        self._step_of_last_save = trainer.state.global_step

    def _mark(self) -> None:
        if self._rescue is None:
            place = self._place_of_run()
            self._rescue = TrainersRescue(self._trainer, place, self._saves, lambda: self._trap.caught)
        components = [*self._components(), RandomGenerators(self._engine), self._progress]
        self._rescue.mark(components, choice.job_facts(self._call))

    def _has_just_saved(self) -> bool:
        return bool(self._step_of_last_save == self._trainer.state.global_step)

    def _save_now(self) -> None:
        trainer = self._trainer
        with private.replaced(trainer.args, "save_only_model", False):
            getattr(trainer, private.SAVE)(trainer.model_wrapped, self._trial)

    def _save_and_exit(self) -> None:
        trainer = self._trainer
        self._saves.custody.is_leaving.set()
        if self._saved_step != trainer.state.global_step:
            self._save_now()
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        self._saves.finish()
        self._trap.forget()
        self._say(f"saved at step {trainer.state.global_step} after a signal; exiting with {PREEMPTED}.")
        self._engine.loop.observer.end_history("signal")
        raise SystemExit(PREEMPTED)

    def _rehearse_save(self, location: str) -> None:
        """For `paceline verify`."""
        with private.replaced(self, "_rehearsal_folder", location):
            best = self._trainer.state.best_model_checkpoint
            self._save_now()
            self._saves.finish()
            self._trainer.state.best_model_checkpoint = best

    def _say(self, text: str) -> None:
        if self._world.rank == 0:
            print(f"Paceline: {text}", file=sys.stderr)
