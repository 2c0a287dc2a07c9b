"""The component for where a `Trainer`'s run stands. It adds `trainer` to the parts `state` and `process`."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from paceline.checkpoint.components.base import Capture, Component, LoadOptions, Restore, SavedCheckpoint
from paceline.checkpoint.components.position import loader_summary
from paceline.compat.trainer import private
from paceline.compat.trainer.layout import Layout
from paceline.data.loader import PreparedLoader, batches_behind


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

    def capture(self, capture: Capture) -> None:
        loader = None if self.loader is None else self.loader.state_dict()
        shown = [] if loader is None else [loader_summary(0, loader)]
        capture.snapshot.info.update(epoch=self.epoch, updates=self.trainer.state.global_step, loaders=shown)
        capture.state["trainer"] = {
            "layout": asdict(self.layout),
            "epoch": self.epoch,
            "updates": self.updates,
            "last_logged": private.last_logged_step(self.trainer),
            "only_model": self.trainer.args.save_only_model,
        }
        loss = self.loss.item() if isinstance(self.loss, torch.Tensor) else self.loss
        capture.process["trainer"] = {"loader": loader, "loss": loss, "trl": private.trl_state(self.trainer)}

    def plan_restore(self, saved: SavedCheckpoint, options: LoadOptions) -> Restore:
        point = saved.state["trainer"]
        own = saved.processes[0 if saved.is_resized else self.trainer.accelerator._engine.topology.data.rank]["trainer"]
        losses = [process["trainer"]["loss"] for process in saved.processes.values()]

        def apply() -> None:
            self.epoch = point["epoch"]
            self.updates = point["updates"]
            self.loss = sum(losses) / len(losses) if saved.is_resized else own["loss"]
            private.restore_trl_state(self.trainer, own["trl"])
            if options.seek and self.loader is not None and own["loader"] is not None:
                self._seek(self.loader, own["loader"], Layout(**point["layout"]))

        return Restore(apply)

    def _seek(self, loader: PreparedLoader, state: dict[str, Any], saved_layout: Layout) -> None:
        """`Trainer` will skip so many batches from the start of the epoch, and must find that they are behind it."""
        steps = self.trainer.args.gradient_accumulation_steps
        position = state["position"]
        if self.updates and saved_layout.global_batch != self.layout.global_batch:
            loader.load_state_dict(state)
            self.updates = batches_behind(loader) // steps
        if self.updates:
            state = state | {"position": position | {"steps": max(position["steps"], self.updates * steps)}}
        loader.load_state_dict(state)
