"""The component for where a `Trainer`'s run stands. It adds `trainer` to the parts `state` and `process`."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.components.objects import by_class
from paceline.checkpoint.components.position import loader_summary
from paceline.compat.trainer import private
from paceline.compat.trainer.layout import Layout
from paceline.data.loader import PreparedLoader, batches_behind
from paceline.distributed import objects


@dataclass
class Progress(Component):
    """What `trainer_state.json` lacks."""

    trainer: Any
    layout: Layout
    loader: PreparedLoader | None
    """None if the trainer's is not prepared."""
    epoch: int = 0
    """The present one or, once `on_epoch_end` has come, the next."""
    updates: int = 0
    """In that epoch."""
    loss: Any = 0.0
    """This rank's sum since the last log."""
    restored_loss: float | None = None
    """The part of that sum from before a resume, until the ranks' mean is next taken."""
    last_update: tuple[Any, Any] = (None, None)
    """Its gradients' norm and its learning rate, which a log at the end of the epoch shows."""
    after_epoch: dict[str, Any] | None = None
    """The loader's state, if the resumed epoch's data had run out. `Trainer` is still to end that epoch."""

    def capture(self, capture: Capture) -> None:
        loader = None if self.loader is None else self.loader.state_dict()
        shown = [] if loader is None else [loader_summary(0, loader)]
        capture.snapshot.info.update(epoch=self.epoch, updates=self.trainer.state.global_step, loaders=shown)
        capture.state["trainer"] = {
            "layout": asdict(self.layout),
            "epoch": self.epoch,
            "updates": self.updates,
            "last_logged": private.last_logged_step(self.trainer),
            "last_update": [None if value is None else float(value) for value in self.last_update],
            "callbacks": {name: callback.state()["attributes"] for name, callback in self._callbacks().items()},
            "only_model": self.trainer.args.save_only_model,
        }
        loss = self.loss.item() if isinstance(self.loss, torch.Tensor) else self.loss
        capture.process["trainer"] = {"loader": loader, "loss": loss, "trl": private.trl_state(self.trainer)}

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        point = saved.state["trainer"]
        own = saved.processes[0 if saved.is_resized else self.trainer.accelerator._engine.topology.data.rank]["trainer"]
        losses = [process["trainer"]["loss"] for process in saved.all_processes().values()]

        def apply() -> None:
            self.epoch = point["epoch"]
            self.updates = point["updates"]
            self.last_update = tuple(point["last_update"])
            self.loss = sum(losses) / len(losses) if saved.is_resized else own["loss"]
            self.restored_loss = self.loss
            private.restore_trl_state(self.trainer, own["trl"])
            if options.seek and self.loader is not None and own["loader"] is not None:
                self._seek(self.loader, own["loader"], Layout(**point["layout"]))

        return Restore(apply)

    def restore_callbacks(self, saved: SavedCheckpoint) -> None:
        """Their counters, such as early stopping's. Their arguments stay the script's."""
        for name, callback in self._callbacks().items():
            vars(callback).update(saved.state["trainer"]["callbacks"].get(name, {}))

    def settle_loss(self, has_uneven_shares: bool) -> None:
        """After a step's log, if it has one: keep what is this rank's alone out of the final `train_loss`.

        `Trainer` logs the ranks' mean, but adds the steps after its last log as this rank has summed them.
        """
        trainer = self.trainer
        is_averaged = private.last_logged_step(trainer) == trainer.state.global_step
        if has_uneven_shares and trainer.control.should_training_stop and not is_averaged:
            self.loss.fill_(self._mean(self.loss.item()))
            is_averaged = True
        if is_averaged and self.restored_loss is not None:
            private.add_to_total_loss(trainer, self.restored_loss - self._mean(self.restored_loss))
            self.restored_loss = None

    def end_epoch(self) -> None:
        """Go on to the next."""
        self.epoch += 1
        self.updates = 0
        if self.after_epoch is not None and self.loader is not None:
            self.loader.load_state_dict(self.after_epoch)
        self.after_epoch = None

    def is_at_end_of_epoch(self) -> bool:
        """Whether the epoch's last batch has been trained on."""
        if self.loader is None:
            return float(self.trainer.state.epoch).is_integer()
        position = self.loader.state_dict()["position"]
        return self.after_epoch is not None or position["finished"] or position["epoch"] > self.epoch

    def _mean(self, own: float) -> float:
        values = objects.exchange(self.trainer.accelerator._engine.topology.world, own)
        return sum(values) / len(values)

    def _callbacks(self) -> dict[str, Any]:
        return by_class(private.stateful_callbacks(self.trainer))

    def _seek(self, loader: PreparedLoader, state: dict[str, Any], saved_layout: Layout) -> None:
        """`Trainer` will skip so many batches from the start of the epoch, and must find that they are behind it."""
        steps = self.trainer.args.gradient_accumulation_steps
        position = state["position"]
        if self.updates and position["epoch"] > self.epoch:
            self.after_epoch = state
            loader.load_state_dict(state)  # To be refused now, if at all.
            return
        if self.updates and saved_layout.global_batch != self.layout.global_batch:
            loader.load_state_dict(state)
            self.updates = batches_behind(loader) // steps
        if self.updates:
            state = state | {"position": position | {"steps": max(position["steps"], self.updates * steps)}}
        loader.load_state_dict(state)
